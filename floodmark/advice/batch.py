"""A smaller batch: as large as fits, or else half."""

from floodmark.advice import libraries
from floodmark.advice.change import Change
from floodmark.advice.keras_code import code_for
from floodmark.analysis import Analysis, run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Edit, Settings
from floodmark.frontends.keras.edits import AccumulateGradients
from floodmark.frontends.source import Source
from floodmark.solution import largest


def smaller_batch(source: Source, analysis: Analysis) -> Change | None:
    step = analysis.step
    stateful = any(layer.config.get("stateful") for layer in step.layers)
    if analysis.batch <= 1 or stateful:
        return None
    batch = -(-analysis.batch // 2)
    if analysis.fits is False:
        guess = _change(source, analysis, _in_equal_parts(analysis, _estimated(analysis) or 1))
        try:
            tried = run(source, guess.apply(analysis.settings), one_call=True)
            if tried.fits and source.framework != "onnx":  # each other size would cost a trace
                return guess
            batch = largest("batch", source, guess.apply(analysis.settings)).value or batch
        except FloodmarkError:
            return None
    return _change(source, analysis, _in_equal_parts(analysis, batch))


def _estimated(analysis: Analysis) -> int:
    """The batch that fits if all but the weights, their state and their gradients shrinks with it."""
    device = analysis.critical_device
    demand, inputs = analysis.execution.demands[device], analysis.step.graph.inputs
    copies = {"weights": 2 if analysis.step.mode == "training" else 1, "optimizer_state": 1}
    fixed = sum(x.nbytes * copies.get(x.category or "", 0) for x in inputs)
    room = (analysis.capacity(device) or 0) - demand.reserve - fixed
    return max(analysis.batch * room // max(demand.allocator - fixed, 1), 0)


def _in_equal_parts(analysis: Analysis, batch: int) -> int:
    passes = max(-(-analysis.batch // batch), 2)
    return -(-analysis.batch // passes)


def _change(source: Source, analysis: Analysis, batch: int) -> Change:
    step, stage = analysis.step, analysis.stage
    if step.library.batch_argument or step.library.runner == "Lightning":
        return libraries.smaller_batch(analysis, batch)
    passes = -(-analysis.batch // batch)
    title, cost = f"Use batches of {batch:,}", f"{passes:,} smaller runs for each one now"
    edits: tuple[Edit, ...] = ()
    burden = 1
    if step.mode == "generation":
        title = f"Generate {batch:,} of the sequences at a time"
        code = (
            f"groups = [prompts[i : i + {batch}] for i in range(0, len(prompts), {batch})]  # generate for each in turn"
        )
    elif source.framework == "onnx":
        code = (
            f"starts = range(0, {analysis.batch}, {batch})\n"
            f"parts = [{{name: x[i : i + {batch}] for name, x in feed.items()}} for i in starts]\n"
            "outputs = [session.run(None, part) for part in parts]"
        )
    elif step.origin.framework != "keras" or (stage and (step.mode == "inference" or not step.origin.editable)):
        name = "validation_batch_size" if stage and stage.kind == "validation" else "batch_size"
        code = f"{name} = {batch}" + (f"  # for the {stage.kind} at line {stage.place.line}" if stage else "")
        if step.mode == "training":
            cost, burden = f"{cost}; each update sees the smaller batch", 2
    elif step.mode == "inference":
        code = f"outputs = model.predict(x, batch_size={batch})"
    else:
        title += f", and add up the gradients of {passes:,}"
        if any(layer.type == "BatchNormalization" and layer.config["trainable"] for layer in step.layers):
            cost, burden = f"{cost}; batch normalization sees the smaller batch", 2
        edits = (AccumulateGradients(passes, step.trainer.compile_arguments),)
        code = f"{code_for(edits[0])}\n# Then: model.fit(..., batch_size={batch})"

    def apply(settings: Settings) -> Settings:
        dims = {
            name: size
            for name, size in settings.sizes.dims.items()
            if source.framework != "onnx" or "batch" not in name
        }
        return settings.having(batch=batch, dims=dims, edits=(*settings.changes.edits, *edits))

    return Change("batch", title, cost, burden, code, apply)
