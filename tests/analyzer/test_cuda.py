"""ONNX Runtime on a card. The scratch is as its CUDA provider allocated it on the stub GPU, in MiB."""

import numpy as np
import pytest

from floodmark.analyzer.hardware.cards import context_bytes, find_card
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.units import GIB, MIB
from tests.frontends.onnx_models import analyse, model

T4, A100 = find_card("T4"), find_card("A100")
ATTENTION = "y = com.microsoft.Attention<num_heads = 8>(x, w, b{})"
HEADS = "y = com.microsoft.MultiHeadAttention<num_heads = 8>(x, x, x{})"
GROUPS = (
    "(float16[4, 1, 512] q, float16[4, 1, 128] k, {0}[4, 2, 2047, 64] past, int32[4] seen) => (float16[] y) {{"
    " total = Constant<value = int32 {{2048}}>()"
    " y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 8, kv_num_heads = 2>"
    "(q, k, k, past, past, seen, total) }}"
)


def last_op(proto, card=T4, **settings):
    steps = analyse(proto, card=card, **settings).execution.timeline.steps
    return next(op for op in reversed(steps) if not op.type.startswith("CopyTo"))


@pytest.mark.parametrize(
    ("node", "length", "mask", "scratch"),
    [
        (ATTENTION.format(""), 512, "4", 24),
        (ATTENTION.format(""), 128, "4", 10),
        (ATTENTION.format(", mask"), 512, "4, 512", 88),
        (HEADS.format(""), 512, "4", 0),
        (HEADS.format(", b"), 512, "4", 12),
        (HEADS.format(', "", mask'), 512, "4", 76),
        ("y = Softmax<axis = 1>(x)", 512, "4", 8),
    ],
)
def test_scratch(node, length, mask, scratch):
    text = f"(float[4, {length}, 512] x, int32[{mask}] mask) => (float[] y) {{ {node} }}"
    assert last_op(model(text, w=(512, 1536), b=(1536,))).plan.scratch == scratch * MIB


@pytest.mark.parametrize(("card", "scratch"), [(T4, 16), (A100, 0)])
def test_without_flash_attention_the_cache_is_written_out_for_every_head(card, scratch):
    assert last_op(model(GROUPS.format("float16")), card).plan.scratch == scratch * MIB


def test_the_cache_has_a_type_of_its_own():
    assert [y.dtype for y in last_op(model(GROUPS.format("int8"))).outputs] == ["float16", "int8", "int8"]


@pytest.mark.parametrize(("rows", "scratch"), [(16, 0), (17, 8)])
def test_four_bit_weights_are_unpacked_for_many_rows(rows, scratch):
    node = "y = com.microsoft.MatMulNBits<K = 1024, N = 2048, bits = 4, block_size = 32>(x, w, scales)"
    weights = {"w": np.zeros((2048, 32, 16), "uint8"), "scales": (2048 * 32,)}
    assert (
        last_op(model(f"(float[{rows}, 1024] x) => (float[] y) {{ {node} }}", **weights)).plan.scratch == scratch * MIB
    )


@pytest.mark.parametrize(("opset", "device"), [(21, GPU), (22, HOST)])
def test_a_kernel_depends_on_the_opset(opset, device):
    proto = model("(float[1, 1, 8, 8] x) => (float[] y) { y = MaxPool<kernel_shape = [2, 2]>(x) }", opset)
    assert last_op(proto).plan.device == device


@pytest.mark.parametrize(("op", "is_in_place"), [("Relu", True), ("Clip", False)])
def test_clip_is_not_in_place(op, is_in_place):
    proto = model(f"(float[4, 8] x) => (float[] y) {{ a = Neg(x)   b = {op}(a)   y = Neg(b) }}")
    steps = analyse(proto, card=T4, ort_optimization="none").execution.timeline.steps
    assert bool(next(step for step in steps if step.type == op).plan.views) == is_in_place


def test_the_arena_holds_the_weights_and_asks_for_less_where_the_card_is_full():
    proto = model("(float[batch, 262144] x) => (float[] y) { y = Add(x, w) }", w=(262144,))  # rows of 1 MiB

    def arena(rows):
        return analyse(proto, card=T4, batch=rows).execution.demands[GPU].allocator

    assert arena(3) == (1 + 4 + 4) * MIB
    # The input takes a region of 8 GiB. For the output, that is cut by a tenth until it is under the 6.46 GiB left.
    assert arena(5000) == pytest.approx(MIB + 8 * GIB * (1 + 0.9**3), rel=1e-6)
    assert arena(7000) > T4.memory_bytes - context_bytes(T4)


@pytest.mark.parametrize(("code", "bits"), [(16, 16), (17, 8), (22, 4), (27, 6)])
def test_narrow_types(code, bits):
    proto = model("(float[64] x) => (float[] y) { y = Identity(x) }", 21)
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.elem_type = code
    assert analyse(proto).step.graph.inputs[0].nbytes == 64 * bits // 8
