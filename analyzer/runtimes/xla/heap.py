"""Gives each temporary an offset in XLA's one block, after GlobalDecreasingSizeBestFitHeap in heap_simulator.cc."""

from collections.abc import Callable

import numpy as np

from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.memory.allocator import spans
from floodmark.analyzer.schedule.timeline import Lifetime

_MOST_BUFFERS = 1000  # the largest. The rest are small enough for the holes between these.
Buffer = tuple[int, int, int]  # its first step, the step after its last, and its size
_TIES: tuple[Callable[[Buffer], int], ...] = (lambda x: x[0] - x[1], lambda x: x[1] - x[0])


def block_bytes(temporaries: list[Lifetime], at_worst: bool) -> int:
    """With the holes. XLA tries the largest first, and the longest-lived first, and takes the smaller block.

    `at_worst` is for lifetimes that are not known exactly, where buffers of one size may come in any order.
    """
    buffers = [(start, end, size * count) for start, end, size, count in spans(temporaries, GPU).values()]
    by_size = sorted(buffers, key=lambda x: (-x[2], x[0] - x[1]))[:_MOST_BUFFERS]
    if at_worst:
        return max(_best_fit(sorted(by_size, key=lambda x: (-x[2], tie(x)))) for tie in _TIES)
    return min(_best_fit(by_size), _best_fit(sorted(by_size, key=lambda x: (x[0] - x[1], -x[2]))))


def _best_fit(buffers: list[Buffer]) -> int:
    starts, ends, lows, highs = np.zeros((4, len(buffers)))  # floats, since sizes may pass 2**63
    for at, (start, end, size) in enumerate(buffers):
        beside = np.flatnonzero((starts[:at] < end) & (ends[:at] > start))
        beside = beside[np.argsort(lows[beside])]
        floors = np.maximum.accumulate([0, *highs[beside]])
        rooms = np.append(lows[beside], max(highs.max(), floors[-1])) - floors
        fitting = np.flatnonzero(rooms >= size)
        low = floors[fitting[rooms[fitting].argmin()]] if len(fitting) else floors[-1]
        starts[at], ends[at], lows[at], highs[at] = start, end, low, low + size
    return int(highs.max(initial=0))
