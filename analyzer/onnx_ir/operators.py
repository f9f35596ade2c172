"""Facts about ONNX operators that several stages need."""

from floodmark.analyzer.graph.ops import Op


def words(text: str) -> list[str]:
    return text.split()


MS = "com.microsoft."
NCHWC = "com.microsoft.nchwc."
FLOAT32, FLOAT16 = 1, 10  # their numbers in TensorProto.DataType
CHANNEL_BLOCK = 8  # of the blocked layout, with AVX2; it is 16 with AVX-512
RANDOM = frozenset(
    ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"]
)
REDUCTIONS = [
    f"Reduce{name}" for name in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
]

# The inputs whose values, not only their shapes, decide the size of an op's outputs.
SIZE_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["ConstantOfShape", "If", "NonZero", "HannWindow", "HammingWindow", "BlackmanWindow"], (0,)),
    **dict.fromkeys(
        ["Reshape", "Expand", "Tile", "Upsample", "TopK", "Split", "Squeeze", "Unsqueeze", "OneHot", "Compress"], (1,)
    ),
    **dict.fromkeys(["SplitToSequence", "SequenceAt", "SequenceErase", "AffineGrid", "CenterCropPad"], (1,)),
    "Unpack": (1,),
    **dict.fromkeys(REDUCTIONS, (1,)),
    **dict.fromkeys(("NonMaxSuppression", "MaxUnpool", "SequenceInsert"), (2,)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), (0, 1)),
    **dict.fromkeys(("DFT", "Col2Im"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    f"{MS}GroupQueryAttention": (6,),
}


def is_given(op: Op, slot: int) -> bool:
    """An optional input that is left out is an empty tensor."""
    return slot < len(op.inputs) and op.inputs[slot].nbytes > 0


def blocked(channels: int) -> int:
    """The channels, padded to whole blocks."""
    return -(-channels // CHANNEL_BLOCK) * CHANNEL_BLOCK
