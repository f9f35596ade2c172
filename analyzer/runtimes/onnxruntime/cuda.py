"""How ONNX Runtime splits a graph between its CUDA provider and the CPU. None of this was measured on a card."""

from __future__ import annotations

from math import prod

from floodmark.analyzer.cards import context_bytes
from floodmark.analyzer.devices import GPU, HOST, Card, Device
from floodmark.analyzer.graph import Graph, Op, Tensor
from floodmark.analyzer.host import CUDA_LIBRARIES, ONNXRUNTIME_PROCESS
from floodmark.analyzer.onnx_ir.operators import MS, SIZE_INPUTS, words
from floodmark.analyzer.placement import COPY_TO_GPU, Kernel, copy_op, place

_NO_KERNEL = frozenset(
    words(
        "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Celu Col2Im ConvInteger DFT STFT BlackmanWindow HammingWindow "
        "HannWindow MelWeightMatrix Det DynamicQuantizeLinear Hardmax GlobalLpPool LpNormalization LpPool MaxRoiPool "
        "MaxUnpool Mean MeanVarianceNormalization Multinomial Unique SplitToSequence TfIdfVectorizer AffineGrid"
    )
)
_CPU_FAMILIES = ("ai.onnx.ml.", "QLinear", f"{MS}QLinear", f"{MS}QGemm", f"{MS}DynamicQuantize", f"{MS}MatMulInteger")
_READ_ON_THE_GPU = ("NonZero", "Compress")
_SMALL = 10  # elements of a constant that may count as being on the host
_CPU_UNCERTAINTY, _GPU_UNCERTAINTY = 0.1, 0.2


def split(graph: Graph, fetch_outputs: bool) -> Graph:
    """A placed copy. The inputs go to the card before the first op, and the outputs come back after the last."""
    on_host = _shape_arithmetic(graph)

    def kernel_of(op: Op) -> Kernel | None:
        if not _has_kernel(op) or op.attrs.get("index") in on_host:
            return None
        measures = op.type in ("Shape", "Size", "SequenceLength")
        return Kernel(_host_inputs(op), frozenset({0} if measures else ()))

    results = len(graph.outputs) if fetch_outputs else 0
    graph = place(graph, GPU, kernel_of)
    feed_first(graph)
    made_by = graph.producers()
    for tensor in graph.outputs[:results]:
        if tensor.device == GPU and tensor in made_by:
            copy = Tensor(f"{tensor.name}@{HOST.name}", tensor.shape, tensor.dtype, device=HOST)
            graph.ops.append(copy_op(tensor, copy, made_by[tensor].layer))
            graph.outputs.append(copy)
    return graph


def feed_first(graph: Graph) -> None:
    feeds = {tensor for tensor in graph.inputs if tensor.category == "inputs"}
    graph.ops.sort(key=lambda op: not (op.type == COPY_TO_GPU and op.inputs[0] in feeds))


def overheads(card: Card | None) -> dict[Device, tuple[int, float]]:
    """For each device, the bytes that no tensor can use, and the share by which a real run may differ."""
    if card is None:
        return {HOST: (ONNXRUNTIME_PROCESS, _CPU_UNCERTAINTY)}
    return {
        HOST: (ONNXRUNTIME_PROCESS + CUDA_LIBRARIES, _CPU_UNCERTAINTY),
        GPU: (context_bytes(card), _GPU_UNCERTAINTY),
    }


def _has_kernel(op: Op) -> bool:
    unsigned_product = op.type == "MatMulInteger" and op.inputs[0].dtype == "uint8"
    strings = any(tensor.dtype == "string" for tensor in (*op.inputs, *op.outputs))
    return not (op.type in _NO_KERNEL or op.type.startswith(_CPU_FAMILIES) or unsigned_product or strings)


def _host_inputs(op: Op) -> frozenset[int]:
    return frozenset(() if op.type in _READ_ON_THE_GPU else SIZE_INPUTS.get(op.type, ()))


def _shape_arithmetic(graph: Graph) -> set[int]:
    """The ops that only combine shapes and small constants: the runtime leaves them on the CPU to save copies."""
    shapes: set[Tensor] = set()
    indices = set()
    for op in graph.walk():
        if op.type in ("Shape", "Size"):
            shapes.update(op.outputs)
        elif not shapes.isdisjoint(op.inputs) and op.body is None and "index" in op.attrs:
            small = all(t in shapes or (t.category == "weights" and prod(t.shape) <= _SMALL) for t in op.inputs)
            if small and not any(op.inputs[slot] in shapes for slot in _host_inputs(op) if slot < len(op.inputs)):
                shapes.update(op.outputs)
                indices.add(op.attrs["index"])
    return indices


def gpu_scratch(op: Op) -> int:
    """Only what a kernel cannot do without; cuDNN's optional workspace is left out."""
    if op.type in (f"{MS}Attention", f"{MS}MultiHeadAttention", "Attention") and len(op.inputs[0].shape) == 3:
        return 3 * op.outputs[0].nbytes  # fused kernels hold the queries, keys and values, but not the scores
    if op.type in ("LSTM", "GRU", "RNN"):
        steps, batch, _ = op.inputs[0].shape
        gates = op.inputs[1].shape[0] * op.inputs[1].shape[1]
        return steps * batch * gates * (op.inputs[0].nbytes // max(prod(op.inputs[0].shape), 1))
    return 0
