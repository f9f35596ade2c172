"""ONNX Runtime's use of memory, and the training step."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from floodmark import FloodmarkError
from floodmark.advice.onnx import changes
from floodmark.analysis import run
from floodmark.analyzer.hardware.cards import find_card
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.runtimes import onnx_passes
from floodmark.analyzer.runtimes.onnxruntime.session import SessionEdit
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import MIB
from floodmark.frontends.onnx.source import OnnxSource
from tests.frontends.onnx_models import (
    activation_peak,
    analyse,
    block,
    convolutions,
    feed,
    growing_loop,
    model,
    session_options,
)

METER = Path(__file__).parents[2] / "benchmarks/meters/measure_onnx.py"
ROW = "(float[batch, 256] x) => (float[] y)"  # 1 KiB for each sample
T4 = find_card("T4")


def peak_in_rows(nodes: str, **settings) -> float:
    return activation_peak(analyse(model(f"{ROW} {{ {nodes} }}"), ort_optimization="none", **settings)) / 1024


def test_activations_run_in_place_and_arithmetic_does_not():
    assert peak_in_rows("a = Neg(x)   b = Relu(a)   c = Flatten(b)   y = ReduceMax<keepdims = 0>(c)") == 1 + 4 / 1024
    assert peak_in_rows("a = Neg(x)   b = Abs(a)   y = ReduceMax<keepdims = 0>(b)") == 2


def test_a_buffer_that_waits_for_reuse_stays_allocated():
    nodes = "a = Neg(x)   w = Concat<axis = 1>(a, a)   v = Neg(w)   s = ReduceMax(v)   b = Mul(x, s)   y = Neg(b)"
    assert peak_in_rows(nodes) == 1 + 2 + 2  # a waits for b, beside w and v
    assert peak_in_rows(nodes, edits=(SessionEdit(reuse=False),)) == 2 + 2


@pytest.mark.parametrize("file_order", [False, True])
def test_the_order_is_that_of_a_real_run(tmp_path, file_order):
    proto, options = block(), session_options("none")
    for node in proto.graph.node:
        node.name = node.output[0]
    analysis = analyse(
        proto, dims={"steps": 4}, ort_optimization="none", edits=(SessionEdit(file_order=True),) * file_order
    )
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED if file_order else ort.ExecutionOrder.DEFAULT
    session = ort.InferenceSession(proto.SerializeToString(), options)
    session.run(None, feed(proto, analysis))
    events = [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())]
    real = [name.removesuffix("_kernel_time") for name in events if name.endswith("_kernel_time")]
    assert [op.name for op in analysis.execution.timeline.steps] == real


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not shutil.which("cc"), reason="the meter needs glibc and cc")
@pytest.mark.parametrize(
    ("build", "level", "dims"),
    [
        (block, "none", {"batch": 4, "steps": 300}),
        (block, "all", {"batch": 64, "steps": 20}),
        (convolutions, "all", {"batch": 16}),
        (growing_loop, "none", {"batch": 64, "steps": 200}),
    ],
)
def test_the_peak_is_that_of_a_real_run(tmp_path, build, level, dims):
    onnx.save(build(), tmp_path / "m.onnx")
    words = [sys.executable, METER, tmp_path / "m.onnx", level, *(f"{name}={size}" for name, size in dims.items())]
    measured = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)["bytes"]
    assert activation_peak(analyse(build(), dims=dims, ort_optimization=level)) == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize(
    ("edits", "reserved"),
    [
        # 4 + 4: a region that had to be doubled to fit is not doubled again for the next.
        ((SessionEdit(pattern=False),), "8.0 MiB from the second on, of which 6.0 MiB are written"),
        # The second run's pattern, a and b in one block, fits in neither.
        ((), "16.0 MiB from the second on, of which 12.0 MiB are written"),
    ],
)
def test_the_arena_reserves_powers_of_two(edits, reserved):
    proto = model(f"{ROW} {{ a = Neg(x)   b = Abs(a)   y = Neg(b) }}")
    assert reserved in analyse(proto, batch=3 * 1024, edits=edits).execution.assumptions[0]


def test_on_a_card_inputs_and_outputs_are_copied_and_shapes_stay_on_the_host():
    analysis = analyse(block(), batch=2, dims={"steps": 10}, card=T4, ort_optimization="none")
    devices = {op.type: op.plan.device for op in analysis.execution.timeline.steps}
    assert (devices["MatMul"], devices["Gather"], devices["Concat"]) == (GPU, HOST, HOST)
    assert analysis.execution.transfer_bytes == 2 * (2 * 10 * 32 * 4)


@pytest.mark.parametrize(("op", "place"), [("Acos", ()), ("Abs", (("middle", HOST),))])
def test_an_op_on_the_host_costs_two_more_copies(op, place):
    proto = model(f'{ROW} {{ a = Neg(x)   ["/middle/op"] b = {op}(a)   y = Neg(b) }}')
    assert analyse(proto, card=T4, place=place).execution.transfer_bytes == 4 * 1024


def test_narrower_types_shrink_the_weights():
    proto = model(f"{ROW} {{ a = MatMul(x, w)   y = Relu(a) }}", w=(256, 256))

    def weights(**settings) -> int:
        return max(tensor.nbytes for tensor in analyse(proto, **settings).step.graph.inputs)

    assert weights(precision="float16", card=T4) == 2 * 256 * 256
    assert weights(precision="int8") == 256 * 256
    assert weights(precision="float16") == 4 * 256 * 256  # the CPU has no such MatMul, and widens them when it loads


def held_for_backward(proto, **settings) -> dict[str, int]:
    timeline = analyse(proto, mode="training", loss="mse", **settings).execution.timeline
    turn = next(step for step, op in enumerate(timeline.steps) if op.phase == "backward")
    return {life.tensor.name: life.nbytes for life in timeline.live_at(turn, HOST) if life.category == "activations"}


def test_the_backward_pass_keeps_what_gradients_read():
    proto = model(
        f"{ROW} {{ a = MatMul(x, w)   b = Add(a, c)   r = Relu(b)   s = Sin(r)   y = Neg(s) }}", w=(256, 256), c=(256,)
    )
    assert {"a", "b", "r", "s", "y"} & held_for_backward(proto).keys() == {"r", "y"}


def test_a_recurrent_op_keeps_every_timestep():
    proto = model(
        "(float[steps, batch, 8] x) => (float[] y) { a, y = GRU<hidden_size = 16>(x, w, r) }",
        w=(1, 48, 8),
        r=(1, 48, 16),
    )
    assert held_for_backward(proto, batch=2, dims={"steps": 5000})["a:timestep"] == 5000 * 2 * 7 * 16 * 4


def test_a_loop_keeps_what_each_trips_gradient_reads():
    proto = model(
        f"""{ROW} <int64 n = {{100}}, bool go = {{1}}> {{
            ["loop"] y = Loop(n, go, x) <body = b (int64 i, bool c, float[] h)
            => (bool d, float[] t) {{ d = Identity(c)   p = MatMul(h, w)   t = Neg(p) }}> }}""",
        w=(256, 256),
    )
    assert held_for_backward(proto)["loop:timestep"] == 100 * 1024  # h, for the gradient of w


@pytest.mark.parametrize(("optimizer", "slots", "temporaries"), [("sgd", 0, 0), ("rmsprop", 1, 1), ("Adam", 2, 2)])
def test_the_optimizer_adds_its_slots(optimizer, slots, temporaries):
    proto = model(f"{ROW} {{ y = MatMul(x, w) }}", w=(256, 1024))
    analysis = analyse(proto, mode="training", optimizer=optimizer)
    assert analysis.peak == pytest.approx((2 + slots + temporaries) * MIB, rel=0.01)  # the weight and its gradient


@pytest.mark.parametrize(("settings", "message"), [({"optimizer": "eve"}, "--optimizer"), ({"loss": "x"}, "--loss")])
def test_unknown_training_options_are_named(settings, message):
    with pytest.raises(FloodmarkError, match=message):
        analyse(convolutions(), mode="training", **settings)


def test_the_advised_order_saves_memory_and_its_code_makes_that_model(tmp_path, monkeypatch):
    proto = model(
        f"""{ROW} {{ a = Concat<axis = 1>(x, x, x, x, x)   b = Concat<axis = 1>(x, x)   c = Abs(x)   r = ReduceMax(a)
            d = Mul(c, r)   e = Neg(b)   f = ReduceMin(e)   y = Mul(d, f) }}"""
    )
    monkeypatch.chdir(tmp_path)
    onnx.save(proto, "model.onnx")
    source, settings = (
        OnnxSource(proto, onnx_passes),
        Settings().having(ort_optimization="none", edits=(SessionEdit(file_order=True),)),
    )
    plain = run(source, settings)
    change = next(change for change in changes(source, plain) if change.title.startswith("Reorder"))
    advised = run(source, change.apply(settings))
    assert (activation_peak(plain) // 1024, activation_peak(advised) // 1024) == (5 + 2 + 1, 5)
    exec(change.code, {"onnxruntime": ort, "options": ort.SessionOptions()})
    written = [node.output[0] for node in onnx.load("smaller.onnx").graph.node]
    assert written == [op.name for op in advised.execution.timeline.steps]
