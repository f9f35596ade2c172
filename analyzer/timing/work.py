"""The arithmetic of the ops that are not limited by memory alone: products, convolutions and fused recurrences."""

from math import isqrt, prod

from floodmark.analyzer.graph.ops import Op, Tensor

_PRODUCTS = ("matmul", "gemm", "einsum", "dot_general")
_TORCH_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_int_mm")


def operations(op: Op) -> int:
    """Multiplications and additions. 0 for an op whose time goes into moving bytes."""
    kind = op.type.rpartition(".")[2].lower()
    if op.body or not op.outputs or len(op.inputs) < 2:
        return 0
    if "conv" in kind and "convert" not in kind:
        return _convolution(op, kind)
    if kind == "matmulnbits":
        return 2 * _size(op.outputs[0]) * int(op.attrs["K"])
    if kind in _TORCH_PRODUCTS or any(word in kind for word in _PRODUCTS):
        left, right = op.inputs[1:3] if kind in ("addmm", "baddbmm") else op.inputs[:2]
        return _product(left, right, op.outputs[0])
    if "attention" in kind:
        query, key = op.inputs[:2]
        return 4 * _size(query) * max(key.shape[1:-1], default=1) * (3 if op.phase == "backward" else 1)
    if any(word in kind for word in ("lstm", "gru", "rnn")) and len(op.inputs[0].shape) == 3:
        weights = max(map(_size, op.inputs[1:]))
        return 2 * prod(op.inputs[0].shape[:2]) * weights * (2 if op.phase == "backward" else 1)
    return 0


def _size(tensor: Tensor) -> int:
    return prod(tensor.shape)


def _product(left: Tensor, right: Tensor, result: Tensor) -> int:
    """The three sizes multiply to b^3 (m n k)^2, where b counts the matrices, however the axes are ordered."""
    shortest = min(left.shape, right.shape, result.shape, key=len)
    is_stack = all(sorted(shortest[:1]) == sorted(x.shape[:1]) for x in (left, right, result))
    matrices = prod(shortest[:-2]) if is_stack else 1
    return 2 * isqrt(_size(left) * _size(right) * _size(result) // max(matrices, 1))


def _convolution(op: Op, kind: str) -> int:
    """Each element on the side with fewer positions takes one filter."""
    if "backpropfilter" in kind:
        kernel, result = op.outputs[0], op.inputs[-1]
    elif "backpropinput" in kind:
        kernel, result = op.inputs[1], op.inputs[-1]
    elif kind == "convolution_backward":
        kernel, result = op.inputs[-1], op.inputs[0]
    else:
        kernel, result = (
            op.inputs[3 if kind == "qlinearconv" else 1],
            op.inputs[0] if "transpose" in kind else op.outputs[0],
        )
    if len(kernel.shape) < 3:
        return 0
    if kind == "conv_general_dilated":
        filters = kernel.shape[op.attrs["dimension_numbers"][1][0]] * prod(op.attrs.get("lhs_dilation") or ())
    elif "depthwise" in kind:
        filters = prod(kernel.shape[-2:])
    else:
        filters = kernel.shape[-1 if "conv2d" in kind or "conv3d" in kind else 0]
    passes = min(len(op.outputs), 2) if kind == "convolution_backward" else 1
    return 2 * passes * _size(result) * _size(kernel) // max(filters, 1)
