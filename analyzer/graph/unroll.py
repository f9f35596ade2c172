"""Literal unrolling: for people who look at the graph, and as the oracle for folded loops."""

from copy import copy

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor, rewired

MAX_UNROLLED_OPS = 1_000_000
NEXT_TRIP, LOOP_EXIT = "NextTrip", "LoopExit"  # each hands its inputs on, one to one


def unroll(graph: Graph) -> Graph:
    """The same graph with every trip of every loop written out."""
    if (size := _unrolled_size(graph)) > MAX_UNROLLED_OPS:
        raise FloodmarkError(
            f"Unrolled, the graph has {size:,} ops, over the limit of {MAX_UNROLLED_OPS:,}. "
            "Leave it folded, or use a shorter sequence."
        )
    ops: list[Op] = []
    inputs = [copy(tensor) for tensor in graph.inputs]
    return Graph(ops, inputs, _inline(graph, inputs, "", ops))


def _unrolled_size(graph: Graph) -> int:
    return sum(1 + (op.trips * (1 + _unrolled_size(op.body)) if op.body else 0) for op in graph.ops)


def _inline(graph: Graph, arguments: list[Tensor], suffix: str, flat: list[Op]) -> list[Tensor]:
    tensors = dict(zip(graph.inputs, arguments, strict=True))
    ops: dict[Op, Op] = {}
    for op in graph.ops:
        tensors.update((tensor, _renamed(tensor, suffix)) for tensor in op.outputs)
        ops[op] = twin = rewired(op, tensors, ops)
        twin.name += suffix
        if op.body is not None:
            _write_out(twin, op.body, suffix, flat)
        flat.append(twin)
    return [tensors[tensor] for tensor in graph.outputs]


def _write_out(loop: Op, body: Graph, suffix: str, flat: list[Op]) -> None:
    """Append the trips, and turn `loop` into the op that hands out the last one's results."""
    state, constants = loop.inputs[: loop.carried], loop.inputs[loop.carried :]
    for trip in range(loop.trips):
        mark = f"{suffix}[{trip}]"
        fresh = [_renamed(tensor, mark) for tensor in body.inputs[: loop.carried]]
        next_trip = Op(f"{loop.name}/trip[{trip}]", NEXT_TRIP, state, fresh, loop.layer, loop.phase)
        next_trip.requested, next_trip.plan = loop.requested, Plan(views={slot: slot for slot in range(loop.carried)})
        flat.append(next_trip)
        state = _inline(body, fresh + constants, mark, flat)
    loop.type, loop.inputs, loop.body, loop.trips = LOOP_EXIT, state + constants, None, 1
    loop.plan.views = {slot: slot for slot in range(len(state))}


def _renamed(tensor: Tensor, suffix: str) -> Tensor:
    twin = copy(tensor)
    twin.name += suffix
    return twin
