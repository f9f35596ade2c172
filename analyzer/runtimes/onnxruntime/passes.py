"""What ONNX Runtime does to a model as it makes a session."""

from collections.abc import Hashable

from floodmark.analyzer.graph.step import RuntimeName, Step
from floodmark.analyzer.onnx_ir.net import Model
from floodmark.analyzer.onnx_ir.passes import Inference
from floodmark.analyzer.runtimes.onnxruntime.loading import Ledger
from floodmark.analyzer.runtimes.onnxruntime.optimizer import optimize
from floodmark.analyzer.runtimes.onnxruntime.optimizer.precision import conversion_for
from floodmark.analyzer.runtimes.onnxruntime.session import VERSION, session_for
from floodmark.analyzer.settings import Settings


class SessionPasses:
    runtime: RuntimeName = "onnxruntime"
    version = VERSION

    def __init__(self, settings: Settings) -> None:
        self._session, self._conversion = session_for(settings), conversion_for(settings.changes.precision)

    @property
    def key(self) -> Hashable:
        session = self._session
        return self.runtime, session.level, session.on_gpu, session.node_order, session.external_data, self._conversion

    def rewrite(self, model: Model, inference: Inference) -> None:
        if self._session.node_order:
            nodes = sorted(model.net.nodes, key=lambda node: node.index)
            for index, position in enumerate(self._session.node_order):
                nodes[position].index = index
            model.net.sort()
        if self._conversion:
            self._conversion.apply(model, inference)
            kept = {"", *model.net.free_names(), *model.attribute_weights}
            model.constants = {name: fact for name, fact in model.constants.items() if name in kept}
        if self._session.external_data or (self._conversion and model.external):
            model.external = set(model.constants)
        ledger = Ledger(model)
        optimize(model, inference, self._session.level, self._session.on_gpu)
        model.loading = ledger.close(self._session.on_gpu)

    def complete(self, step: Step) -> None:
        step.assumptions += [self._conversion.assumption] if self._conversion else []
