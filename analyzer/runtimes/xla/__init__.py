"""A step as XLA compiles it for a GPU. `compiler` has the passes in their order.

A rule that names a source file of XLA's follows that file. The others were written from the compiler's optimised HLO
and its buffer assignments.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Graph, Op
from floodmark.analyzer.graph.placement import COPY_TO_GPU, copy_op, is_fed, transfer_bytes, uses_host
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.cards import reserve_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.memory.allocator import Pool
from floodmark.analyzer.memory.creation import create_residents, with_creation_noted
from floodmark.analyzer.memory.host import process_bytes
from floodmark.analyzer.memory.pools import with_pool
from floodmark.analyzer.progress import announce
from floodmark.analyzer.runtimes.xla.compiler import RESULTS, Compiled
from floodmark.analyzer.runtimes.xla.heap import block_bytes
from floodmark.analyzer.runtimes.xla.loops import drop_dead_state
from floodmark.analyzer.runtimes.xla.lowering import Lowering
from floodmark.analyzer.runtimes.xla.recomputation import SHARE_OF_THE_CARD
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import MIB, format_bytes

_UNCERTAINTY = 0.1  # nine in ten of the cases in docs/accuracy.md are this close
_CONVOLUTIONS = ("conv2d", "conv3d", "depthwiseconv", "conv_general")


class Xla:
    _lowering: Lowering
    _compiled: Compiled

    def __init__(self, step: Step, settings: Settings) -> None:
        if settings.card is None:
            raise FloodmarkError(
                "XLA is modelled for GPUs only; its CPU compiler fuses and orders differently. "
                "Name a card, as in --device T4, or leave out --runtime xla."
            )
        if uses_host(step.graph):
            raise FloodmarkError("XLA compiles a step for one device. Use --place with --runtime tensorflow.")
        announce("Compiling as XLA does")
        self._card, self._use = settings.card, step.cards
        self._convolves = any(op.type.lower().startswith(_CONVOLUTIONS) for op in step.graph.walk())
        self._process = process_bytes(step, has_card=True)
        self._compile(step)
        self._recomputed = self._at_worst = 0
        self._too_much: int | None = None  # the pool that it would need even with recomputation
        self._recompute(step)

    def _recompute(self, step: Step) -> None:
        """The pass is greedy, and XLA counts other bytes than we do. So its outcome under a lower limit counts too."""
        limit, written = int(self._card.memory_bytes * SHARE_OF_THE_CARD), list(self._compiled.kernels)
        twice = self._compiled.recompute(int(limit * (1 - _UNCERTAINTY)))
        if self._compiled.kernels == written:
            return
        at_worst = _pool_to_trust(simulate(self._graph(None)), twice)
        self._compile(step)
        as_written = _pool_size(simulate(self._graph(None)))
        self._recomputed, self._at_worst = self._compiled.recompute(limit), at_worst
        if not self._recomputed:
            return
        tried = self.execute().demands[GPU]
        # Where the step would fit as it was written, XLA still runs the rewritten one.
        if min(as_written, tried.allocator) + tried.reserve > self._card.memory_bytes:
            self._compile(step)  # what fills the memory, and what would fit, is told of the step as it was written
            self._recomputed, self._at_worst, self._too_much = 0, 0, tried.allocator

    def _reserve(self) -> int:
        return reserve_bytes(self._card)

    def _compile(self, step: Step) -> None:
        self._lowering = Lowering(self._card.compute_capability)
        computation = self._lowering.lower(step.graph)
        drop_dead_state(computation)
        self._compiled = Compiled(computation, self._card.compute_capability)

    def planned(self) -> Graph:
        graph = self._compiled.for_any_order()
        graph.inputs += self._lowering.constants
        return graph

    def spare_bytes(self) -> int:
        return self._compiled.lendable_bytes()

    def _graph(self, order: Sequence[int] | None) -> Graph:
        graph = self._compiled.graph(order)
        graph.inputs += self._lowering.constants
        _feed_from_host(graph)
        return graph

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        timeline = simulate(graph := self._graph(order))
        gpu, host = timeline.peak(GPU), timeline.peak(HOST)
        pool = max(_pool_to_trust(timeline, self._recomputed), self._at_worst)
        on_card = Demand(gpu, gpu, pool, self._reserve(), _UNCERTAINTY)
        demands = {
            GPU: with_pool(on_card, self._card, self._use, lambda: _pool_size(timeline, growth=True)),
            HOST: Demand(host, host, host, self._process),
        }
        assumption = "cuDNN's workspaces are not counted: a convolution takes one only where the card has room for it."
        notes, gaps = [assumption] * self._convolves, _gaps(self._lowering.unknown)
        if self._too_much and pool > self._too_much:
            demands[GPU].avoidable = pool - self._too_much
            saved = format_bytes(pool - self._too_much)
            notes.append(f"Recomputation by XLA would save {saved}, which is too little. These figures are without it.")
        execution = Execution(timeline, demands, transfer_bytes(graph), notes, gaps, self._recomputed)
        return with_creation_noted(execution, self._card)


def _feed_from_host(graph: Graph) -> None:
    """The batch starts in RAM, and its copy on the GPU is held until the step returns."""
    copies = []
    for index, tensor in enumerate(graph.inputs):
        if is_fed(tensor):
            tensor.category = "inputs"
            graph.inputs[index] = source = replace(tensor, device=HOST)
            copies.append(copy_op(source, tensor, tensor.layer))
            graph.outputs.append(tensor)
    graph.ops[:0] = copies


def _pool_to_trust(timeline: Timeline, recomputed: int) -> int:
    """With a safety margin: the real pass is greedy too, and may miss some of what this one saves."""
    pool = _pool_size(timeline, at_worst=bool(recomputed))
    return pool + min(recomputed, int(pool * _UNCERTAINTY))


def _pool_size(timeline: Timeline, growth: bool = False, at_worst: bool = False) -> int:
    """Each argument and result is an allocation, and all the temporaries together are one more."""
    own = [life for life in timeline.lifetimes if life.device == GPU]
    lasting = [life for life in own if life.op is None or life.op.type in (RESULTS, COPY_TO_GPU)]
    buffers = {life.buffer for life in lasting}
    block = block_bytes([life for life in own if life.buffer not in buffers], at_worst)
    pool = Pool(growth)
    create_residents(timeline, GPU, pool)
    for life in lasting:
        pool.allocate(life.nbytes if life.op else 0)
    pool.allocate(max(block, timeline.peak(GPU) - sum(life.nbytes for life in lasting)))
    return pool.size


def _gaps(unknown: list[Op]) -> list[Gap]:
    types = sorted({op.type for op in unknown if any(x.nbytes >= MIB for x in (*op.inputs, *op.outputs))})
    reason = (
        f"How XLA compiles {', '.join(types)} is not modelled, so any temporaries of theirs are not counted. "
        "Measure these ops on a card, or write the model without them."
    )
    return [Gap("unmodelled", reason)] if types else []
