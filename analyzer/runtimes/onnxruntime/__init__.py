"""ONNX Runtime: its order, its reuse of buffers, its kernels' scratch and its arena.

Its optimiser has run by the time that there is a graph: see `passes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from floodmark.analyzer.graph.ops import Graph, Op
from floodmark.analyzer.graph.placement import transfer_bytes
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.graph.verify import apply_rule
from floodmark.analyzer.runtimes.onnxruntime import cuda
from floodmark.analyzer.runtimes.onnxruntime.control import plan_control_flow
from floodmark.analyzer.runtimes.onnxruntime.cuda_scratch import cuda_scratch
from floodmark.analyzer.runtimes.onnxruntime.demand import Demands
from floodmark.analyzer.runtimes.onnxruntime.order import runtime_order
from floodmark.analyzer.runtimes.onnxruntime.planner import plan_buffers, plan_for_any_order
from floodmark.analyzer.runtimes.onnxruntime.scratch import Blocks, cpu_scratch
from floodmark.analyzer.runtimes.onnxruntime.service import as_service
from floodmark.analyzer.runtimes.onnxruntime.session import session_for
from floodmark.analyzer.runtimes.onnxruntime.sessions import runs_in
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import in_order, simulate
from floodmark.analyzer.settings import Settings

_CACHE_ON_THE_CARD = "The cache stays on the card between runs, as it does with IO binding."


class OnnxRuntime:
    def __init__(self, step: Step, settings: Settings) -> None:
        self._step, self._session, self._card = step, session_for(settings), settings.card
        graph = copy(step.graph)
        for part in graph.nested()[bool(runs_in(graph)) :]:
            part.ops = runtime_order(part, self._session.file_order)
        plan_control_flow(graph)
        self._graph = graph = cuda.split(graph, fetch_outputs=True) if settings.card else graph
        apply_rule(self._add_scratch, graph.walk())
        for body in graph.nested()[1:]:
            plan_buffers(body, self._session.reuse)
        self._unplanned: Graph | None = None if settings.order == "runtime" else graph.copy()

    def planned(self) -> Graph:
        graph = (self._unplanned or self._graph).copy()
        plan_for_any_order(graph)
        return graph

    def spare_bytes(self) -> int:
        return 0

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        graph = in_order(self._unplanned.copy() if self._unplanned else self._graph, order)
        if order is not None and self._card:
            cuda.feed_first(graph)
        if not runs_in(graph):  # between runs, the caller frees each tensor at once
            plan_buffers(graph, self._session.reuse)
        execution = Execution(simulate(graph), {}, transfer_bytes(graph) if self._card else 0)
        if self._card:
            execution.assumptions.append("cuDNN's optional workspace for convolutions is not counted.")
            execution.assumptions += [_CACHE_ON_THE_CARD] * (self._step.mode == "generation")
            execution.assumptions += cuda.left_on_the_host(graph)
        demands = Demands(self._step, self._session, graph, execution, self._scratch)
        for device, (reserve, uncertainty) in cuda.overheads(self._card).items():
            peak = execution.timeline.peak(device)
            needed = max(demands.on_card(self._card), peak) if self._card and device.is_gpu else demands.on_host()
            execution.demands[device] = Demand(peak, peak, needed, reserve, uncertainty)
        return as_service(execution, self._session, demands.shared_bytes)

    def _scratch(self, op: Op) -> Blocks:
        return cuda_scratch(op, self._card) if self._card and op.plan.device.is_gpu else cpu_scratch(op)

    def _add_scratch(self, op: Op) -> None:
        op.plan.scratch += sum(self._scratch(op))
