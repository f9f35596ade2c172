"""Short of memory, Grappler moves tensors to the host between two uses (SwappingPass in memory_optimizer.cc).

That may save a step, which no verdict counts on. It may also ruin one, as a tensor comes back at another address.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline

_SWAPPED = 1, 2, 4  # how many it takes depends on an estimate of its own


def swapped(timeline: Timeline) -> Iterator[Timeline]:
    """The step without the tensors that lie idle longest, while they do."""
    reads: dict[Tensor, list[int]] = defaultdict(list)
    for at, op in enumerate(timeline.steps):
        for tensor in op.inputs:
            reads[tensor].append(at)

    def idle(life: Lifetime) -> tuple[int, int]:
        uses = [life.start, *(at for at in reads[life.tensor] if life.start < at < life.end), life.end - 1]
        return max(pairwise(uses), key=lambda pair: pair[1] - pair[0])

    last = {life.buffer: life for life in sorted(timeline.lifetimes, key=lambda life: life.end) if life.op}
    pauses = {life: idle(life) for life in last.values() if life.device == GPU and life.count == 1}
    ranked = sorted(pauses, key=lambda life: -life.size * (pauses[life][1] - pauses[life][0] - 1))
    for count in _SWAPPED:
        chosen = [life for life in ranked[:count] if pauses[life][1] - pauses[life][0] > 1]
        before = [replace(life, end=pauses[life][0] + 1) for life in chosen]
        after = [replace(life, start=pauses[life][1], buffer=-1 - life.buffer) for life in chosen]
        yield Timeline(timeline.steps, [*after, *(life for life in timeline.lifetimes if life not in chosen), *before])
