"""What cuDNN asks for to run a whole LSTM or GRU as one op (tensorflow/core/kernels/cudnn_rnn_ops.cc).

cuDNN is closed, so the sizes follow the answers of its cudnnGetRNNTempSpaceSizes: benchmarks/data/cudnn_rnn.json.
"""

from typing import NamedTuple

from floodmark.analyzer.graph import Op
from floodmark.analyzer.units import MIB, byte_size

RECURRENT = ("CudnnRNNV3", "CudnnRNNBackpropV3")
_RESERVE = 3  # the output that carries it to the gradient
_STEPS_AT_ONCE = 256
_FIXED_WORKSPACE = 8 * MIB


class _Cell(NamedTuple):
    """Values for each unit."""

    gates: int
    reserved: int  # at every timestep
    states: int  # in the workspace, once


_CELLS = {"lstm": _Cell(gates=4, reserved=5, states=11), "gru": _Cell(gates=3, reserved=6, states=5)}


def size_reserve(op: Op) -> None:
    """TensorFlow's shape function leaves the reserve space open, since only cuDNN knows it."""
    if op.type == "CudnnRNNV3" and op.attrs.get("is_training", True):
        sequence, state, reserve = op.inputs[0], op.inputs[1], op.outputs[_RESERVE]
        reserve.name = f"{op.name}:reserve_space"
        reserve.shape = (*sequence.shape[:2], _cell(op).reserved * state.shape[2])
        reserve.nbytes = byte_size(reserve.shape, reserve.dtype)


def workspace_bytes(op: Op) -> int:
    """One size serves the layer and its gradient. Unlike a convolution's workspace, it is not optional."""
    sequence, state, _, weights = op.inputs[:4]
    first, second, features = sequence.shape
    steps, batch = (first, second) if op.attrs.get("time_major", True) else (second, first)
    cell, units = _cell(op), state.shape[2]
    # For each sequence of the batch, the larger of two layouts; the second holds the gates of some steps at once.
    whole = steps * (3 * units + 2 * features + max(features, units)) + cell.states * units
    chunked = steps * (units + features) + min(steps, _STEPS_AT_ONCE) * cell.gates * units + (cell.states - 3) * units
    return byte_size((batch, max(whole, chunked)), sequence.dtype) + weights.nbytes + _FIXED_WORKSPACE


def _cell(op: Op) -> _Cell:
    return _CELLS[op.attrs.get("rnn_mode", "lstm")]
