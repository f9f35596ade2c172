"""XLA's last resort (HloRematerialization): over its memory limit, it computes tensors twice rather than keep them."""

from floodmark.analyzer.devices import GPU, Card
from floodmark.analyzer.runtime import Demand
from floodmark.analyzer.timeline import Timeline

_MOST_SAVED = 0.5  # a judgement, about twice what the runs in docs/gpus.md saved


def recomputation_warnings(timeline: Timeline, demand: Demand, card: Card) -> list[str]:
    """The pass is not modelled, so say where it could turn the verdict. It cannot drop weights or a loop's stacks."""
    excess = demand.allocator + demand.reserve - card.memory_bytes
    alive = timeline.live_at(timeline.peak_step(GPU), GPU)
    recomputable = sum(life.nbytes for life in alive if life.category == "activations" and life.count == 1)
    if not 0 < excess <= min(recomputable, _MOST_SAVED * demand.allocator):
        return []
    return [
        "It may still run, more slowly: short of memory, XLA computes some activations twice instead of keeping "
        "them, which is not counted here."
    ]
