"""Sizes TensorFlow ops one at a time with TensorFlow's own shape functions, computing small integers on the way."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Shape
from floodmark.frontends.backends.tensorflow import internals as tf_internals

# Shapes, axes and loop bounds are this small.
MAX_KNOWN_ELEMENTS = 64
_ELEMENTWISE = frozenset("AddV2 Sub Mul RealDiv Neg Square Sqrt Rsqrt RsqrtGrad Relu ReluGrad".split())
MAX_KNOWN_INTEGERS = 4096  # the gradient of a concatenation makes a table of all its inputs' shapes


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    """What is known of a value before the run."""

    shape: Shape
    dtype: Any  # a tf.DType
    value: Any = None
    items: tuple["Fact", ...] = ()  # what a variable, list or optional holds
    length: int = 0  # of a list
    full: bool = False  # whether each place of a list holds a tensor

    def unknown(self) -> "Fact":
        return self if self.value is None else Fact(self.shape, self.dtype)

    def key(self) -> tuple[Any, ...]:
        value = None if self.value is None else self.value.tobytes()
        return self.shape, self.dtype.as_datatype_enum, value, tuple(item.key() for item in self.items)


def known(value: Any, dtype: Any) -> Fact:
    array = np.asarray(value, dtype.as_numpy_dtype)
    return Fact(array.shape, dtype, array)


def constant(proto: Any) -> Fact:
    shape, dtype = tuple(dim.size for dim in proto.tensor_shape.dim), tf.as_dtype(proto.dtype)
    small = prod(shape) <= MAX_KNOWN_ELEMENTS and (dtype.is_numeric or dtype.is_bool)
    return Fact(shape, dtype, tf.make_ndarray(proto) if small else None)


def _elementwise(inputs: list[Fact]) -> Fact | None:
    """For most of a step's ops, which makes it worth not asking TensorFlow. None if they broadcast, or have values."""
    shapes = {x.shape for x in inputs if x.shape}
    if len(shapes) != 1 or all(x.value is not None for x in inputs):
        return None
    return Fact(shapes.pop(), inputs[0].dtype)


class Shapes:
    """`traced` is the graph as Python built it, which may know more: what set_shape and ensure_shape declared."""

    def __init__(self, traced: "tf.Graph | None" = None) -> None:
        self.traced = traced
        self.scratch = tf.Graph()
        self.stand_ins: dict[tuple[Any, ...], Any] = {}
        self.results: dict[tuple[Any, ...], list[Fact]] = {}
        self.open_ops: set[str] = set()
        self.bounded: list[str] = []  # nodes whose size depends on values

    def definition(self, op_type: str) -> Any:
        return self.scratch.op_def_for_type(op_type)

    def infer(self, node: tf.compat.v1.NodeDef, inputs: list[Fact]) -> list[Fact]:
        if node.op == "Const":
            return [constant(node.attr["value"].tensor)]
        if node.op in _ELEMENTWISE and (result := _elementwise(inputs)):
            return [result]
        if (own := _by_own_rule(node, inputs)) is not None:
            return own
        attrs = {name: value for name, value in sorted(node.attr.items()) if not name.startswith("_")}
        key = (node.op, *(value.SerializeToString() for value in attrs.values()), *(fact.key() for fact in inputs))
        if key not in self.results:
            facts = self._ask_tensorflow(node, attrs, inputs)
            if node.op in self.open_ops:
                return facts  # the inputs alone do not settle them
            self.results[key] = facts
        return self.results[key]

    def _ask_tensorflow(self, node: tf.compat.v1.NodeDef, attrs: dict[str, Any], inputs: list[Fact]) -> list[Fact]:
        try:
            with self.scratch.as_default():
                stand_ins = [self._stand_in(x) for x in inputs]
                op = tf_internals.add_op(self.scratch, node.op, stand_ins, attrs)
        except (ValueError, tf.errors.OpError) as error:
            raise _unsized(node, "its inputs' sizes depend on values") from error
        if all(y.shape.is_fully_defined() for y in op.outputs):
            facts = [Fact(tuple(y.shape), y.dtype) for y in op.outputs]
        elif all(fact.value is not None for fact in inputs) and (computed := self._compute(op, inputs)):
            return computed
        else:
            self.open_ops.add(node.op)
            facts = [Fact(self._bound(node, y, inputs), y.dtype) for y in op.outputs]
        if all(fact.value is not None for fact in inputs) and all(map(_worth_knowing, facts)):
            return self._compute(op, inputs) or facts
        return facts

    def _stand_in(self, fact: Fact) -> Any:
        key = fact.key()
        if key not in self.stand_ins:
            if fact.value is not None:
                self.stand_ins[key] = tf.constant(fact.value, fact.dtype)
            else:
                self.stand_ins[key] = x = tf.compat.v1.placeholder(fact.dtype, fact.shape)
                if fact.dtype == tf.resource and fact.items:
                    tf_internals.describe_handle(x, fact.items[0].shape, fact.items[0].dtype)
        return self.stand_ins[key]

    def _compute(self, op: Any, inputs: list[Fact]) -> list[Fact] | None:
        if op.op_def.is_stateful or not op.outputs:
            return None
        attrs = tuple(part for attr in op.op_def.attr for part in (attr.name, op.get_attr(attr.name)))
        try:
            values = [tf.constant(fact.value, fact.dtype) for fact in inputs]
            results = tf_internals.run_op(op.type, len(op.outputs), values, attrs)
        except tf.errors.OpError:
            return None
        facts = [Fact(tuple(y.shape), y.dtype) for y in results]
        return [known(y, y.dtype) if _worth_knowing(f) else f for f, y in zip(facts, results, strict=True)]

    def _declared(self, node: tf.compat.v1.NodeDef, index: int) -> Shape | None:
        try:
            original = self.traced and self.traced.get_operation_by_name(node.name)
        except KeyError:
            return None
        if not original or original.type != node.op:
            return None
        output = original.outputs[index]
        checked = (reader.outputs[0] for reader in output.consumers() if reader.type == "EnsureShape")
        return next((tuple(y.shape) for y in (output, *checked) if y.shape.is_fully_defined()), None)

    def _bound(self, node: tf.compat.v1.NodeDef, output: Any, inputs: list[Fact]) -> Shape:
        """The largest shape of an output whose size depends on values."""
        if (declared := self._declared(node, output.value_index)) is not None:
            return declared
        limit = _largest_open_size(node.op, inputs)
        if limit is None or output.shape.rank is None:
            raise _unsized(node, "its size depends on values and has no bound")
        self.bounded.append(node.name)
        if node.op in ("StridedSlice", "Slice") and output.shape.rank == len(inputs[0].shape):
            return tuple(
                most if size is None else size for size, most in zip(output.shape, inputs[0].shape, strict=True)
            )
        return tuple(limit if size is None else size for size in output.shape)


def _largest_open_size(op_type: str, inputs: list[Fact]) -> int | None:
    if op_type in ("Where", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "ListDiff"):
        return prod(inputs[0].shape)
    if op_type in ("StridedSlice", "Slice", "TopKV2"):
        return max(inputs[0].shape)
    if op_type.startswith(("NonMaxSuppression", "Segment")) or op_type == "DynamicPartition":
        return inputs[0].shape[0]
    if op_type in ("DynamicStitch", "ParallelDynamicStitch"):
        return sum(prod(indices.shape) for indices in inputs[: len(inputs) // 2])
    return None


def _by_own_rule(node: tf.compat.v1.NodeDef, inputs: list[Fact]) -> list[Fact] | None:
    """Ops that look at shapes or into containers, and common ones that need no call into TensorFlow."""
    match node.op:
        case "Identity" | "StopGradient" | "PreventGradient" | "EnsureShape" | "IdentityN":
            return inputs
        case "NoOp" | "AssignVariableOp" | "AssignAddVariableOp" | "AssignSubVariableOp":
            return []
        case "ReadVariableOp" if inputs[0].items:
            return [inputs[0].items[0]]
        case "Shape" | "ShapeN" | "VariableShape":
            shapes = [(x.items[0] if node.op == "VariableShape" else x).shape for x in inputs]
            return [known(shape, tf.int64 if max(shape, default=0) >= 2**31 else _index_type(node)) for shape in shapes]
        case "Size" if prod(inputs[0].shape) < 2**31:
            return [known(prod(inputs[0].shape), _index_type(node))]
        case "Rank":
            return [known(len(inputs[0].shape), tf.int32)]
        case "LookupTableFindV2":  # a value for each key, shaped like the default
            return [Fact((*inputs[1].shape, *inputs[2].shape), inputs[2].dtype)]
        case "CudnnRNNV3" | "CudnnRNN":  # the last ones are reserve spaces, which the runtime profile sizes
            x, h, c = inputs[:3]
            shapes = [(*x.shape[:2], h.shape[2]), h.shape, c.shape, (0,)]
            return [*(Fact(shape, x.dtype) for shape in shapes), *[Fact((0,), tf.int8)] * node.op.endswith("V3")]
        case "FusedBatchNormV3" | "_FusedBatchNormEx":  # the last is cuDNN's reserve space, whose shape is left open
            return [inputs[0].unknown(), *[inputs[1].unknown()] * 4, Fact((), inputs[1].dtype)]
        case "LogicalAnd" if any(x.shape == () and x.value is not None and not x.value for x in inputs):
            return [known(False, tf.bool)] if all(x.shape == () for x in inputs) else None
    if inputs and inputs[0].dtype == tf.variant and node.op in ("ZerosLike", "OnesLike", "AddN", "AddV2"):
        return [max(inputs, key=lambda x: (x.full, len(x.items)))]
    return _container_rule(node, inputs) if "TensorList" in node.op or node.op.startswith("Optional") else None


def _container_rule(node: tf.compat.v1.NodeDef, inputs: list[Fact]) -> list[Fact] | None:
    def listed(item: Fact | None, length: int, full: bool = False) -> list[Fact]:
        return [Fact((), tf.variant, items=(item.unknown(),) if item else (), length=length, full=full)]

    def item(shape: Fact | None = None) -> Fact | None:
        """What the list holds, or else what its declared element shape says."""
        if inputs and inputs[0].items:
            return inputs[0].items[0]
        dtype = tf.as_dtype(node.attr["element_dtype"].type)
        if shape is None or shape.value is None or (shape.value < 0).any():
            return Fact((), dtype) if dtype == tf.variant else None
        return Fact(tuple(shape.value.tolist()), dtype)

    def needed(fact: Fact | None) -> Fact:
        if fact is None:
            raise _unsized(node, "the shape of its list's elements is unknown")
        return fact

    match node.op:
        case "EmptyTensorList":
            return listed(item(inputs[0]), 0)
        case "TensorListReserve" if inputs[1].value is not None:
            return listed(item(inputs[0]), int(inputs[1].value))
        case "TensorListFromTensor":
            return listed(Fact(inputs[0].shape[1:], inputs[0].dtype), inputs[0].shape[0], full=True)
        case "TensorListPushBack":
            if all(item.key() == inputs[1].key() for item in inputs[0].items if inputs[0].length):
                # Always the same so far, as the trip count of an inner loop is: its gradient needs the value.
                return [Fact((), tf.variant, items=(inputs[1],), length=inputs[0].length + 1)]
            return listed(inputs[1], inputs[0].length + 1)
        case "TensorListSetItem":
            return listed(inputs[2], max(inputs[0].length, int(inputs[1].value or 0) + 1), inputs[0].full)
        case "TensorListPopBack":
            return [inputs[0], needed(item(inputs[1]))]
        case "TensorListGetItem":
            return [needed(item(inputs[2]))]
        case "TensorListStack" | "TensorListGather":
            element = needed(item(inputs[-1]))
            length = inputs[1].shape[0] if node.op == "TensorListGather" else inputs[0].length
            return [Fact((max(length, node.attr["num_elements"].i), *element.shape), element.dtype)]
        case "TensorListLength":
            return [known(inputs[0].length, tf.int32)]
        case "TensorListElementShape":
            return [
                known(inputs[0].items[0].shape if inputs[0].items else -1, tf.as_dtype(node.attr["shape_type"].type))
            ]
        case "OptionalFromValue" | "OptionalNone":
            return [Fact((), tf.variant, items=tuple(inputs))]
        case "OptionalGetValue" if inputs[0].items:
            return list(inputs[0].items)
    return None


def _index_type(node: tf.compat.v1.NodeDef) -> Any:
    return tf.as_dtype(node.attr["out_type"].type) if "out_type" in node.attr else tf.int32


def _worth_knowing(fact: Fact) -> bool:
    limit = MAX_KNOWN_INTEGERS if fact.dtype.is_integer else MAX_KNOWN_ELEMENTS
    return prod(fact.shape) <= limit and bool(fact.dtype.is_numeric or fact.dtype.is_bool)


class UnsizedOp(FloodmarkError):
    """An op's result has no size that is known before the run."""


def _unsized(node: tf.compat.v1.NodeDef, reason: str) -> UnsizedOp:
    return UnsizedOp(
        f"The {node.op} op {node.name} cannot be sized: {reason}. "
        "Give its result a fixed shape with tf.ensure_shape, or move it out of the model."
    )
