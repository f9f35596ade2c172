"""Turns a TensorFlow GraphDef into a Graph: sized tensors, loops with their trip counts, calls written out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import tensorflow as tf

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.units import HANDLE
from floodmark.frontends.backends.tensorflow.shapes import Fact, Shapes, UnsizedOp

_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_MAX_TRIPS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Value:
    tensor: Tensor
    fact: Fact


def value_of(name: str, fact: Fact) -> Value:
    dtype = HANDLE if fact.dtype in (tf.variant, tf.resource) else fact.dtype.name
    return Value(Tensor(name, fact.shape, dtype, value=fact.value), fact)


class Converter:
    """Nodes keep their order where it is valid: the executor's order follows from it."""

    def __init__(
        self,
        graph: Any,
        traced: "tf.Graph | None" = None,
        in_optimizer: Callable[[str], bool] = lambda name: False,
        for_xla: bool = False,
    ) -> None:
        self.in_optimizer, self.for_xla = in_optimizer, for_xla
        self.definition = graph
        self.functions = {function.signature.name: function for function in graph.library.function}
        self.shapes = Shapes(traced)
        self.warnings: list[str] = []
        self.orders: dict[str, list[Any]] = {}

    def convert(self, arguments: dict[str, Value]) -> Graph:
        """`arguments` are the values of the _Arg nodes, by name."""
        ops: list[Op] = []
        nodes = self._sorted("", self.definition.node)
        scope = self._emit(nodes, {name: [value] for name, value in arguments.items()}, "", ops)
        results = sorted((node for node in nodes if node.op == "_Retval"), key=lambda node: node.attr["index"].i)
        outputs = [self._lookup(scope, {}, node.input[0]).tensor for node in results]
        return Graph(ops, [value.tensor for value in arguments.values()], outputs)

    def _sorted(self, function: str, nodes: Any) -> list[Any]:
        if function not in self.orders:
            places = {node.name: place for place, node in enumerate(nodes)}
            sources = ((_node_name(source), place) for place, node in enumerate(nodes) for source in node.input)
            edges = [(places[source], place) for source, place in sources if source in places]
            self.orders[function] = list(nodes)
            if any(first >= second for first, second in edges):
                graph: nx.DiGraph[int] = nx.DiGraph()
                graph.add_nodes_from(places.values())
                graph.add_edges_from(edges)
                self.orders[function] = [nodes[place] for place in nx.lexicographical_topological_sort(graph)]
        return self.orders[function]

    def _lookup(self, scope: dict[str, list[Value]], nodes: dict[str, Any], reference: str) -> Value:
        """Graphs write "node:1"; functions write "node:argument:1"."""
        name, *rest = reference.split(":")
        index = int(rest[-1]) if rest else 0
        if len(rest) == 2 and len(scope[name]) > 1:
            node = nodes[name]
            function = self.functions.get(node.op)
            for output in (function.signature if function else self.shapes.definition(node.op)).output_arg:
                if output.name == rest[0]:
                    break
                index += node.attr[output.number_attr].i if output.number_attr else 1
        return scope[name][index]

    def _emit(
        self, nodes: list[Any], scope: dict[str, list[Value]], prefix: str, ops: list[Op]
    ) -> dict[str, list[Value]]:
        by_name = {node.name: node for node in nodes}
        made: dict[str, list[Op]] = {}
        for node in nodes:
            if node.op in ("_Arg", "_Retval"):
                continue
            inputs = [self._lookup(scope, by_name, source) for source in node.input if source[0] != "^"]
            first = len(ops)
            scope[node.name] = self.emit_node(node, prefix + node.name, inputs, ops)
            made[node.name] = ops[first:]
            after = tuple(op for source in sorted(node.input) if source[0] == "^" for op in made.get(source[1:], ()))
            for op in made[node.name]:
                op.after += after
        return scope

    def emit_node(self, node: tf.compat.v1.NodeDef, name: str, inputs: list[Value], ops: list[Op]) -> list[Value]:
        if node.op in _CALLS or node.op in self.functions:
            function = node.attr["f"].func.name if node.op in _CALLS else node.op
            return self._inline(function, inputs, f"{name}/", ops)
        op = Op(name, node.op, [value.tensor for value in inputs], [], attrs=_attributes(node))
        facts = [value.fact for value in inputs]
        if node.op == "TensorListSetItem":
            op.attrs["list_length"] = facts[0].length
        if full := [(index, fact) for index, fact in enumerate(facts) if fact.full]:
            index, fact = full[0]
            op.attrs["full_list"] = index, (fact.length, *fact.items[0].shape), fact.items[0].dtype.name
        if node.op in _LOOPS:
            results = self._loop(op, node, facts)
        elif node.op in _BRANCHES:
            results = self._branch(op, node, facts)
        else:
            results = self.shapes.infer(node, facts)
        values = [value_of(f"{name}:{index}", fact) for index, fact in enumerate(results)]
        op.outputs = [value.tensor for value in values]
        ops.append(op)
        return values

    def _inline(self, name: str, arguments: list[Value], prefix: str, ops: list[Op]) -> list[Value]:
        function = self.functions[name]
        scope = {formal.name: [value] for formal, value in zip(function.signature.input_arg, arguments, strict=True)}
        nodes = self._sorted(name, function.node_def)
        self._emit(nodes, scope, prefix, ops)
        by_name = {node.name: node for node in nodes}
        return [self._lookup(scope, by_name, function.ret[result.name]) for result in function.signature.output_arg]

    def _body(self, function: str, facts: list[Fact], name: str) -> tuple[Graph, list[Fact]]:
        ops: list[Op] = []
        arguments = [value_of(f"{name}/input:{index}", fact) for index, fact in enumerate(facts)]
        results = self._inline(function, arguments, f"{name}/", ops)
        graph = Graph(ops, [value.tensor for value in arguments], [value.tensor for value in results])
        return graph, [value.fact for value in results]

    def _branch(self, op: Op, node: tf.compat.v1.NodeDef, facts: list[Fact]) -> list[Fact]:
        """The branch that the condition picks, or else the one that makes the most bytes."""
        bounded_before = len(self.shapes.bounded)
        if "branches" in node.attr:
            functions = [function.name for function in node.attr["branches"].list.func]
        else:
            functions = [node.attr[branch].func.name for branch in ("else_branch", "then_branch")]
        if facts[0].value is not None and facts[0].shape == () and 0 <= int(facts[0].value) < len(functions):
            functions = [functions[int(facts[0].value)]]
        bodies, exact = [], []
        for function in functions:
            bounded = len(self.shapes.bounded)
            bodies.append(self._body(function, facts[1:], op.name))
            if len(self.shapes.bounded) == bounded:
                exact.append(bodies[-1])
        if exact and self.in_optimizer(op.name):  # its other branch handles zeros and NaNs in a sparse division
            del self.shapes.bounded[bounded_before:]
            bodies = bodies if self.for_xla else exact  # XLA makes room for that branch too, at its bounds
        op.body, results = max(
            bodies, key=lambda body: sum(y.nbytes for inner in body[0].walk() for y in inner.outputs)
        )
        op.body.inputs.insert(0, Tensor(f"{op.name}/condition", facts[0].shape, facts[0].dtype.name))
        # Each branch fills its own optionals for its gradient, and leaves the other's empty.
        filled = [next((body[1][i] for body in bodies if body[1][i].items), fact) for i, fact in enumerate(results)]
        return [fact.unknown() for fact in filled] if len(bodies) > 1 else results

    def _loop(self, op: Op, node: tf.compat.v1.NodeDef, start: list[Fact]) -> list[Fact]:
        function = node.attr["body"].func.name
        _, second = self._body(function, start, op.name)
        _, third = self._body(function, second, op.name)

        def at(trip: int) -> list[Fact]:
            return [_extrapolate(*slot, trip) for slot in zip(start, second, third, strict=True)]

        op.trips, op.carried = self._count_trips(op, node.attr["cond"].func.name, at), len(start)
        if any(before.shape != after.shape for before, after in zip(second, third, strict=True)):
            self.warnings.append(f"A tensor grows in the loop {op.name}; every trip is counted at its last size.")
        last = at(max(op.trips - 1, 0))
        try:
            changing = [fact if _same(fact, first) else fact.unknown() for fact, first in zip(last, start, strict=True)]
            op.body, _ = self._body(function, changing, op.name)
        except UnsizedOp:
            op.body, _ = self._body(function, last, op.name)  # sizes follow the counter
        return at(op.trips)

    def _count_trips(self, op: Op, condition: str, at: Callable[[int], list[Fact]]) -> int:
        """The first trip at which the condition is sure to fail, by bisection."""

        def verdict(trip: int) -> Any:
            return self._body(condition, at(trip), op.name)[1][0].value

        def stops(trip: int) -> bool:
            return (goes_on := verdict(trip)) is not None and not goes_on

        # The answer is nearly always one of the loop's own integers.
        bounds = sorted({int(f.value) for f in at(0) if f.value is not None and f.shape == () and f.dtype.is_integer})
        low, high = -1, _MAX_TRIPS
        for guess in (trip for bound in bounds for trip in (bound - 1, bound) if 0 <= trip < _MAX_TRIPS):
            if low < guess < high:
                low, high = (low, guess) if stops(guess) else (guess, high)
        while high - low > 1:
            guess = min((low + high) // 2, 2 * low + 2)
            low, high = (low, guess) if stops(guess) else (guess, high)
        if high == _MAX_TRIPS:
            raise UnsizedOp(f"The loop {op.name} ends on a value that only a run can tell. Give it maximum_iterations.")
        if high and verdict(high - 1) is None:
            self.warnings.append(f"The loop {op.name} may end early; it is counted at its most, {high:,} trips.")
        return high


def _extrapolate(first: Fact, second: Fact, third: Fact, trip: int) -> Fact:
    """A loop variable before a given trip, from its first three states: counters and sizes move in equal steps."""
    if trip < 2:
        return (first, second)[trip]
    if len(second.shape) != len(third.shape):
        raise FloodmarkError("A loop changes the rank of a tensor from trip to trip. Keep its shape fixed.")
    shape = tuple(max(b + (c - b) * (trip - 1), 0) for b, c in zip(second.shape, third.shape, strict=True))
    length = second.length + (third.length - second.length) * (trip - 1)
    value = None
    if first.shape == shape and all(fact.value is not None for fact in (first, second, third)):
        if _same(first, second) and _same(second, third):
            value = first.value
        elif first.dtype.is_integer and (third.value - second.value == second.value - first.value).all():
            value = (first.value + (second.value - first.value).astype("int64") * trip).astype(first.value.dtype)
    return replace(third, shape=shape, length=length, value=value)


def _same(one: Fact, other: Fact) -> bool:
    return one.key() == other.key()


def _node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _attributes(node: tf.compat.v1.NodeDef) -> dict[str, Any]:
    """Numbers, strings, types and lists of them."""
    found: dict[str, Any] = {}
    for name, attr in node.attr.items():
        kind = attr.WhichOneof("value")
        if name.startswith("_"):
            continue
        if kind in ("i", "f", "b"):
            found[name] = getattr(attr, kind)
        elif kind == "s":
            found[name] = attr.s.decode(errors="replace")
        elif kind == "type":
            found[name] = tf.as_dtype(attr.type).name
        elif kind == "list":
            found[name] = (*attr.list.i, *attr.list.f, *(text.decode(errors="replace") for text in attr.list.s))
    return found
