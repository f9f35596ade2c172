import json
from pathlib import Path

import pytest

from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.graph.placement import Kernel
from floodmark.analyzer.hardware.cards import find_card
from floodmark.analyzer.runtimes.tensorflow import cudnn, gpu_scratch
from floodmark.analyzer.runtimes.tensorflow.gpu_kernels import gpu_kernel

CUDNN = json.loads((Path(__file__).parents[2] / "benchmarks" / "data" / "cudnn_rnn.json").read_text())


def op_of(op_type, inputs, outputs, dtype="float32", **attrs):
    return Op(
        "op", op_type, *([Tensor("t", shape, dtype) for shape in side] for side in (inputs, outputs)), attrs=attrs
    )


def scratch(op, card="T4"):
    gpu_scratch.add_temporaries(op, find_card(card))
    return op.plan.scratch


def test_reserve_and_workspace_are_those_that_cudnn_asked_for():
    for cell, dtype, steps, batch, features, units, reserve, workspace, weights in CUDNN["rows"]:
        state, parameters = (batch, 1, units), (weights // Tensor("one", (), dtype).nbytes,)
        inputs, outputs = (
            [(batch, steps, features), state, state, parameters],
            [(batch, steps, units), state, state, (0,)],
        )
        op = op_of("CudnnRNNV3", inputs, outputs, dtype, rnn_mode=cell, time_major=False)
        cudnn.size_reserve(op)
        assert op.outputs[3].nbytes == pytest.approx(reserve, abs=512)
        assert scratch(op) == pytest.approx(workspace, rel=0.02)


IMAGE, KERNEL, RESULT = 2 * 8 * 8 * 3 * 4, 3 * 3 * 3 * 5 * 4, 2 * 8 * 8 * 5 * 4
SAME = {"padding": "SAME", "strides": (1, 1, 1, 1)}


@pytest.mark.parametrize(("card", "expected"), [("T4", KERNEL + IMAGE + RESULT), ("A100", KERNEL)])
def test_channels_last_is_transposed_before_ampere(card, expected):
    assert scratch(op_of("Conv2D", [(2, 8, 8, 3), (3, 3, 3, 5)], [(2, 8, 8, 5)], **SAME), card) == expected


def test_an_even_kernel_needs_a_padded_copy_of_the_image():
    """The shape in a public report: [4, 256, 257, 257] for a 2x2 kernel on 256 pixels."""
    op = op_of("Conv2D", [(4, 256, 256, 256), (2, 2, 256, 128)], [(4, 128, 256, 256)], data_format="NCHW", **SAME)
    assert scratch(op) == 4 * (4 * 256 * 257 * 257 + 2 * 2 * 256 * 128)


def test_an_inputs_gradient_is_made_in_a_temporary():
    op = op_of("Conv2DBackpropInput", [(4,), (3, 3, 3, 5), (2, 5, 8, 8)], [(2, 3, 8, 8)], data_format="NCHW", **SAME)
    assert scratch(op) == KERNEL + IMAGE


def test_a_pointwise_convolution_is_a_matrix_product():
    assert scratch(op_of("Conv2D", [(2, 8, 8, 3), (1, 1, 3, 5)], [(2, 8, 8, 5)], **SAME)) == 0


def test_softmax_takes_two_temporaries_and_sums_in_float32():
    assert scratch(op_of("Softmax", [(10, 100)], [(10, 100)], "float16")) == 1000 * (2 + 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "kernel"),
    [
        ("AddV2", 2, {"T": "float32"}, Kernel()),
        ("AddV2", 2, {"T": "int32"}, Kernel(frozenset({0, 1}), frozenset({0}))),
        ("ConcatV2", 4, {"T": "float32", "N": 3}, Kernel(frozenset({3}))),
        ("Assert", 3, {}, Kernel(frozenset({0, 1, 2}))),
        ("ResourceGather", 2, {"dtype": "float32", "Tindices": "int32"}, Kernel(variable=0)),
        ("Cast", 1, {"SrcT": "string", "DstT": "string"}, None),
        ("LookupTableFindV2", 3, {}, None),
    ],
)
def test_kernel_registrations(op_type, inputs, attrs, kernel):
    op = op_of(op_type, [()] * inputs, [()])
    op.attrs = attrs
    assert gpu_kernel(op) == kernel
