"""What PyTorch's kernels allocate beside their results, and where autograd works in place."""

from __future__ import annotations

from math import prod

from floodmark.analyzer.graph.ops import Op
from floodmark.analyzer.runtimes.cudnn import CELLS, FIXED_WORKSPACE
from floodmark.analyzer.units import BITS, byte_size

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
_MASKED = ("where", "masked_fill", "masked_fill_")
_NEED_CONTIGUOUS = ("_softmax", "_log_softmax", "native_layer_norm", "embedding_dense_backward", "nll_loss")


def work_in_place(op: Op) -> None:
    """Autograd adds and scatters into a tensor that it alone holds, except while it is watched, as in a trace."""
    if op.phase == "backward" and op.type in ("add", "scatter_add", "scatter", "index_add", "index_put"):
        op.plan.forwards = {0: (0, 1) if op.type == "add" and len(op.inputs) == 2 else (0,)}


def cpu_scratch(op: Op) -> int:
    if op.type.startswith("convolution"):
        return _convolution(op)
    if op.attrs.get("promotes") and op.type not in _MASKED:  # a card converts each element as it reads it
        common = max((x.dtype for x in op.inputs if x.shape), key=lambda dtype: ("float" in dtype, BITS[dtype]))
        return sum(byte_size(x.shape, common) for x in op.inputs if x.dtype != common)
    return _copies(op)


def _convolution(op: Op) -> int:
    """oneDNN reorders the filter. It takes channels last as they are, and copies other images into blocks."""
    is_gradient = op.type.endswith("backward")
    image, weights = op.inputs[is_gradient : is_gradient + 2]
    result = op.inputs[0] if is_gradient else op.outputs[0]
    if is_gradient in op.attrs.get("dense", ()) and len(image.shape) > 3:
        return weights.nbytes * (1 + is_gradient)
    if is_gradient:
        return image.nbytes + max(image.nbytes, result.nbytes)
    return weights.nbytes + (2 * result.nbytes if op.attrs.get("transposed") else max(image.nbytes, result.nbytes))


def gpu_scratch(op: Op) -> int:
    """cuDNN's optional workspace for convolutions is left out."""
    if op.type.startswith("_cudnn_rnn"):
        return _recurrent(op)
    if op.type.endswith("attention_for_cpu_backward"):  # the queries' gradient is summed in float32
        return byte_size(op.inputs[1].shape, "float32") * (op.inputs[1].dtype != "float32")
    return _copies(op)


def _copies(op: Op) -> int:
    """Of operands that a kernel cannot read as they lie, or in their type."""
    strided = op.attrs.get("strided", ())
    if op.type in PRODUCTS:  # BLAS takes a transposed matrix, and the bias is broadcast into the result
        strided = [at for at in strided if at not in op.attrs["dense"] and at >= len(op.inputs) - 2]
        return sum(op.inputs[at].nbytes for at in strided if len(op.inputs[at].shape) == 2)
    if op.type in ("sum", "cumsum") and "float" not in op.inputs[0].dtype != op.outputs[0].dtype:
        return byte_size(op.inputs[0].shape, op.outputs[0].dtype)
    return sum(op.inputs[at].nbytes for at in strided) if op.type.startswith(_NEED_CONTIGUOUS) else 0


def _recurrent(op: Op) -> int:
    """Also sizes the reserve space. Weights that do not lie in one block are copied into one for each call."""
    x, state, attrs = op.inputs[0], op.inputs[1], op.attrs
    steps, batch, units = x.shape[attrs["time_axis"]], x.shape[1 - attrs["time_axis"]], state.shape[-1]
    cell = CELLS[attrs["cell"]]
    if attrs.get("train"):
        reserve = op.outputs[-1]
        reserve.shape = (byte_size((cell.reserved, steps, batch, state.shape[0], units), x.dtype),)
        reserve.__post_init__()
    weights = sum(prod(w.shape) for w in op.inputs[1 + attrs["states"] : attrs.get("weights")])
    workspace: int = attrs["directions"] * cell.workspace_bytes(steps, batch, x.shape[2], units, x.dtype)
    return workspace + 2 * byte_size((weights,), x.dtype) + FIXED_WORKSPACE
