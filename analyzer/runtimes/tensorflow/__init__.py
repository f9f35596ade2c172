"""TensorFlow's plain executor, on a CPU or with a GPU."""

from collections.abc import Sequence
from functools import cached_property

from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.graph.placement import transfer_bytes
from floodmark.analyzer.graph.step import CardUse, Step
from floodmark.analyzer.hardware.cards import reserve_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Card, Device
from floodmark.analyzer.memory.allocator import Pool, replay
from floodmark.analyzer.memory.creation import create_residents, with_creation_noted
from floodmark.analyzer.memory.host import process_bytes
from floodmark.analyzer.memory.pools import with_pool
from floodmark.analyzer.runtimes.tensorflow.executor import Executor, Spread
from floodmark.analyzer.runtimes.tensorflow.planning import assumptions, plan
from floodmark.analyzer.runtimes.tensorflow.resident import resident_bytes
from floodmark.analyzer.runtimes.tensorflow.swapping import swapped
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import in_order
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.settings import Settings

_CPU_UNCERTAINTY = 0.1  # see docs/accuracy.md
_GPU_UNCERTAINTY = 0.1
# A safety margin, for the holes of an order that no sample had. See docs/accuracy.md.
_HEADROOM = 1.05


class TensorFlow:
    def __init__(self, step: Step, settings: Settings) -> None:
        self._card, self._process = settings.card, process_bytes(step, bool(settings.card))
        # A function receives its batch from the host as it does any other tensor, and lets go after the last reader.
        self._graph = plan(
            step.graph, settings.card, settings.spread.gpus or 1, holds_batch=step.origin.framework is None
        )
        self._executor, self._use = Executor(self._graph, settings.compute_device), step.cards

    @cached_property
    def _sampled(self) -> Spread:
        return self._executor.sample()

    def planned(self) -> Graph:
        for part, ops in self._sampled.typical.orders.items():
            part.ops = list(ops)
        return self._graph

    def spare_bytes(self) -> int:
        return 0

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        spread = self._sampled if order is None else self._executor.run(in_order(self.planned(), order))
        notes, needs = assumptions(self._graph, self._card), demands(spread, self._card, self._use, self._process)
        # Grappler's estimate knows of no sharing, so it finds memory short well before it is.
        if self._card and 2 * needs[GPU].allocator > self._card.memory_bytes - needs[GPU].reserve:
            needs[GPU].allocator = max(needs[GPU].allocator, *map(_pool_size, swapped(spread.typical)))
        execution = Execution(spread.typical, needs, transfer_bytes(self._graph), notes)
        return with_creation_noted(execution, self._card) if self._card else execution


def demands(spread: Spread, card: Card | None, use: CardUse, process: int) -> dict[Device, Demand]:
    if card is None:
        low, high = spread.least.peak(HOST), spread.most.peak(HOST)
        return {
            HOST: Demand(
                low, high, resident_bytes([spread.most, spread.typical, *spread.others]), process, _CPU_UNCERTAINTY
            )
        }
    timelines = least, _, most = spread.least, spread.typical, spread.most
    pool = int(_HEADROOM * max(map(_pool_size, timelines)))  # the holes differ with the order
    host = sorted(timeline.peak(HOST) for timeline in timelines)
    on_card = Demand(least.peak(GPU), most.peak(GPU), pool, reserve_bytes(card), _GPU_UNCERTAINTY)
    return {
        HOST: Demand(host[0], host[-1], host[-1], process),
        GPU: with_pool(on_card, card, use, lambda: _pool_size(spread.typical, growth=True)),
    }


def _pool_size(timeline: Timeline, growth: bool = False) -> int:
    """Some kernels ask for their scratch before their outputs, and some after."""
    made, sizes = [life for life in timeline.lifetimes if life.op], []
    for lifetimes in (made, sorted(made, key=lambda life: life.tensor.role != "scratch")):
        pool = Pool(growth)
        create_residents(timeline, GPU, pool)
        sizes.append(replay(Timeline(timeline.steps, lifetimes), GPU, pool).size)
    return max(sizes)
