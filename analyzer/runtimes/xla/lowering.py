"""Writes a graph in HLO: variables become parameters and results, and calls and branches are inlined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import cast

import numpy as np

from floodmark.analyzer.graph.ops import UNTYPED, Graph, Op, Tensor
from floodmark.analyzer.graph.unroll import LOOP_EXIT, NEXT_TRIP
from floodmark.analyzer.graph.verify import MALFORMED, malformed
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.runtimes.xla.builder import Builder, stored
from floodmark.analyzer.runtimes.xla.hlo import Computation, Instruction, storage
from floodmark.analyzer.runtimes.xla.rules import RULES
from floodmark.analyzer.runtimes.xla.rules.movement import scatter, settings_of
from floodmark.analyzer.units import BITS, HANDLE

_IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "EnsureShape", "Snapshot", "CheckNumerics")
_HANDED_ON = (*_IDENTITIES, NEXT_TRIP, LOOP_EXIT)
_ACCUMULATIONS = {"AssignAddVariableOp": "add", "AssignSubVariableOp": "subtract"}


@dataclass(slots=True, eq=False)
class _Variable:
    value: Instruction


_Value = Instruction | _Variable | tuple["_Value", ...]  # a tuple is what an optional holds


@dataclass
class Lowering:
    capability: tuple[int, int]
    constants: list[Tensor] = field(default_factory=list)  # arrays that are part of the compiled program
    unknown: list[Op] = field(default_factory=list)  # ops with no rule

    def lower(self, graph: Graph) -> Computation:
        parameters = [_parameter(tensor) for tensor in graph.inputs]
        variables = [_Variable(parameter) for parameter in parameters]
        b = Builder(Op("step", "NoOp", [], []), self.capability, trips=1)
        computation = Computation(parameters, [stored(_read(b, y)) for y in self._inline(b, graph, variables)])
        for parameter, variable in zip(parameters, variables, strict=True):
            if variable.value is not parameter:
                computation.donated[len(computation.roots)] = parameter
                computation.roots.append(stored(_read(b, variable)))
        return computation

    def _inline(self, b: Builder, graph: Graph, arguments: Sequence[_Value]) -> list[_Value]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        for op in graph.ops:
            b.op = op
            try:
                results = self._lower_op(b, op, [values[tensor] for tensor in op.inputs])
            except MALFORMED as error:
                raise malformed(op) from error
            if len(results) < len(op.outputs) and op.body is None:
                results = [*results, *(_opaque(b, op, [], index) for index in range(len(results), len(op.outputs)))]
            for tensor, result in zip(op.outputs, results, strict=False):
                if tensor.value is not None:
                    result = _constant(b, tensor)
                elif isinstance(result, Instruction) and HANDLE not in (tensor.dtype, result.dtype):
                    result = _fitted(b, result, tensor)
                values[tensor] = result
        return [values[tensor] for tensor in graph.outputs]

    def _lower_op(self, b: Builder, op: Op, inputs: list[_Value]) -> Sequence[_Value]:
        if op.body is not None:
            if op.trips == 1:
                return self._inline_once(b, op, op.body, inputs)
            return self._loop(b, op, op.body, inputs) if op.trips else inputs
        if op.type in _HANDED_ON:
            return inputs
        if op.type in ("OptionalFromValue", "OptionalNone"):
            return [tuple(inputs)]
        if inputs and isinstance(inputs[0], tuple):
            return _from_optional(b, op, inputs[0])
        xs = [_read(b, value) for value in inputs]
        if not op.outputs:
            if inputs and isinstance(inputs[0], _Variable) and len(xs) > 1:
                inputs[0].value = _assigned(b, op, xs)
            return []
        if op.type == "ReadVariableOp" or all(tensor.value is not None for tensor in op.outputs):
            return xs[:1] * len(op.outputs) if xs else [()]
        return self._compute(b, op, xs)

    def _inline_once(self, b: Builder, op: Op, graph: Graph, inputs: list[_Value]) -> list[_Value]:
        results = self._inline(b, graph, inputs)
        if not op.carried and op.inputs and op.inputs[0].value is None:  # a branch that only the run decides
            for value in (*inputs, *results):
                storage(_read(b, value)).sealed = True
        return results

    def _compute(self, b: Builder, op: Op, xs: list[Instruction]) -> Sequence[Instruction]:
        if op.type == "Const":
            y = op.outputs[0]
            self.constants.append(Tensor(y.name, y.shape, y.dtype, "weights", op.layer, GPU))
            return [b.add("constant", [], y.shape, y.dtype, op.name)]
        if op.type in RULES and not op.plan.scratch:  # one that states its scratch is a kernel of its own
            results = RULES[op.type](b, op, xs)
            return [results] if isinstance(results, Instruction) else results
        if op.type not in RULES and op.type != UNTYPED:
            self.unknown.append(op)
        return [_opaque(b, op, xs, index) for index in range(len(op.outputs))]

    def _loop(self, b: Builder, op: Op, graph: Graph, inputs: list[_Value]) -> list[_Value]:
        starts = [stored(_read(b, value)) for value in inputs]
        parameters = [Instruction("parameter", [], x.shape, x.dtype, x.origin, argument=x.argument) for x in starts]
        arguments = [
            _Variable(x) if isinstance(value, _Variable) else x for value, x in zip(inputs, parameters, strict=True)
        ]
        inner = Builder(op, self.capability, op.trips)
        results = self._inline(inner, graph, arguments)[: op.carried]
        roots = [stored(_read(inner, value)) for value in (*results, *arguments[op.carried :])]
        loop = Instruction("loop", starts, (), HANDLE, op, body=Computation(parameters, roots))
        outputs: list[_Value] = []
        for slot, (value, start, parameter, root) in enumerate(zip(inputs, starts, parameters, roots, strict=True)):
            if start.dtype == HANDLE:  # the body has shown what this list's rows are
                shaped = root if parameter.dtype == HANDLE else parameter
                parameter.resize(shaped.shape, shaped.dtype)
                start.resize(shaped.shape, shaped.dtype)
                start.origin, start.argument = shaped.origin, parameter.argument
            final = (
                start if root is parameter else Instruction("part", [loop], root.shape, root.dtype, start.origin, slot)
            )
            if isinstance(value, _Variable):
                value.value = final
            outputs.append(value if isinstance(value, _Variable) else final)
        return outputs


def _opaque(b: Builder, op: Op, xs: list[Instruction], output: int) -> Instruction:
    """Equal ops on equal operands merge; an op with no type or no operand is like no other."""
    y, computes = op.outputs[output], settings_of(op) if xs and op.type != UNTYPED else op
    return b.add("opaque", xs, y.shape, y.dtype, (computes, output))


def _parameter(tensor: Tensor) -> Instruction:
    origin = Op(tensor.name, "Argument", [], [], tensor.layer)
    return Instruction("parameter", [], tensor.shape, tensor.dtype, origin, argument=tensor)


def _read(b: Builder, value: _Value) -> Instruction:
    if isinstance(value, tuple):
        return b.full(0, (), "bool")
    return value.value if isinstance(value, _Variable) else value


def _constant(b: Builder, tensor: Tensor) -> Instruction:
    elements = np.ravel(tensor.value)
    if elements.size and (elements == elements[0]).all():
        return b.full(elements[0].item(), tensor.shape, tensor.dtype)
    return b.add("constant", [], tensor.shape, tensor.dtype, elements.tobytes())


def _fitted(b: Builder, x: Instruction, tensor: Tensor) -> Instruction:
    """A loop's tensor that grows from trip to trip has another size than its start, and so has one that was edited."""
    if x.elements == prod(tensor.shape):
        x = b.reshape(x, tensor.shape)
        return x if BITS[x.dtype] == BITS[b.native(tensor.dtype)] else b.map("convert", x, dtype=tensor.dtype)
    return b.add("opaque", [x], tensor.shape, tensor.dtype)


def _assigned(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    if op.type == "AssignVariableOp":
        return xs[1]
    if op.type in _ACCUMULATIONS:
        return b.map(_ACCUMULATIONS[op.type], *xs)
    if op.type.startswith("ResourceScatter"):
        return scatter(b, op, xs)
    if op.type.startswith("Resource"):
        return b.add("opaque", xs, xs[0].shape, detail=op.name)
    return xs[0]


def _from_optional(b: Builder, op: Op, held: tuple[_Value, ...]) -> Sequence[_Value]:
    if op.type != "OptionalGetValue":
        return [held] * len(op.outputs)
    # Empty if the forward pass was counted with the other branch, whose values these are.
    return held or [cast(_Value, b.add("opaque", [], y.shape, y.dtype, y.name)) for y in op.outputs]
