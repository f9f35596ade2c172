"""Rewritten graphs, against those that ONNX Runtime saves. Below its highest level they are the same on every CPU."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import _pybind_state

from floodmark.analyzer.runtimes.onnxruntime.optimizer.half import HALF_KERNELS
from floodmark.analyzer.runtimes.onnxruntime.session import SessionEdit
from tests.frontends.onnx_models import analyse, block, convolutions, model, session_options

ROWS = "(float[batch, steps, 32] x) => (float[] y)"
SIGNED = np.random.default_rng(0).integers(-60, 60, (32, 32)).astype(np.int8)
CASES = {
    "block": block(),
    "convolutions": convolutions(),
    "no-ops, twins and constants": model(
        f"""{ROWS} <float one = {{1}}> {{
            n = Neg(x)   a = Identity(n)   b = Cast<to = 1>(a)   c = Mul(b, one)   d = Dropout(c)
            e = Exp(d)   f = Exp(d)
            t = Transpose(w)   g = Sub(e, f)   y = MatMul(g, t) }}""",
        w=(8, 32),
    ),
    "root mean square and SiLU": model(
        f"""{ROWS} <float two = {{2}}, float one = {{1}}, float tiny = {{0.00001}}> {{
            p = Pow(x, two)   m = ReduceMean<axes = [-1]>(p)   a = Add(m, tiny)   r = Sqrt(a)   i = Div(one, r)
            n = Mul(x, i)   g = Mul(w, n)   s = Sigmoid(g)   y = Mul(g, s) }}""",
        14,
        w=(32,),
    ),
    "residual normalisation": model(
        f"{ROWS} {{ p = MatMul(x, w)   q = Add(p, b)   s = Add(q, x)   y = LayerNormalization(s, g, c) }}",
        **{"w": (32, 32), "b": (32,), "g": (32,), "c": (32,)},
    ),
    "dynamic quantization": model(
        f"""{ROWS} <float scale = {{0.1}}, int8 zero = {{0}}> {{
            q, s, z = DynamicQuantizeLinear(x)   both = Mul(s, scale)   i = MatMulInteger(q, w, z, zero)
            f = Cast<to = 1>(i)   p = Mul(f, both)   y = Add(p, b) }}""",
        w=SIGNED,
        b=(32,),
    ),
    "static quantization": model(
        f"""{ROWS} <float s = {{0.1}}, float t = {{0.2}}, uint8 u = {{0}}, int8 zero = {{0}}> {{
            q = QuantizeLinear(x, s, u)   d = DequantizeLinear(q, s, u)   f = DequantizeLinear(w, s, zero)
            p = MatMul(d, f)   r = Relu(p)   k = QuantizeLinear(r, t, u)   y = DequantizeLinear(k, t, u) }}""",
        w=SIGNED,
    ),
    "float16 on the CPU": model(
        "(float16[batch, steps, 32] x) => (float16[] y) { a = Exp(x)   b = Transpose(a)   c = Log(b)   y = Neg(c) }"
    ),
}


@pytest.mark.parametrize("level", ["none", "basic", "extended"])
@pytest.mark.parametrize("name", CASES)
def test_the_ops_are_those_that_the_runtime_keeps(tmp_path, name, level):
    options = session_options(level)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(CASES[name].SerializeToString(), options)
    real = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    dims = {} if name == "convolutions" else {"steps": 6}
    ops = analyse(CASES[name], dims=dims, edits=(SessionEdit(level=level),)).step.graph.ops
    assert Counter(op.type.rpartition(".")[2] for op in ops) == real


def test_convolutions_stay_in_the_blocked_layout():
    ops = [op.type.removeprefix("com.microsoft.") for op in analyse(convolutions()).step.graph.ops]
    blocked = ["ReorderInput", "Conv", "Conv", "MaxPool", "ReorderOutput"]  # the sum and both Relus are in the Convs
    assert ops == [*(f"nchwc.{op}" for op in blocked), "Flatten", "FusedGemm"]


def test_the_runtime_has_the_float16_kernels_that_are_listed():
    registered = {
        f"{kernel.domain}.{kernel.op_name}".lstrip(".")
        for kernel in _pybind_state.get_all_opkernel_def()
        if any("tensor(float16)" in types for types in kernel.type_constraints.values())
    }
    assert registered >= HALF_KERNELS
