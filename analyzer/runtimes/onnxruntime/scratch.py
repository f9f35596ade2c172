"""What ONNX Runtime's CPU kernels allocate beside their outputs, with one thread."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.onnx_ir.operators import MS, is_given
from floodmark.analyzer.units import KIB

_FLOAT, _POINTER = 4, 8


Blocks = tuple[int, ...]


def cpu_scratch(op: Op) -> Blocks:
    """The sizes of its allocations, which the arena serves one by one."""
    sizes = _RULES[op.type](op) if op.type in _RULES else ()
    return (sizes,) if isinstance(sizes, int) else sizes


def _elements(tensor: Tensor) -> int:
    return prod(tensor.shape)


def _convolution(op: Op) -> int:
    """MLAS needs none for a pointwise kernel, unfolds the whole image for many filters, and else works in tiles."""
    filters, *window = op.inputs[1].shape
    pixels = prod(op.outputs[0].shape[2:])
    dense = set(op.attrs.get("strides", (1,))) == {1} and not any(op.attrs.get("pads", ()))
    if dense and prod(window[1:]) == 1:
        return 0
    return _FLOAT * prod(window) * pixels if filters // op.attrs.get("group", 1) > pixels else 64 * KIB


def _transposed_convolution(op: Op) -> int:
    return _FLOAT * prod(op.inputs[1].shape[1:]) * prod(op.inputs[0].shape[2:])


def _where(op: Op) -> Blocks:
    """Each side is selected into a tensor of its own, and the two are merged."""
    condition, item = op.inputs[0].shape, op.outputs[0].nbytes // max(_elements(op.outputs[0]), 1)
    return tuple(item * _broadcast_elements(condition, side.shape) for side in op.inputs[1:])


def _broadcast_elements(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    short, long = sorted((first, second), key=len)
    return prod(b if a == 1 else a for a, b in zip((1,) * (len(long) - len(short)) + short, long, strict=True))


def _recurrent(op: Op) -> Blocks:
    """The gates of every timestep; going backwards, reversed copies of the input and output too."""
    steps, batch, width = op.inputs[0].shape
    hidden, direction = op.attrs["hidden_size"], op.attrs.get("direction", "forward")
    per_step = [(3 if op.type == "GRU" else 4) * hidden] * (2 if direction == "bidirectional" else 1)
    per_step += [] if direction == "forward" else [width, hidden]
    quantized_input = steps * batch * width if op.type.startswith(MS) else 0
    return *(_FLOAT * steps * batch * size for size in per_step), quantized_input


def _simple_recurrent(op: Op) -> int:
    steps, batch, _ = op.inputs[0].shape
    return int(_FLOAT * steps * batch * op.attrs["hidden_size"] * (1 if op.outputs[0].nbytes else 2))


def _softmax(op: Op) -> int:
    """Along another axis than the last, it transposes there and back."""
    rank = len(op.inputs[0].shape)
    return (
        0 if op.attrs.get("axis", -1) in (-1, rank - 1) or op.attrs.get("opset", 13) < 13 else 2 * op.outputs[0].nbytes
    )


def _attention(op: Op) -> Blocks:
    """Queries, keys and values; the scores; a causal mask for each sample; the result before its heads are merged."""
    batch, length, _ = op.inputs[0].shape
    total = op.outputs[1].shape[3] if len(op.outputs) > 1 else length
    scores = batch * length * total * (op.attrs["num_heads"] + op.attrs.get("unidirectional", 0))
    return _FLOAT * batch * length * op.inputs[1].shape[1], _FLOAT * scores, op.outputs[0].nbytes


def _multi_head_attention(op: Op) -> Blocks:
    batch, length = op.inputs[0].shape[:2]
    total = op.outputs[1].shape[2] if len(op.outputs) > 1 else op.inputs[min(1, len(op.inputs) - 1)].shape[-2]
    causal = op.attrs.get("unidirectional", 0)
    transposed = tuple(tensor.nbytes for tensor in op.inputs[:3] if len(tensor.shape) == 3)
    if not causal and len(op.inputs) <= 4 and len(op.outputs) == 1:  # flash attention, which never holds all scores
        return transposed
    return *transposed, _FLOAT * batch * length * total * (op.attrs["num_heads"] + causal), op.outputs[0].nbytes


def _group_query_attention(op: Op) -> Blocks:
    """Flash attention, on transposed and perhaps rotated copies."""
    rotated = op.inputs[:2] if op.attrs.get("do_rotary") else []
    return tuple(tensor.nbytes for tensor in (*op.inputs[:3], *rotated))


def _standard_attention(op: Op) -> int:
    query, key = op.inputs[0].shape, op.inputs[1].shape
    heads = query[1] if len(query) == 4 else op.attrs["q_num_heads"]
    square = query[-2] * (key[-2] + (op.inputs[4].shape[2] if is_given(op, 4) else 0))
    mask = square if op.attrs.get("is_causal") else 0
    if is_given(op, 3) and (mask or op.inputs[3].dtype == "bool"):
        mask = _elements(op.inputs[3])
    return int(_FLOAT * (query[0] * heads * square + mask))


def _integer_convolution(op: Op) -> int:
    """One image at a time: the input unfolded, or a pointer for each tap; with channels first, transposed copies."""
    weights = op.inputs[1 if op.type == "ConvInteger" else 3].shape
    images, taps = max(op.outputs[0].shape[0], 1), prod(weights[2:])
    before, after = _elements(op.inputs[0]) // images, _elements(op.outputs[0]) // images
    pixels = after // max(weights[0], 1)
    if op.type == "ConvInteger":
        return 0 if taps == 1 else pixels * taps * weights[1]
    if op.attrs.get("channels_last") and (weights[1] == 1 or weights[1] % 4 == 0):  # no sums are stored
        return 0 if taps == 1 else _POINTER * pixels * taps
    unfolded = 0 if taps == 1 else pixels * taps * (_POINTER if weights[1] == 1 else weights[1])
    return unfolded + 4 * after + (0 if op.attrs.get("channels_last") else before + after)


def _einsum(op: Op) -> int:
    """The operands are copied into the order of a batched MatMul, and its result into the order asked for."""
    terms, _, result = op.attrs["equation"].replace(" ", "").replace("...", "*").partition("->")
    if terms.count(",") != 1:
        return sum(tensor.nbytes for tensor in op.inputs[1:]) + op.outputs[0].nbytes
    left, right = terms.split(",")
    letters = list(dict.fromkeys(left + right))
    shared = [letter for letter in letters if letter in left and letter in right]
    batch, summed = [x for x in shared if x in result], [x for x in shared if x not in result]
    rows, columns = [x for x in left if x not in shared], [x for x in right if x not in shared]
    copies = (
        list(left) != batch + rows + summed,
        1 + (list(right) != [letter for letter in letters if letter in right]),
        1 + (list(result) != batch + rows + columns),
    )
    return sum(count * tensor.nbytes for count, tensor in zip(copies, (*op.inputs, *op.outputs), strict=False))


def _local_response(op: Op) -> Blocks:
    """The scales, and one image's squares with padded channels."""
    _, channels, *extent = op.inputs[0].shape
    return op.outputs[0].nbytes, _FLOAT * (channels + op.attrs["size"] - 1) * prod(extent)


def _four_bit_product(op: Op) -> int:
    """At accuracy level 4, the input is quantized to 8 bits, with a scale and a sum for each block."""
    elements = _elements(op.inputs[0])
    return int(elements + 2 * _FLOAT * elements // op.attrs["block_size"]) if op.attrs.get("accuracy_level") == 4 else 0


def _like_output(op: Op) -> int:
    return op.outputs[0].nbytes


_RULES: dict[str, Callable[[Op], int | Blocks]] = {
    **dict.fromkeys(("Conv", f"{MS}FusedConv"), _convolution),
    **dict.fromkeys(("ConvInteger", "QLinearConv", f"{MS}QLinearConv"), _integer_convolution),
    **dict.fromkeys(("LSTM", "GRU", f"{MS}DynamicQuantizeLSTM"), _recurrent),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys((f"{MS}Attention", f"{MS}QAttention"), _attention),
    f"{MS}BiasGelu": _like_output,
    f"{MS}FastGelu": lambda op: _like_output(op) if is_given(op, 1) else 0,
    f"{MS}DynamicQuantizeMatMul": lambda op: _elements(op.inputs[0]),
    f"{MS}MultiHeadAttention": _multi_head_attention,
    f"{MS}GroupQueryAttention": _group_query_attention,
    "Attention": _standard_attention,
    "ConvTranspose": _transposed_convolution,
    "LoopOutputs": lambda op: op.attrs["last_feeds"],  # still there while the results are copied out
    "Where": _where,
    "RNN": _simple_recurrent,
    "LRN": _local_response,
    "Einsum": _einsum,
    "QLinearMatMul": lambda op: 4 * _elements(op.outputs[0]),
    f"{MS}MatMulNBits": _four_bit_product,
    f"{MS}MatMulBnb4": lambda op: _FLOAT * op.attrs["K"] * op.attrs["N"],
    **dict.fromkeys(("Sum", "Mean", "Min", "Max"), lambda op: _like_output(op) if len(op.inputs) > 2 else 0),
    # These run as their definitions, whose inner tensors count as scratch here.
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), lambda op: 2 * _like_output(op)),
    "SoftmaxCrossEntropyLoss": lambda op: 2 * op.inputs[0].nbytes,
}
