"""JAX's primitives, most of which are one instruction each. Its convolutions and windows are in jax_images.py."""

from __future__ import annotations

from math import prod
from string import ascii_letters
from typing import TYPE_CHECKING

from floodmark.analyzer.graph.ops import Op
from floodmark.analyzer.runtimes.xla.builder import Builder
from floodmark.analyzer.runtimes.xla.hlo import Instruction, storage
from floodmark.analyzer.runtimes.xla.rules import arithmetic, movement
from floodmark.analyzer.runtimes.xla.rules.movement import settings_of
from floodmark.analyzer.runtimes.xla.rules.products import contract

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule

_FUNCTIONS = {"sub": "subtract", "mul": "multiply", "div": "divide", "max": "maximum", "pow": "power"}
_FUNCTIONS |= {"convert_element_type": "convert"}
_OTHER_FUNCTIONS = """
    abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp clz complex conj cos cosh
    digamma eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt imag is_finite le le_to lgamma log log1p logistic lt
    lt_to min ne neg next_trip nextafter not or population_count real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt tan tanh xor
"""


def _elementwise(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    if op.type == "square" or (op.type == "integer_pow" and op.attrs["y"] == 2):
        return b.map("multiply", xs[0], xs[0])
    if op.type == "integer_pow":
        return xs[0] if op.attrs["y"] == 1 else b.map(f"power {op.attrs['y']}", xs[0])
    if op.type == "select_n" and (xs[0].is_filled_with(0) or xs[0].is_filled_with(1)):
        return xs[1 + xs[0].is_filled_with(1)]
    if op.type == "bitcast_convert_type" and xs[0].shape != op.outputs[0].shape:
        return b.add("slice", xs, op.outputs[0].shape, op.outputs[0].dtype, op.type)
    return b.map(_FUNCTIONS.get(op.type, op.type), *xs, dtype=op.outputs[0].dtype)


def _transpose(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    """A product whose result is transposed swaps its operands instead (AlgebraicSimplifier)."""
    x, order = xs[0], op.attrs["permutation"]
    product = storage(x)
    if product.opcode == "dot" and isinstance(product.detail, tuple) and len(product.shape) > 1:
        *batch, rows, columns = product.shape
        ends = [axis for axis in range(len(order) + 1) if prod(x.shape[axis:]) in (rows * columns, columns)]
        for start, middle in ((start, middle) for start in ends for middle in ends if start < middle):
            if (
                order == (*range(start), *range(middle, len(order)), *range(start, middle))
                and prod(x.shape[middle:]) == columns
                and prod(x.shape[:start]) == prod(batch)
            ):
                return b.add(
                    "dot", product.operands[::-1], (*batch, columns, rows), product.dtype, product.detail[::-1]
                )
    return b.transpose(x, order)


def _dot(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    summed, batch = op.attrs["dimension_numbers"]
    left = ascii_letters[: len(xs[0].shape)]
    shared = {theirs: left[ours] for pair in (summed, batch) for ours, theirs in zip(*pair, strict=True)}
    right = "".join(shared.get(axis, ascii_letters[len(left) + axis]) for axis in range(len(xs[1].shape)))
    free = "".join(letter for letter in left + right if letter not in shared.values())
    return contract(b, op, xs, f"{left},{right}->{''.join(left[axis] for axis in batch[0])}{free}")


def _slice(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    x, shape = xs[0], op.outputs[0].shape
    is_of_pieces = op.type == "slice" and x.opcode == "concatenate" and x.axes
    if is_of_pieces and (piece := movement.piece_of(x, op.attrs["start_indices"][x.axes[0]], shape)):
        return piece
    return b.move("slice", xs, shape, settings_of(op))


def _position(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    """One reduction finds the extreme and its place (AlgebraicSimplifier), so a metric may share a softmax's."""
    extreme = b.reduce(op.type.replace("arg", "reduce_"), xs[0], op.attrs["axes"])
    return b.map("position", extreme, dtype=op.outputs[0].dtype)


def _empty_stack(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    stack = op.outputs[0]
    return Instruction("broadcast", [b.full(0, (), stack.dtype)], stack.shape, b.native(stack.dtype), op, stacked=True)


def _write_row(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    stack, row, trip = xs
    return b.add("update", [stack, b.reshape(row, (1, *row.shape)), trip], stack.shape)


def _random_bits(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    """Threefry is written out as elementwise ops on each element's index."""
    result = op.outputs[0]
    key = b.broadcast(b.reduce("Sum", xs[0], range(len(xs[0].shape))), result.shape, ())
    return b.map("random", b.add("iota", [], result.shape, "uint32"), key, dtype=result.dtype)


def _barrier(b: Builder, op: Op, xs: list[Instruction]) -> list[Instruction]:
    """No value is read on before all have been made. For that, each is written in place with an empty result of all."""
    for x in xs:
        storage(x).sealed = True
    made = [x for x in xs if storage(x).opcode not in ("parameter", "constant", "broadcast")]
    token = b.add("opaque", made, (0,), "bool", op.name)
    return [b.reshape(b.add("update", [storage(x), token], storage(x).shape), x.shape) if x in made else x for x in xs]


def _kernel(b: Builder, op: Op, xs: list[Instruction]) -> list[Instruction]:
    return [b.add("opaque", xs, y.shape, y.dtype, (settings_of(op), slot)) for slot, y in enumerate(op.outputs)]


def _all_reduce(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    """It works in place, on a tensor that has been written out."""
    storage(xs[0]).sealed = True
    return _reshard(b, op, xs)


def _reshard(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    x, shape = xs[0], op.outputs[0].shape
    if x.opcode == "broadcast" and not x.axes:
        return b.broadcast(x.operands[0], shape)
    if all(size <= whole for size, whole in zip(shape, x.shape, strict=True)):
        return b.move("slice", xs, shape, op.type)
    return b.add("opaque", xs, shape, detail=op.type)


RULES: dict[str, Rule] = {
    " ".join(_FUNCTIONS) + _OTHER_FUNCTIONS + "square integer_pow": _elementwise,
    "add_any": lambda b, op, xs: arithmetic.accumulate(b, *xs),
    "copy stop_gradient name device_put sharding_constraint pvary squeeze expand_dims": lambda b, op, xs: xs[0],
    "softmax log_softmax": lambda b, op, xs: xs[0],
    "reshape": lambda b, op, xs: b.transpose(xs[0], op.attrs.get("dimensions") or range(len(xs[0].shape))),
    "broadcast_in_dim": lambda b, op, xs: b.broadcast(xs[0], op.outputs[0].shape, op.attrs["broadcast_dimensions"]),
    "transpose": _transpose,
    "dot_general": _dot,
    "iota": lambda b, op, xs: b.add("iota", [], op.outputs[0].shape, op.outputs[0].dtype, op.attrs["dimension"]),
    "empty": lambda b, op, xs: b.full(0, op.outputs[0].shape, op.outputs[0].dtype),
    "slice dynamic_slice": _slice,
    "rev": lambda b, op, xs: b.add("slice", xs, xs[0].shape, detail=op.type),
    "split unstack": movement.split,
    "concatenate stack": movement.concatenate,
    "tile": movement.tile,
    "pad": lambda b, op, xs: b.move("pad", xs, op.outputs[0].shape, settings_of(op)),
    "gather": lambda b, op, xs: b.add("gather", xs, op.outputs[0].shape, detail=settings_of(op)),
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": movement.scatter,
    "dynamic_update_slice": lambda b, op, xs: b.add("update", xs, xs[0].shape),
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor": (
        lambda b, op, xs: b.reduce(op.type, xs[0], op.attrs["axes"])
    ),
    "argmax argmin": _position,
    "cumsum cumprod cummax cummin cumlogsumexp": arithmetic.running_total,
    "empty_stack": _empty_stack,
    "read_row": lambda b, op, xs: b.move("slice", xs, (1, *op.outputs[0].shape), None),
    "write_row": _write_row,
    "random_bits": _random_bits,
    "random_seed random_wrap random_unwrap random_split random_fold_in random_clone": _kernel,
    "cudnn_lstm cudnn_lstm_gradient cudnn_attention cudnn_attention_gradient": _kernel,
    "optimization_barrier": _barrier,
    "all_reduce": _all_reduce,
    "reshard": _reshard,
}
