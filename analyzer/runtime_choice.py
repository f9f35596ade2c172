"""Chooses the runtime of a step. This is the only place that does."""

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import RuntimeName, Settings
from floodmark.analyzer.step import Framework


def choose_runtime(framework: Framework, settings: Settings, compilable: bool = True) -> RuntimeName:
    """The one asked for, or the framework's own choice. `compilable` tells whether the framework would use XLA."""
    asked = settings.runtime
    if framework == "onnx":
        if asked not in (None, "onnxruntime"):
            raise FloodmarkError(f"An ONNX model runs under onnxruntime, not {asked}. Leave out --runtime.")
        return "torch_eager" if settings.mode == "training" else "onnxruntime"
    if asked == "onnxruntime":
        raise FloodmarkError("ONNX Runtime runs ONNX files. Export the model first, or use --runtime tensorflow.")
    return asked or ("xla" if settings.card and compilable else "tensorflow")


def runtime_for_graph(named: RuntimeName, asked: RuntimeName | None, has_card: bool, uses_host: bool) -> RuntimeName:
    """For a graph that was handed back. `uses_host` tells that an op is asked to run on the host beside a GPU."""
    if asked is None:
        return "tensorflow" if named == "xla" and (uses_host or not has_card) else named
    if asked == named or (asked, named) == ("onnxruntime", "torch_eager"):
        return named
    if named != "plain" and {asked, named} != {"tensorflow", "xla"}:
        raise FloodmarkError(f"This graph has the ops of {named}, which {asked} cannot run. Leave out --runtime.")
    return asked
