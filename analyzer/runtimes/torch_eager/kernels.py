"""What PyTorch's kernels allocate beside their results, and where autograd works in place."""

from __future__ import annotations

from math import prod

from floodmark.analyzer.graph import Op
from floodmark.analyzer.runtimes.cudnn import CELLS, FIXED_WORKSPACE
from floodmark.analyzer.units import byte_size

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")


def work_in_place(op: Op) -> None:
    """Autograd adds and scatters into a tensor that it alone holds, except while it is watched, as in a trace."""
    if op.phase == "backward" and op.type in ("add", "scatter_add", "scatter", "index_add", "index_put"):
        op.plan.forwards = {0: (0, 1) if op.type == "add" and len(op.inputs) == 2 else (0,)}


def cpu_scratch(op: Op) -> int:
    return 0


def gpu_scratch(op: Op) -> int:
    """cuDNN's optional workspace for convolutions is left out."""
    if op.type.startswith("_cudnn_rnn"):
        return _recurrent(op)
    if op.type.endswith("attention_for_cpu_backward"):  # the queries' gradient is summed in float32
        return byte_size(op.inputs[1].shape, "float32") * (op.inputs[1].dtype != "float32")
    return _contiguous_copies(op)


def _contiguous_copies(op: Op) -> int:
    return 0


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
    workspace = attrs["directions"] * cell.workspace_bytes(steps, batch, x.shape[2], units, x.dtype)
    return workspace + 2 * byte_size((weights,), x.dtype) + FIXED_WORKSPACE
