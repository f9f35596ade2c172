"""Ops that move or repeat elements without computing."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.runtimes.xla.builder import Builder, squeezed
from floodmark.analyzer.runtimes.xla.hlo import Instruction

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule


def settings_of(op: Op) -> Hashable:
    """What tells two ops of one type on the same inputs apart."""
    return op.type, tuple(sorted(op.attrs.items()))


def _transpose(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    if (order := op.inputs[1].value) is None:
        return b.add("gather", xs, op.outputs[0].shape)
    return b.transpose(xs[0], [axis % len(xs[0].shape) for axis in order.tolist()])


def tile(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    pairs = zip(op.outputs[0].shape, xs[0].shape, strict=True)
    shape = tuple(size for tiled, one in pairs for size in (tiled // max(one, 1), one))
    return b.broadcast(xs[0], shape, range(1, len(shape), 2))


def _slice(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    x, shape, begin = xs[0], op.outputs[0].shape, op.inputs[1].value
    plain = not any(op.attrs.get(f"{mask}_mask") for mask in ("ellipsis", "new_axis"))
    if x.opcode == "concatenate" and x.axes and plain and begin is not None and x.axes[0] < len(begin):
        axis = x.axes[0]
        start = 0 if op.attrs.get("begin_mask", 0) >> axis & 1 else int(begin[axis]) % x.shape[axis]
        if piece := piece_of(x, start, shape):
            return piece
    return b.move("slice", xs, shape, settings_of(op))


def piece_of(joined: Instruction, start: int, shape: Shape) -> Instruction | None:
    """A slice that undoes a concatenation is what went into it. Written-out timesteps are full of these."""
    for piece in joined.operands:
        if not start:
            return piece if squeezed(piece.shape) == squeezed(shape) else None
        start -= piece.shape[joined.axes[0]]
    return None


def split(b: Builder, op: Op, xs: list[Instruction]) -> list[Instruction]:
    x = xs[op.type == "Split"]
    if x.opcode == "concatenate" and [squeezed(y.shape) for y in op.outputs] == [squeezed(y.shape) for y in x.operands]:
        return x.operands
    return [b.move("slice", [x], y.shape, (op.name, index)) for index, y in enumerate(op.outputs)]


def concatenate(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    shape = op.outputs[0].shape
    if op.type in ("Pack", "stack"):
        axis = op.attrs.get("axis", 0) % len(shape)
        pieces = [b.reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in xs]
    else:
        pieces = [x for x in (xs[:-1] if op.type == "ConcatV2" else xs) if x.elements]
    if len(pieces) == 1:
        return pieces[0]
    axes = tuple(axis for axis, size in enumerate(shape) if pieces and size != pieces[0].shape[axis])
    return b.add("concatenate", pieces, shape, op.outputs[0].dtype, axes=axes)


def _pad(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    operands = [xs[-1], *xs[:-1]] if op.type == "StridedSliceGrad" else xs
    return b.move("pad", operands, op.outputs[0].shape, settings_of(op))


def _gather(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.add("gather", xs, op.outputs[0].shape, detail=settings_of(op))


def _scatter_into_zeros(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result = op.outputs[0]
    rows, indices = (xs[1], xs[0]) if op.type == "ScatterNd" else xs[:2]
    return b.add("scatter", [b.full(0, result.shape, result.dtype), rows, indices], result.shape, detail=op.type)


def scatter(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    target, indices, rows = xs
    return b.add("scatter", [target, rows, indices], target.shape, detail=op.type)


RULES: dict[str, Rule] = {
    "Reshape ExpandDims Squeeze": lambda b, op, xs: xs[0],
    "Transpose ConjugateTranspose": _transpose,
    "BroadcastTo": lambda b, op, xs: b.broadcast(xs[0], op.outputs[0].shape),
    "Fill": lambda b, op, xs: b.broadcast(xs[1], op.outputs[0].shape),
    "OnesLike": lambda b, op, xs: b.like(xs[0], 1),
    "Range": lambda b, op, xs: b.add("iota", [], op.outputs[0].shape, op.outputs[0].dtype),
    "Tile": tile,
    "Slice StridedSlice": _slice,
    "ReverseV2 Roll": lambda b, op, xs: b.add("slice", xs, xs[0].shape, detail=op.type),
    "Split SplitV Unpack": split,
    "ConcatV2 Pack": concatenate,
    "Pad PadV2 MirrorPad StridedSliceGrad": _pad,
    "MatrixBandPart": lambda b, op, xs: b.map(op.type, *xs, dtype=xs[0].dtype),
    "GatherV2 GatherNd ResourceGather ReverseSequence MirrorPadGrad": _gather,
    "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd ScatterNd": _scatter_into_zeros,
    "TensorScatterAdd TensorScatterSub TensorScatterUpdate TensorScatterMax TensorScatterMin": scatter,
    "XlaDynamicUpdateSlice": lambda b, op, xs: b.add("update", xs, xs[0].shape),
}
