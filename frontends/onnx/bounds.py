"""Upper bounds for the outputs whose size depends on values that only a run would show."""

from __future__ import annotations

from collections.abc import Sequence

from floodmark.analyzer.onnx_ir.net import Fact, Node
from floodmark.frontends.onnx.shapes import Rule, taken_along


def _suppression(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    batch, classes, boxes = inputs[1].sizes
    if len(inputs) > 2 and inputs[2].value is not None:
        boxes = min(boxes, max(int(inputs[2].value.item()), 0))
    return [Fact("int64", (batch * classes * boxes, 3))]


def _entries(node: Node, data: Fact) -> int:
    return int(data.sizes[node.attrs["axis"]]) if "axis" in node.attrs else data.size


def _unique(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    count = _entries(node, inputs[0])
    return [taken_along(node, inputs[0], count), *[Fact("int64", (count,))] * 3]


def _slice(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    return [Fact(inputs[0].dtype, inputs[0].shape)]


BOUNDS: dict[str, Rule] = {
    "NonZero": lambda node, inputs: [Fact("int64", (max(inputs[0].rank, 1), inputs[0].size))],
    "NonMaxSuppression": _suppression,
    "Unique": _unique,
    "Compress": lambda node, inputs: [taken_along(node, inputs[0], min(_entries(node, inputs[0]), inputs[1].size))],
    "TopK": lambda node, inputs: [Fact(inputs[0].dtype, inputs[0].shape), Fact("int64", inputs[0].shape)],
    "Slice": _slice,
    "StringNormalizer": _slice,
}
