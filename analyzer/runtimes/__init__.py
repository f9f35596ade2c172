"""The runtimes by name. Each is imported when it is first used."""

from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.runtime import Runtime
from floodmark.analyzer.runtime_choice import choose_runtime
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Step


def runtime_for(step: Step, settings: Settings) -> Runtime:
    match step.runtime:
        case "tensorflow":
            from floodmark.analyzer.runtimes.tensorflow import TensorFlow

            return TensorFlow(step, settings)
        case "tensorflow_eager":
            from floodmark.analyzer.runtimes.tensorflow.eager import TensorFlowEager

            return TensorFlowEager(step, settings)
        case "xla" if step.backend == "jax":
            from floodmark.analyzer.runtimes.xla.jax import Jax

            return Jax(step, settings)
        case "xla":
            from floodmark.analyzer.runtimes.xla import Xla

            return Xla(step, settings)
        case "onnxruntime":
            from floodmark.analyzer.runtimes.onnxruntime import OnnxRuntime

            return OnnxRuntime(step, settings)
        case "torch_eager" if step.backend == "torch":
            from floodmark.analyzer.runtimes.torch_eager.traced import TracedTorch

            return TracedTorch(step, settings)
        case "torch_eager":
            from floodmark.analyzer.runtimes.torch_eager import TorchEager

            return TorchEager(step, settings)
        case "plain":
            from floodmark.analyzer.runtimes.plain import Plain

            return Plain(step, settings)


def onnx_passes(settings: Settings) -> Passes:
    """What the chosen runtime does to an ONNX model before it runs it."""
    if choose_runtime("onnx", settings) == "torch_eager":
        from floodmark.analyzer.runtimes.torch_eager.passes import TrainingPasses

        return TrainingPasses(settings)
    from floodmark.analyzer.runtimes.onnxruntime.passes import SessionPasses

    return SessionPasses(settings)
