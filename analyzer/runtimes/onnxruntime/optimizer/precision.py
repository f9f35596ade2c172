"""The model as ONNX Runtime's tools would convert it to a narrower type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.onnx_ir.net import Fact, Model, Node
from floodmark.analyzer.onnx_ir.operators import FLOAT16, FLOAT32
from floodmark.analyzer.onnx_ir.passes import Inference
from floodmark.analyzer.onnx_ir.value_sources import value_sources
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor
from floodmark.analyzer.runtimes.onnxruntime.optimizer.static import annotate, annotate_node

_SINGLE_ONLY = ("Range", "Resize", "Upsample", "NonMaxSuppression", "DynamicQuantizeLinear", "CumSum", "TopK")


@dataclass(frozen=True)
class Conversion:
    apply: Callable[[Model, Inference], None]
    assumption: str


def conversion_for(precision: str | None) -> Conversion | None:
    if precision in (None, "float32"):
        return None
    if precision in ("float16", "mixed_float16"):
        return Conversion(
            to_float16,
            "The model is taken to be converted to float16, except for its inputs, outputs, loops and branches.",
        )
    if precision == "int8":
        return Conversion(
            quantize_products,
            "The matrix products outside loops and branches are taken to be dynamically quantized to 8 bits.",
        )
    raise FloodmarkError(f"An ONNX model can be converted to float16 or int8, not to {precision}.")


def _editor(model: Model, inference: Inference) -> Editor:
    """The converters store ONNX's inferred shapes, with a symbol for each unknown size. That changes buffer reuse."""
    annotate(model, inference)
    model.declared = dict(model.declared)
    for node in model.net.nodes:
        annotate_node(node, model.static, inference)
        for name in filter(None, node.outputs):
            if shape := (fact := model.static[name]).shape:
                named = tuple(f"{name}.{axis}" if dim is None else dim for axis, dim in enumerate(shape))
                model.declared[name] = model.static[name] = inference.pool.share(Fact(fact.dtype, named))
    return Editor(model, model.net, inference)


def to_float16(model: Model, inference: Inference) -> None:
    """Inputs, outputs and the arithmetic on shapes stay float32, as do the ops that take nothing else."""
    graph = _editor(model, inference)
    _, wanted = value_sources(model.net)
    halves: dict[str, str] = {}
    for node in model.net.nodes[:]:
        if node.op not in _SINGLE_ONLY and not node.bodies and wanted.isdisjoint(node.outputs):
            _narrow(graph, node, halves)
    graph.sort()
    model.declared = model.declared | {name: Fact("float16", model.static[name].shape) for name in halves.values()}


def _narrow(graph: Editor, node: Node, halves: dict[str, str]) -> None:
    singles = [name for name in node.inputs if graph.fact(name).dtype == "float32"]
    if node.op == "Cast" and node.attrs.get("to") == FLOAT32:
        node.attrs = {"to": FLOAT16}
    elif not singles or "Quantize" in node.op or "Integer" in node.op:
        return
    for name in singles:
        if name not in halves and name in graph.model.constants:
            fact = graph.model.constants[name]
            value = None if fact.value is None else fact.value.clip(-1e4, 1e4).astype("float16")
            halves[name] = graph.constant(Fact("float16", fact.shape, value), node)
        elif name not in halves:
            halves[name] = graph.add("Cast", [name], node, to=FLOAT16).outputs[0]
    graph.rewire(node, [halves.get(name, name) for name in node.inputs])
    for slot, name in enumerate(node.outputs[:]):
        if graph.fact(name).dtype == "float32":
            halves[name] = inner = graph.fresh(name)
            graph.model.static[inner] = Fact("float16", graph.fact(name).shape)
            graph.rename_output(node, slot, inner)
            graph.add("Cast", [inner], node, [name], to=FLOAT32)


def quantize_products(model: Model, inference: Inference) -> None:
    """What `quantize_dynamic` does to each MatMul with a constant matrix."""
    graph = _editor(model, inference)
    quantized: dict[str, list[str]] = {}
    for node in graph.each("MatMul", "Gemm"):
        data, matrix = node.inputs[:2]
        fact = graph.fact(matrix)
        if not graph.is_constant(matrix) or fact.dtype != "float32" or node.attrs.get("transA"):
            continue
        if matrix not in quantized:
            shape = fact.sizes[::-1] if node.attrs.get("transB") else fact.sizes
            parts = Fact("int8", shape), Fact("float32", ()), Fact("int8", ())
            quantized[matrix] = [graph.constant(part, node) for part in parts]
        if data not in quantized:
            quantized[data] = graph.add(
                "DynamicQuantizeLinear", [data], node, [graph.fresh(data) for _ in "qsz"]
            ).outputs
        values, scales, zeros = zip(quantized[data], quantized[matrix], strict=True)
        scale = graph.add("Mul", scales, node).outputs[0]
        product = graph.add("MatMulInteger", [*values, *zeros], node).outputs[0]
        scaled = [graph.add("Cast", [product], node, to=FLOAT32).outputs[0], scale]
        if node.input(2):
            graph.fuse(node, "Add", [graph.add("Mul", scaled, node).outputs[0], node.inputs[2]])
        else:
            graph.fuse(node, "Mul", scaled)
    graph.sort()
