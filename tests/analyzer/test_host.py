import json
from pathlib import Path

import pytest

import floodmark
from floodmark.analysis import run
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.memory.host import TENSORFLOW_PROCESS, add_arrays
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.tensorflow import BACKEND
from floodmark.frontends.frameworks.datasets import held_arrays

MEASURED = json.loads((Path(__file__).parents[2] / "benchmarks" / "data" / "fit_copies.json").read_text())


def small_step():
    weights, y = Tensor("w", (100,), "uint8", "weights"), Tensor("y", (5000,), "uint8")
    timeline = simulate(Graph([Op("op", "Op", [weights], [y])], [weights], [y]))
    return Execution(timeline, {HOST: Demand(5100, 5100, 5100, 7), GPU: Demand(1, 1, 1, 0)})


@pytest.mark.parametrize("case", MEASURED["cases"], ids=lambda case: "+".join(dtype for _, dtype in case["arrays"]))
def test_the_copies_are_those_of_a_real_fit(case):
    execution = run(
        None, Settings().having(dataset=[Tensor("x", tuple(shape), dtype) for shape, dtype in case["arrays"]])
    ).execution
    assert execution.timeline.live_bytes(HOST) == pytest.approx([case["peak"], case["steady"]], rel=0.015)
    assert execution.demands[HOST].allocator == execution.timeline.peak(HOST)


def test_the_process_is_as_measured():
    assert pytest.approx(MEASURED["process"], rel=0.02) == TENSORFLOW_PROCESS


@pytest.mark.parametrize(("size", "peak"), [(1000, 2 * 1000 + 5100), (9000, 3 * 9000 + 100)])
def test_the_passing_copy_is_gone_before_the_step(size, peak):
    execution = add_arrays(small_step(), held_arrays([Tensor("x", (size,), "uint8")], "keras", HOST, BACKEND))
    assert execution.timeline.peak(HOST) == peak
    assert execution.demands == {HOST: Demand(peak, peak, peak, 7), GPU: Demand(1, 1, 1, 0)}


def test_onnx_runtime_makes_no_copy():
    execution = add_arrays(small_step(), held_arrays([Tensor("x", (1000,), "float64")], "onnx", HOST, BACKEND))
    assert execution.timeline.live_bytes(HOST) == [5100 + 8000]


@pytest.mark.parametrize(
    ("dtype", "on_card"), [("float32", 4), ("float64", 4), ("uint8", 1), ("int64", 8), ("int32", 0)]
)
def test_fit_keeps_numpy_input_on_the_card(dtype, on_card):
    report = floodmark.analyze(dataset=f"60000x65536:{dtype}", device="T4")
    assert report.to_dict()["devices"]["gpu"]["peak_bytes"] == 60000 * 65536 * on_card
    assert report.fits == (on_card <= 1)  # 4 bytes each are 14.6 GiB
