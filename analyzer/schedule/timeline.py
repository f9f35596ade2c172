"""What a simulated run leaves: the ops in order, and when each byte was alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from floodmark.analyzer.graph.ops import CATEGORIES, Category, Graph, Op, Tensor
from floodmark.analyzer.hardware.devices import Device

# The type of an op whose outputs stand for the trips of a loop that overlap.
IN_FLIGHT = "TripsInFlight"


@dataclass(slots=True, eq=False)
class Lifetime:
    """A tensor's stay in a buffer: from step `start` up to, but without, step `end`.

    Lifetimes with one `buffer` number follow each other in the same allocation.
    """

    tensor: Tensor
    op: Op | None  # what made it; None for the graph's inputs
    buffer: int
    start: int
    end: int
    size: int  # of one copy
    count: int  # copies: the timesteps of a folded loop
    device: Device
    category: Category
    last_reader: Op | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.count

    @property
    def layer(self) -> str:
        return self.tensor.layer or (self.op.layer if self.op else "")


@dataclass(slots=True, eq=False)
class Timeline:
    """A folded loop shows its first and last trips, and the loop op itself stands for those between."""

    steps: list[Op]
    lifetimes: list[Lifetime]
    orders: dict[Graph, Sequence[Op]] = field(default_factory=dict, repr=False)  # of the graph and of each body
    _totals: dict[tuple[Device, Category | None], list[int]] = field(default_factory=dict, repr=False)

    def live_bytes(self, device: Device, category: Category | None = None) -> list[int]:
        """The bytes alive during each step."""
        if (device, category) not in self._totals:
            changes = [0] * (len(self.steps) + 1)
            for life in self.lifetimes:
                if life.device == device and (category is None or life.category == category):
                    size = life.size * life.count
                    changes[life.start] += size
                    changes[life.end] -= size
            self._totals[device, category] = list(accumulate(changes[:-1]))
        return self._totals[device, category]

    def peak(self, device: Device) -> int:
        return max(self.live_bytes(device))

    def peak_step(self, device: Device) -> int:
        return self.live_bytes(device).index(self.peak(device))

    def live_at(self, step: int, device: Device) -> list[Lifetime]:
        return [life for life in self.lifetimes if life.start <= step < life.end and life.device == device]

    def breakdown(self, step: int, device: Device) -> dict[Category, int]:
        parts = dict.fromkeys(CATEGORIES, 0)
        for life in self.live_at(step, device):
            parts[life.category] += life.nbytes
        return parts

    def between(self, start: int, end: int) -> Timeline:
        """Those steps alone, with what is alive during them."""
        lifetimes = [
            replace(life, start=max(life.start, start) - start, end=min(life.end, end) - start)
            for life in self.lifetimes
            if life.start < end and life.end > start
        ]
        return Timeline(self.steps[start:end], lifetimes, self.orders)
