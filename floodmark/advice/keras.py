"""The changes that may apply to a Keras model, in the order in which their code can follow one another."""

import glob
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from floodmark.advice import hub
from floodmark.advice import keras_code as code
from floodmark.advice.change import Change, half_type, with_edit
from floodmark.advice.recomputation import REBUILDABLE, Recomputation
from floodmark.analysis import Analysis, run
from floodmark.analyzer.dataflow.write import write_step
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.settings import Edit, Settings
from floodmark.explain.claims import names
from floodmark.frontends.frameworks.backend import backend_of
from floodmark.frontends.keras import edits
from floodmark.frontends.keras.recipes import source_of
from floodmark.frontends.opening.graph import GraphSource

_SLOW_TO_TRACE = 5000  # ops
_CHANGES_THE_MODEL = "changes the model"
_SAME_WITHOUT_WRAPPER = ("Dense", "Activation", "ReLU", "LeakyReLU")
_RECURRENT = ("LSTM", "GRU", "SimpleRNN")
# Layers that treat each timestep alone, so that a sequence can be cut anywhere.
_PER_STEP = ("InputLayer", "Embedding", "Dense", "TimeDistributed", "Dropout", "Activation", "LayerNormalization")
_CUDNN_FORM = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "recurrent_dropout": 0.0,
    "use_bias": True,
    "unroll": False,
    "reset_after": True,
    "use_cudnn": "auto",
}
_LIGHTER: tuple[tuple[Literal["RMSprop", "SGD"], str, tuple[str, ...] | None], ...] = (
    ("RMSprop", "one slot for each weight", ("Adam", "AdamW", "Adamax", "Nadam", "Lamb", "Adadelta", "Ftrl")),
    ("SGD", "no slots", None),
)


def changes(analysis: Analysis, recomputation: Recomputation | None) -> Iterator[Change]:
    step = analysis.step
    if not step.origin.editable:
        return
    if step.mode != "generation":
        yield from _mixed_precision(analysis)
    if hub.is_task(step):
        yield from hub.changes(analysis)
    if step.layers[0].type in REBUILDABLE:
        yield from _unwrapping(step)
        yield from _pooling(step)
        yield from _cudnn_form(step)
        yield from _windows(step)
    if step.mode == "training":
        yield from _labels_and_logits(step) if _is_worth_a_trace(analysis, _of_the_scores(analysis)) else ()
        yield from recomputation.changes() if recomputation else ()
        yield from _lighter_optimizer(analysis)
    if step.runtime == "xla" and backend_of(step).has_graph_mode:
        edit = edits.TurnXlaOff(_arguments(step))
        change = Change(
            "xla_off", "Turn XLA off", "time: no fused kernels", 1, code.code_for(edit), _free_runtime(edit)
        )
        yield replace(change, may_help=partial(_may_gain_without_xla, analysis))
    if step.mode == "training":
        yield from _chunks(step)
    if analysis.settings.card and backend_of(step).has_graph_mode:
        yield from _on_cpu(analysis)


def _is_worth_a_trace(analysis: Analysis, most: int) -> bool:
    """Where a trace is slow, a change must be able to save a tenth of the peak, or to make the step fit."""
    device = analysis.device
    missing = analysis.required(device) - (analysis.capacity(device) or 0)
    is_quick = len(analysis.step.graph.ops) < _SLOW_TO_TRACE
    return is_quick or 10 * most >= analysis.peak or (analysis.fits_on(device) is False and most >= missing)


def _of_the_scores(analysis: Analysis) -> int:
    """The most that labels, probabilities and the gradients of both could take."""
    return 6 * analysis.step.layers[-1].output_bytes


def _may_gain_without_xla(analysis: Analysis) -> bool:
    """Runs the same ops on the plain executor. That lacks Grappler's savings, and the cuDNN that a loop could get."""
    step = analysis.step
    if len(step.graph.ops) < _SLOW_TO_TRACE or any(op.trips > 1 for op in step.graph.ops):
        return True
    plain = write_step(replace(step, runtime="tensorflow"))
    return run(GraphSource(plain), Settings(card=analysis.settings.card)).peak < 1.1 * analysis.peak


def _change(kind: str, title: str, cost: str, burden: int, edit: Edit, layers: list[Layer]) -> Change:
    return Change(kind, title, cost, burden, code.code_for(edit), with_edit(edit), tuple(x.name for x in layers))


def _free_runtime(edit: Edit) -> Callable[[Settings], Settings]:
    """For an edit that changes which runtime Keras picks."""
    return lambda settings: with_edit(edit)(replace(settings, runtime=None))


def _arguments(step: Step, **changed: object) -> edits.CompileArguments:
    return {**step.trainer.compile_arguments, **changed} if step.mode == "training" else None


def _own_names(layers: list[Layer]) -> tuple[str, ...]:
    return tuple(layer.name.rpartition("/")[2] for layer in layers)


def _listed(layers: list[Layer]) -> str:
    return names(layer.name for layer in layers)


def _mixed_precision(analysis: Analysis) -> Iterator[Change]:
    if all(layer.config.get("dtype") in ("float32", "int32", None) for layer in analysis.step.layers):
        card = analysis.settings.card
        policy = f"mixed_{half_type(card)}"
        cost = "less precise activations" + ("" if card else "; slower on most CPUs")
        text = code.MIXED_PRECISION.format(policy=policy)
        yield Change("precision", f"Use {policy}", cost, 2, text, lambda settings: settings.having(precision=policy))


def _unwrapping(step: Step) -> Iterator[Change]:
    wrappers = [x for x in step.layers if x.wraps in _SAME_WITHOUT_WRAPPER]
    if wrappers:
        edit = edits.Unwrap(_own_names(wrappers), _arguments(step))
        title = f"Drop the TimeDistributed wrapper of {_listed(wrappers)}"
        yield _change("unwrap", title, "none: it computes the same thing", 0, edit, wrappers)


def _pooling(step: Step) -> Iterator[Change]:
    layers = {layer.name: layer for layer in step.layers}
    for flatten in step.layers:
        if flatten.step_type == "Flatten" and flatten.fed_by and (shape := layers[flatten.fed_by[0]].output_shape):
            axes = len(shape) - (3 if flatten.wraps else 2)
            if 1 <= axes <= 3:
                edit = edits.Pool(_own_names([flatten]), axes, _arguments(step))
                dense = [layer for layer in step.layers if flatten.name in layer.fed_by]
                title = f"Use global average pooling in place of Flatten ({flatten.name})"
                yield _change("pooling", title, _CHANGES_THE_MODEL, 3, edit, [flatten, *dense])


def _cudnn_form(step: Step) -> Iterator[Change]:
    if hindered := [layer for layer in step.layers if layer.config.get("without_cudnn")]:
        edit = edits.Reconfigure(_own_names(hindered), _CUDNN_FORM, None, _arguments(step, jit_compile="auto"))
        title = f"Give {_listed(hindered)} the form that cuDNN runs, without {hindered[0].config['without_cudnn']}"
        layers = tuple(layer.name for layer in hindered)
        cost = f"{_CHANGES_THE_MODEL}, and is faster"
        yield Change("cudnn", title, cost, 3, code.code_for(edit), _free_runtime(edit), layers)


def _windows(step: Step) -> Iterator[Change]:
    layers = step.layers[1:]
    recurrent = [layer for layer in layers if layer.type in _RECURRENT]
    if not recurrent or len(step.input_shapes) != 1 or any(x.type not in _PER_STEP + _RECURRENT for x in layers):
        return
    if not all(x.config.get("return_sequences") and not x.config.get("go_backwards") for x in recurrent):
        return
    (batch, steps, *features), *_ = step.input_shapes.values()
    for window in dict.fromkeys(_divisor_near(steps, steps // parts) for parts in (4, 16, 64)):
        if 16 <= window < steps:
            shape, stateful = (batch, window, *features), _own_names(recurrent)
            edit = edits.Reconfigure(stateful, {"stateful": True}, shape, _arguments(step))
            note = code.WINDOWS.format(count=steps // window, window=window, names=list(stateful))
            text = f"{code.code_for(edit)}\n{note}"

            def apply(settings: Settings, edit: Edit = edit, window: int = window) -> Settings:
                return with_edit(edit)(settings.having(input_shapes={"": (window, *features)}))

            title = f"Cut the sequence into stateful windows of {window:,} steps"
            cost = "gradients stop at each window's edge" if step.mode == "training" else "a call for each window"
            changed = tuple(layer.name for layer in recurrent)
            yield Change("windows", title, cost, 2, text, apply, changed, slowdown=steps / window)


def _divisor_near(number: int, wanted: int) -> int:
    """The largest divisor that is no larger than `wanted`."""
    return next((divisor for divisor in range(min(wanted, 100_000), 0, -1) if number % divisor == 0), 1)


def _head(step: Step) -> Layer | None:
    """The last layer, where it is the only output."""
    read = {name for layer in step.layers for name in layer.fed_by}
    last = [layer for layer in step.layers[1:] if layer.fed_by and layer.name not in read]
    return (
        last[-1]
        if last and step.trainer.loss and "," not in step.trainer.loss and last[-1] is step.layers[-1]
        else None
    )


def _labels_and_logits(step: Step) -> Iterator[Change]:
    head, loss = _head(step), (step.trainer.loss or "").lower().replace("_", "")
    if head is None or not loss.endswith("categoricalcrossentropy"):
        return
    one_hot, softmax = not loss.startswith("sparse"), head.type == "Dense" and head.config["activation"] == "softmax"
    titles = ["sparse labels"] * one_hot + ["logits in place of probabilities"] * softmax
    if not titles:
        return
    # A metric that is an object is made for the labels and the scores as they were.
    given = step.trainer.compile_arguments
    arguments = {name: x for name, x in given.items() if x != edits.AS_BEFORE or name == "loss_weights"}
    if one_hot and isinstance(metrics := arguments.get("metrics"), list):
        arguments["metrics"] = [f"sparse_{name}" if "categorical" in name else name for name in metrics]
    edit = edits.UseSparseLoss(head.name if softmax else None, arguments)
    cost = "predictions need a softmax of their own" if softmax else "none"
    if len(arguments) < len(given):
        cost = "; ".join([*[cost] * softmax, "give the metrics again, in forms that suit the change"])
    note = "\n# Then pass class numbers as labels: y.argmax(-1), or no to_categorical." if one_hot else ""
    title = f"Use {' and '.join(titles)}"
    yield Change("labels", title, cost, 0, code.code_for(edit) + note, with_edit(edit), (head.name,))


def _lighter_optimizer(analysis: Analysis) -> Iterator[Change]:
    step = analysis.step
    state = sum(x.nbytes for x in step.graph.inputs if x.category == "optimizer_state")
    for name, slots, heavier in _LIGHTER:
        is_lighter = step.trainer.optimizer and (heavier is None or step.trainer.optimizer in heavier)
        if is_lighter and _is_worth_a_trace(analysis, state // 2 if heavier else state):
            edit = edits.UseOptimizer(name, _arguments(step))
            cost = "trains differently: tune the learning rate again"
            yield _change("optimizer", f"Use {name}, which keeps {slots}", cost, 2, edit, [])


def _chunks(step: Step) -> Iterator[Change]:
    head = _head(step)
    masked = any(layer.config.get("mask_zero") or layer.type == "Masking" for layer in step.layers)
    if head and head.type == "Dense" and head.output_shape and len(head.output_shape) == 3 and not masked:
        chunks = _divisor_near(head.output_shape[1], 16)
        if chunks > 1:
            edit = edits.ChunkHead(head.name, chunks)
            cost = "a custom training step, which leaves out metrics and regularizers"
            title, text = (
                f"Compute {head.name} and the loss in {chunks} chunks",
                code.code_for(edit, step.origin.backend),
            )
            yield Change("chunks", title, cost, 1, text, with_edit(edit), (head.name,))


def _on_cpu(analysis: Analysis) -> Iterator[Change]:
    """The layers with the most weights, one more each time."""
    weights: Counter[str] = Counter()
    for life in analysis.execution.timeline.live_at(0, analysis.device):
        if life.category in ("weights", "optimizer_state"):
            weights[life.layer] += life.nbytes
    heavy = [name for name, size in weights.most_common(3) if 20 * size >= analysis.peak]
    for count in range(1, len(heavy) + 1):
        moved = tuple(heavy[:count])

        def apply(settings: Settings, moved: tuple[str, ...] = moved) -> Settings:
            return settings.having(
                runtime=None, place=(*settings.spread.place, *((glob.escape(x), HOST) for x in moved))
            )

        text = code.ON_CPU.format(source=source_of("on_cpu"), names=list(moved))
        cost = "time: those layers run on the CPU, and XLA is off"
        yield Change("place", f"Keep {names(moved)} on the CPU", cost, 1, text, apply, moved)
