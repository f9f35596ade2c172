"""What a prediction holds beyond its step: each batch's results stay on the device, and are joined at the end."""

from collections.abc import Sequence
from dataclasses import replace

from floodmark.analyzer.graph.ops import Op, Plan, Tensor
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.execution import Execution
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline


def add_results(execution: Execution, results: Sequence[Tensor], of_one_batch: int, joined_on_host: bool) -> Execution:
    """The step is taken to be the last batch's. A step of its own follows, which joins the results and fetches them."""
    timeline, device = execution.timeline, execution.compute_device
    end, whole = len(timeline.steps), sum(result.nbytes for result in results)
    last = min(of_one_batch, whole)
    joiner = HOST if joined_on_host else device
    join = Op("join_results", "Concat", [], [], plan=Plan(device))
    stays = [
        ("the results of earlier batches", whole - last, device, 0),
        ("the results of the last batch", last, device, end),
        ("the results, joined", whole if last < whole or device == HOST else 0, joiner, end),
        ("the results, as NumPy arrays", whole if device != HOST else 0, HOST, end),
    ]
    lifetimes = [replace(life, end=end + 1) if life.op is None else life for life in timeline.lifetimes]
    first = 1 + max((life.buffer for life in lifetimes), default=0)
    for buffer, (name, size, where, start) in enumerate((stay for stay in stays if stay[1]), start=first):
        tensor = Tensor(name, (size,), "uint8", role="results")
        lifetimes.append(
            Lifetime(tensor, join if start else None, buffer, start, end + 1, size, 1, where, "activations")
        )
    joined, demands = Timeline([*timeline.steps, join], lifetimes), {}
    for where, demand in execution.demands.items():
        piled, at_end = whole - last if where == device else 0, joined.live_bytes(where)[end]
        low, high, allocator = (max(size + piled, at_end) for size in (demand.low, demand.high, demand.allocator))
        if device == HOST:  # the pool keeps its pages, so NumPy's copy comes on top of the batches and their join
            allocator = demand.allocator + (3 * whole - last if piled else whole)
        demands[where] = replace(demand, low=low, high=high, allocator=allocator)
    return replace(execution, timeline=joined, demands=demands)
