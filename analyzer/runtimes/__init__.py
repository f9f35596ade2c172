"""The runtimes by name. Each is imported when it is first used."""

from collections.abc import Mapping
from pkgutil import resolve_name

from floodmark.analyzer.graph.step import RuntimeName, Step
from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.schedule.execution import Runtime
from floodmark.analyzer.settings import Settings

_CLASSES: Mapping[RuntimeName, str] = {
    "tensorflow": "tensorflow:TensorFlow",
    "tensorflow_eager": "tensorflow.eager:TensorFlowEager",
    "xla": "xla:Xla",
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "torch_eager": "torch_eager:TorchEager",
    "plain": "plain:Plain",
}


def runtime_for(step: Step, settings: Settings, own: Mapping[RuntimeName, str] = _CLASSES) -> Runtime:
    """`own` has the classes that the step's backend puts in place of the usual ones."""
    runtime: Runtime = resolve_name(f"{__name__}.{own.get(step.runtime) or _CLASSES[step.runtime]}")(step, settings)
    return runtime


def onnx_passes(settings: Settings) -> Passes:
    """What is done to an ONNX model before it runs: by PyTorch in training, and otherwise by ONNX Runtime."""
    name = "torch_eager.passes:TrainingPasses" if settings.mode == "training" else "onnxruntime.passes:SessionPasses"
    passes: Passes = resolve_name(f"{__name__}.{name}")(settings)
    return passes
