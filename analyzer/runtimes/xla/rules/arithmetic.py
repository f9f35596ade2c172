"""Elementwise functions, activations, reductions, softmax and random numbers."""

from __future__ import annotations

from functools import reduce
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.runtimes.xla.builder import Builder
from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.units import HANDLE

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule

# The functions that later passes recognise, or that cost more than most. Others go by their op's type.
_FUNCTIONS = {
    "Add": "add",
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "RealDiv": "divide",
    "Maximum": "maximum",
    "Cast": "convert",
    "Pow": "power",
    "Exp": "exp",
    "Log": "log",
    "Tanh": "tanh",
    "Sigmoid": "logistic",
    "Erf": "erf",
    "Erfc": "erfc",
}
_OTHER_FUNCTIONS = """
    Abs Acos Acosh Angle Asin Asinh Atan Atan2 Atanh
    BitwiseAnd BitwiseOr BitwiseXor Ceil ClipByValue Complex ComplexAbs
    Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag Inv
    Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log1p LogicalAnd LogicalNot
    LogicalOr Minimum Mod MulNoNan Neg NotEqual Real Reciprocal ReciprocalGrad Relu6 RightShift Rint Round Rsqrt
    RsqrtGrad SelectV2 Selu SeluGrad SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad
    Tan TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
"""


def _elementwise(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    if op.type == "Pow" and xs[1].is_filled_with(2):
        return _square(b, op, xs)
    cheap_power = op.type == "Pow" and any(xs[1].is_filled_with(exponent) for exponent in (3, 0.5, -1))
    return b.map(op.type if cheap_power else _FUNCTIONS.get(op.type, op.type), *xs, dtype=op.outputs[0].dtype)


def _bitcast(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result = op.outputs[0]
    if xs[0].shape == result.shape:
        return b.map(op.type, *xs, dtype=result.dtype)
    return b.add("slice", xs, result.shape, result.dtype, op.type)


def _square(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    x = b.map("subtract", *xs) if op.type == "SquaredDifference" else xs[0]
    return b.map("multiply", x, x)


def _select_rows(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.map("SelectV2", b.broadcast(xs[0], xs[1].shape, range(len(xs[0].shape))), *xs[1:])


def _sum_of(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    known = next((x for x in xs if x.dtype != HANDLE), None)
    if known is None:
        return xs[0]  # lists that nothing was written to
    for x in xs:
        if x.dtype == HANDLE:
            x.resize(known.shape, known.dtype)
            x.origin = op
    return reduce(lambda total, x: accumulate(b, total, x), xs)


def accumulate(b: Builder, one: Instruction, other: Instruction) -> Instruction:
    """What is written into zeros and then added to a tensor goes straight into that tensor."""
    for total, term in ((one, other), (other, one)):
        if term.opcode in ("update", "scatter") and term.operands[0].is_filled_with(0) and total.shape == term.shape:
            _, piece, *indices = term.operands
            if term.opcode == "update":
                piece = b.map("add", b.move("slice", [total, *indices], piece.shape, None), piece)
            return b.add(term.opcode, [total, piece, *indices], total.shape)
    return b.map("add", one, other)


def _relu(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.map("maximum", xs[0], b.like(xs[0], 0))


def _relu_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    gradient, y = xs
    zeros = b.like(y, 0)
    if y.is_map("maximum") and y.operands[1] is zeros:
        y = y.operands[0]  # max(x, 0) > 0 becomes x > 0, which keeps x alive beside the ReLU's output
    passes = b.map("Greater", y, zeros, dtype="bool")
    if op.type == "Relu6Grad":
        passes = b.map("LogicalAnd", b.map("Less", y, b.like(y, 6), dtype="bool"), passes)
    return b.map("SelectV2", passes, gradient, zeros)


def channel_axis(op: Op, x: Instruction) -> int:
    return 1 if op.attrs.get("data_format", "").startswith("NC") and len(x.shape) > 2 else len(x.shape) - 1


def _add_bias(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.map("add", xs[0], b.broadcast(xs[1], xs[0].shape, [channel_axis(op, xs[0])]))


def _bias_gradient(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.reduce("Sum", xs[0], set(range(len(xs[0].shape))) - {channel_axis(op, xs[0])})


def _reduction(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result, axes = op.outputs[0], op.inputs[1].value
    if axes is None:
        return b.add("opaque", xs, result.shape, result.dtype, op.name)
    y = b.reduce("Sum" if op.type == "Mean" else op.type, xs[0], np.ravel(axes).tolist())
    if op.type == "Mean":
        y = b.map("divide", y, b.like(y, xs[0].elements // max(y.elements, 1)))
    return b.map("convert", y, dtype=result.dtype)


def running_total(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return b.add("window", xs[:1], xs[0].shape, detail=(16, op.name))  # XLA sums in blocks of 16


def _softmax_parts(b: Builder, logits: Instruction) -> tuple[Instruction, Instruction]:
    """The probabilities, and their logarithms."""
    shifted = b.map("subtract", logits, b.reduce("Max", logits, [-1]))
    powers = b.map("exp", shifted)
    total = b.reduce("Sum", powers, [-1])
    return b.map("divide", powers, total), b.map("subtract", shifted, b.map("log", total))


def _softmax(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return _softmax_parts(b, xs[0])[op.type == "LogSoftmax"]


def _cross_entropy(b: Builder, op: Op, xs: list[Instruction]) -> list[Instruction]:
    logits, labels = xs
    if op.type.startswith("Sparse"):
        labels = _one_hot_of(b, labels, logits.shape, 1, logits.dtype)
    probabilities, logarithms = _softmax_parts(b, logits)
    return [b.reduce("Sum", b.map("multiply", labels, logarithms), [-1]), b.map("subtract", probabilities, labels)]


def _one_hot(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result = op.outputs[0]
    return _one_hot_of(b, xs[0], result.shape, op.attrs.get("axis", -1) % len(result.shape), result.dtype)


def _one_hot_of(b: Builder, indices: Instruction, shape: Shape, axis: int, dtype: str) -> Instruction:
    spread = b.broadcast(indices, shape, [other for other in range(len(shape)) if other != axis])
    return b.map("OneHot", spread, b.add("iota", [], shape, indices.dtype, axis), dtype=dtype)


def _random(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    """Philox's first rounds are written out, a word for each number; the last fuse with what reads them."""
    result = op.outputs[0]
    words = b.add("opaque", xs, (prod(result.shape),), "uint32", op.name)
    return b.reshape(b.add("concatenate", [b.map("random", words)], words.shape, result.dtype), result.shape)


RULES: dict[str, Rule] = {
    " ".join(_FUNCTIONS) + _OTHER_FUNCTIONS: _elementwise,
    "Square SquaredDifference": _square,
    "Bitcast": _bitcast,
    "Select": _select_rows,
    "AddN": _sum_of,
    "Relu": _relu,
    "ReluGrad Relu6Grad": _relu_gradient,
    "BiasAdd": _add_bias,
    "BiasAddGrad": _bias_gradient,
    "Sum Mean Max Min Prod All Any ArgMax ArgMin": _reduction,
    "L2Loss": lambda b, op, xs: b.reduce("Sum", _square(b, op, xs), range(len(xs[0].shape))),
    "Cumsum Cumprod": running_total,
    "Softmax LogSoftmax": _softmax,
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "OneHot": _one_hot,
    "RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt StatelessRandomUniformV2": _random,
    "StatelessRandomNormalV2 StatelessTruncatedNormalV2 StatelessRandomUniformIntV2": _random,
}
