"""Makes instructions, merging equal ones (XLA's HloCSE) and dropping needless ones (AlgebraicSimplifier)."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import prod

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.runtimes.xla.hlo import Instruction, Opcode, storage

_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_COMMUTATIVE = ("add", "multiply")


class Builder:
    """Builds one computation. What it makes is attributed to `op`."""

    def __init__(self, op: Op, capability: tuple[int, int], trips: int) -> None:
        self.op = op
        self.capability = capability
        self.trips = trips  # of the loop whose body this is
        self._made: dict[Hashable, Instruction] = {}

    def add(
        self,
        opcode: Opcode,
        operands: Sequence[Instruction],
        shape: Shape,
        dtype: str | None = None,
        detail: Hashable = None,
        axes: tuple[int, ...] = (),
    ) -> Instruction:
        dtype = self.native(dtype or operands[0].dtype)
        if opcode == "update" and operands[1].shape == shape and operands[1].elements:
            return operands[1]  # it replaces the whole, as a prefill does a cache
        if opcode in ("update", "scatter"):
            operands = [stored(operands[0]), *operands[1:]]
        scope = self.op.attrs.get("scope") if opcode not in ("constant", "broadcast", "reshape") else None
        read = frozenset(operands) if detail in _COMMUTATIVE else tuple(operands)
        key = opcode, read, shape, dtype, detail, axes, scope
        if key not in self._made:
            self._made[key] = Instruction(opcode, list(operands), shape, dtype, self.op, detail, axes)
        return self._made[key]

    def full(self, value: Hashable, shape: Shape, dtype: str) -> Instruction:
        return self.broadcast(self.add("constant", [], (), dtype, value), shape)

    def like(self, x: Instruction, value: float) -> Instruction:
        return self.full(value, x.shape, x.dtype)

    def map(self, function: str, *operands: Instruction, dtype: str | None = None) -> Instruction:
        """Operands broadcast as in NumPy. The result has the type of the last one, unless told."""
        shape = _joint_shape([x.shape for x in operands])
        dtype = self.native(dtype or operands[-1].dtype)
        xs = [self.broadcast(x, shape) for x in operands]
        if function in _NEUTRAL:
            if xs[1].is_filled_with(_NEUTRAL[function]):
                return xs[0]
            if function in _COMMUTATIVE and xs[0].is_filled_with(_NEUTRAL[function]):
                return xs[1]
        if function == "convert" and xs[0].dtype == dtype:
            return xs[0]
        if function == "convert" and (xs[0].is_filled_with(0) or xs[0].is_filled_with(1)):
            return self.full(int(xs[0].is_filled_with(1)), shape, dtype)
        if all(x.opcode == "broadcast" for x in xs) and len(spread := {x.axes for x in xs} - {()}) <= 1:
            small = self.map(function, *(x.operands[0] for x in xs), dtype=dtype)
            return self.broadcast(small, shape, spread.pop() if spread else ())
        return self.add("map", xs, shape, dtype, function)

    def broadcast(self, x: Instruction, shape: Shape, axes: Iterable[int] | None = None) -> Instruction:
        if x.elements == prod(shape):
            return self.reshape(x, shape)
        places = list(range(len(shape) - len(x.shape), len(shape)) if axes is None else axes)
        if x.opcode == "broadcast":
            x, places = x.operands[0], [places[axis] for axis in x.axes]
        kept = tuple(place for place, size in zip(places, x.shape, strict=True) if size != 1)
        return self.add("broadcast", [self.reshape(x, squeezed(x.shape))], shape, axes=kept)

    def reshape(self, x: Instruction, shape: Shape) -> Instruction:
        if x.opcode == "reshape":
            x = x.operands[0]
        if x.shape == shape:
            return x
        if x.opcode == "broadcast" and (axes := _axes_after_reshape(x, shape)) is not None:
            return self.add("broadcast", x.operands, shape, axes=axes)
        return self.add("reshape", [x], shape)

    def transpose(self, x: Instruction, order: Sequence[int]) -> Instruction:
        shape = tuple(x.shape[axis] for axis in order)
        if x.opcode == "transpose":
            x, order = x.operands[0], [x.axes[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.opcode == "broadcast" and (axes := [order.index(axis) for axis in x.axes]) == sorted(axes):
            return self.broadcast(x.operands[0], shape, axes)
        return self.add("transpose", [x], shape, axes=tuple(order))

    def move(self, opcode: Opcode, operands: Sequence[Instruction], shape: Shape, detail: Hashable) -> Instruction:
        """A slice or a padding of the first operand."""
        x = operands[0]
        if x.elements == prod(shape):
            return self.reshape(x, shape)
        if x.is_filled_with(0) or (opcode == "slice" and x.opcode == "broadcast" and not x.axes):
            return self.broadcast(x.operands[0] if x.operands else x, shape)
        return self.add(opcode, operands, shape, detail=detail)

    def reduce(self, function: str, x: Instruction, axes: Iterable[int]) -> Instruction:
        """The reduced dimensions stay, with size 1."""
        axes = tuple(sorted({axis % len(x.shape) for axis in axes if x.shape[axis] != 1}))
        if not axes:
            return x
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        reduced = self.add("reduce", [x], kept, detail=function, axes=axes)
        return self.reshape(reduced, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))

    def native(self, dtype: str) -> str:
        """Before Ampere, XLA computes bfloat16 as float32 and drops the conversions in between."""
        return "float32" if dtype == "bfloat16" and self.capability < (8, 0) else dtype


def stored(x: Instruction) -> Instruction:
    """A constant is part of the program; what is returned or written to needs a buffer."""
    return Instruction("copy", [x], x.shape, x.dtype, x.origin) if storage(x).opcode == "constant" else x


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _joint_shape(shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def _axes_after_reshape(broadcast: Instruction, shape: Shape) -> tuple[int, ...] | None:
    """Where the operand's dimensions are in `shape`, if the reshape leaves each of them whole."""
    places = {(prod(shape[:axis]), size): axis for axis, size in enumerate(shape)}
    wanted = [(prod(broadcast.shape[:axis]), broadcast.shape[axis]) for axis in broadcast.axes]
    return tuple(places[key] for key in wanted) if all(key in places for key in wanted) else None
