"""What ONNX Runtime's arena reserves, and how much of that is ever written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from floodmark.analyzer.graph.ops import Op
from floodmark.analyzer.graph.placement import COPY_TO_GPU
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.memory.allocator import Chunk, Pool, replay
from floodmark.analyzer.runtimes.onnxruntime.heap import HIGHEST_THRESHOLD
from floodmark.analyzer.runtimes.onnxruntime.scratch import Blocks
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline
from floodmark.analyzer.units import GIB, KIB, MIB

ScratchOf = Callable[[Op], Blocks]

_BACKPEDAL, _SMALLEST_REGION = 0.9, 8 * KIB
_MAPPINGS = 2**100  # any address above all that the heap may reach


class _Arena(Pool):
    """Regions double from 1 MiB; past 1 GiB, only as far as a request needs. None is ever given back.

    A region for which the card has no room is asked for again, a tenth smaller each time (BFCArena::Extend).
    On a card, what a run has used belongs to its stream, and does not merge with unused space until the run ends.
    """

    first_region = MIB

    def __init__(self, room: int | None) -> None:
        """`room` is None on the host."""
        super().__init__(growth=True)
        self._room, self._lowest_mapping = room, _MAPPINGS
        self._unused: set[int] = set()  # where such holes start
        self._kept: list[tuple[int, int]] = []  # the holes when no run is under way
        self.extents: list[tuple[int, int]] = []  # of each region: its size, and how far it has been written

    def mark(self) -> None:
        self._kept = [(address, size) for size, address in self._holes]
        self.reset()

    def allocate(self, size: int, count: int = 1) -> list[Chunk]:
        chunks = super().allocate(size, count)
        for address, taken in chunks:
            if address in self._unused:
                self._unused ^= {address, address + taken}
            at = self.regions.index(max(start for start in self.regions if start <= address))
            region, written = self.extents[at]
            self.extents[at] = region, max(written, address - self.regions[at] + min(taken, size * count))
        return chunks

    def _may_merge(self, address: int) -> bool:
        return self._room is None or address not in self._unused

    def reset(self) -> None:
        """The caller drops the last run's outputs."""
        self._holes, self._size_from, self._start_before = [], {}, {}
        self._unused = {address for address, _ in self._kept}
        for address, size in self._kept:
            self._add_hole(address, size)

    def can_serve(self, size: int) -> bool:
        return self._room is None or any(hole >= size for hole, _ in self._holes) or self._region_for(size) is not None

    def _region_for(self, size: int) -> int | None:
        region = self._next_region
        while region < size:
            region *= 2
        while self._room is not None and self.size + region > self._room and region >= size:
            smaller = -(-int(region * _BACKPEDAL) // self.alignment) * self.alignment
            region = smaller if smaller >= _SMALLEST_REGION else 0
        return region if region >= size else None

    def _extend(self, size: int) -> None:
        """Once it has failed, it takes just what is asked for, so that its size tells what is missing."""
        region, fitted = (
            self._region_for(size) or max(size, (self._room or 0) + 1 - self.size),
            size <= self._next_region,
        )
        while self._next_region < size:
            self._next_region *= 2
        if fitted:
            self._next_region = min(2 * self._next_region, GIB)
        # Of two like holes the lower is taken. glibc's heap grows upwards, and its mappings downwards from far above.
        in_heap = self._next_address
        if is_mapped := self._room is None and region >= HIGHEST_THRESHOLD:
            self._next_address = self._lowest_mapping = self._lowest_mapping - region - self.alignment
        self._kept.append((self._next_address, region))
        self._unused.add(self._next_address)
        self._add_region(region)
        self.extents.append((region, 0))
        if is_mapped:
            self._next_address = in_heap


class _Pattern(Pool):
    """Offsets in one block: the best-fitting gap, else the end."""

    alignment = 64
    largest_slack = 1

    def _extend(self, size: int) -> None:
        start = self._start_before.get(self.size, self.size)
        if start < self.size:
            self._remove_hole(start)
        self._add_hole(start, size)
        self.size = start + size


@dataclass(frozen=True)
class Reserve:
    first_run: int
    later: int
    extents: list[tuple[int, int]]  # of each region: its size, and the bytes that are written and so resident


def arena_reserve(
    timeline: Timeline,
    device: Device,
    pattern: bool,
    scratch: ScratchOf,
    room: int | None,
    repeats: bool = True,
    at_once: int = 1,
) -> Reserve:
    """The first run takes each tensor from the arena, and records a pattern. Later runs take the pattern as one block.

    Outputs, scratch and what loops pile up stay outside the pattern. Of the residents, only a card's are in the arena.
    In a generation no run `repeats` the shapes of another, so no pattern is ever used. `at_once` runs
    are under way, at worst all in the same op. Each has a block of its own for the pattern.
    """
    own = [life for life in timeline.lifetimes if life.device == device]
    lives = [block for life in own if life.op for block in _blocks(life, scratch)]
    lives.sort(key=lambda life: not _precedes_output(life))  # matters only among those of one step
    is_service = at_once > 1 and not device.is_gpu
    arena = _Arena(room)
    for life in own if device.is_gpu else ():
        arena.allocate(0 if life.op else life.size, life.count)
    arena.mark()

    def serve(lives: list[Lifetime]) -> Pool:
        return replay(
            Timeline(timeline.steps, [replace(x, count=x.count * at_once) for x in lives] if at_once > 1 else lives),
            device,
            arena,
        )

    first_run = serve(lives).size
    if not repeats:
        return Reserve(first_run, first_run, arena.extents)
    planned: list[Lifetime] = []
    others: list[Lifetime] = []
    # A loop's body is a graph of its own, whose tensors come from the arena in each trip.
    looped = {inner for op in timeline.steps if op.type == "Loop" and op.body for inner in (op, *op.body.walk())}
    for life in lives:
        is_fed = life.op is not None and life.op.type == COPY_TO_GPU and life.category == "inputs"
        is_output = life.end == len(timeline.steps) and life.last_reader is not timeline.steps[-1]
        is_planned = not (is_fed or is_output or life.category == "scratch" or life.count > 1 or life.op in looped)
        (planned if is_planned else others).append(life)
    block = replay(Timeline(timeline.steps, planned), device, _Pattern(growth=True)).size if pattern else 0
    arena.reset()
    if pattern and arena.can_serve(block):
        arena.allocate(block, at_once)
        serve(others)
        if is_service:  # later runs move their blocks to the regions that the second has added, and write more of those
            arena.reset()
            arena.allocate(block, at_once)
            serve(others)
    elif device.is_gpu:  # it runs as the first did, but finds other holes
        serve(lives)
    return Reserve(first_run, arena.size, arena.extents)


def _precedes_output(life: Lifetime) -> bool:
    return life.category == "scratch" and life.op is not None and life.op.type in ("Where", "Einsum")


def _blocks(life: Lifetime, scratch: ScratchOf) -> list[Lifetime]:
    if life.tensor.role != "scratch" or not life.op:
        return [life]
    sizes = scratch(life.op)
    if len(sizes) < 2 or sum(sizes) != life.size:
        return [life]
    return [replace(life, buffer=-(life.buffer << 20 | part), size=size) for part, size in enumerate(sizes)]
