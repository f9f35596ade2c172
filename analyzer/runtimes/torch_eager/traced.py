"""A step that was traced in PyTorch: ops run as written, and a tensor goes when its last reference does."""

from collections.abc import Sequence
from dataclasses import replace

from floodmark.analyzer.graph.ops import RELEASE, Graph, Op
from floodmark.analyzer.graph.placement import Kernel, place, transfer_bytes
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.graph.verify import apply_rule
from floodmark.analyzer.hardware.cards import context_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Card
from floodmark.analyzer.memory.host import CUDA_LIBRARIES
from floodmark.analyzer.runtimes.torch_eager import kernels
from floodmark.analyzer.runtimes.torch_eager.allocator import needed_bytes
from floodmark.analyzer.schedule.execution import Demand, Execution, OpByOp
from floodmark.analyzer.schedule.scheduler import in_order, simulate
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import KIB, MIB

_UNCERTAINTY = 0.1
_ANYWHERE = Kernel()


class TracedTorch(OpByOp):
    def __init__(self, step: Step, settings: Settings) -> None:
        self._card, self._draws_weights = settings.card, step.origin.framework == "keras"
        self._process = step.host.process_bytes + CUDA_LIBRARIES * bool(settings.card)
        graph = step.graph.copy()
        if (settings.spread.gpus or 1) > 1:
            _add_buckets(graph)
        if settings.card:
            graph = place(graph, GPU, lambda op: _ANYWHERE)
        self._graph = _with_holds(graph)
        apply_rule(_plan, self._graph.ops)

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        timeline, card = simulate(in_order(self._graph, order)), self._card
        host = timeline.peak(HOST)
        demands, notes = {HOST: Demand(host, host, host, self._process, _UNCERTAINTY * (card is None))}, []
        if card:
            peak, context = timeline.peak(GPU), context_bytes(card)
            needed = needed_bytes(timeline, card.memory_bytes - context, self._workspaces(card), self._draws_weights)
            demands[GPU] = Demand(peak, peak, needed, context, _UNCERTAINTY)
            notes.append(
                "PyTorch's kernels and allocator on a card follow its source, and were not measured. cuDNN's optional "
                "workspace is not counted."
            )
        return Execution(timeline, demands, transfer_bytes(self._graph), notes)

    def _workspaces(self, card: Card) -> list[int]:
        """cuBLAS has one for each thread, and the backward pass has its own thread (CublasHandlePool.cpp)."""
        threads = {op.phase == "backward" for op in self._graph.ops if op.type in kernels.PRODUCTS}
        return [32 * MIB if card.compute_capability >= (9, 0) else 8320 * KIB] * len(threads)


def _plan(op: Op) -> None:
    op.plan.scratch += kernels.gpu_scratch(op) if op.plan.device.is_gpu else kernels.cpu_scratch(op)


def _with_holds(graph: Graph) -> Graph:
    """What the program lets go of is held to the end of the op before, which may overwrite it if it reads it."""
    ops: list[Op] = []
    for op in graph.ops:
        if op.type != RELEASE:
            ops.append(op)
        elif ops:
            last = ops[-1]
            last.plan.holds += tuple(x for x in op.inputs if x not in last.inputs)
            kernels.work_in_place(last)
    return Graph(ops, graph.inputs, graph.outputs)


def _add_buckets(graph: Graph) -> None:
    """DistributedDataParallel sums the gradients in buckets, which are a second copy of them."""
    changed = {op.inputs[x] for op in graph.ops if op.phase == "update" for x in op.plan.views.values()}
    trained = [x for x in graph.inputs if x.category == "weights" and x in changed]
    graph.inputs += [
        replace(x, name=f"{x.name} (bucket for the sum over cards)", category="gradients") for x in trained
    ]
