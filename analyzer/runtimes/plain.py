"""Plain liveness: an op allocates its outputs, runs, and frees what nothing later reads."""

from collections.abc import Sequence

from floodmark.analyzer.graph.placement import Kernel, place_ops, transfer_bytes
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.cards import context_bytes
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.execution import Demand, Execution, OpByOp
from floodmark.analyzer.schedule.scheduler import in_order, simulate
from floodmark.analyzer.settings import Settings

_ANYWHERE = Kernel()


class Plain(OpByOp):
    def __init__(self, step: Step, settings: Settings) -> None:
        self._card, default = settings.card, settings.compute_device
        self._graph = graph = step.graph
        asked = {op.requested for op in graph.walk()} | {tensor.device for tensor in graph.inputs}
        self._devices = sorted({HOST, default, *filter(None, asked)})
        if self._devices != [HOST]:
            self._graph = graph = graph.copy()
            for tensor in graph.inputs:
                tensor.device = tensor.device or default
            place_ops(graph, default, lambda op: _ANYWHERE)

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        timeline, demands = simulate(in_order(self._graph, order)), {}
        for device in self._devices:
            peak = timeline.peak(device)
            demands[device] = Demand(peak, peak, peak, context_bytes(self._card) if self._card and device.is_gpu else 0)
        assumption = "The graph names no runtime: no fusion, allocator, kernel's own scratch or process is counted."
        return Execution(timeline, demands, transfer_bytes(self._graph), [assumption])
