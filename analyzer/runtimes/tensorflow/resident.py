"""What a TensorFlow process keeps resident in RAM under its defaults, which is what gets a process killed."""

from bisect import bisect_right
from collections.abc import Sequence
from math import hypot

from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.memory.allocator import Chunk, Pool, replay
from floodmark.analyzer.memory.creation import create_residents
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.units import KIB, MIB

# Real pools differ from run to run, by whole tensors that find no hole. For the number, see docs/accuracy.md.
_UNLUCKY_REQUESTS = 2
_SMALLEST_POOLED = 256 * KIB  # kSmallAllocationsThreshold
_LARGEST_KEPT_BY_MALLOC = 32 * MIB  # glibc gives a larger block back to the system
_CONVOLUTIONS = ("Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2")


def resident_bytes(steps: Sequence[Timeline]) -> int:
    """With oneDNN, large tensors come from a pool and small ones from malloc (MklCPUAllocator). Neither shrinks.

    `steps` are orders of one step, the worst first. Each finds other holes than those before it.
    """
    worst = steps[0]
    small = Timeline(worst.steps, [life for life in worst.lifetimes if life.size < _SMALLEST_POOLED])
    return max(_pool_bytes(steps) + small.peak(HOST), worst.peak(HOST)) + _reordered_filters(worst)


def _pool_bytes(steps: Sequence[Timeline]) -> int:
    """The weights are made in it first."""
    pool = _TouchedPool()
    create_residents(steps[0], HOST, pool, _SMALLEST_POOLED)
    for step in steps:
        pooled = [life for life in step.lifetimes if life.op is not None and life.size >= _SMALLEST_POOLED]
        replay(Timeline(step.steps, pooled), HOST, pool)
    alive = steps[0].live_at(steps[0].peak_step(HOST), HOST)
    sizes = sorted((life.size for life in alive if life.op is not None), reverse=True)
    unlucky = pool.touched + sum(sizes[1 : 1 + _UNLUCKY_REQUESTS])  # the largest has a region of its own
    # The others each miss a hole or not, and such errors add in squares. They stay within the regions that there are.
    return max(unlucky, min(unlucky + int(hypot(*sizes[1 + _UNLUCKY_REQUESTS :])), pool.size))


def _reordered_filters(timeline: Timeline) -> int:
    """oneDNN copies a filter into a layout of its own for each pass, in memory from malloc."""
    filters = {(op.type, op.inputs[1]) for op in timeline.steps if op.type.removeprefix("_Fused") in _CONVOLUTIONS}
    return sum(x.nbytes for _, x in filters if x.nbytes <= _LARGEST_KEPT_BY_MALLOC)


class _TouchedPool(Pool):
    """A page is resident from when it is first written."""

    def __init__(self) -> None:
        super().__init__(growth=True)
        self._reached: list[int] = []  # in each region

    @property
    def touched(self) -> int:
        return sum(end - start for start, end in zip(self.regions, self._reached, strict=True))

    def allocate(self, size: int, count: int = 1) -> list[Chunk]:
        chunks = super().allocate(size, count)
        self._reached += self.regions[len(self._reached) :]
        for address, taken in chunks:
            region = bisect_right(self.regions, address) - 1
            self._reached[region] = max(self._reached[region], address + min(taken, taken // size * size + 255))
        return chunks
