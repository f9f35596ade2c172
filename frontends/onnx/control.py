"""If, Loop, Scan and SequenceMap at concrete sizes, as ops with bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Protocol

import numpy as np

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.onnx_ir.net import Fact, Model, Net, Node
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.units import HANDLE
from floodmark.frontends.onnx import sequences
from floodmark.frontends.onnx.sizes import Sizes, dim_words
from floodmark.frontends.onnx.trips import Trip, follow, numbers_of

Tensors = dict[str, Tensor]

_ENDLESS = 2**31 - 1  # exporters write this, or the largest int64, for a loop that only its condition ends


class Resolver(Protocol):
    """What walks the graph around a body, and the body in turn."""

    model: Model
    sizes: Sizes
    facts: dict[str, Fact]
    bounded: dict[str, None]
    warnings: dict[str, None]

    def lower(self, net: Net, arguments: Sequence[Fact], captures: Sequence[str]) -> Graph: ...

    def op(self, node: Node, inputs: list[Tensor], results: Sequence[Fact], tensors: Tensors) -> Op: ...


def _run(resolver: Resolver, node: Node, body: Net, arguments: Sequence[Fact]) -> Trip:
    graph = resolver.lower(body, arguments, node.captures)
    return Trip(graph, [resolver.facts[name] for name in body.outputs])


def _branch(resolver: Resolver, node: Node, tensors: Tensors) -> list[Op]:
    bodies = [node.bodies["else_branch"], node.bodies["then_branch"]]
    if (condition := resolver.facts[node.inputs[0]].value) is not None:
        taken = _run(resolver, node, bodies[bool(condition.item())], [])
    else:
        taken = _larger_branch(resolver, node, bodies)
    if len(taken.results) != len(node.outputs):
        raise ValueError("its branch has another number of outputs")
    test = tensors[node.inputs[0]]
    taken.graph.inputs.append(Tensor(test.name, test.shape, test.dtype))
    op = resolver.op(node, [*(tensors[name] for name in node.captures), test], taken.results, tensors)
    op.body = taken.graph
    return [op]


def _larger_branch(resolver: Resolver, node: Node, bodies: list[Net]) -> Trip:
    """A branch that cannot run at these sizes, such as one for an empty cache, is not the one that is taken."""
    trips, errors = [], []
    for body in bodies:
        try:
            trips.append(_run(resolver, node, body, []))
        except FloodmarkError as error:
            errors.append(error)
    if not trips:
        raise errors[0]
    counted = f"one branch is left out: {errors[0]}" if errors else "the larger branch is counted."
    resolver.warnings[f"The condition of {node.name!r} depends on values; {counted}"] = None
    pairs = zip(trips[0].results, trips[-1].results, strict=True)
    results = [a if a is b else _valueless(max(a, b, key=lambda fact: fact.size)) for a, b in pairs]
    return Trip(max(trips, key=lambda trip: simulate(trip.graph).peak(HOST)).graph, results)


def _valueless(fact: Fact) -> Fact:
    return Fact(fact.dtype, fact.shape, None, fact.items)


def _loop(resolver: Resolver, node: Node, tensors: Tensors) -> list[Op]:
    body, facts = node.bodies["body"], resolver.facts
    start = facts[node.input(1)] if node.input(1) else Fact("bool", (), np.array(True))
    state = [start, *(facts[name] for name in node.inputs[2:])]
    given, most = resolver.sizes.values.get(node.name), facts[node.input(0)].value
    limit = given if most is None or given is not None else max(int(most.item()), 0)

    def run(number: int, state: Sequence[Fact]) -> Trip:
        return _run(resolver, node, body, [Fact("int64", (), np.array(number)), *state])

    def is_steady(state: Sequence[Fact]) -> bool:
        """Whether a trip leaves the state as it is, and all its sizes are known, whatever the trip's number."""
        bounded, warnings = resolver.bounded, resolver.warnings
        resolver.bounded, resolver.warnings = {}, {}
        try:
            after = _run(resolver, node, body, [Fact("int64", ()), *state]).results[: len(state)]
            is_exact = not (resolver.bounded or resolver.warnings)
            return is_exact and [*map(numbers_of, after)] == [*map(numbers_of, state)]
        except FloodmarkError:
            return False
        finally:
            resolver.bounded, resolver.warnings = bounded, warnings

    course = follow(run, is_steady, state, None if limit is None or (limit >= _ENDLESS and given is None) else limit)
    stacked = course.largest.results[len(state) :]
    if course.endless and (stacked or course.grows):
        raise UnboundDimensionError(
            f"The loop {node.name!r} ends on a value and its results grow with each trip, so they have no upper "
            f"bound. Give the number of trips: {dim_words([node.name])}.",
            [node.name],
        )
    if course.bounded and given is None:
        resolver.bounded |= dict.fromkeys(filter(None, node.outputs))
    final = [_valueless(fact) if course.bounded or course.endless else fact for fact in course.state[1:]]
    results = [*final, *(Fact(fact.dtype, (course.trips, *fact.sizes)) for fact in stacked)]
    initial = [tensors[name] for name in node.inputs[2:]]
    graph = course.largest.graph
    _make_inside(graph, node, 0, 2)  # the trip's number and the condition
    graph.outputs = graph.outputs[1:]
    whole = resolver.op(node, [tensors[name] for name in node.reads], results, tensors)
    return _repeat(whole, graph, course.trips, initial, [tensors[name] for name in node.captures])


def _scan(resolver: Resolver, node: Node, tensors: Tensors) -> list[Op]:
    body, inputs = node.bodies["body"], [resolver.facts[name] for name in node.inputs]
    if not 0 < node.attrs["num_scan_inputs"] <= len(inputs):
        raise ValueError(f"num_scan_inputs must be from 1 to {len(inputs)}")
    if resolver.model.opsets[""] < 9:
        return _batched_scan(resolver, node, tensors)
    carried = len(inputs) - node.attrs["num_scan_inputs"]
    axes = node.attrs.get("scan_input_axes", (0,) * len(inputs[carried:]))
    slices = []
    for fact, axis in zip(inputs[carried:], axes, strict=True):
        sizes = list(fact.sizes)
        trips = sizes.pop(axis)
        slices.append(Fact(fact.dtype, tuple(sizes)))
    trip = _run(resolver, node, body, [*map(_valueless, inputs[:carried]), *slices])
    results = [_valueless(fact) for fact in trip.results[:carried]]
    for slot, fact in enumerate(trip.results[carried:]):
        axis = node.attrs.get("scan_output_axes", (0,) * len(trip.results))[slot] % (fact.rank + 1)
        results.append(Fact(fact.dtype, (*fact.sizes[:axis], trips, *fact.sizes[axis:])))
    return _in_place(resolver, node, tensors, trip.graph, results, trips, carried)


def _batched_scan(resolver: Resolver, node: Node, tensors: Tensors) -> list[Op]:
    """In opset 8, the lengths come first, and every tensor has a batch axis. Its samples are scanned one by one."""
    inputs = [resolver.facts[name] for name in node.inputs[1:]]
    carried, (batch, steps) = len(inputs) - node.attrs["num_scan_inputs"], inputs[-1].sizes[:2]
    slices = [Fact(fact.dtype, fact.sizes[1 if slot < carried else 2 :]) for slot, fact in enumerate(inputs)]
    trip = _run(resolver, node, node.bodies["body"], slices)
    results = [Fact(y.dtype, (batch, *[steps] * (slot >= carried), *y.sizes)) for slot, y in enumerate(trip.results)]
    trip.graph.inputs.insert(0, Tensor(f"{node.name}:length", (), "int64"))
    return _in_place(resolver, node, tensors, trip.graph, results, batch * steps, 0)


def _sequence_map(resolver: Resolver, node: Node, tensors: Tensors) -> list[Op]:
    inputs = [resolver.facts[name] for name in node.inputs]
    shapes: list[Any] = [[shape for shape, _ in fact.items] if fact.items else [fact.shape] for fact in inputs]
    largest = [Fact(fact.dtype, max(options, key=prod)) for fact, options in zip(inputs, shapes, strict=True)]
    trip, trips = _run(resolver, node, node.bodies["body"], largest), sequences.length(inputs[0])
    if any(len(options) > 1 for options in shapes):
        resolver.bounded |= dict.fromkeys(node.outputs)
    results = [sequences.sequence(fact.dtype, [(fact.shape, trips)]) for fact in trip.results]
    return _in_place(resolver, node, tensors, trip.graph, results, trips, 0)


def _in_place(
    resolver: Resolver, node: Node, tensors: Tensors, body: Graph, results: list[Fact], trips: int, carried: int
) -> list[Op]:
    """A loop that reads slices of its inputs, and writes into outputs that are allocated before it starts."""
    inputs = [tensors[name] for name in node.reads]
    whole = resolver.op(node, inputs, results, tensors)
    empty = [Tensor(f"{tensor.name}:empty", tensor.shape, tensor.dtype) for tensor in whole.outputs[carried:]]
    written = [Tensor(tensor.name, tensor.shape, tensor.dtype) for tensor in empty]
    scanned = len(node.inputs)
    sources = [Tensor(tensor.name, tensor.shape, tensor.dtype) for tensor in inputs[carried:scanned]]
    slices, body.inputs[carried:scanned] = body.inputs[carried:scanned], sources
    body.ops.insert(0, Op(f"{node.name}/slices", "ScanSlices", sources, slices, node.layer))
    body.inputs[carried:carried] = written
    body.outputs[carried:] = written
    allocate = Op(f"{node.name}/outputs", "ScanOutputs", inputs, empty, node.layer, attrs={"index": node.index})
    whole.inputs = [*inputs[:carried], *empty, *inputs[carried:]]
    whole.body, whole.trips, whole.carried = body, trips, len(results)
    return [allocate, whole]


def _make_inside(body: Graph, node: Node, start: int, stop: int) -> None:
    body.ops.insert(0, Op(f"{node.name}/trip", "LoopTrip", [], body.inputs[start:stop], node.layer))
    del body.inputs[start:stop]


def _repeat(whole: Op, body: Graph, trips: int, initial: list[Tensor], captures: list[Tensor]) -> list[Op]:
    """A Loop keeps each trip's scan outputs, and copies them into one tensor at the end."""
    name, layer, attrs = whole.name, whole.layer, {"index": whole.attrs["index"]}
    kept, before, after, all_kept = (Tensor(f"{name}:trips", (), HANDLE) for _ in range(4))
    stacked, carried = body.outputs[len(initial) :], len(initial)
    passed_on = {op.outputs[0]: op.inputs[0] for op in body.ops if op.type == "Identity"}
    states = zip(body.inputs[:carried], body.outputs, strict=False)
    feeds = tuple(old.nbytes for old, new in states if passed_on.get(new, new) is not old)
    whole.attrs = whole.attrs | {"last_feeds": feeds}
    body.ops.append(Op(f"{name}/keep", "LoopKeep", [before, *stacked], [after], layer))
    body.inputs.insert(carried, before)
    body.outputs[carried:] = [after]
    last = [Tensor(f"{tensor.name}:last", tensor.shape, tensor.dtype) for tensor in whole.outputs[:carried]]
    start = Op(f"{name}/start", "LoopStart", whole.inputs, [kept], layer, attrs=attrs)
    loop = Op(name, "Loop", [*initial, kept, *captures], [*last, all_kept], layer, attrs=attrs)
    loop.body, loop.trips, loop.carried = body, trips, carried + 1
    whole.name, whole.type, whole.inputs = f"{name}/outputs", "LoopOutputs", [*last, all_kept, *whole.inputs]
    return [start, loop, whole]


CONTROL_FLOW: dict[str, Callable[[Resolver, Node, Tensors], list[Op]]] = {
    "If": _branch,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
