"""Temporaries of TensorFlow's GPU kernels. File names are those of tensorflow/core/kernels."""

from dataclasses import dataclass
from math import prod

from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.runtimes.tensorflow import cpu_scratch, cudnn
from floodmark.analyzer.units import byte_size

_FORWARD = ("Conv2D", "Conv3D")
_INPUT_GRADIENTS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
_FILTER_GRADIENTS = ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
_POOLINGS = ("AvgPoolGrad", "AvgPool3D", "AvgPool3DGrad", "MaxPool3D", "MaxPool3DGrad")
CONVOLUTIONS = _FORWARD + _INPUT_GRADIENTS + _FILTER_GRADIENTS

# The compute capability from which cuDNN is given channels last (ComputeInNhwcEnabled in conv_ops_gpu.cc).
_CHANNELS_LAST_FROM = {"float16": 7, "bfloat16": 8, "float32": 8}


def add_temporaries(op: Op, card: Card) -> None:
    op.plan.scratch += _scratch_bytes(op, card)
    if op.type.startswith("MaxPoolGrad"):
        op.plan.forwards = {}  # cuDNN's pooling gradient needs an output of its own


def _scratch_bytes(op: Op, card: Card) -> int:
    if op.type in CONVOLUTIONS:
        return _convolution(op, card)
    if op.type in ("Softmax", "LogSoftmax"):
        return _softmax(op.outputs[0])
    if op.type in _POOLINGS:
        return _pooling(op)
    if op.type in cudnn.RECURRENT:
        return cudnn.workspace_bytes(op)
    if op.type in (*cpu_scratch.REDUCTIONS, "Einsum"):
        return cpu_scratch.scratch_bytes(op)  # one implementation serves both devices
    return 0


def _pooling(op: Op) -> int:
    """An average's gradient makes up the input and output that cuDNN asks for. A volume is moved to channels first."""
    is_gradient = op.type.endswith("Grad")
    both_sides = op.outputs[0].nbytes + op.inputs[-1 if is_gradient else 0].nbytes
    if "3D" in op.type and op.attrs.get("data_format", "NDHWC") == "NDHWC":
        return both_sides * (1 + is_gradient)
    return both_sides if is_gradient and op.type.startswith("Avg") else 0


def _softmax(result: Tensor) -> int:
    """softmax_op_gpu.cu.cc gives each row's maximum and sum a tensor of the whole output's shape."""
    return result.nbytes + byte_size(result.shape, "float64" if result.dtype == "float64" else "float32")


@dataclass(frozen=True)
class _Convolution:
    """A convolution's operands by their forward roles, whichever of them the op computes."""

    op: Op
    image: Tensor
    kernel: Tensor
    result: Tensor

    @property
    def channels_last(self) -> bool:
        return not self.op.attrs.get("data_format", "NHWC").startswith("NC")

    def spatial(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return values[1:-1] if self.channels_last else values[2:]

    def along_axes(self, attribute: str) -> tuple[int, ...]:
        return self.spatial(self.op.attrs.get(attribute) or (1,) * len(self.image.shape))

    def is_matrix_product(self) -> bool:
        window = self.kernel.shape[:-2]
        pointwise = prod(window) == prod(self.along_axes("strides")) == 1
        whole = window == self.spatial(self.image.shape) and self.op.attrs["padding"] == "VALID"
        return self.channels_last and self.kernel.shape[-2] == self.image.shape[-1] and (pointwise or whole)

    def padded_bytes(self) -> int:
        """cuDNN pads both sides alike, so the rest goes into a larger copy of the image. 0 where there is no rest."""
        sizes = self.spatial(self.image.shape)
        if self.op.attrs["padding"] == "SAME":
            axes = zip(sizes, self.kernel.shape, self.along_axes("strides"), self.along_axes("dilations"), strict=False)
            extra = [
                max((size - 1) // stride * stride + (window - 1) * dilation + 1 - size, 0) % 2
                for size, window, stride, dilation in axes
            ]
        else:
            pads = self.op.attrs.get("explicit_paddings") or (0, 0) * len(self.image.shape)
            extra = list(self.spatial(tuple(abs(a - b) for a, b in zip(pads[::2], pads[1::2], strict=True))))
        if not any(extra) or not self.image.nbytes:
            return 0
        return self.image.nbytes // prod(sizes) * prod(size + more for size, more in zip(sizes, extra, strict=True))


def _convolution(op: Op, card: Card) -> int:
    """conv_ops_impl.h, conv_grad_input_ops.cc and conv_grad_filter_ops_launcher.cc, without cuDNN's workspace."""
    if op.type in _FORWARD:
        conv = _Convolution(op, op.inputs[0], op.inputs[1], op.outputs[0])
    elif op.type in _INPUT_GRADIENTS:
        conv = _Convolution(op, op.outputs[0], op.inputs[1], op.inputs[2])
    else:
        conv = _Convolution(op, op.inputs[0], op.outputs[0], op.inputs[2])
    if conv.is_matrix_product():
        return 0
    image, padded = conv.image.nbytes, conv.padded_bytes()
    # The input's gradient is always made in a temporary, and copied once more to drop the padding.
    held = padded + image if op.type in _INPUT_GRADIENTS else padded
    # Grappler has moved most convolutions to channels first; the kernel transposes for the others.
    if conv.channels_last and card.compute_capability[0] < _CHANNELS_LAST_FROM.get(conv.image.dtype, 99):
        held += conv.result.nbytes + (0 if op.type in _INPUT_GRADIENTS or padded else image)
    return conv.kernel.nbytes + held  # the filter is always reordered
