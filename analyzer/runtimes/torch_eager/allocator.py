"""PyTorch's caching allocator, after c10/cuda/CUDACachingAllocator.cpp, with its default settings."""

from __future__ import annotations

from collections.abc import Callable

from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.memory.allocator import Chunk, Pool, replay
from floodmark.analyzer.memory.creation import create_residents
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.units import MIB

_BLOCK = 512
_LARGEST_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_SMALLEST_ALONE, _SHARED_SEGMENT = 10 * MIB, 20 * MIB
_LARGE_START = 2**128  # an address tells which pool it is in


class _Segments(Pool):
    alignment = _BLOCK

    def __init__(self, is_small: bool, make_room: Callable[[int], None]) -> None:
        super().__init__(growth=True)
        self._is_small, self._make_room = is_small, make_room
        self._segments: dict[int, int] = {}
        self._next_address = 0 if is_small else _LARGE_START

    def _splits(self, size: int, rest: int) -> bool:
        return rest >= _BLOCK if self._is_small else rest > _LARGEST_SMALL

    def _extend(self, size: int) -> None:
        rounded = -(-size // _SMALL_SEGMENT) * _SMALL_SEGMENT
        segment = _SHARED_SEGMENT if _LARGEST_SMALL < size < _SMALLEST_ALONE else rounded
        self._make_room(segment)
        self._segments[self._next_address] = segment
        self._add_region(segment)

    def release_cached(self) -> None:
        for size, address in list(self._holes):
            if self._segments.get(address) == size:
                self.size -= self._remove_hole(address)
                del self._segments[address]


class Caching(Pool):
    """Where a new segment would pass the limit, all that are wholly free go back first. It then goes on regardless."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self._pools = _Segments(True, self._make_room), _Segments(False, self._make_room)

    @property
    def reserved(self) -> int:
        return sum(pool.size for pool in self._pools)

    def _make_room(self, segment: int) -> None:
        if self.reserved + segment > self._limit:
            for pool in self._pools:
                pool.release_cached()
        self.size = max(self.size, self.reserved + segment)

    def allocate(self, size: int, count: int = 1) -> list[Chunk]:
        return self._pools[size > _LARGEST_SMALL].allocate(size, count)

    def free(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._pools[chunk[0] >= _LARGE_START].free([chunk])


def needed_bytes(timeline: Timeline, room: int, workspaces: list[int], draws_weights: bool) -> int:
    """What two steps reserve if the cache is emptied whenever that helps. The card's real `room` has the last word."""
    steps = Timeline(timeline.steps, [life for life in timeline.lifetimes if life.op is not None])

    def reserved(limit: int) -> int:
        pool = Caching(limit)
        if draws_weights:
            create_residents(timeline, GPU, pool)
        for life in timeline.lifetimes if not draws_weights else ():
            if life.op is None and life.device == GPU:
                pool.allocate(life.size, life.count)
        for size in workspaces:
            pool.allocate(size)
        return replay(steps, GPU, replay(steps, GPU, pool)).size

    least, real = reserved(0), reserved(room)
    return min(least, real) if real <= room else real if least <= room else least
