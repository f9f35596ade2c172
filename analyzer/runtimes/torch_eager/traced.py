"""A step that was traced in PyTorch: ops run as written, and a tensor goes when its last reference does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import RELEASE, Graph, Op
from floodmark.analyzer.graph.placement import COPY_TO_GPU, COPY_TO_HOST, Kernel, place, transfer_bytes
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.graph.verify import apply_rule
from floodmark.analyzer.hardware.cards import cuda_total_bytes, free_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Card
from floodmark.analyzer.memory.caching import Options
from floodmark.analyzer.memory.host import CUDA_LIBRARIES
from floodmark.analyzer.memory.requests import fingerprint, most_alive, need_of, requests_of
from floodmark.analyzer.runtimes.torch_eager import kernels
from floodmark.analyzer.schedule.execution import Demand, Execution, OpByOp
from floodmark.analyzer.schedule.scheduler import in_order, simulate
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import MIB, format_bytes

_UNCERTAINTY, _GPU_UNCERTAINTY = 0.1, 0.05
_UNCOLLECTED = 2  # of the largest tensors, at most: docs/accuracy.md
_NCCL = 688 * MIB  # of a communicator among four A100s, as github.com/NVIDIA/nccl/issues/964 measured it


class TracedTorch(OpByOp):
    def __init__(self, step: Step, settings: Settings) -> None:
        self._card, self._use, self._draws_weights = settings.card, step.cards, step.origin.framework == "keras"
        self._process = step.host.process_bytes + CUDA_LIBRARIES * bool(settings.card)
        self._leaves_cycles = step.mode == "generation" and step.origin.framework == "keras"
        requests, graph = step.cards.requests, step.graph.copy()
        is_as_run = requests and list(requests.fingerprint) == fingerprint(graph) and not settings.spread.place
        self._requests = requests if is_as_run else None
        self._buckets = _add_buckets(graph) if (settings.spread.gpus or 1) > step.cards.gpus else 0
        self._nccl = _NCCL * ((settings.spread.gpus or 1) > 1)
        _share_out_updates(graph)
        graph = _with_holds(graph)
        self._graph = _placed(graph) if settings.card else graph
        apply_rule(_plan, self._graph.ops)

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        timeline, card = simulate(in_order(self._graph, order)), self._card
        host = timeline.peak(HOST)
        demands = {HOST: Demand(host, host, host, self._process, _UNCERTAINTY * (card is None))}
        execution = Execution(timeline, demands, transfer_bytes(self._graph))
        if card:
            options = Options.parse(self._use.allocator_settings)
            demands[GPU] = self._on_card(timeline, card, options, is_reordered=order is not None)
            execution.assumptions += self._assumptions(options, demands[GPU].high)
            for setting in options.unmodelled:
                problem = f"The allocator's setting {setting} is not modelled. Leave it out to get a verdict."
                execution.gaps.append(Gap("unmodelled", problem, device=GPU.name))
        if self._leaves_cycles:
            _allow_for_cycles(execution)
        return execution

    def _on_card(self, timeline: Timeline, card: Card, options: Options, is_reordered: bool) -> Demand:
        peak, share = timeline.peak(GPU), self._use.pool_share or options.share or 1
        room = min(free_bytes(card) - self._nccl, int(cuda_total_bytes(card) * share))
        if self._requests and not is_reordered:
            # The run asked for neither the buckets nor what its skipped rounds leave.
            piles = sum(life.nbytes - life.size for life in timeline.live_at(timeline.peak_step(GPU), GPU))
            requests, more = self._requests, self._buckets + piles
        else:
            requests, more = requests_of(timeline, self._draws_weights), 0
        least, reserved = need_of(requests, options, room - more, peak - more)
        reserve = card.memory_bytes - room
        return Demand(peak, peak, least + more, reserve, _GPU_UNCERTAINTY, reserved=reserved + more)

    def _assumptions(self, options: Options, peak: int) -> Iterator[str]:
        if self._requests and (most := most_alive(self._requests)) > (1 + _GPU_UNCERTAINTY) * peak + MIB:
            yield f"Outside this step the program holds up to {format_bytes(most)} on the card, which must fit too."
        if any("workspace" in op.attrs for op in self._graph.ops):
            yield "cuDNN takes a workspace where there is room. That is estimated, and counts only in what is reserved."
        if share := self._use.pool_share or options.share:
            yield f"The program lets PyTorch take {share:.0%} of the card. The rest counts as its reserve."
        if self._nccl:
            yield f"NCCL's buffers count in the reserve, as {format_bytes(self._nccl)}. Their size varies."
        if self._use.allocator_settings:
            yield f"The allocator's settings are {self._use.allocator_settings}."


def _allow_for_cycles(execution: Execution) -> None:
    """While Keras generates, it leaves old tensors in reference cycles, until Python's collector next runs."""
    device = execution.compute_device
    made = (life.size for life in execution.timeline.lifetimes if life.op and life.device == device)
    demand, left = execution.demands[device], _UNCOLLECTED * max(made, default=0)
    execution.demands[device] = replace(demand, high=demand.high + left, allocator=demand.allocator + left)
    execution.assumptions.append(f"Python's collector frees some tensors late, which may take {format_bytes(left)}.")


def _share_out_updates(graph: Graph) -> None:
    """One call of an optimizer serves many weights, and each result is that of its own weight's layer."""
    layers = {x: x.layer for x in graph.inputs}
    for op in graph.ops:
        for slot, y in enumerate(op.outputs):
            if op.type.startswith("_foreach") and op.inputs[slot:]:
                y.layer = layers.get(op.inputs[slot], "")
            layers[y] = y.layer or op.layer


def _plan(op: Op) -> None:
    op.plan.scratch += op.attrs.get("temporaries", 0) if op.plan.device.is_gpu else kernels.cpu_scratch(op)


def _placed(graph: Graph) -> Graph:
    """The batch is sent before the step begins."""

    def kernel_of(op: Op) -> Kernel:
        return Kernel(frozenset(op.attrs.get("host_inputs", ())), frozenset([0] * (op.type == COPY_TO_HOST)))

    graph = place(graph, GPU, kernel_of)
    kept = set(graph.outputs)
    graph.ops.sort(
        key=lambda op: not (op.type == COPY_TO_GPU and op.outputs[0] in kept and op.inputs[0] in graph.inputs)
    )
    return graph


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


def _add_buckets(graph: Graph) -> int:
    """DistributedDataParallel sums the gradients in buckets, which are a second copy of them."""
    changed = {op.inputs[x] for op in graph.ops if op.phase == "update" for x in op.plan.views.values()}
    trained = [x for x in graph.inputs if x.category == "weights" and x in changed]
    graph.inputs += [
        replace(x, name=f"{x.name} (bucket for the sum over cards)", category="gradients") for x in trained
    ]
    return sum(x.nbytes for x in trained)
