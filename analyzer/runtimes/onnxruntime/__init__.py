"""ONNX Runtime: its order, its reuse of buffers, its kernels' scratch and its arena.

Its optimiser has run by the time that there is a graph: see `passes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from floodmark.analyzer.cards import context_bytes
from floodmark.analyzer.devices import HOST, Device
from floodmark.analyzer.graph import Graph, Op
from floodmark.analyzer.placement import transfer_bytes
from floodmark.analyzer.runtime import Demand, Execution
from floodmark.analyzer.runtimes.onnxruntime import cuda
from floodmark.analyzer.runtimes.onnxruntime.arena import arena_reserve, loading_copies
from floodmark.analyzer.runtimes.onnxruntime.control import plan_control_flow
from floodmark.analyzer.runtimes.onnxruntime.cuda_scratch import cuda_scratch
from floodmark.analyzer.runtimes.onnxruntime.order import runtime_order
from floodmark.analyzer.runtimes.onnxruntime.planner import plan_buffers, plan_for_any_order
from floodmark.analyzer.runtimes.onnxruntime.scratch import Blocks, cpu_scratch
from floodmark.analyzer.runtimes.onnxruntime.session import session_for
from floodmark.analyzer.scheduler import in_order, simulate
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Step
from floodmark.analyzer.units import format_bytes
from floodmark.analyzer.verify import apply_rule


class OnnxRuntime:
    def __init__(self, step: Step, settings: Settings) -> None:
        self._session, self._card = session_for(settings), settings.card
        graph = copy(step.graph)
        for part in graph.nested():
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
        plan_buffers(graph, self._session.reuse)
        execution = Execution(simulate(graph), {}, transfer_bytes(graph) if self._card else 0)
        if self._card:
            execution.assumptions.append("cuDNN's optional workspace for convolutions is not counted.")
            execution.assumptions += cuda.left_on_the_host(graph)
        for device, (reserve, uncertainty) in cuda.overheads(self._card).items():
            peak, needed = execution.timeline.peak(device), self._needed(execution, graph, device)
            execution.demands[device] = Demand(peak, peak, max(needed, peak), reserve, uncertainty)
        return execution

    def _needed(self, execution: Execution, graph: Graph, device: Device) -> int:
        """The weights and inputs, plus what running or loading adds, whichever is more. Notes why."""
        timeline, session = execution.timeline, self._session
        resident = sum([tensor.nbytes for tensor in graph.inputs if (tensor.device or HOST) == device])
        running = live = timeline.peak(device) - resident
        computes = session.on_gpu == device.is_gpu
        if session.arena or device.is_gpu:
            room = self._card.memory_bytes - context_bytes(self._card) if self._card and device.is_gpu else None
            reserve = arena_reserve(timeline, device, session.pattern, self._scratch, room)
            running = reserve.later
            if computes:
                served = f"{format_bytes(live)} of activations" + " and the weights" * device.is_gpu
                execution.assumptions.append(
                    f"To serve {served}, ONNX Runtime's arena reserves "
                    f"{format_bytes(reserve.first_run)} in the first run and {format_bytes(running)} from the second "
                    "on."
                )
        if device.is_gpu:
            return running
        loading = sum([x.nbytes for x in graph.inputs if x.device and x.device.is_gpu]) or loading_copies(graph)
        if loading > running and computes:
            execution.assumptions.append(
                f"Loading needs more than running: {format_bytes(loading)} of weights exist twice while they are "
                "repacked."
            )
        return resident + max(running, loading)

    def _scratch(self, op: Op) -> Blocks:
        return cuda_scratch(op, self._card) if self._card and op.plan.device.is_gpu else cpu_scratch(op)

    def _add_scratch(self, op: Op) -> None:
        op.plan.scratch += sum(self._scratch(op))
