"""The gate can fail, and the manual shows the accepted predictions. The whole replay is benchmarks.accuracy."""

import pytest

from benchmarks.accuracy import figures, gate
from benchmarks.accuracy.case import replay
from benchmarks.records import recorded
from floodmark import FloodmarkError
from floodmark.analyzer.runtimes import onnxruntime
from floodmark.analyzer.runtimes.onnxruntime import planner

ACCEPTED = recorded("predictions")
CASE = gate.all_cases()["onnx seen/mlp_dyn.onnx batch=3"]


def test_each_case_has_a_prediction_and_the_manual_follows_from_them():
    assert ACCEPTED.keys() == gate.all_cases().keys()
    for path, text in figures.pages(list(gate.all_cases().values()), ACCEPTED).items():
        assert path.read_text("utf-8") == text, "Run: python -m benchmarks.accuracy --accept"


def test_a_prediction_that_moves_by_a_byte_is_shown_with_both_errors():
    old, measured = ACCEPTED[CASE.key], CASE.measured["arena"]
    assert not list(gate.movements(CASE, old, replay(CASE)))
    assert len(list(gate.movements(CASE, old, old | {"all": old["all"] + 1}))) == 1
    (line,) = gate.movements(CASE, old | {"arena": measured}, old | {"arena": 2 * measured})
    assert line.split()[:3] == ["+0.00%", "->", "+100.00%"]


def test_a_plan_that_reuses_a_live_buffer_is_caught(monkeypatch):
    def reckless(graph, *arguments, **options):
        planner.plan_buffers(graph, *arguments, **options)
        graph.ops[0].plan.reuses = {0: graph.ops[-1].inputs[-1]}

    monkeypatch.setattr(onnxruntime, "plan_buffers", reckless)
    with pytest.raises(FloodmarkError, match="Two live tensors cannot share a buffer"):
        replay(CASE)
