"""Chooses the runtime of a step. This is the only place that does."""

from dataclasses import replace

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Backend, RuntimeName, Settings
from floodmark.analyzer.step import Framework, Step

_ONLY_RUNTIME: dict[Backend | None, RuntimeName] = {"jax": "xla", "torch": "torch_eager"}


def choose_runtime(framework: Framework, settings: Settings, compilable: bool = True) -> RuntimeName:
    """The one asked for, or the framework's own choice. `compilable` tells whether the framework would use XLA."""
    asked = settings.runtime
    if framework == "onnx":
        if asked not in (None, "onnxruntime"):
            raise FloodmarkError(f"An ONNX model runs under onnxruntime, not {asked}. Leave out --runtime.")
        return "torch_eager" if settings.mode == "training" else "onnxruntime"
    if asked == "onnxruntime":
        raise FloodmarkError("ONNX Runtime runs ONNX files. Export the model first, or use --runtime tensorflow.")
    if settings.backend in _ONLY_RUNTIME:
        only = _ONLY_RUNTIME[settings.backend]
        if asked not in (None, only) or settings.place:
            flag = "--place" if settings.place else f"--runtime {asked}"
            raise FloodmarkError(f"{flag} is for TensorFlow, not for the {settings.backend} backend. Leave it out.")
        return only
    return asked or ("xla" if settings.card and compilable else "tensorflow")


def runtime_for_graph(step: Step, settings: Settings, uses_host: bool) -> RuntimeName:
    """For a graph that was handed back. `uses_host` tells that an op is asked to run on the host beside a GPU."""
    named, asked = step.runtime, settings.runtime
    if step.backend in _ONLY_RUNTIME:
        return choose_runtime("keras", replace(settings, backend=step.backend, place=()))
    if asked is None:
        return "tensorflow" if named == "xla" and (uses_host or not settings.card) else named
    if asked == named or (asked, named) == ("onnxruntime", "torch_eager"):
        return named
    if named != "plain" and {asked, named} != {"tensorflow", "xla"}:
        raise FloodmarkError(f"This graph has the ops of {named}, which {asked} cannot run. Leave out --runtime.")
    return asked
