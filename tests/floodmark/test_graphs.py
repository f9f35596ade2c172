"""Graphs that callers build, edit and hand back."""

import json
from pathlib import Path

import keras
import networkx as nx
import numpy as np
import pytest
from keras import layers as L

import floodmark
from floodmark import FloodmarkError, analyze
from tests.floodmark.graphs import graph_of, op_nodes, plain_peak, random_graph, tensor, two_branches
from tests.floodmark.schemas import validate
from tests.frontends.onnx_models import block, convolutions, growing_loop, model


def tagger():
    layers = [L.Embedding(500, 8, name="table"), L.LSTM(8, "relu", return_sequences=True), L.Dense(3, name="tags")]
    model = keras.Sequential([keras.Input((30,), dtype="int32"), *layers])
    model.compile("adam", "mse")
    return model


def is_plain(value):
    if isinstance(value, nx.Graph):
        return is_plain([value.graph, list(value.nodes(data=True)), list(value.edges(data=True))])
    if type(value) in (dict, list, tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, bytes, int, float, bool, type(None)) or isinstance(value, np.ndarray | np.generic)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tagger, {}),
        (lambda: tagger, {"device": "T4", "dataset": "1000x30:int32", "host_memory": "4GiB"}),
        (lambda: tagger, {"device": "T4", "place": "table=cpu"}),
        (block, {"batch": 2, "dims": {"steps": 10}}),
        (convolutions, {"mode": "training", "device": "T4"}),
        (growing_loop, {"dims": {"steps": 40}}),
    ],
)
def test_a_graph_is_plain_data_and_gives_its_models_report(build, options):
    model = floodmark.load(build(), by="tensor", **options)
    graph = model.to_networkx()
    assert is_plain(graph)
    assert analyze(graph, by="tensor").to_dict() == analyze(model).to_dict()


def test_a_callers_changes_reach_neither_the_model_nor_its_next_graph():
    model = floodmark.load(tagger)
    before, graph = analyze(model).to_dict(), model.to_networkx()
    for _, facts in graph.nodes(data=True):
        facts.get("attrs", {}).clear()
    graph.graph["layers"][1]["config"].clear()
    assert analyze(model).to_dict() == before == analyze(model.to_networkx()).to_dict()


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_weights_shape_and_type_can_be_edited(device):
    graph = floodmark.load(tagger, mode="inference", device=device).to_networkx()
    before = analyze(graph).peak_bytes
    table = next(facts for _, facts in graph.nodes(data=True) if facts.get("shape") == (500, 8))
    table["shape"] = (9500, 8)
    assert analyze(graph).peak_bytes == before + 9000 * 8 * 4
    table["dtype"] = "float16"
    assert analyze(graph).peak_bytes == pytest.approx(before + 9500 * 8 * 2 - 500 * 8 * 4, abs=32 * 30 * 8 * 4)


def test_moving_a_layers_nodes_is_placing_it():
    graph = floodmark.load(tagger, device="T4", runtime="tensorflow").to_networkx()
    for _, facts in graph.nodes(data=True):
        if facts["layer"] == "table" and facts.get("category") != "inputs":
            facts["device"] = "cpu"
    placed = analyze(tagger, device="T4", runtime="tensorflow", place="table=cpu")
    moved = analyze(graph)
    # Grappler keeps a few more constants of shapes for a placed layer, so another order may be the typical one.
    assert moved.peak_range_bytes == placed.peak_range_bytes
    assert moved.peak_bytes == pytest.approx(placed.peak_bytes, rel=0.001)
    assert moved.to_dict()["devices"]["cpu"]["breakdown"]["weights"] == 500 * 8 * 4


def test_nodes_can_be_added_removed_and_moved():
    graph = two_branches()
    assert analyze(graph).peak_bytes == 1 + 100 + 200 + 10
    graph.add_node("extra", outputs=[tensor("extra", 1000)], scratch=7)
    graph.add_edge("wide", "extra")
    assert analyze(graph).peak_bytes == 1 + 100 + 5 + 1000 + 7
    graph.remove_node("extra")
    graph.nodes["wider"]["device"] = graph.nodes["narrower"]["device"] = "cpu"
    report = analyze(graph, device="T4").to_dict()
    assert (report["peak_bytes"], report["devices"]["cpu"]["peak_bytes"]) == (1 + 100 + 10, 200 + 20)
    assert report["transfer_bytes"] == 1 + 20


@pytest.mark.parametrize("seed", range(30))
def test_any_valid_order_is_measured_by_plain_liveness(seed):
    graph, random = random_graph(seed, 14), np.random.default_rng(seed)
    order = list(nx.lexicographical_topological_sort(graph, dict(zip(graph, random.random(15), strict=True)).get))
    assert analyze(graph, order=order).peak_bytes == plain_peak(graph, [node for node in order if node != "x"])


def test_tensors_are_listed_with_buffers_and_lifetimes():
    ops = {"a": (8, "x"), "b": (8, "a", {"forwards": {0: 0}}), "c": (2, "b"), "d": (3, "c")}
    report = analyze(graph_of({"x": 1}, ops), by="tensor")
    validate(report.to_dict())
    rows = {row["name"]: row for row in report.to_dict()["tensors"]}
    spans = {"x": (1, 0, 3), "a": (8, 0, 0), "b": (8, 1, 2), "c": (2, 2, 3), "d": (3, 3, 3)}
    assert {name: (row["bytes"], row["first"], row["last"]) for name, row in rows.items()} == spans
    assert rows["a"]["buffer"] == rows["b"]["buffer"] != rows["c"]["buffer"]
    assert str(floodmark.Report.from_dict(json.loads(json.dumps(report.to_dict())))) == str(report)
    assert "floodmark" in report.to_html()


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("wide narrow wider narrower", "omits 'sum'"),
        ("wide wide narrow wider narrower sum", "repeats 'wide'"),
        ("narrow wide wider narrower sum", "runs 'narrow' before 'wide'"),
        ("wide narrow wider narrower total", "'total', which is no node"),
    ],
)
def test_a_wrong_order_is_refused(order, message):
    with pytest.raises(FloodmarkError, match=message):
        analyze(two_branches(), order=order.split())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.add_edge("sum", "wide"), "cycle: 'wide' -> 'narrow' -> 'sum'"),
        (lambda graph: graph.add_edge("wide", "sum", tensor="tall"), "'sum' reads 'tall' from 'wide'"),
        (lambda graph: graph.nodes["wide"]["outputs"][0].update(shape=(None,)), "'wide' gives 'wide' the shape"),
        (lambda graph: graph.nodes["x"].update(dtype="real"), "'x' gives 'x' the unknown dtype"),
        (lambda graph: graph.nodes["sum"].update(device="tpu"), "'sum' has device='tpu'"),
        (lambda graph: graph.graph.update(outputs=["total"]), "output 'total'"),
        (
            lambda graph: (graph.add_edge("wide", "sum"), graph.nodes["narrow"].update(reuses={0: 0})),
            "'narrow' puts 'narrow' in the buffer of 'wide', but 'sum' reads it later",
        ),
    ],
)
def test_a_wrong_graph_is_refused(damage, message):
    graph = two_branches()
    damage(graph)
    with pytest.raises(FloodmarkError, match=message):
        analyze(graph)


@pytest.mark.parametrize(
    ("build", "options"), [(lambda: tagger, {}), (lambda: tagger, {"device": "T4"}), (convolutions, {})]
)
def test_every_runtime_takes_a_callers_order(build, options):
    graph = floodmark.load(build(), **options).to_networkx()
    report = analyze(graph, order=op_nodes(graph)).to_dict()
    assert (report["order"]["kind"], report["order"]["runtime_peak_bytes"]) == ("given", analyze(graph).peak_bytes)
    assert any("picks its own order" in warning for warning in report["warnings"])


def test_an_empty_batch_is_reported():
    proto = model("(float[0, 5] x, float[7, 5] w) => (float[0, 7] y) { y = Gemm<transB = 1>(x, w) }")
    report = analyze(proto).to_dict()
    assert (report["batch"], report["peak_bytes"]) == (0, 7 * 5 * 4)


def test_a_graph_cannot_be_resized():
    with pytest.raises(FloodmarkError, match="A graph does not take --batch"):
        analyze(two_branches(), batch=8)


def test_the_manuals_example_prints_what_it_says(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    code = next(part.partition("```")[0] for part in manual.split("```python\n") if "nx.MultiDiGraph(" in part)
    exec(code, {})
    promised = [line.rpartition("# ")[2].partition(":")[0] for line in code.splitlines() if line.startswith("print(")]
    assert capsys.readouterr().out.splitlines() == promised
