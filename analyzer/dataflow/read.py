"""Reads a step from a networkx graph, and refuses one whose structure is wrong. The graph is left as it is."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from math import prod
from typing import TYPE_CHECKING, Any, get_args

from floodmark.analyzer.dataflow.fields import STEP_FIELDS, Facts, natural, one_of, read_device, read_plan, read_tensor
from floodmark.analyzer.dataflow.write import INPUT
from floodmark.analyzer.errors import InvalidGraphError
from floodmark.analyzer.graph.ops import UNTYPED, Graph, Op, OpRole, Phase, Tensor
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.units import BITS, byte_size

if TYPE_CHECKING:
    import networkx as nx

_MAX_NESTING = 64
_PHASES, _ROLES = get_args(Phase), get_args(OpRole)
_USUAL_KEYS = frozenset(("layer", "type", "phase", "outputs", "attrs"))


def read_step(dataflow: nx.DiGraph[Any]) -> Step:
    graph, facts = _Reader(dataflow).read(), dataflow.graph
    step = Step(graph, "training" if any(op.phase != "forward" for op in graph.ops) else "inference")
    step.parameters = sum(prod(x.shape) * x.count for x in graph.inputs if x.category == "weights")
    try:
        for part, fields in STEP_FIELDS.items():
            for key, field in fields.items():
                if facts.get(key) is not None:
                    setattr(getattr(step, part) if part else step, key, field.read(facts, key))
        step.alternatives = list(map(read_step, facts.get("alternatives", ())))
    except ValueError as error:
        raise InvalidGraphError(f"The graph {error}.") from None
    except (TypeError, AttributeError) as error:
        raise InvalidGraphError(f"The graph's own attributes are not as to_networkx writes them: {error}.") from error
    _add_unlisted_layers(step)
    return step


def incoming(dataflow: nx.DiGraph[Any]) -> dict[Hashable, Any]:
    """Each node's sources, with the edges from them. `pred` has the same, behind views that double the time."""
    return dict(dataflow.reverse(copy=False).adjacency())


def _add_unlisted_layers(step: Step) -> None:
    listed = {"", *(layer.name for layer in step.layers)}
    added: dict[str, Layer] = {}
    for op in step.graph.ops:
        if op.layer not in listed and op.role != "optimizer":
            layer = added.setdefault(op.layer, Layer(op.layer, op.type))
            layer.output_bytes += sum(tensor.nbytes for tensor in op.outputs)
    step.layers += added.values()


class _Reader:
    def __init__(self, dataflow: nx.DiGraph[Any], inherited: Device | None = None, depth: int = 0) -> None:
        self.dataflow, self.inherited, self.depth = dataflow, inherited, depth
        self.is_multigraph = dataflow.is_multigraph()
        self.inputs: dict[Hashable, Tensor] = {}
        self.ops: dict[Hashable, Op] = {}
        self.made: dict[Hashable, list[Tensor]] = {}

    def read(self) -> Graph:
        nodes, edges_into = dict(self.dataflow.nodes(data=True)), incoming(self.dataflow)
        for node in self.sorted_nodes(edges_into):
            try:
                self.add(node, nodes[node], edges_into[node])
            except ValueError as error:
                raise InvalidGraphError(f"The node {node!r} {error}.", node) from None
        return Graph(list(self.ops.values()), self.ordered_inputs(), self.outputs(), set(self.inputs))

    def sorted_nodes(self, edges_into: Mapping[Hashable, Mapping[Hashable, Any]]) -> list[Hashable]:
        """In the order in which they were added, as far as the edges allow."""
        seen: set[Hashable] = set()
        for node in self.dataflow:
            if not seen.issuperset(edges_into[node]):
                break
            seen.add(node)
        else:
            return list(self.dataflow)
        import networkx as nx

        position = {node: index for index, node in enumerate(self.dataflow)}
        try:
            return list(nx.lexicographical_topological_sort(self.dataflow, position.__getitem__))
        except nx.NetworkXUnfeasible:
            cycle = [edge[0] for edge in nx.find_cycle(self.dataflow)]
            path = " -> ".join(map(repr, [*cycle[:6], cycle[0]] if len(cycle) <= 6 else [*cycle[:6], ...]))
            raise InvalidGraphError(
                f"The graph has a cycle: {path}. Remove one of its edges; a loop is one node with a body.", cycle[0]
            ) from None

    def add(self, node: Hashable, facts: Facts, sources: Mapping[Hashable, Any]) -> None:
        name = node if type(node) is str else str(node)
        if facts.get("type") == INPUT:
            if sources:
                raise ValueError(f"is an Input, but has an edge from {next(iter(sources))!r}. Make it an op")
            self.inputs[node] = tensor = read_tensor(facts, name)
            tensor.device = read_device(facts)
            self.made[node] = [tensor]
            return
        described, attrs = facts.get("outputs", ()), facts.get("attrs", {})
        if not isinstance(described, list | tuple) or not all(isinstance(each, dict) for each in described):
            raise ValueError("needs a list of dicts for its outputs, each with a tensor, a shape and a dtype")
        if "outputs" not in facts and ("shape" in facts or "bytes" in facts):
            raise ValueError("has a size, but neither outputs nor type='Input'. Give it one of them")
        if not isinstance(attrs, dict):
            raise ValueError("needs a dict for its attrs")
        self.made[node] = outputs = [read_tensor(each, name) for each in described]
        kind, layer, phase = (
            str(facts.get("type") or UNTYPED),
            str(facts.get("layer", name)),
            facts.get("phase", "forward"),
        )
        if phase not in _PHASES:
            phase = one_of(facts, "phase", _PHASES) or "forward"
        op = Op(name, kind, [], outputs, layer, phase, attrs, requested=self.inherited, node=node)
        self.connect(op, sources)
        if not _USUAL_KEYS.issuperset(facts):
            op.name, op.role = str(facts.get("name", name)), one_of(facts, "role", _ROLES)
            op.requested = read_device(facts) or self.inherited
            if facts.get("body") is not None:
                self.add_body(op, facts)
            op.plan = read_plan(facts, op)
        self.ops[node] = op

    def connect(self, op: Op, sources: Mapping[Hashable, Any]) -> None:
        """An edge with no `slot` takes the first position that is free."""
        slots: dict[int, Tensor] = {}
        loose: list[Tensor] = []
        for source, between in sources.items():
            for edge in between.values() if self.is_multigraph else (between,):
                if (tensor := self.carried_by(edge, source)) is None:
                    op.after += (self.ops[source],) if source in self.ops else ()
                elif (slot := edge.get("slot")) is None or (
                    slot := slot if type(slot) is int else natural(edge, "slot")
                ) in slots:
                    loose.append(tensor)
                else:
                    slots[slot] = tensor
        try:
            op.inputs = [slots[at] if at in slots else loose.pop(0) for at in range(len(slots) + len(loose))]
        except IndexError:
            gap = next(at for at in range(len(slots) + 1) if at not in slots)
            raise ValueError(f"has no edge for its input {gap}. Add one, or renumber the `slot` of the rest") from None

    def carried_by(self, edge: Facts, source: Hashable) -> Tensor | None:
        """None for an edge that only orders two ops. An edge that names nothing carries the source's only tensor."""
        made, name = self.made[source], edge.get("tensor")
        if name is None:
            if "tensor" in edge or not made:
                return None
            if len(made) > 1:
                raise ValueError(f"has an edge from {source!r}, which makes several tensors. Name one with tensor=")
            return made[0]
        for tensor in made:
            if tensor.name == name or tensor.name == str(name):
                if edge.get("shape", tensor.shape) != tensor.shape or edge.get("dtype", tensor.dtype) != tensor.dtype:
                    _refuse_if_edited(edge, tensor, source)
                return tensor
        offer = ", ".join(repr(tensor.name) for tensor in made[:8]) or "nothing"
        raise ValueError(f"reads {name!r} from {source!r}, which has no such tensor. That makes {offer}")

    def add_body(self, op: Op, facts: Facts) -> None:
        if not hasattr(facts["body"], "pred") or self.depth >= _MAX_NESTING:
            raise ValueError(f"needs a directed graph for its body, nested at most {_MAX_NESTING} deep")
        op.body = body = _Reader(facts["body"], op.requested, self.depth + 1).read()
        op.trips, op.carried = natural(facts, "trips", 1), natural(facts, "carried", 0)
        for side, own, inner in (("inputs", op.inputs, body.inputs), ("outputs", op.outputs, body.outputs)):
            if len(own) != len(inner) or op.carried > len(own):
                raise ValueError(
                    f"has {len(own)} {side} and carries {op.carried}, and its body has {len(inner)}. "
                    "They must match one to one"
                )

    def ordered_inputs(self) -> list[Tensor]:
        listed = [self.inputs[node] for node in self.dataflow.graph.get("inputs", ()) if node in self.inputs]
        return list(dict.fromkeys([*listed, *self.inputs.values()]))

    def outputs(self) -> list[Tensor]:
        """An entry is a tensor's name, or a node and a name where several tensors have that name."""
        entries = self.dataflow.graph.get("outputs")
        if entries is None:
            return [y for node, op in self.ops.items() if not self.dataflow.out_degree(node) for y in op.outputs]
        if not isinstance(entries, list | tuple | set):
            raise InvalidGraphError(f"The graph's outputs must be a list of tensors' names, not {entries!r:.60}.")
        wanted = [
            (entry[0], str(entry[-1])) if isinstance(entry, tuple | list) else (None, str(entry)) for entry in entries
        ]
        found: dict[str, list[tuple[Hashable, Tensor]]] = {name: [] for _, name in wanted}
        for node, tensors in self.made.items():
            for tensor in tensors:
                if tensor.name in found:
                    found[tensor.name].append((node, tensor))
        return [_only_match(name, maker, found[name]) for maker, name in wanted]


def _only_match(name: str, maker: Hashable, found: list[tuple[Hashable, Tensor]]) -> Tensor:
    matches = [(node, tensor) for node, tensor in found if maker is None or node == maker]
    if not matches:
        raise InvalidGraphError(f"No node makes the graph's output {name!r}. Change graph.graph['outputs'].", maker)
    if len({node for node, _ in matches}) > 1:
        first, second = matches[0][0], matches[-1][0]
        raise InvalidGraphError(
            f"Both {first!r} and {second!r} make {name!r}. Write that output as {(second, name)!r}.", second
        )
    return matches[0][1]


def _refuse_if_edited(edge: Facts, tensor: Tensor, source: Hashable) -> None:
    """An edge repeats its tensor's size for readers. It may be stale, but a change made only there would be lost."""
    shape, dtype = edge.get("shape", tensor.shape), edge.get("dtype", tensor.dtype)
    if "bytes" in edge and isinstance(shape, tuple | list) and isinstance(dtype, str) and dtype in BITS:
        size = byte_size(read_tensor(edge, "").shape, dtype)
        if size != tensor.nbytes and size * tensor.count != edge["bytes"]:
            raise ValueError(
                f"has an edge that changes {tensor.name!r}. Change it on the node that makes it, {source!r}"
            )
