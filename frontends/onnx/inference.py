"""The types, shapes and small values of one node's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import onnx
from onnx import numpy_helper, shape_inference

from floodmark.analyzer.onnx_ir.net import ABSENT, UNKNOWN, Fact, Node, Pool
from floodmark.analyzer.onnx_ir.operators import SIZE_INPUTS
from floodmark.analyzer.onnx_ir.passes import MISMATCH
from floodmark.analyzer.units import byte_size
from floodmark.frontends.onnx import contrib, shapes
from floodmark.frontends.onnx.limits import MAX_FOLDED_BYTES, MAX_FOLDED_ELEMENTS, MAX_RANK
from floodmark.frontends.onnx.protos import DTYPES, node_proto, type_fact, type_proto
from floodmark.frontends.onnx.values import evaluate

# What a malformed node may cause. Each is reported, with the node: only a MISMATCH is ever passed over.
INVALID = (*MISMATCH, TypeError, AttributeError)

_STATIC_RULES = shapes.RULES | contrib.RULES
_CONCRETE_RULES = _STATIC_RULES | shapes.CONCRETE_RULES | contrib.CONCRETE_RULES


@lru_cache(maxsize=1024)
def _schema(domain: str, name: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


class Inference:
    """Remembers its answers: networks repeat their blocks, so most nodes ask what an earlier one did."""

    def __init__(self, opsets: Mapping[str, int], concrete: bool) -> None:
        self.opsets, self.pool = opsets, Pool()
        self._rules = _CONCRETE_RULES if concrete else _STATIC_RULES
        self._answers: dict[object, list[Fact]] = {}
        self._types: dict[Fact, onnx.TypeProto] = {}
        self._folded_bytes = 0

    def schema(self, op: str) -> onnx.defs.OpSchema | None:
        domain, _, name = op.rpartition(".")
        return _schema(domain, name, self.opsets.get(domain, 1))

    def dtype(self, code: int) -> str | None:
        return DTYPES.get(code)

    def knows(self, op: str) -> bool:
        return op in self._rules or self.schema(op) is not None

    def outputs(self, node: Node, inputs: Sequence[Fact], with_values: bool = False) -> list[Fact]:
        key = (node.op, with_values, *inputs, *node.attrs.items(), *map(bool, node.outputs))
        if (answer := self._answers.get(key)) is None:
            facts = self._infer(node, inputs)
            facts += [UNKNOWN] * (len(node.outputs) - len(facts))
            if any(fact.rank > MAX_RANK for fact in facts):
                raise ValueError(f"its result has more than {MAX_RANK} axes")
            if any(type(dim) is int and dim < 0 for fact in facts for dim in fact.shape or ()):
                raise ValueError("its result would have a negative size")
            if with_values:
                facts = self._with_values(node, inputs, facts)
            answer = [self.pool.share(f) if name else ABSENT for name, f in zip(node.outputs, facts, strict=False)]
            self._answers[key] = answer
        return answer

    def _infer(self, node: Node, inputs: Sequence[Fact]) -> list[Fact]:
        if (rule := self._rules.get(node.op)) and (facts := rule(node, inputs)) is not None:
            return facts
        if (schema := self.schema(node.op)) is None:
            return []
        types = {f"i{slot}": self._type(fact) for slot, fact in enumerate(inputs) if fact is not ABSENT}
        data = {
            f"i{slot}": numpy_helper.from_array(value)
            for slot in SIZE_INPUTS.get(node.op, ())
            if slot < len(inputs) and (value := inputs[slot].value) is not None
        }
        imports = [onnx.OperatorSetIdProto(domain=schema.domain, version=self.opsets.get(schema.domain, 1))]
        proto = node_proto(node, schema)
        try:
            if schema.has_type_and_shape_inference_function:
                found = shape_inference.infer_node_outputs(schema, proto, types, data, None, imports)
            else:
                found = _through_definition(proto, types, imports)
        except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ValueError(str(error)) from error
        return [
            type_fact(found[f"o{slot}"], stated=False) if f"o{slot}" in found else UNKNOWN
            for slot in range(len(node.outputs))
        ]

    def _type(self, fact: Fact) -> onnx.TypeProto:
        if fact not in self._types:
            self._types[fact] = type_proto(fact)
        return self._types[fact]

    def _with_values(self, node: Node, inputs: Sequence[Fact], facts: list[Fact]) -> list[Fact]:
        if not all(fact.resolved and fact.size <= MAX_FOLDED_ELEMENTS and fact.items is None for fact in facts):
            return facts
        size = sum(byte_size(fact.sizes, fact.dtype) for fact in facts)
        if self._folded_bytes + size > MAX_FOLDED_BYTES:
            return facts
        values = evaluate(node, inputs, facts, self.schema(node.op), self.opsets)
        if values is None:
            return facts
        self._folded_bytes += size
        return [Fact(fact.dtype, fact.shape, value) for fact, value in zip(facts, values, strict=True)]


def _through_definition(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], imports: list[onnx.OperatorSetIdProto]
) -> dict[str, onnx.TypeProto]:
    """Only the inference for whole models looks inside an op that is defined as a function."""
    inputs = [onnx.ValueInfoProto(name=name, type=kind) for name, kind in types.items()]
    model = onnx.helper.make_model(onnx.GraphProto(node=[node], input=inputs), opset_imports=imports)
    return {value.name: value.type for value in shape_inference.infer_shapes(model, strict_mode=True).graph.value_info}
