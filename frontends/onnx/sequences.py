"""Shape rules for sequences of tensors. A sequence's `shape` is the number of elements in all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from floodmark.analyzer.onnx_ir.net import Fact, Node
from floodmark.frontends.onnx.limits import MAX_SEQUENCE_SHAPES
from floodmark.frontends.onnx.protos import DTYPES

Runs = list[tuple[Any, int]]  # a shape, and how many tensors in a row have it


def sequence(dtype: str, runs: Iterable[tuple[Any, int]]) -> Fact:
    groups = groupby((run for run in runs if run[1]), key=lambda run: run[0])
    items = tuple((shape, sum(count for _, count in group)) for shape, group in groups)
    if len(items) > MAX_SEQUENCE_SHAPES:
        raise ValueError(f"the sequence changes shape more often than the limit of {MAX_SEQUENCE_SHAPES}")
    return Fact(dtype, (sum(prod(shape) * count for shape, count in items),), items=items)


def length(fact: Fact) -> int:
    return sum(count for _, count in fact.items or ())


def _cut(fact: Fact, position: int) -> tuple[Runs, Runs]:
    position += length(fact) if position < 0 else 0
    before: Runs = []
    after: Runs = []
    for shape, count in fact.items or ():
        taken = max(min(count, position), 0)
        position -= count
        before += [(shape, taken)] * (taken > 0)
        after += [(shape, count - taken)] * (count > taken)
    return before, after


def _position(inputs: Sequence[Fact], slot: int, default: int) -> int:
    value = inputs[slot].value if slot < len(inputs) else None
    return default if value is None else int(value.item())


def _insert(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    before, after = _cut(inputs[0], _position(inputs, 2, length(inputs[0])))
    return [sequence(inputs[1].dtype, [*before, (inputs[1].shape, 1), *after])]


def _erase(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    before, ((shape, count), *after) = _cut(inputs[0], _position(inputs, 1, -1))
    return [sequence(inputs[0].dtype, [*before, (shape, count - 1), *after])]


def _at(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    """At an unknown position, the largest."""
    runs: Runs = list(inputs[0].items or ())
    if inputs[1].value is not None:
        runs = _cut(inputs[0], _position(inputs, 1, 0))[1][:1]
    return [Fact(inputs[0].dtype, max((shape for shape, _ in runs), key=prod))]


def _split(node: Node, inputs: Sequence[Fact]) -> list[Fact] | None:
    sizes = inputs[0].sizes
    axis = range(len(sizes))[node.attrs.get("axis", 0)]
    if len(inputs) == 1:
        parts = [((1,) * node.attrs.get("keepdims", 1), sizes[axis])]
    elif (split := inputs[1].value) is None:
        return None
    elif split.ndim:
        parts = [((int(size),), 1) for size in split]
    else:
        whole, rest = divmod(sizes[axis], int(split))
        parts = [((int(split),), whole), ((rest,), int(rest > 0))]
    return [sequence(inputs[0].dtype, [(sizes[:axis] + part + sizes[axis + 1 :], count) for part, count in parts])]


def _concat(node: Node, inputs: Sequence[Fact]) -> list[Fact]:
    runs: Runs = list(inputs[0].items or ())
    sizes, axis = list(runs[0][0]), node.attrs["axis"]
    if node.attrs.get("new_axis"):
        sizes.insert(axis % (len(sizes) + 1), length(inputs[0]))
    else:
        sizes[axis] = sum(shape[axis] * count for shape, count in runs)
    return [Fact(inputs[0].dtype, tuple(sizes))]


RULES: dict[str, Callable[[Node, Sequence[Fact]], list[Fact] | None]] = {
    "SequenceEmpty": lambda node, inputs: [sequence(DTYPES[node.attrs.get("dtype", 1)], [])],
    "SequenceConstruct": lambda node, inputs: [sequence(inputs[0].dtype, [(fact.shape, 1) for fact in inputs])],
    "SequenceLength": lambda node, inputs: [Fact("int64", (), np.array(length(inputs[0])))],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concat,
}
