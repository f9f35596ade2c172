"""An ONNX graph as plain objects, free of protobuf and of concrete sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.graph.step import Event
from floodmark.analyzer.orders.topological import depth_first

MAX_STORED_ELEMENTS = 512  # a larger constant is a weight, and is not read

Array = NDArray[Any]
Dim = int | str | None  # a size, a symbol, or unknown
Dims = tuple[Dim, ...]
_NUMBERS = {int}


class UnknownShapeError(LookupError):
    """A rule needs a size that is not known before the run."""


@dataclass(slots=True, eq=False)
class Fact:
    """What is known of a tensor. Facts never change; equal ones are mostly one object, so that they can be keys."""

    dtype: str  # empty where unknown
    shape: Dims | None = None
    value: Array | None = None
    items: tuple[tuple[Dims, int], ...] | None = None  # a sequence's tensors, as runs of one shape

    @property
    def resolved(self) -> bool:
        return bool(self.dtype) and self.shape is not None and _NUMBERS.issuperset(map(type, self.shape))

    @property
    def sizes(self) -> Shape:
        """The shape, whose dimensions are numbers if the fact is resolved."""
        if self.shape is None:
            raise UnknownShapeError
        return self.shape  # type: ignore[return-value]

    @property
    def size(self) -> int:
        if not _NUMBERS.issuperset(map(type, self.sizes)):
            raise UnknownShapeError
        return prod(self.sizes)

    def length(self, axis: int) -> int:
        if type(size := self.sizes[axis]) is not int:
            raise UnknownShapeError
        return size

    @property
    def rank(self) -> int:
        return -1 if self.shape is None else len(self.shape)


UNKNOWN = Fact("")
ABSENT = Fact("uint8", (0,))  # an optional input or output that is left out; its name is ""


class Pool:
    """Hands out one object for equal facts."""

    def __init__(self) -> None:
        self._facts: dict[object, Fact] = {}

    def share(self, fact: Fact) -> Fact:
        if fact is ABSENT or (fact.value is not None and fact.value.size > MAX_STORED_ELEMENTS):
            return fact
        data = None if fact.value is None else fact.value.tobytes()
        return self._facts.setdefault((fact.dtype, fact.shape, data, fact.items), fact)

    def constant(self, value: Array) -> Fact:
        return self.share(Fact(value.dtype.name, value.shape, value))


@dataclass(slots=True, eq=False)
class Node:
    name: str
    op: str  # with its domain in front, unless that is ONNX's own
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)  # hashable values; shared between copies, so never changed
    layer: str = ""
    index: int = 0  # ONNX Runtime's: the place in the file, and later for a node that it adds
    bodies: dict[str, Net] = field(default_factory=dict)
    captures: tuple[str, ...] = ()  # the outer tensors that its bodies read

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.captures] if self.captures else self.inputs

    def input(self, slot: int) -> str:
        return self.inputs[slot] if slot < len(self.inputs) else ""

    def find_captures(self) -> None:
        self.captures = tuple(dict.fromkeys(name for body in self.bodies.values() for name in body.free_names()))


@dataclass(slots=True, eq=False)
class Net:
    """Nodes in a valid order. A tensor's name is unique in the whole model."""

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.walk()

    def free_names(self) -> list[str]:
        """What it reads but does not define: constants, and tensors of outer graphs."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs if name)}
        read = dict.fromkeys([*(name for node in self.nodes for name in node.reads), *self.outputs])
        return [name for name in read if name not in defined]

    def sort(self) -> None:
        """Into the order in which ONNX Runtime visits them."""
        nodes = sorted(self.nodes, key=lambda node: node.index)
        self.nodes = [nodes[place] for place in depth_first(sources_of(nodes))]

    def copy(self) -> Net:
        nodes = [
            Node(n.name, n.op, n.inputs[:], n.outputs[:], n.attrs, n.layer, n.index, _copies(n.bodies), n.captures)
            for n in self.nodes
        ]
        return Net(nodes, self.inputs[:], self.outputs[:])


class Derived(NamedTuple):
    """A constant that the runtime works out as it loads the model. It may take the name of the one it replaces."""

    name: str
    sources: tuple[str, ...]
    temporaries: int  # copies of its source that exist while it is made


@dataclass(eq=False)
class Model:
    net: Net
    opsets: dict[str, int]
    constants: dict[str, Fact]
    declared: dict[str, Fact]  # the types that the file states
    overridable: set[str]  # initializers that a caller may feed, which the runtime therefore never folds
    layer_types: dict[str, str]
    owners: dict[str, str]  # a constant's layer
    external: set[str]  # the constants that are stored in other files
    next_index: int
    warnings: list[str]
    static: dict[str, Fact] = field(default_factory=dict)  # what the runtime knows before it sees an input
    attribute_weights: set[str] = field(default_factory=set)  # constants that stand for a node's lists, such as trees
    derived: list[Derived | None] = field(default_factory=list)  # in order, with None where a pass ends
    loading: list[Event] = field(default_factory=list)

    def copy(self) -> Model:
        return replace(self, net=self.net.copy(), constants=dict(self.constants), static=dict(self.static), derived=[])


def sources_of(nodes: list[Node]) -> list[list[int]]:
    """For each node, the places of those that feed it."""
    made_by = {name: place for place, node in enumerate(nodes) for name in node.outputs if name}
    return [[made_by[name] for name in node.reads if name in made_by] for node in nodes]


def broadcast(*shapes: Dims | None) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    return tuple([_common(dims) for dims in zip(*[(1,) * (rank - len(s)) + s for s in known], strict=True)])


def _common(dims: Sequence[Dim]) -> Dim:
    others = set(dims) - {1}
    if len(others) < 2:
        return others.pop() if others else 1
    sizes = [dim for dim in others if isinstance(dim, int)]
    if len(sizes) > 1:
        raise ValueError("they do not broadcast")
    return sizes[0] if sizes else None


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def _copies(bodies: dict[str, Net]) -> dict[str, Net]:
    return bodies and {name: body.copy() for name, body in bodies.items()}
