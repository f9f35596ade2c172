"""The graph that ONNX Runtime runs, in the order of core/optimizer/graph_transformer_utils.cc.

Like the runtime's own, these rewrites see static shapes only, so their result serves every batch and length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from floodmark.analyzer.onnx_ir.net import Model, Net, Node, sources_of
from floodmark.analyzer.onnx_ir.operators import MS
from floodmark.analyzer.onnx_ir.passes import MISMATCH, Inference
from floodmark.analyzer.orders.topological import by_priority
from floodmark.analyzer.runtimes.onnxruntime.optimizer import expansions, fusions, half, quantized, simplify
from floodmark.analyzer.runtimes.onnxruntime.optimizer.blocked import block_channels
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor
from floodmark.analyzer.runtimes.onnxruntime.optimizer.static import annotate
from floodmark.analyzer.runtimes.onnxruntime.optimizer.transposes import push_transposes
from floodmark.analyzer.runtimes.onnxruntime.session import LEVELS
from floodmark.analyzer.settings import Level

Rewrite = tuple[Callable[[Editor, Node], None], Sequence[str]]  # and the ops that its pattern starts from

_ROUNDS = 10  # the runtime's max_num_graph_transformation_steps

_BASIC: list[Rewrite] = [
    (simplify.fuse_reciprocal, ["Div"]),
    (simplify.fuse_relu_into_clip, ["Relu"]),
    (simplify.fuse_negated_condition, ["Where"]),
    (simplify.fuse_into_convolution, ["Conv"]),
    (simplify.fuse_padding, ["Pad"]),
    (fusions.gemm_transposes, ["Gemm"]),
    (fusions.gemm, ["MatMul"]),
    (simplify.fuse_reshape, ["Reshape"]),
]
_INTEGER: list[Rewrite] = [
    (quantized.drop_clamp, ["Relu", "Clip"]),
    (quantized.prefer_unsigned, ["QuantizeLinear"]),
    (quantized.move_integers, quantized.MOVERS),
    (quantized.integer_kernel, quantized.COMPUTERS),
]
_CPU_ONLY: list[Rewrite] = [
    (fusions.gemm_activation, ["Gemm"]),
    (quantized.integer_product, ["MatMulInteger"]),
    (quantized.dynamic_product, [f"{MS}MatMulIntegerToFloat"]),
    (fusions.conv_activation, ["Conv"]),
]
_EXTENDED: list[Rewrite] = [
    (fusions.gelu, ["Erf"]),
    (fusions.layer_norm, ["Pow"]),
    (fusions.rms_norm, ["Pow"]),
    (fusions.split_instead_of_slices, ["Gather", "Slice"]),
    (fusions.matmul_transposes, ["MatMul"]),
    (fusions.fast_gelu, ["Tanh"]),
    (fusions.bias_gelu, ["Gelu", f"{MS}Gelu", f"{MS}FastGelu"]),
    (fusions.skip_layer_norm, ["LayerNormalization"]),
    (fusions.quick_gelu, ["Sigmoid"]),
    (fusions.matmul_scale, ["MatMul", f"{MS}FusedMatMul"]),
    (quantized.four_bit_bias, [f"{MS}MatMulNBits"]),
]

# The CPU has no kernel for these, and runs their definitions: a chain of ops, times the input.
_GATES = {"HardSwish": ["HardSigmoid"], "Swish": ["Sigmoid"], "Mish": ["Softplus", "Tanh"]}


def optimize(model: Model, inference: Inference, level: Level, on_gpu: bool) -> None:
    """Rewrite the model in place."""
    annotate(model, inference)
    _optimize_net(model, model.net, inference, LEVELS.index(level), on_gpu)


def recompose(model: Model, inference: Inference) -> None:
    """For training: the author's order, and as one op again what PyTorch runs as one and its exporter takes apart."""
    annotate(model, inference)
    places = {name: node.index for node in model.net.nodes for name in node.outputs}
    graph = Editor(model, model.net, inference)
    _apply(graph, [(fusions.gelu, ["Erf"]), (fusions.layer_norm, ["Pow"]), (fusions.quick_gelu, ["Sigmoid"])])
    nodes = sorted(graph.places, key=lambda node: places[node.outputs[0]])
    model.net.nodes = [nodes[place] for place in by_priority(sources_of(nodes), range(len(nodes)))]


def _optimize_net(model: Model, net: Net, inference: Inference, level: int, on_gpu: bool) -> None:
    for node in net.nodes:
        for body in node.bodies.values():
            _optimize_net(model, body, inference, level, on_gpu)
        if node.bodies:
            node.find_captures()
    graph = Editor(model, net, inference)
    if level >= LEVELS.index("basic"):
        _basic(graph)
        model.derived.append(None)
    _apply(graph, [(quantized.separate_readers, ["DequantizeLinear"])])
    if not on_gpu:
        _apply(graph, [(expansions.write_out, expansions.OPS)])
        half.widen(graph)
    _apply(graph, [(half.drop_cast_pair, ["Cast"])])
    if level >= LEVELS.index("extended"):
        _apply(graph, [(_fold_cast, ["Cast"])])
        _apply(graph, _INTEGER if graph.has("DequantizeLinear") and not on_gpu else [])
        _apply(graph, _EXTENDED if on_gpu else _CPU_ONLY + _EXTENDED)
    if level >= LEVELS.index("all") and not on_gpu:
        block_channels(graph)
        quantized.channels_last(graph)
        _apply(graph, [(fusions.conv_sum, ["Conv"])])
    _apply(graph, [] if on_gpu else [(_write_out_gate, list(_GATES))])
    graph.sort()


def _basic(graph: Editor) -> None:
    seen: dict[object, Node] = {}
    rewrites = _BASIC + [(fusions.gelu, ["Erf"])] * (graph.opset >= 20)
    rewrites += [(fusions.layer_norm, ["Pow"])] * (graph.opset >= 17)
    for _ in range(_ROUNDS):
        simplify.simplify(graph, seen)
        _apply(graph, rewrites)
        push_transposes(graph)
        if not graph.stale:
            break


def _apply(graph: Editor, rewrites: Sequence[Rewrite]) -> None:
    for rewrite, ops in rewrites:
        for node in graph.each(*ops):
            with suppress(*MISMATCH):  # a malformed node matches no pattern; it is reported when sizes are resolved
                rewrite(graph, node)


def _write_out_gate(graph: Editor, node: Node) -> None:
    gate = node.inputs[0]
    for op in _GATES[node.op]:
        gate = graph.add(op, [gate], node).outputs[0]
    graph.fuse(node, "Mul", [node.inputs[0], gate])


def _fold_cast(graph: Editor, node: Node) -> None:
    """A constant's cast that several nodes read stays, and runs each time (fuse_initializers_transformer.cc)."""
    if graph.uses(node.outputs[0]) == 1:
        simplify.fold(graph, node)
