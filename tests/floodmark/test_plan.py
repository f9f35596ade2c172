"""Time, schedules of recomputation, and loops."""

from itertools import pairwise, product

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import floodmark
from floodmark.advice.schedules import Chain, Link
from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.timing.work import operations
from tests.frontends.onnx_models import model


@pytest.mark.parametrize(
    ("kind", "inputs", "output", "multiplications"),
    [
        ("MatMul", [(5, 7), (7, 3)], (5, 3), 5 * 7 * 3),
        ("MatMul", [(7, 5), (7, 3)], (5, 3), 5 * 7 * 3),
        ("BatchMatMulV2", [(2, 4, 5, 7), (2, 4, 7, 3)], (2, 4, 5, 3), 8 * 5 * 7 * 3),
        ("MatMul", [(2, 5, 7), (7, 3)], (2, 5, 3), 2 * 5 * 7 * 3),
        ("Conv2D", [(2, 8, 8, 3), (3, 3, 3, 16)], (2, 4, 4, 16), 2 * 4 * 4 * 16 * 27),
        ("Conv", [(2, 3, 8, 8), (16, 3, 3, 3)], (2, 16, 4, 4), 2 * 4 * 4 * 16 * 27),
        ("Conv2DBackpropFilter", [(2, 8, 8, 3), (4,), (2, 4, 4, 16)], (3, 3, 3, 16), 2 * 4 * 4 * 16 * 27),
        ("Add", [(5, 7), (5, 7)], (5, 7), 0),
    ],
)
def test_operations(kind, inputs, output, multiplications):
    op = Op("op", kind, [Tensor("x", shape, "float32") for shape in inputs], [Tensor("y", output, "float32")])
    assert operations(op) == 2 * multiplications


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9)), min_size=2, max_size=6), st.data())
def test_the_schedule_is_the_fastest_of_all_that_fit(layers, data):
    levels = np.cumsum([kept for kept, *_ in layers]).tolist()
    chain = Chain([Link(a, b, at + 1, levels[at], float(c), True) for at, (a, b, c) in enumerate(layers)])
    budget, times = data.draw(st.integers(1, levels[-1])), []
    for marks in product("ksc", repeat=len(layers)):  # keep, start a stretch, continue it
        starts = [at for at, mark in enumerate(marks) if mark != "c"]
        stretches = [pair for pair in pairwise([*starts, len(layers)]) if marks[pair[0]] == "s"]
        if chain.peak(stretches) <= budget:
            times.append(sum(c for start, stop in stretches for *_, c in layers[start:stop]))
    found = chain.fastest(budget)
    assert (found and found.seconds) == min(times, default=None)


def with_skips():
    x = first = keras.Input((64, 16))
    skips = []
    for _ in range(3):
        skips.append(x := keras.layers.Dense(16, "gelu")(keras.layers.Dense(256, "gelu")(x)))
    for skip in reversed(skips):
        x = keras.layers.Dense(16)(keras.layers.Dense(256, "gelu")(x + skip))
    built = keras.Model(first, keras.layers.Dense(1)(x))
    built.compile("sgd", "mse")
    return built


@pytest.mark.slow
def test_the_plan_opens_with_the_fastest_fit_that_leaves_the_results_alone():
    whole = floodmark.analyze(with_skips, batch=512).to_dict()["devices"]["cpu"]
    found = floodmark.advise(with_skips, batch=512, host_memory=whole["required_bytes"] - whole["peak_bytes"] // 3)
    rows, curve = found.to_dict()["advice"], found.to_dict()["curve"]
    fitting = [(row["alters_results"], row["time_ratio"]) for row in rows if row["fits"]]
    assert rows[0]["fits"] and not rows[0]["alters_results"] and fitting == sorted(fitting)
    assert all(a["peak_bytes"] > b["peak_bytes"] and a["time_ratio"] <= b["time_ratio"] for a, b in pairwise(curve))
    assert "<polyline" in found.to_html()

    row = next(row for row in rows if row["kind"] == "recompute")
    assert row["fits"] and 1 < row["time_ratio"] < 1.5
    plain = with_skips()
    keras.backend.clear_session()
    names = {"model": with_skips()}
    names["model"].set_weights(plain.get_weights())
    original = names["model"]
    exec(row["code"], names)
    x = np.random.default_rng(0).normal(size=(4, 64, 16)).astype("float32")
    for each in (plain, names["model"]):
        each.train_on_batch(x, x[..., :1])
    for ours, theirs in zip(original.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"device": "T4", "runtime": "xla"}, {"device": "T4"}])
def test_bytes_per_step_is_what_a_timestep_adds_after_the_loop(options):
    def build(steps=200):
        return keras.Sequential([keras.Input((steps, 8)), keras.layers.LSTM(32, name="lstm"), keras.layers.Dense(1)])

    def after_the_loop(found):
        (loop,), device = found["loops"], "gpu" if options else "cpu"
        alive = (x for x in found["tensors"] if x["first"] <= loop["last"] < x["last"] and x["device"] == device)
        return sum(x["bytes"] for x in alive if x["category"] == "activations")

    short, long = (floodmark.analyze(build, dims={"steps": n}, by="tensor", **options).to_dict() for n in (200, 300))
    (loop,) = short["loops"]
    assert (loop["layer"], loop["steps"]) == ("lstm", 200)
    assert loop["bytes_per_step"] == pytest.approx((after_the_loop(long) - after_the_loop(short)) / 100, rel=0.03)
    assert any("each of 200 timesteps keeps" in sentence for sentence in short["explanation"])


def test_a_scan_keeps_one_row_of_its_output_for_each_step():
    text = """(float[8] s, float[50, 8] x) => (float[] y) { last, rows = Scan<num_scan_inputs=1, body = g
        (float[8] a, float[8] b) => (float[8] c, float[8] d) { c = Add(a, b)  d = Neg(c) }>(s, x)  y = Abs(rows) }"""
    (loop,) = floodmark.analyze(model(text)).to_dict()["loops"]
    assert (loop["steps"], loop["bytes_per_step"]) == (50, 8 * 4)


def test_solve_tells_of_smaller_sizes_that_fail_and_takes_any_name():
    proto = model("(float[batch, n] x) => (float[] y) { a = Neg(x)  b = Concat<axis=1>(a, a, a)  y = ReduceSum(b) }")
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "seq len"
    options = {"batch": 1000, "device": "1GiB"}
    found = floodmark.solve(proto, "seq len", **options).to_dict()

    def fits(size):
        return floodmark.analyze(proto, dims={"seq len": size}, **options).fits

    assert (fits(found["value"]), fits(found["value"] + 1)) == (True, False)
    failing = [size for size in range(found["value"], found["value"] // 2, -found["value"] // 20) if not fits(size)]
    if "smaller_that_fail" in found:
        first, last = found["smaller_that_fail"]
        assert [fits(size) for size in (first - 1, first, last, last + 1)] == [True, False, False, True]
    assert bool(failing) <= ("smaller_that_fail" in found)
