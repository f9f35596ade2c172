"""Most CPU kernels have no float16 form: ONNX Runtime runs them in float32, between casts."""

from __future__ import annotations

from floodmark.analyzer.onnx_ir.net import Fact, Node
from floodmark.analyzer.onnx_ir.operators import FLOAT16, FLOAT32, MS
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor
from floodmark.analyzer.units import BITS

# From the runtime's kernel registry; a test compares the two.
HALF_KERNELS = frozenset(
    "Attention Cast Clip Compress Concat ConstantOfShape DequantizeLinear Dropout Expand Flatten Gather GatherElements "
    "GatherND Identity If IsInf IsNaN LayerNormalization Loop Max Min Mod QuantizeLinear RMSNormalization Reshape "
    "RotaryEmbedding Round Scan ScatterElements ScatterND Shape Sign SimplifiedLayerNormalization Slice Split Squeeze "
    f"Transpose Unsqueeze {MS}GroupQueryAttention {MS}MatMulNBits {MS}RotaryEmbedding {MS}SkipLayerNormalization "
    f"{MS}SkipSimplifiedLayerNormalization {MS}GatherBlockQuantized".split()
)
_KEEP_THEIR_TYPE = ("Cast", "ConstantOfShape", "QuantizeLinear", "DequantizeLinear", "CastLike")


def widen(graph: Editor) -> None:
    nodes = [node for node in graph.sort() if _halves(graph, (*node.inputs, *node.outputs))]
    wide = {node for node in nodes if _lacks_kernel(graph, node)}
    wide |= {node for node in nodes if _is_isolated(graph, node, wide)}
    twins: dict[str, str] = {}
    for node in nodes:
        if node in wide and node in graph.places:
            _run_wide(graph, node, twins)


def _halves(graph: Editor, names: tuple[str, ...] | list[str]) -> list[str]:
    static = graph.model.static
    return [name for name in names if name in static and static[name].dtype == "float16"]


def _lacks_kernel(graph: Editor, node: Node) -> bool:
    plain = not node.bodies and node.op not in _KEEP_THEIR_TYPE and "Sequence" not in node.op
    return plain and node.op not in HALF_KERNELS and bool(_halves(graph, node.inputs))


def _is_isolated(graph: Editor, node: Node, wide: set[Node]) -> bool:
    """A float16 kernel among float32 ones is widened too, which saves the casts around it."""
    if node.bodies or node.op in _KEEP_THEIR_TYPE or not graph.pinned.isdisjoint(node.outputs):
        return False
    before = [graph.made_by[name] for name in _halves(graph, node.inputs) if name in graph.made_by]
    after = [reader for name in _halves(graph, node.outputs) for reader in graph.readers[name]]
    return bool(before) and wide.issuperset(before + after)


def _run_wide(graph: Editor, node: Node, twins: dict[str, str]) -> None:
    for name in _halves(graph, node.inputs):
        if name not in twins:
            cast = graph.maker(name, "Cast")
            source = cast.inputs[0] if cast else name
            is_wide = graph.fact(source).dtype == "float32"
            twins[name] = source if is_wide else graph.add("Cast", [source], node, to=FLOAT32).outputs[0]
    graph.rewire(node, [twins.get(name, name) for name in node.inputs])
    for name in _halves(graph, node.outputs):
        twins[name] = inner = graph.fresh(name)
        graph.model.static[inner] = graph.inference.pool.share(Fact("float32", graph.fact(name).shape))
        graph.rename_output(node, node.outputs.index(name), inner)
        graph.add("Cast", [inner], node, [name], to=FLOAT16)


def drop_cast_pair(graph: Editor, node: Node) -> None:
    """The same pass skips a cast that loses nothing ahead of another, and a round trip through float16."""
    if (first := graph.maker(node.inputs[0], "Cast")) is None:
        return
    source = first.inputs[0]
    before, between, after = (graph.fact(name).dtype for name in (source, node.inputs[0], node.outputs[0]))
    if not _holds(between, before) and (before, between, after) != ("float32", "float16", "float32"):
        return
    if before == after and graph.bypass(node, source):
        return
    graph.rewire(node, [source])
    if before == after and (maker := graph.made_by.get(source)) and graph.uses(source) == 1:
        graph.rename_output(maker, maker.outputs.index(source), node.outputs[0])
        graph.discard(node)


def _holds(wide: str, narrow: str) -> bool:
    same_family = wide.rstrip("0123456789") == narrow.rstrip("0123456789")
    return narrow == "bool" or (same_family and BITS.get(wide, 0) >= BITS.get(narrow, 0))
