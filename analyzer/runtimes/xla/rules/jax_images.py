"""JAX's one convolution, which XLA matches to one of cuDNN's three (conv_rewriter.cc), and its windows."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.runtimes.xla.builder import Builder
from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.runtimes.xla.rules.images import cudnn, scatter_to_maxima
from floodmark.analyzer.runtimes.xla.rules.movement import settings_of

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule


def _convolution(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    """Operands are first put as TensorFlow has them: images with channels last, and filters as [*spatial, in, out]."""
    (left, right), result, attrs = xs, op.outputs[0].shape, op.attrs
    (n, c, *spatial), (o, i, *window), (result_n, result_c, *places) = attrs["dimension_numbers"]
    sizes, widths = [left.shape[axis] for axis in spatial], [right.shape[axis] for axis in window]
    counts, lows = [result[axis] for axis in places], [low for low, _ in attrs["padding"]]
    strides, holes, dilations = attrs["window_strides"], attrs["lhs_dilation"], attrs["rhs_dilation"]
    is_simple = prod(strides) == 1 and attrs["feature_group_count"] == 1 and min(lows, default=0) >= 0
    kernel = _unreversed(b, right) or right
    is_reversed = kernel is not right
    order = [result_n, *places, result_c]

    if is_simple and prod(dilations) == 1 and (is_reversed or prod(holes) > prod(widths) == 1):
        reach = [(size - 1) * hole + width for size, hole, width in zip(sizes, holes, widths, strict=True)]
        backward = [width - 1 - low for width, low in zip(widths, lows, strict=True)]
        shape = tuple(result[axis] for axis in order)
        operands = [b.transpose(left, [n, *spatial, c]), b.transpose(kernel, [*window, o, i])]
        y = b.move(
            "slice", [cudnn(b, op, "input_gradient", operands, _even(shape, reach, backward, holes))], shape, None
        )
    else:
        reach = [(x - 1) * s + (w - 1) * d + 1 for x, s, w, d in zip(counts, strides, widths, dilations, strict=True)]
        has_large_window = prod(dilations) > 1 or all(w > x for w, x in zip(widths, counts, strict=True))
        if is_simple and prod(holes) == 1 and has_large_window:
            image, order = b.transpose(left, [c, *spatial, n]), [*places, result_n, result_c]
            other, kind, slack = b.transpose(right, [i, *window, o]), "filter_gradient", dilations
        else:
            image = b.transpose(left, [n, *spatial, c])
            other, kind, slack = b.transpose(kernel, [*window, i, o]), "forward", strides
        padded = (
            _even(image.shape, reach, lows, slack) if prod(holes) == 1 else (image.shape[0], *reach, image.shape[-1])
        )
        y = cudnn(b, op, kind, [b.move("pad", [image], padded, None), other], tuple(result[axis] for axis in order))
    return b.transpose(y, [order.index(axis) for axis in range(len(order))])


def _unreversed(b: Builder, x: Instruction) -> Instruction | None:
    """A transposed convolution reverses its filter axis by axis, and then swaps the channels."""
    if x.opcode == "transpose":
        source = _unreversed(b, x.operands[0])
        return source and b.transpose(source, x.axes)
    if (x.opcode, x.detail) == ("slice", "rev"):
        return _unreversed(b, x.operands[0]) or x.operands[0]
    return None


def _even(image: Shape, reach: Sequence[int], lows: Sequence[int], slack: Sequence[int]) -> Shape:
    """cuDNN pads both sides alike, so the difference must be in the image. A stride may leave some rows unread."""
    sizes = []
    for size, far, low, step in zip(image[1:-1], reach, lows, slack, strict=True):
        least = far - size - low
        sizes.append(size + abs(low - max(least, min(low, least + step - 1))))
    return image[0], *sizes, image[-1]


def _window(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    elements = prod(op.attrs["window_dimensions"]) / prod(op.attrs["base_dilation"])
    return b.add("window", xs, op.outputs[0].shape, detail=(elements, settings_of(op)))


def _max_pool_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    gradient, image = xs
    padded = tuple(size + sum(edges) for size, edges in zip(image.shape, op.attrs["padding"], strict=True))
    spread = scatter_to_maxima(b, op, b.move("pad", [image], padded, None), gradient, op.attrs["window_dimensions"])
    return b.move("slice", [spread], image.shape, None)


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max reduce_window_min reduce_window_sum": _window,
    "select_and_scatter_add": _max_pool_gradient,
}
