"""The trace for Perfetto. The sizes come from the table in small_reports.two_layers."""

import json

import onnx
import pytest

import floodmark
from floodmark import Report
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.units import MIB
from tests.floodmark.small_reports import report_of, two_layers
from tests.frontends.onnx_models import model


def events(report, kind):
    return [event for event in json.loads(report.to_trace())["traceEvents"] if event["ph"] == kind]


def counters(report):
    """Each counter's MiB during the five ops and after them. A sample holds until the next."""
    found = {}
    for event in events(report, "C"):
        found.setdefault(event["name"], [None] * 6)[event["ts"] :] = [event["args"]["bytes"] / MIB] * (6 - event["ts"])
    return found


def test_a_counter_for_each_device_and_category():
    report = report_of(*two_layers())
    assert report.to_trace().startswith('{"traceEvents"')
    assert counters(report) == {
        "gpu total": [7, 15, 40, 17, 5, 0],
        "gpu weights": [2, 2, 2, 2, 2, 0],
        "gpu inputs": [1, 1, 1, 1, 1, 0],
        "gpu activations": [4, 12, 12, 4, 0, 0],
        "gpu gradients": [0, 0, 8, 10, 2, 0],
        "gpu scratch": [0, 0, 17, 0, 0, 0],
        "cpu total": [1, 1, 1, 1, 1, 0],
        "cpu inputs": [1, 1, 1, 1, 1, 0],
    }


def test_a_slice_for_each_op_under_the_device_that_runs_it():
    graph, layers = two_layers(second='"\n\u5c42')
    graph.ops[4].plan.device = HOST
    report = report_of(graph, layers)
    names = {x["pid"]: x["args"]["name"] for x in events(report, "M") if x["name"] == "process_name"}
    assert [(x["ts"], x["dur"], x["name"], x["cat"], names[x["pid"]]) for x in events(report, "X")] == [
        (0, 1, "MatMul", "forward", "small card"),
        (1, 1, "Softmax", "forward", "small card"),
        (2, 1, "Mul", "backward", "small card"),
        (3, 1, "MatMul", "backward", "small card"),
        (4, 1, "Assign", "update", "host"),
    ]
    facts = events(report, "X")[2]["args"]
    assert (facts["layer"], facts["output_bytes"], facts["scratch_bytes"]) == ('"\n\u5c42', 8 * MIB, 17 * MIB)


@pytest.mark.parametrize(("with_ops", "third"), [(False, "op 3"), (True, "Mul")])
def test_a_report_that_was_read_back_gives_what_its_json_holds(with_ops, third):
    report = Report.from_dict(report_of(*two_layers(), with_ops=with_ops).to_dict())
    assert counters(report) == {"gpu total": [7, 15, 40, 17, 5, 0], "cpu total": [1, 1, 1, 1, 1, 0]}
    assert events(report, "X")[2]["name"] == third
    peak = events(report, "i")[0]
    assert (peak["ts"], peak["args"]["activations"]) == (2, 12 * MIB)


def test_a_report_from_the_cache_has_the_whole_trace(tmp_path):
    onnx.save(model("(float[100, 8] x) => (float[] y) { y = MatMul(x, w) }", w=(8, 50)), path := tmp_path / "a.onnx")
    first, cached = floodmark.analyze(path), floodmark.analyze(path)
    assert cached._again is not None
    assert cached.to_trace() == first.to_trace()
    assert max(x["args"]["bytes"] for x in events(cached, "C") if x["name"] == "cpu weights") == 8 * 50 * 4
