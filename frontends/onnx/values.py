"""Computes the small tensors that shapes are made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx

from floodmark.analyzer.onnx_ir.net import ABSENT, MAX_STORED_ELEMENTS, Array, Fact, Node
from floodmark.analyzer.onnx_ir.operators import RANDOM
from floodmark.analyzer.onnx_ir.passes import MISMATCH
from floodmark.frontends.onnx.protos import CODES, node_proto


def evaluate(
    node: Node,
    inputs: Sequence[Fact],
    outputs: Sequence[Fact],
    schema: onnx.defs.OpSchema | None,
    opsets: Mapping[str, int],
) -> list[Array] | None:
    """None where an input's value is unknown. The outputs' shapes are known already."""
    results: Sequence[Any]
    try:
        with np.errstate(all="ignore"):
            if node.op in ("Shape", "Size"):
                results = [_measure(node, inputs[0])]
            elif any(
                fact.value is None and fact is not ABSENT for fact in inputs[: 1 if node.op == "CastLike" else None]
            ):
                return None
            elif node.op in _DIRECT:
                results = [_DIRECT[node.op](node, outputs[0].sizes, *(fact.value for fact in inputs))]
            elif schema is None or node.op in RANDOM or any(f.size > MAX_STORED_ELEMENTS for f in (*inputs, *outputs)):
                return None
            else:
                results = _reference(node, inputs, schema, opsets)
            return [
                np.asarray(result).astype(onnx.helper.tensor_dtype_to_np_dtype(CODES[fact.dtype])).reshape(fact.sizes)
                for result, fact in zip(results, outputs, strict=True)
            ]
    except MISMATCH:  # an error follows only if a shape needs the value
        return None


def _measure(node: Node, fact: Fact) -> Array:
    if node.op == "Size":
        return np.array(fact.size, np.int64)
    return np.array(fact.sizes[node.attrs.get("start", 0) : node.attrs.get("end")], np.int64)


def _reference(node: Node, inputs: Sequence[Fact], schema: onnx.defs.OpSchema, opsets: Mapping[str, int]) -> Any:
    from onnx.reference import ReferenceEvaluator  # loading its ops takes longer than most analyses

    feed: Any = {f"i{slot}": fact.value for slot, fact in enumerate(inputs) if fact is not ABSENT}
    proto = node_proto(node, schema)
    try:
        return ReferenceEvaluator(proto, opsets=dict(opsets)).run(None, feed)
    except Exception as error:  # it raises anything for what it cannot compute
        raise ValueError from error


def _slice(node: Node, shape: object, data: Array, *bounds: object) -> Array:
    given: list[Any] = (
        [*bounds, None, None] if bounds else [node.attrs.get(key) for key in ("starts", "ends", "axes", "steps")]
    )
    starts, ends, axes, steps = given[:4]
    index = [slice(None)] * data.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(int(starts[at]), int(ends[at]), 1 if steps is None else int(steps[at]))
    return data[tuple(index)]


def _divide(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    return np.sign(left) * np.sign(right) * (abs(left) // abs(right))  # integers round towards zero


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(node: Node, shape: Any, data: Array, axes: Any = None) -> Any:
        axes = tuple(node.attrs.get("axes", ()) if axes is None else axes)
        return data if shape == data.shape else function(data, axis=axes or None)

    return rule


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, shape, *values: function(*values)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.abs},
    **{"Floor": np.floor, "Ceil": np.ceil, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Pow": np.float_power},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater, "Where": np.where, "Not": np.logical_not},
    **{"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal, "And": np.logical_and, "Or": np.logical_or},
    "Min": lambda *values: reduce(np.minimum, values),
    "Max": lambda *values: reduce(np.maximum, values),
    "NonZero": lambda data: np.nonzero(np.atleast_1d(data)),
    **dict.fromkeys(
        ["Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten"], lambda data, *_: data
    ),
}


def _fill(node: Node, shape: Any, _: Array) -> Array:
    if node.attrs and node.attrs["value"].value is None:
        raise ValueError("its value is in a file that is absent")
    return np.full(shape, node.attrs["value"].value.item() if node.attrs else 0)


# The ops of shape arithmetic, which are too frequent for the reference evaluator. `evaluate` casts and reshapes.
_DIRECT: dict[str, Callable[..., Any]] = {
    "Slice": _slice,
    "ConstantOfShape": _fill,
    "Gather": lambda node, shape, data, at: np.take(data, at, node.attrs.get("axis", 0)),
    "Concat": lambda node, shape, *parts: np.concatenate(parts, node.attrs["axis"]),
    "Transpose": lambda node, shape, data: np.transpose(data, node.attrs.get("perm")),
    "Expand": lambda node, shape, data, _: np.broadcast_to(data, shape),
    "Range": lambda node, shape, start, _, step: start + step * np.arange(shape[0]),
    "Mod": lambda node, shape, left, right: (np.fmod if node.attrs.get("fmod") else np.mod)(left, right),
}
_DIRECT |= {op: _elementwise(function) for op, function in _ELEMENTWISE.items()}
_DIRECT |= {
    f"Reduce{function.__name__.title()}": _reduction(function) for function in (np.prod, np.sum, np.max, np.min)
}
