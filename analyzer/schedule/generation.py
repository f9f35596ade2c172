"""The two stages of a generation, which is simulated as one step."""

from dataclasses import replace

from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.schedule.execution import Execution
from floodmark.analyzer.schedule.timeline import IN_FLIGHT, Timeline


def stage_of(execution: Execution, step: Step, kind: str) -> Execution:
    """The prefill, or the decoding. An allocator keeps what either has taken, so both need what the whole does."""
    whole = execution.timeline
    if step.runtime == "xla":
        _find_cache(whole, step)
    decoding = [at for at, op in enumerate(whole.steps) if op.role == "decode"] or [len(whole.steps) - 1]
    # A compiler may move what prepares the loop ahead of the prefill.
    looped = {op for ops in list(whole.orders.values())[1:] for op in ops}
    cut = next((at for at in decoding if whole.steps[at] in looped or whole.steps[at].type == IN_FLIGHT), decoding[0])
    timeline = whole.between(0, max(cut, 1)) if kind == "prefill" else whole.between(cut, len(whole.steps))
    demands = {
        device: demand
        if (peak := timeline.peak(device)) == whole.peak(device)
        else replace(demand, low=peak, high=peak)
        for device, demand in execution.demands.items()
    }
    return replace(execution, timeline=timeline, demands=demands)


def _find_cache(timeline: Timeline, step: Step) -> None:
    """XLA's buffers are its own, and may have other shapes. Those that hold the whole cache have its size."""
    marked = [y for op in step.graph.walk() for y in op.outputs if y.category == "cache"]
    shapes, whole = {y.shape for y in marked}, max((y.nbytes for y in marked), default=0)
    for life in timeline.lifetimes:
        if life.op and (life.tensor.shape in shapes or (life.tensor.nbytes == whole and len(life.tensor.shape) > 3)):
            life.category = "cache"
