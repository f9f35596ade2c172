"""The options that the models of each framework take."""

from collections.abc import Collection

from floodmark.analyzer.graph.step import Mode
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.backend import Backend
from floodmark.frontends.source import Offer

_OF_ANY_MODEL = "batch", "input_shapes", "gpus"
_OF_KERAS = "mode", "backend", "prompt", "new_tokens", "precision", "lora", "edits"
_KERAS_QUANTIZES = "int8", "int4", "float8"
_OF_TRAINING = "optimizer", "loss"


def keras_offer(subject: str, backend: Backend, settings: Settings, *more: str) -> Offer:
    """`more` are options beyond those of every Keras model."""
    trains = settings.mode in (None, "training") or settings.stage
    free = *_OF_ANY_MODEL, *_OF_KERAS, *_OF_TRAINING * bool(trains), *["place"] * backend.has_graph_mode, *more
    ways_out = dict.fromkeys(_OF_TRAINING, "That is for --mode training.") | {"dims": "Use --input-shape."}
    ways_out["quantize"] = f"Keras has {', '.join(_KERAS_QUANTIZES)}."
    return Offer(subject, free, {"runtime": backend.runtimes, "quantize": _KERAS_QUANTIZES}, ways_out | _on(backend))


def own_model_offer(backend: Backend, settings: Settings) -> Offer:
    """For a torch.nn.Module, whose step is ours to write, or a jitted function, which is the whole step."""
    changes = ("precision", *_OF_TRAINING * (settings.mode != "inference")) if backend.is_eager else ()
    limited = {"mode": ("training", "inference"), "backend": [backend.name], "runtime": list(backend.runtimes)}
    ways_out = {"": "Give a script that does it, or for a generation an ONNX export.", "dims": "Use --input-shape."}
    return Offer(f"A model of {backend.title}", (*_OF_ANY_MODEL, *changes, "args"), limited, ways_out | _on(backend))


def hand_step_offer(backend: Backend, mode: Mode, precision: str | None, read: Collection[str]) -> Offer:
    """`precision` is the policy of Keras's that the step has run under, and `read` what its libraries have taken."""
    free = "backend", "batch", "dims", "gpus", *read, *["place"] * backend.has_graph_mode
    limited: dict[str, Collection[object]] = {"runtime": backend.runtimes, "mode": [mode], "precision": [precision]}
    return Offer("A step that is written by hand", free, limited, {"": "Change it in the code."} | _on(backend))


def _on(backend: Backend) -> dict[str, str]:
    return {
        "runtime": f"On {backend.title} it runs under {' or '.join(backend.runtimes)}. Leave it out.",
        "place": f"That is for TensorFlow, not for {backend.title}. Leave it out.",
    }
