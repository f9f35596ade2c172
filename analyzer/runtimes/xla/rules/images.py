"""Convolutions as cuDNN gets them, pooling and resizing."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.runtimes.xla.builder import Builder, squeezed
from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.runtimes.xla.rules.arithmetic import channel_axis
from floodmark.analyzer.runtimes.xla.rules.movement import settings_of

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule


def _convolution(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    image, weights = xs
    result = op.outputs[0].shape
    return cudnn(b, op, "forward", [_evenly_padded(b, op, image, weights.shape, result), weights], result)


def _filter_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    image, _, gradient = xs
    shape = op.outputs[0].shape
    image, axes = _evenly_padded(b, op, image, shape, gradient.shape), _spatial_axes(op, image)
    channels = channel_axis(op, image)
    is_simple = prod(op.attrs["strides"]) == 1 and image.shape[channels] == shape[-2] and "Depthwise" not in op.type
    narrow = sum(gradient.shape[axis] <= width for axis, width in zip(axes, shape, strict=False))
    is_conv1d = gradient.opcode == "reshape" and squeezed(gradient.operands[0].shape) == squeezed(gradient.shape)
    if not is_simple or narrow <= is_conv1d:
        return cudnn(b, op, "filter_gradient", [image, gradient], shape)
    # XLA knows a filter's gradient by its wide window, and a Conv1D's by the reshape ahead of it (conv_rewriter.cc).
    # Any other runs as a forward convolution, on copies of both operands with the batch and the channels swapped.
    image = b.transpose(image, [{0: channels, channels: 0}.get(axis, axis) for axis in range(len(shape))])
    order = [*axes, 0, channels]
    result = tuple(shape[order.index(axis)] for axis in range(len(shape)))
    return b.transpose(cudnn(b, op, "forward", [image, b.transpose(gradient, order)], result), order)


def _input_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    _, weights, gradient = xs
    shape, axes = op.outputs[0].shape, _spatial_axes(op, gradient)
    strides = op.attrs["strides"]
    grouped = op.type.startswith("Depthwise") or weights.shape[-2] != shape[channel_axis(op, gradient)]
    if not grouped and (prod(weights.shape[:-2]) > 1 or prod(strides) > 1):
        padded = _even_shape(op, shape, weights.shape, gradient.shape, axes)
        return b.move("slice", [cudnn(b, op, "input_gradient", [gradient, weights], padded)], shape, None)
    # These run as forward convolutions, over a gradient with zeros between its elements where there is a stride.
    if prod(strides) > 1:
        spread = list(gradient.shape)
        for axis, width in zip(axes, weights.shape, strict=False):
            spread[axis] = shape[axis] + width - 1
        gradient = b.move("pad", [gradient], tuple(spread), None)
    return cudnn(b, op, "forward", [gradient, weights], shape)


def cudnn(b: Builder, op: Op, kind: str, operands: list[Instruction], shape: Shape) -> Instruction:
    """HeuristicLayoutAssignment in the GPU's layout_assignment.cc picks channels first or last."""
    image = operands[0]
    channels, spatial = channel_axis(op, image), _spatial_axes(op, image)
    tensor_cores = b.capability >= ((7, 0) if image.dtype in ("float16", "bfloat16") else (9, 0))
    last = tensor_cores and len(spatial) == 2 and image.dtype != "float64"
    layout = (0, *spatial, channels) if last else (0, channels, *spatial)
    # The strides and the direction tell apart calls that have the same operands.
    return b.add("convolution", [*operands, b.full(settings_of(op), (), "int32")], shape, detail=kind, axes=layout)


def _spatial_axes(op: Op, image: Instruction) -> list[int]:
    return [axis for axis in range(1, len(image.shape)) if axis != channel_axis(op, image)]


def _evenly_padded(b: Builder, op: Op, image: Instruction, weights: Shape, result: Shape) -> Instruction:
    return b.move("pad", [image], _even_shape(op, image.shape, weights, result, _spatial_axes(op, image)), None)


def _even_shape(op: Op, image: Shape, weights: Shape, result: Shape, axes: list[int]) -> Shape:
    """cuDNN pads both sides alike, so an odd row of padding must be in the image already."""
    shape = list(image)
    dilations = op.attrs.get("dilations") or (1,) * len(image)
    for axis, width in zip(axes, weights, strict=False):
        reach = (result[axis] - 1) * op.attrs["strides"][axis] + (width - 1) * dilations[axis] + 1
        shape[axis] += max(reach - image[axis], 0) % 2
    return tuple(shape)


def _pool(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    y = b.add("window", xs[:1], op.outputs[0].shape, detail=(prod(op.attrs["ksize"]), settings_of(op)))
    return b.map("divide", y, b.like(y, prod(op.attrs["ksize"]))) if op.type.startswith("Avg") else y


def scatter_to_maxima(b: Builder, op: Op, image: Instruction, gradient: Instruction, window: Shape) -> Instruction:
    """XLA finds each maximum again, with an int32 array for each of its coordinates."""
    words = 1 + len(image.shape)
    places = b.add("argwindow", [image], (words, gradient.elements), "int32", (prod(window) / words, op.name))
    return b.add("scatter", [b.like(image, 0), gradient, places], image.shape)


def _average_pool_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    shares = b.map("divide", xs[1], b.like(xs[1], prod(op.attrs["ksize"])))
    overlap = prod(op.attrs["ksize"]) / prod(op.attrs["strides"])
    return b.add("window", [shares], op.outputs[0].shape, detail=(overlap, settings_of(op)))


def _resize(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result = op.outputs[0]
    return b.add("window", xs[:1], result.shape, result.dtype, (4 if "Bilinear" in op.type else 1, settings_of(op)))


def _resize_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result = op.outputs[0]
    by_pixel = b.transpose(xs[0], [1, 2, 0, 3])
    return b.add("scatter", [b.full(0, result.shape, result.dtype), by_pixel], result.shape)


def _rearrange_blocks(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.add("slice", xs, op.outputs[0].shape, detail=settings_of(op))


RULES: dict[str, Rule] = {
    "Conv2D Conv3D DepthwiseConv2dNative": _convolution,
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": _filter_gradient,
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": _input_gradient,
    "MaxPool MaxPool3D AvgPool AvgPool3D": _pool,
    "MaxPoolGrad MaxPool3DGrad": lambda b, op, xs: scatter_to_maxima(b, op, xs[0], xs[2], op.attrs["ksize"]),
    "AvgPoolGrad AvgPool3DGrad": _average_pool_gradient,
    "ResizeBilinear ResizeNearestNeighbor": _resize,
    "ResizeBilinearGrad": _resize_gradient,
    "SpaceToBatchND BatchToSpaceND SpaceToDepth DepthToSpace": _rearrange_blocks,
}
