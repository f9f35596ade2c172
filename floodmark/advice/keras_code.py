"""The code that Keras advice prints. Each piece rebinds a compiled `model`. A name from a model is always a literal."""

from collections.abc import Sequence

from floodmark.analyzer.graph.step import BackendName
from floodmark.analyzer.settings import Edit
from floodmark.frontends.keras import edits
from floodmark.frontends.keras.recipes import for_backend, source_of
from floodmark.frontends.tracing.generation import PrefillInChunks

MIXED_PRECISION = """\
# Before the model is built:
import keras

keras.mixed_precision.set_global_policy({policy!r})"""

HALF_WEIGHTS = """\
# Before the model is built:
import keras

keras.config.set_dtype_policy({policy!r})"""

ON_CPU = """\
{source}

# In the model's source, wrap the layers {names!r}, as in OnCpu(keras.layers.Dense(...)).
# Then: model.compile(beside_weights(optimizer), ..., jit_compile=False)"""

WINDOWS = """\
# Then feed each batch as {count} windows of {window} steps, in order and with shuffle=False,
# and call reset_state() on the layers {names!r} before the next batch."""

_ACCUMULATE = """\
optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
optimizer = type(optimizer).from_config({{**optimizer.get_config(), "gradient_accumulation_steps": {steps}}})"""


def code_for(edit: Edit, backend: BackendName | None = None) -> str:
    match edit:
        case edits.UseOptimizer(name, arguments):
            return _lines("import keras\n", _compile(arguments, optimizer=f"keras.optimizers.{name}()"))
        case edits.AccumulateGradients(steps, arguments):
            return _lines(_ACCUMULATE.format(steps=steps), _compile(arguments, optimizer="optimizer"))
        case edits.TurnXlaOff(arguments):
            return _compile(arguments, jit_compile="False") or "model.jit_compile = False"
        case edits.UseSparseLoss(None, arguments):
            loss = 'keras.losses.SparseCategoricalCrossentropy(getattr(model.loss, "from_logits", False))'
            return _lines("import keras\n", _compile(arguments, loss=loss))
        case edits.UseSparseLoss(softmax_layer, arguments):
            linear = f"model.get_layer({softmax_layer!r}).activation = keras.activations.linear"
            loss = "keras.losses.SparseCategoricalCrossentropy(from_logits=True)"
            return _lines("import keras\n", linear, _compile(arguments, loss=loss))
        case edits.Unwrap(names, arguments):
            return _rebuild("unwrap", [repr(list(names))], arguments)
        case edits.Pool(names, axes, arguments):
            return _rebuild("pool", [repr(list(names)), f"keras.layers.GlobalAveragePooling{axes}D"], arguments)
        case edits.Reconfigure(names, wanted, batch_shape, arguments):
            shape = [f"batch_shape={batch_shape!r}"] if batch_shape else []
            return _rebuild("reconfigure", [repr(list(names)), repr(dict(wanted)), *shape], arguments)
        case edits.Recompute(stretches, arguments):
            wrapper = source_of(for_backend("recomputed", backend))
            rest = _rebuild("recompute", [repr(list(stretches)), "Recomputed"], arguments)
            return f"{wrapper}\n{rest.removeprefix('import keras')}"
        case PrefillInChunks(tokens):
            return _rebuild("prefill_in_chunks", [f"tokens={tokens}"], None)
        case edits.ChunkHead(name, chunks):
            return _rebuild("chunk_head", [repr(name), f"chunks={chunks}"], None, for_backend("chunk_head", backend))
    raise TypeError(f"{edit!r} is no change to a Keras model")


def adapting(rank: int | None, quantize: str | None, arguments: edits.CompileArguments) -> str:
    quantizing = f"model.quantize({quantize!r})" if quantize else ""
    return _lines(quantizing, f"model.backbone.enable_lora(rank={rank})" if rank else "", _compile(arguments))


def _rebuild(recipe: str, operands: Sequence[str], arguments: edits.CompileArguments, module: str = "") -> str:
    source, call = source_of(module or recipe), f"{recipe}(model, {', '.join(operands)})"
    if arguments is None:
        return _lines(f"{source}\n\n", f"model = {call}")
    return _lines(f"{source}\n\n", f"old, model = model, {call}", _compile(arguments, "old"), "del old")


def _compile(arguments: edits.CompileArguments, like: str = "model", **changed: str) -> str:
    """A call of compile with the arguments of the model named `like`, but for those given."""
    if arguments is None:
        return ""
    written = {
        "optimizer": f"type({like}.optimizer).from_config({like}.optimizer.get_config())",
        "loss": f"{like}.loss",
        "jit_compile": f"{like}.jit_compile",
        **{
            name: f"{like}._compile_config.config[{name!r}]" if x == edits.AS_BEFORE else repr(x)
            for name, x in arguments.items()
        },
        **changed,
    }
    return "model.compile(\n" + "".join(f"    {name}={value},\n" for name, value in written.items()) + ")"


def _lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))
