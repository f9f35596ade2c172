"""Runs a prepared graph as the executor typically would, and as it might at best and at worst."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.analyzer.runtimes.tensorflow.cpu_scratch import SPARED_BY_ONEDNN
from floodmark.analyzer.runtimes.tensorflow.order import ExecutorOrder
from floodmark.analyzer.runtimes.tensorflow.overlap import add_trips_in_flight
from floodmark.analyzer.runtimes.tensorflow.sums import running_totals
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.schedule.timeline import Timeline

# A large graph gets fewer draws: each costs more, and no one tie moves its peak much.
_LARGE_GRAPH = 4000

Override = tuple[object, str, Any]


@dataclass(frozen=True)
class Spread:
    least: Timeline
    typical: Timeline
    most: Timeline
    others: tuple[Timeline, ...] = ()  # more of the orders that steps may take


class Executor:
    """Runs a planned graph, to which it adds the queues of its loops. `device` is the one whose peak ranks the runs."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._device = graph, device
        large = len(graph.ops) >= _LARGE_GRAPH
        self._draws, self._thread_counts = (3, [4]) if large else (7, [2, 2, 4, 8])
        queues, totals = add_trips_in_flight(graph), running_totals(graph)
        self._full_queues: list[Override] = [(queue, "count", length) for queue, length in queues.items()]
        self._late_sums: list[Override] = [(total, "after", terms) for total, terms in totals.items()]
        spared = (op.plan for op in graph.walk() if op.plan.device == HOST and op.type in SPARED_BY_ONEDNN)
        self._least: list[Override] = [(plan, "scratch", 0) for plan in spared]
        self._least += [(queue, "count", 0) for queue in queues]
        self._early_sums: list[Override] = [(total, "after", ()) for total in totals]

    def sample(self) -> Spread:
        """The typical run has one thread and TensorFlow's own kernels. The others take in more threads, and oneDNN."""
        order = ExecutorOrder(seed=0)
        usual = sorted((simulate(self._graph, order.on_one_thread) for _ in range(self._draws)), key=self._peak)
        with _overridden(self._full_queues + self._late_sums):
            unusual = tuple(self._unusual())
            most = max(usual[-1], *unusual, key=self._peak)
        with _overridden(self._least + self._early_sums):
            least = min(usual[0], min(self._unusual(), key=self._peak), key=self._peak)
        return Spread(least, usual[len(usual) // 2], most, unusual)

    def run(self, ordered: Graph) -> Spread:
        """In one given order, only the loops' queues and the choice of kernels remain open."""
        typical = least = most = simulate(ordered)
        if self._full_queues:
            with _overridden(self._full_queues):
                most = simulate(ordered)
        if self._least:
            with _overridden(self._least):
                least = simulate(ordered)
        return Spread(least, typical, most)

    def _peak(self, timeline: Timeline) -> int:
        return timeline.peak(self._device)

    def _unusual(self) -> Iterator[Timeline]:
        order = ExecutorOrder(seed=1)
        yield simulate(self._graph, order.on_one_thread)
        yield simulate(self._graph, order.with_random_ties)
        for threads in self._thread_counts if self._device == HOST else ():
            yield simulate(self._graph, partial(order.on_threads, threads=threads))


@contextlib.contextmanager
def _overridden(overrides: Iterable[Override]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, value in overrides:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
