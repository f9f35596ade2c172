"""What the gradient of each ONNX op reads and writes, as PyTorch's autograd has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.onnx_ir.operators import MS, REDUCTIONS, is_given

Slots = tuple[int, ...]


@dataclass(frozen=True)
class Gradient:
    inputs: Slots | None = (0,)  # those that get a gradient; None for all
    reads: Mapping[int, Slots] = field(default_factory=dict)  # an input -> the inputs that its gradient reads
    reads_output: bool = False
    saves: Callable[[Op], Sequence[Tensor]] = lambda op: ()  # what the forward kernel makes only for the gradient
    passes: bool = False  # the result is the incoming gradient, or a view of it, unless it has to be summed
    temporaries: int = 0  # as large as the output


def _like_output(op: Op, suffix: str, dtype: str = "") -> list[Tensor]:
    return [Tensor(f"{op.name}:{suffix}", op.outputs[0].shape, dtype or op.outputs[0].dtype)]


def _like_input(op: Op) -> Tensor:
    return Tensor(f"{op.name}:terms", op.inputs[0].shape, op.inputs[0].dtype)


def _dropout_mask(op: Op) -> list[Tensor]:
    return _like_output(op, "mask", "bool" if op.requested != HOST else "") if is_dropping(op) else []


def is_dropping(op: Op) -> bool:
    ratio = op.inputs[1].value if is_given(op, 1) else op.attrs.get("ratio", 0.5)
    training = op.inputs[2].value if is_given(op, 2) else op.attrs["opset"] < 12
    return (training is None or bool(training)) and (ratio is None or bool(ratio))


def _timesteps(op: Op) -> list[Tensor]:
    """Each timestep's gates and states."""
    steps, batch = op.inputs[0].shape[:2][:: -1 if op.attrs.get("layout") else 1]
    (directions, _, hidden), width = op.inputs[2].shape, op.inputs[0].shape[2]
    if op.requested != HOST:  # cuDNN's reserve space
        size = {"LSTM": 5, "GRU": 6, "RNN": 1}[op.type] * hidden
    elif op.type == "LSTM":  # oneDNN's workspace: the gates, and two rows each of three states and their gradients
        size = 9 * hidden + 6 * max(width, hidden)
    else:  # autograd's own nodes: for a GRU, r, z and n from the state, n, h - n, and h twice
        size = (7 if op.type == "GRU" else 1) * hidden
    return [Tensor(f"{op.name}:timestep", (batch, directions * size), op.inputs[0].dtype, count=steps)]


def _scores(op: Op) -> list[Tensor]:
    query, key = op.inputs[0].shape, op.inputs[1 if op.type != f"{MS}Attention" else 0].shape
    heads = query[1] if len(query) == 4 else op.attrs.get("q_num_heads", op.attrs.get("num_heads", 1))
    return [Tensor(f"{op.name}:scores", (query[0], heads, query[-2], key[-2]), op.outputs[0].dtype)]


def _each(ops: str, gradient: Gradient) -> dict[str, Gradient]:
    return dict.fromkeys(ops.split(), gradient)


_EVERY_INPUT = dict.fromkeys(range(8), tuple(range(8)))
_FIRST = dict.fromkeys(range(3), (0,))

UNLISTED = Gradient(None, _EVERY_INPUT, reads_output=True)

GRADIENTS: dict[str, Gradient] = {
    **dict.fromkeys(REDUCTIONS, Gradient(reads=_FIRST, reads_output=True)),
    **_each("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Cast CastLike", Gradient(passes=True)),
    **_each("ReduceSum", Gradient(passes=True)),
    **_each("Add Sum Concat", Gradient(None, passes=True)),
    **_each("Sub Mean", Gradient(None)),
    **_each("Neg Slice Split Tile Pad Resize Upsample ReduceMean CumSum", Gradient()),
    **_each("GlobalAveragePool DepthToSpace SpaceToDepth Trilu Floor Ceil Round Sign TopK Compress", Gradient()),
    **_each("Relu Sigmoid Tanh Softmax LogSoftmax Exp Sqrt Reciprocal Elu Selu Celu", Gradient(reads_output=True)),
    **_each(
        f"LeakyRelu Clip Gelu {MS}Gelu {MS}FastGelu {MS}QuickGelu HardSigmoid HardSwish Swish Mish Softplus Softsign "
        "Log Abs Sin Cos AveragePool LRN LpNormalization",
        Gradient(reads=_FIRST),
    ),
    **_each("Erf Pow", Gradient(reads=_FIRST, temporaries=2)),
    **_each("Mul MatMul", Gradient((0, 1), {0: (1,), 1: (0,)})),
    "Gemm": Gradient((0, 1, 2), {0: (1,), 1: (0,)}),
    "Div": Gradient((0, 1), {0: (1,), 1: (0, 1)}),
    **_each("Einsum PRelu Min Max GridSample Conv ConvTranspose", Gradient(None, _EVERY_INPUT)),
    **_each(
        "BatchNormalization InstanceNormalization LayerNormalization GroupNormalization RMSNormalization "
        "SimplifiedLayerNormalization",
        Gradient((0, 1, 2), _FIRST),
    ),
    **_each("MaxPool GlobalMaxPool", Gradient(reads=_FIRST, saves=lambda op: _like_output(op, "indices", "int64"))),
    "Where": Gradient((1, 2), {1: (0,), 2: (0,)}),
    **_each("ScatterND ScatterElements", Gradient((0, 2), {0: (1,), 2: (1,)})),
    "ElementwiseLoss": Gradient(reads={0: (0, 1)}, saves=lambda op: [_like_input(op)]),
    "NegativeLogLikelihoodLoss": Gradient(reads={0: (0, 1)}),
    "Dropout": Gradient(saves=_dropout_mask),
    **_each("Gather GatherND GatherElements", Gradient(reads={0: (1,)})),
    "LSTM": Gradient((0, 1, 2, 3, 5, 6), _FIRST, saves=_timesteps),
    "GRU": Gradient((0, 1, 2, 3, 5), _FIRST, saves=_timesteps),
    "RNN": Gradient((0, 1, 2, 3, 5), _FIRST, saves=_timesteps),
    **_each(f"Attention {MS}Attention {MS}MultiHeadAttention", Gradient((0, 1, 2), _EVERY_INPUT, saves=_scores)),
}


def is_view(op: Op, strided: set[Tensor]) -> bool:
    """Whether PyTorch gives the outputs without copying. `strided` holds the views that are not contiguous."""
    if op.type in ("Reshape", "Flatten"):
        return op.inputs[0] not in strided or op.inputs[0].shape == op.outputs[0].shape
    if op.type in ("Cast", "CastLike"):
        return op.inputs[0].dtype == op.outputs[0].dtype
    if op.type == "Gather":
        return prod(op.inputs[1].shape) == 1 and op.inputs[1].value is not None
    if op.type == "Dropout":
        return not is_dropping(op)
    return op.type in ("Identity", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split")
