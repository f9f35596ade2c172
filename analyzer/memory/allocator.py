"""TensorFlow's allocator, best fit with coalescing (BFC), after xla/tsl/framework/bfc_allocator.cc."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict

from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline
from floodmark.analyzer.units import MIB

ALIGNMENT = 256
_FIRST_REGION = 2 * MIB
_LARGEST_SLACK = 128 * MIB
_BOUNDLESS = 2**256

Chunk = tuple[int, int]  # address and size


class Pool:
    """One region as large as need be, as when TensorFlow takes the whole card; with `growth`, regions that double."""

    alignment = ALIGNMENT
    first_region = _FIRST_REGION
    largest_slack = _LARGEST_SLACK

    def __init__(self, growth: bool = False) -> None:
        self.in_use = 0  # with rounding, and the slack of chunks that were not split
        self.peak_in_use = 0  # the "peak" of tf.config.experimental.get_memory_info
        self.size = 0  # the highest address used; with growth, the sum of the regions
        self.regions: list[int] = []  # where each starts
        self._growth = growth
        self._next_region = self.first_region
        self._next_address = 0
        self._holes: list[tuple[int, int]] = []  # size and address, in order
        self._size_from: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        if not growth:
            self._add_hole(0, _BOUNDLESS)

    def allocate(self, size: int, count: int = 1) -> list[Chunk]:
        """Serve `count` requests in a row. Neighbours come as one chunk, so the time does not grow with `count`."""
        size = -(-size // self.alignment) * self.alignment
        chunks = []
        while count and size:
            best = bisect_left(self._holes, (size, 0))
            if best == len(self._holes):
                self._extend(size)
                continue
            room, address = self._holes[best]
            self._remove_hole(address)
            served = min(count, room // size)
            taken = served * size
            if self._splits(size, room - taken):
                self._add_hole(address + taken, room - taken)
            else:
                taken = room
            chunks.append((address, taken))
            count -= served
            self.in_use += taken
            if not self._growth:
                self.size = max(self.size, address + taken)
        self.peak_in_use = max(self.peak_in_use, self.in_use)
        return chunks

    def free(self, chunks: list[Chunk]) -> None:
        for start, size in chunks:
            self.in_use -= size
            end = start + size
            if end in self._size_from and self._may_merge(end):
                end += self._remove_hole(end)
            if start in self._start_before:
                start = self._start_before[start]
                self._remove_hole(start)
            self._add_hole(start, end - start)

    def _splits(self, size: int, rest: int) -> bool:
        """Whether the rest of a hole stays free, or goes with the request."""
        return rest >= min(size, self.largest_slack)

    def _may_merge(self, address: int) -> bool:
        """Whether the hole that starts there joins a chunk that is freed before it."""
        return True

    def _extend(self, size: int) -> None:
        region = self._next_region
        while region < size:
            region *= 2
        self._next_region = region if region > self._next_region else 2 * region
        self._add_region(region)

    def _add_region(self, region: int) -> None:
        self._add_hole(self._next_address, region)
        self.regions.append(self._next_address)
        self._next_address += region + ALIGNMENT  # regions never merge
        self.size += region

    def _add_hole(self, address: int, size: int) -> None:
        insort(self._holes, (size, address))
        self._size_from[address] = size
        self._start_before[address + size] = address

    def _remove_hole(self, address: int) -> int:
        size = self._size_from.pop(address)
        del self._start_before[address + size]
        del self._holes[bisect_left(self._holes, (size, address))]
        return size


def spans(lifetimes: list[Lifetime], device: Device) -> dict[int, tuple[int, int, int, int]]:
    """For each buffer on the device: its start, end, size and copies."""
    buffers: dict[int, tuple[int, int, int, int]] = {}
    for life in lifetimes:
        if life.device == device:
            start, end, size, count = buffers.get(life.buffer, (life.start, life.end, 0, 0))
            start, end = min(start, life.start), max(end, life.end)
            buffers[life.buffer] = start, end, max(size, life.size), max(count, life.count)
    return buffers


def replay(timeline: Timeline, device: Device, pool: Pool | None = None) -> Pool:
    """The pool after it has served one device's buffers, in the order of the timeline."""
    pool = pool or Pool()
    starting = defaultdict(list)
    for start, *request in spans(timeline.lifetimes, device).values():
        starting[start].append(request)
    ending: dict[int, list[Chunk]] = defaultdict(list)
    for step in sorted({*starting, *(end for requests in starting.values() for end, _, _ in requests)}):
        pool.free(ending.pop(step, []))
        for end, size, count in starting.get(step, ()):
            ending[end] += pool.allocate(size, count)
    return pool
