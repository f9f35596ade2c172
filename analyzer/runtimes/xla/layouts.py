"""Spreads the layouts that cuDNN wants through the graph, and transposes where they meet others.

These are XLA's LayoutAssignment and LayoutNormalization. A layout here leaves out dimensions of size 1.
"""

from __future__ import annotations

from collections.abc import Iterable

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.runtimes.xla.hlo import Computation, Instruction

Layout = tuple[int, ...]
_KEEP_LAYOUT = ("map", "slice", "pad", "concatenate", "window", "update", "scatter", "argwindow")


def assign_layouts(computation: Computation, in_loop: bool) -> None:
    """Afterwards a reshape moves no bytes, and a transpose does."""
    _spread(computation, in_loop)
    copies: dict[tuple[Instruction, Layout], Instruction] = {}

    def arranged(x: Instruction, layout: Layout | None, reader: Instruction) -> Instruction:
        if layout is None or layout == layout_of(x) or x.opcode in ("broadcast", "iota", "constant"):
            return x
        if (x, layout) not in copies:
            origin = reader.origin if x.opcode == "parameter" else x.origin
            axes = tuple(range(len(x.shape)))
            copies[x, layout] = Instruction("transpose", [x], x.shape, x.dtype, origin, None, axes, None, layout)
            copies[x, layout].argument = x.argument
        return copies[x, layout]

    def rule(each: Instruction) -> Instruction:
        if each.opcode == "reshape" and _wanted(each, 0) is None:
            layout, each.layout = layout_of(each), None
            each.operands = [arranged(each.operands[0], _plain(each.operands[0].shape), each)]
            return arranged(each, layout, each)
        if each.opcode != "transpose":
            each.operands = [arranged(x, _wanted(each, index), each) for index, x in enumerate(each.operands)]
        elif _wanted(each, 0) == layout_of(each.operands[0]):
            each.opcode = "reshape"
        return each

    computation.rewrite(rule)
    if not in_loop:
        computation.roots = [arranged(root, _plain(root.shape), root) for root in computation.roots]


def layout_of(x: Instruction) -> Layout:
    return _plain(x.shape) if x.layout is None else x.layout


def changes_minor_dimension(transpose: Instruction) -> bool:
    return transpose.axes[layout_of(transpose)[-1]] != layout_of(transpose.operands[0])[-1]


def _spread(computation: Computation, in_loop: bool) -> None:
    users = computation.users()
    convolutions = [each for each in users if each.opcode == "convolution"]
    for each in convolutions:
        each.layout = _cudnn_layout(each, is_filter=each.detail == "filter_gradient", shape=each.shape)
    for convolution in convolutions:
        pending = [convolution]
        while pending:
            each = pending.pop()
            operands = each.operands[:1] if each.opcode == "scatter" else each.operands
            offers = [(x, _wanted(each, index)) for index, x in enumerate(operands)]
            offers += [(user, _inherited(user, each)) for user in users[each]]
            for x, layout in offers:
                free = x.opcode in (*_KEEP_LAYOUT, "reshape", "transpose", "reduce", "gather")
                if x.layout is None and layout is not None and (free or (in_loop and x.opcode == "parameter")):
                    x.layout = layout
                    pending.append(x)


def _wanted(reader: Instruction, index: int) -> Layout | None:
    """The layout in which `reader` takes an operand; None if any will do, or for a reshape if none will."""
    x, layout = reader.operands[index], layout_of(reader)
    match reader.opcode:
        case "convolution" if x.shape:
            return _cudnn_layout(reader, index == 1 and reader.detail != "filter_gradient", x.shape)
        case "reshape":
            return _through_reshape(reader.shape, layout, x.shape)
        case "transpose":
            return tuple(reader.axes[axis] for axis in layout)
        case "dot" | "opaque":
            return _plain(x.shape)
        case "scatter" if index:
            return _plain(x.shape)
    if reader.opcode in _KEEP_LAYOUT and len(x.shape) == len(reader.shape):
        return _resized(reader, x.shape)
    return None


def _inherited(user: Instruction, x: Instruction) -> Layout | None:
    """The layout in which `user` can take `x` as it lies."""
    if user.opcode == "reshape":
        return _through_reshape(x.shape, layout_of(x), user.shape)
    if user.opcode == "transpose":
        return tuple(user.axes.index(axis) for axis in layout_of(x))
    if user.opcode == "scatter" and x is not user.operands[0]:
        return None
    return _resized(x, user.shape) if user.opcode in _KEEP_LAYOUT and len(x.shape) == len(user.shape) else None


def _cudnn_layout(convolution: Instruction, is_filter: bool, shape: Shape) -> Layout:
    """TensorFlow's filters are [*spatial, in, out]; cuDNN's start with `out`, and go on as its images do."""
    order = convolution.axes
    if is_filter:
        order = tuple(len(shape) - 1 if axis == 0 else axis - 1 for axis in order)
    return _significant(order, shape)


def _resized(x: Instruction, shape: Shape) -> Layout:
    """The layout of `x` for another shape of its rank."""
    order = list(layout_of(x))
    for axis in range(len(shape)):
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return _significant(order, shape)


def _through_reshape(shape: Shape, layout: Layout, target: Shape) -> Layout | None:
    """The layout of `target` that has the same bytes. Dimensions that merge or split must lie together."""
    if layout == _plain(shape) or 0 in shape:
        return _plain(target)
    groups = {sources[0]: (sources, targets) for sources, targets in _matching_dimensions(shape, target)}
    ordered = [groups[axis] for axis in layout if axis in groups]
    if tuple(axis for sources, _ in ordered for axis in sources) != layout:
        return None
    return tuple(axis for _, targets in ordered for axis in targets)


def _matching_dimensions(shape: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    groups: list[tuple[list[int], list[int]]] = []
    theirs, covered, matched = iter(_plain(target)), 1, 1
    for axis in _plain(shape):
        if covered == matched:
            groups.append(([], []))
        groups[-1][0].append(axis)
        covered *= shape[axis]
        while matched < covered:
            groups[-1][1].append(next(theirs))
            matched *= target[groups[-1][1][-1]]
    return groups


def _plain(shape: Shape) -> Layout:
    return _significant(range(len(shape)), shape)


def _significant(order: Iterable[int], shape: Shape) -> Layout:
    return tuple(axis for axis in order if shape[axis] != 1)
