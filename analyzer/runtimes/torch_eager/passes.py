"""Makes an ONNX export the training step of the PyTorch network that it came from."""

from collections.abc import Hashable

from floodmark.analyzer.graph.step import RuntimeName, Step
from floodmark.analyzer.onnx_ir.net import Model
from floodmark.analyzer.onnx_ir.passes import Inference
from floodmark.analyzer.runtimes.onnxruntime.optimizer import recompose
from floodmark.analyzer.runtimes.onnxruntime.optimizer.precision import conversion_for
from floodmark.analyzer.runtimes.torch_eager.training import make_training_step
from floodmark.analyzer.settings import Settings


class TrainingPasses:
    runtime: RuntimeName = "torch_eager"
    version = "PyTorch's rules, on an ONNX export"

    def __init__(self, settings: Settings) -> None:
        self._settings, self._conversion = settings, conversion_for(settings.changes.precision)

    @property
    def key(self) -> Hashable:
        return self.runtime, self._conversion

    def rewrite(self, model: Model, inference: Inference) -> None:
        if self._conversion:
            self._conversion.apply(model, inference)
        recompose(model, inference)

    def complete(self, step: Step) -> None:
        step.assumptions += [self._conversion.assumption] if self._conversion else []
        make_training_step(step, self._settings)
