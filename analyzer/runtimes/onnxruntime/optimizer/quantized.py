"""Turns float ops between DequantizeLinear and QuantizeLinear, and dynamic quantization, into integer kernels."""

from __future__ import annotations

from floodmark.analyzer.onnx_ir.net import Fact, Node
from floodmark.analyzer.onnx_ir.operators import MS
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor, other_input
from floodmark.analyzer.runtimes.onnxruntime.optimizer.transposes import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    push_transposes,
    transpose_outputs,
)

_DOWN, _UP = "QuantizeLinear", "DequantizeLinear"
_POOLS = ("AveragePool", "GlobalAveragePool")
MOVERS = ("MaxPool", "Reshape", "Transpose", "Gather", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Slice")
COMPUTERS = ("Conv", "MatMul", "Gemm", "Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", *_POOLS)


def separate_readers(graph: Editor, node: Node) -> None:
    """Each reader gets a DequantizeLinear of its own, at any optimisation level."""
    name = node.outputs[0]
    for reader in list(graph.readers[name])[name not in graph.pinned :]:
        if name in reader.inputs:
            own = graph.add(node.op, node.inputs, node, **node.attrs).outputs[0]
            graph.rewire(reader, [own if read == name else read for read in reader.inputs])


def prefer_unsigned(graph: Editor, node: Node) -> None:
    """x86 has fast kernels only for unsigned activations, so a signed pair with one reader is converted."""
    up, zero = graph.sole_reader(node, _UP), graph.fact(node.input(2))
    if up and zero.dtype == "int8" and zero.resolved and zero.size == 1:
        unsigned = graph.constant(Fact("uint8", zero.shape), node)
        for member in (node, up):
            graph.rewire(member, [*member.inputs[:2], unsigned])
        graph.annotate(node)


def drop_clamp(graph: Editor, node: Node) -> None:
    """Quantizing clamps anyway, where the zero point is the type's least value."""
    down = graph.sole_reader(node, _DOWN)
    if down and graph.scalar(down.input(2)) == {"uint8": 0, "int8": -128}.get(graph.fact(down.input(2)).dtype, 0.5):
        graph.bypass(node, node.inputs[0])


def move_integers(graph: Editor, node: Node) -> None:
    up, down = graph.private_maker(node.inputs[0], _UP), graph.sole_reader(node, _DOWN)
    if not up or not down or len(node.outputs) > 1 or graph.scalar(up.inputs[1]) != graph.scalar(down.inputs[1]):
        return
    if graph.fact(up.inputs[0]).dtype == graph.fact(down.outputs[0]).dtype:
        graph.rewire(node, [up.inputs[0], *node.inputs[1:]])
        graph.absorb(node, down)


def integer_kernel(graph: Editor, node: Node) -> None:
    ups = [up for name in node.inputs if (up := graph.private_maker(name, _UP))]
    down = graph.sole_reader(node, _DOWN)
    if len(ups) < len(node.inputs) or (down is None and node.op not in ("MatMul", "Gemm")):
        return
    weighted = node.op in ("Conv", "MatMul", "Gemm")
    types = {graph.fact(up.inputs[0]).dtype for up in (ups[:1] if weighted else ups)}
    types |= {graph.fact(down.outputs[0]).dtype} if down else set()
    if types != {"uint8"} and (weighted or types != {"int8"}):
        return
    operands = [up.input(slot) for up in (ups[:2] if weighted else ups) for slot in range(3)]
    result, bias = [down.input(1), down.input(2)] if down else [], [up.inputs[0] for up in ups[2:]]
    if node.op == "Gemm":
        op, inputs = f"{MS}QGemm", [*operands, *(bias or [""]), *result]
    elif down is None:
        op, inputs = f"{MS}MatMulIntegerToFloat", [operands[slot] for slot in (0, 3, 1, 4, 2, 5)]
    elif node.op == "Concat":
        op, inputs = f"{MS}QLinearConcat", [*result, *operands]
    else:
        op, inputs = f"{'' if weighted else MS}QLinear{node.op}", [*operands, *result, *bias]
    graph.fuse(down or node, op, inputs, node, **node.attrs)


def integer_product(graph: Editor, node: Node) -> None:
    """MatMulInteger, the cast and the scaling after it, and a bias."""
    cast = graph.sole_reader(node, "Cast")
    scaled = graph.sole_reader(cast, "Mul")
    scales = cast and scaled and graph.private_maker(other_input(scaled, cast.outputs[0]), "Mul")
    if not scaled or not scales:
        return
    inputs = [*node.inputs[:2], *scales.inputs, node.input(2), node.input(3)]
    add = graph.sole_reader(scaled, "Add")
    bias = other_input(add, scaled.outputs[0]) if add else ""
    if add and graph.is_constant(bias) and graph.fact(bias).size == graph.fact(bias).sizes[-1:][0]:
        graph.fuse(add, f"{MS}MatMulIntegerToFloat", [*inputs, bias], node)
    else:
        graph.fuse(scaled, f"{MS}MatMulIntegerToFloat", inputs, node)


def dynamic_product(graph: Editor, node: Node) -> None:
    if quantize := graph.private_maker(node.inputs[0], "DynamicQuantizeLinear"):
        inputs = [quantize.inputs[0], node.inputs[1], node.inputs[3], node.input(5), node.input(6)]
        graph.fuse(node, f"{MS}DynamicQuantizeMatMul", inputs)


def four_bit_bias(graph: Editor, node: Node) -> None:
    add = graph.sole_reader(node, "Add")
    if add and not node.input(5) and graph.fact(bias := other_input(add, node.outputs[0])).shape == (node.attrs["N"],):
        graph.fuse(add, node.op, [*map(node.input, range(5)), bias], node, **node.attrs)


def channels_last(graph: Editor) -> None:
    """Integer convolutions run with the channels last. The transpositions between them cancel."""
    convolutions = [node for node in graph.each("QLinearConv") if graph.fact(node.inputs[0]).rank == 4]
    for node in convolutions:
        source = graph.add("Transpose", node.inputs[:1], node, perm=TO_CHANNELS_LAST).outputs[0]
        fused = graph.fuse(node, f"{MS}QLinearConv", node.inputs, **node.attrs)
        fused.attrs = fused.attrs | {"channels_last": 1}
        graph.rewire(fused, [source, *fused.inputs[1:]])
        transpose_outputs(graph, fused, TO_CHANNELS_FIRST)
    if convolutions:
        push_transposes(graph)
