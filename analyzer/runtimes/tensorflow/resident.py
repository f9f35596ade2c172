"""What a TensorFlow process keeps resident in RAM under its defaults, which is what gets a process killed."""

from bisect import bisect_right

from floodmark.analyzer.allocator import Chunk, Pool, replay
from floodmark.analyzer.devices import HOST
from floodmark.analyzer.timeline import Timeline

_INITIALIZER_TEMPORARIES = 2  # random numbers are drawn, scaled and shifted, each into a tensor of its own
# Real pools differ from run to run, by whole tensors that find no hole. For the number, see docs/accuracy.md.
_UNLUCKY_REQUESTS = 2


def pool_bytes(timeline: Timeline) -> int:
    """With oneDNN, tensors come from a pool that grows and never shrinks (MklCPUAllocator, in mkl_cpu_allocator.h).

    The weights are made in it first, and two steps follow: the second finds other holes than the first.
    """
    pool = _TouchedPool()
    residents = [life for life in timeline.lifetimes if life.op is None and life.device == HOST]
    for life in residents:
        drawn = life.category == "weights" and len(life.tensor.shape) > 1
        temporaries = pool.allocate(life.size, _INITIALIZER_TEMPORARIES) if drawn else []
        pool.allocate(life.size, life.count)
        pool.free(temporaries)
    step = Timeline(timeline.steps, [life for life in timeline.lifetimes if life.op is not None])
    for _ in range(2):
        replay(step, HOST, pool)
    sizes = sorted((life.size for life in step.live_at(timeline.peak_step(HOST), HOST)), reverse=True)
    # The largest has a region of its own, which the others leave whole.
    return max(pool.touched, timeline.peak(HOST)) + sum(sizes[1 : 1 + _UNLUCKY_REQUESTS])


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
