import json

import keras
import onnx
import pytest

import floodmark
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.units import MIB
from floodmark.cli import commands
from tests.floodmark.small_reports import report_of
from tests.frontends.onnx_models import model


def network(width, name="wide"):
    text = f'(float[100, 8] x) => (float[] y) {{ ["/{name}/op"] h = MatMul(x, w)  ["/last/op"] y = ReduceSum(h) }}'
    return model(text, w=(8, width))


def test_the_change_and_the_layer_that_made_it():
    found = floodmark.compare(network(100), network(300, "renamed")).to_dict()
    assert found["peak_change_bytes"] == 4 * 200 * (8 + 100)
    assert [(x["name"], x["former_name"], x["change_bytes"]) for x in found["layers"]] == [("renamed", "wide", 86_400)]


@pytest.mark.parametrize(("limit", "status"), [("1%", 1), ("200%", 0), ("84KiB", 1), ("1MiB", 0), ("0", 1)])
def test_the_gate_between_a_saved_report_and_a_model(limit, status, tmp_path):
    saved = json.dumps(floodmark.analyze(network(100)).to_dict())
    (tmp_path / "before.json").write_text(saved, encoding="utf-16")  # as PowerShell's > saves it
    onnx.save(network(300), tmp_path / "after.onnx")
    words = ["compare", str(tmp_path / "before.json"), str(tmp_path / "after.onnx"), "--max-growth", limit]
    assert commands.main([*words, "--html", str(tmp_path / "page.html")], standalone_mode=False) == status
    assert "+84.4 KiB" in (tmp_path / "page.html").read_text()


def of_weights(sizes, types=None):
    """Each layer holds that many MiB of weights. The need is 10 MiB over their sum."""
    weights = [Tensor(name, (size, MIB), "uint8", "weights", name, GPU) for name, size in sizes.items()]
    graph = Graph([Op("run", "NoOp", weights, [], plan=Plan(GPU))], weights, [])
    return report_of(graph, [Layer(name, (types or {}).get(name, "Dense")) for name in sizes])


def needing(report, more):
    """With the same tensors, and more for the allocator."""
    saved = report.to_dict()
    saved["required_bytes"] += more
    for key in ("allocator_bytes", "required_bytes"):
        saved["devices"]["gpu"][key] += more
    return saved


@pytest.mark.parametrize(
    ("weights", "more", "limit", "passes", "growth"),
    [
        (10, 5, "4MiB", False, 5),  # the need alone
        (10, 5, "25%", True, 5),  # of the need of 20
        (10, 5, "24%", False, 5),
        (13, -3, "2MiB", False, 3),  # the peak alone
        (13, 0, "29%", False, 3),  # of the peak of 10, though only 15% of the need
        (13, 0, "30%", True, 3),
    ],
)
def test_growth_of_the_need_or_of_the_peak_fails_the_gate(weights, more, limit, passes, growth):
    after = needing(of_weights({"a": weights}), more * MIB)
    found = floodmark.compare(of_weights({"a": 10}), after, max_growth=limit).to_dict()
    assert (found["passes"], found["growth_bytes"]) == (passes, growth * MIB)
    assert found["required_change_bytes"] == (weights - 10 + more) * MIB
    assert found["explanation"][0].startswith("The need on the GPU")


def test_the_page_has_all_changed_layers_and_the_text_tells_of_those_it_leaves_out(tmp_path):
    for name, size in [("old", 1), ("new", 2)]:
        report = of_weights({f"layer{number}": size for number in range(40)})
        (tmp_path / f"{name}.json").write_text(json.dumps(report.to_dict()))
    comparison = floodmark.compare(tmp_path / "old.json", tmp_path / "new.json")
    assert comparison.to_html().count(">+1.0 MiB</td>") == 40
    for words in ("And 25 more, +25.0 MiB in all", "Before, old.json.", "After, new.json."):
        assert words in str(comparison)


@pytest.mark.parametrize(
    ("before", "after", "renames"),
    [
        ({"a": 1, "b": 2}, {"x": 3, "y": 4}, {}),  # only their types agree
        ({"a": 1, "same": 1}, {"same": 1, "z": 2}, {}),  # one is gone, and another is elsewhere
        ({"same": 1, "a": 1}, {"same": 1, "conv": 2}, {}),  # of another type
        ({"same": 1, "a": 1}, {"same": 1, "b": 2}, {"b": "a"}),
        ({"dense": 1, "dense_1": 2}, {"dense_2": 3, "dense_3": 4}, {"dense_2": "dense", "dense_3": "dense_1"}),
    ],
)
def test_a_rename_needs_the_same_place_and_more_than_the_same_type(before, after, renames):
    rows = floodmark.compare(of_weights(before), of_weights(after, {"conv": "Conv2D"})).to_dict()["layers"]
    assert {row["name"]: row["former_name"] for row in rows if row["former_name"]} == renames
    assert sum(row["change_bytes"] for row in rows) == (sum(after.values()) - sum(before.values())) * MIB


def test_what_cannot_be_compared_is_refused(tmp_path):
    report = floodmark.analyze(network(100))
    (tmp_path / "cut.json").write_text(json.dumps(report.to_dict())[:200])
    with pytest.raises(floodmark.FloodmarkError, match="cut short"):
        floodmark.compare(tmp_path / "cut.json", report)
    with pytest.raises(floodmark.FloodmarkError, match="settings already"):
        floodmark.compare(report, report, batch=3)
    with pytest.raises(floodmark.FloodmarkError, match="such as 100MiB or 5%"):
        floodmark.compare(report, report, max_growth="5")


def towers(names, width=256):
    def build():
        x = keras.Input((64,))
        ys = [keras.layers.Dense(8, name=f"{n}2")(keras.layers.Dense(width, "tanh", name=n)(x)) for n in names]
        built = keras.Model(x, keras.layers.Dense(2000, "softmax", name=f"{names[0]}3")(keras.layers.add(ys)))
        built.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
        return built

    return floodmark.analyze(build, batch=256)


def test_a_rename_passes_the_gate_and_growth_does_not():
    first, renamed, grown = towers("ab"), towers("zA"), towers("zA", 2048)
    assert floodmark.compare(first, renamed, max_growth="0%").passes
    assert floodmark.compare(renamed, first, max_growth="0%").passes
    assert not floodmark.compare(first, grown, max_growth="10%").passes
