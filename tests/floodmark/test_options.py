"""A source declares the options that it takes, and every other one is refused."""

import ast
import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import keras
import networkx as nx
import onnx
import pytest

import floodmark
from floodmark import FloodmarkError
from floodmark.analyzer.dataflow.fields import STEP_FIELDS
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.graph.step import BackendName, Step
from tests.frontends.onnx_models import model

ROOT = Path(__file__).parents[2]


def exported():
    return model("(float[batch, 8] x) => (float[] y) { y = MatMul(x, w) }", w=(8, 4))


def live():
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])


def graph():
    return floodmark.load(exported()).to_networkx()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (exported, {"optimizer": "nonsense"}, "in inference does not take --optimizer. That is for --mode training"),
        (exported, {"loss": "mse"}, "does not take --loss"),
        (exported, {"lora": 4}, "does not take --lora. That is Keras's"),
        (exported, {"runtime": "xla"}, "does not take --runtime xla"),
        (exported, {"args": ["--epochs"]}, "does not take arguments"),
        (exported, {"mode": "training", "ort_arena": False}, "in training does not take --ort-arena"),
        (live, {"ort_arena": "off"}, "does not take --ort-arena"),
        (live, {"ort_optimization": "all"}, "does not take --ort-optimization"),
        (live, {"mode": "inference", "optimizer": "nonsense"}, "does not take --optimizer"),
        (live, {"dims": {"width": 3}}, "does not take --dim. Use --input-shape"),
        (live, {"runtime": "onnxruntime"}, "does not take --runtime onnxruntime"),
        (lambda: None, {"dataset": "9x9", "lora": 4}, "A dataset alone does not take --lora"),
        (graph, {"precision": "float16"}, "A graph does not take --precision"),
        (graph, {"mode": "training"}, "A graph does not take --mode training"),
    ],
)
def test_an_option_that_would_change_nothing_is_refused(given, options, message):
    with pytest.raises(FloodmarkError, match=message):
        floodmark.analyze(given(), **options)


def test_a_loaded_models_defaults_for_another_mode_are_left_aside():
    loaded = floodmark.load(exported(), mode="training", optimizer="sgd", batch=2)
    assert floodmark.analyze(loaded, mode="inference").peak_bytes == 4 * (8 * 4 + 2 * 8 + 2 * 4)


def test_only_a_backends_folder_compares_its_name():
    def is_name(node):
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        return any(isinstance(x, ast.Constant) and x.value in get_args(BackendName) for x in parts)

    files = [*ROOT.glob("analyzer/**/*.py"), *ROOT.glob("frontends/**/*.py"), *ROOT.glob("floodmark/**/*.py")]
    found = [
        f"{path.name}: {ast.unparse(node)}"
        for path in files
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Compare) and any(map(is_name, (node.left, *node.comparators)))
        if "backend" in ast.unparse(node) or "framework" in ast.unparse(node)
        if "failure.framework" not in ast.unparse(node)  # who wrote a log, for which no backend is loaded
    ]
    assert len(files) > 200 and found == []


def test_the_graph_carries_every_field_of_a_step():
    step = Step(Graph([], [], []))
    records = {"": step} | {name: x for name, x in vars(step).items() if is_dataclass(x) and name != "graph"}
    apart = {*records, "graph", "alternatives"}
    named = {part: {field.name for field in fields(record)} - apart for part, record in records.items()}
    assert named == {part: set(table) for part, table in STEP_FIELDS.items()}


@pytest.mark.parametrize("slot", [[], {}, "0", -1, 0.5])
def test_a_slot_that_is_no_position_is_named(slot):
    made = nx.MultiDiGraph()
    made.add_node("x", type="Input", shape=(1,), dtype="uint8")
    made.add_edge("x", "op", slot=slot)
    with pytest.raises(FloodmarkError, match="'op' has"):
        floodmark.analyze(made)


@pytest.mark.parametrize("name", [3, None, ["model.onnx"], "a\0"])
def test_a_filename_that_is_no_name_is_named(name, tmp_path):
    onnx.save(exported(), tmp_path / "model.onnx")
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": name}}}))
    with pytest.raises(FloodmarkError, match=r"genai_config.json has .* as a filename"):
        floodmark.analyze(tmp_path)


def test_settings_of_keras_that_are_no_object_are_named(tmp_path, monkeypatch):
    live().save(tmp_path / "model.keras")
    (tmp_path / "keras.json").write_text("[1]")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    with pytest.raises(FloodmarkError, match=r"keras.json holds no JSON object"):
        floodmark.analyze(tmp_path / "model.keras")


def test_a_saved_report_may_have_its_keys_in_any_order(tmp_path):
    report = floodmark.analyze(exported()).to_dict()
    (path := tmp_path / "report.json").write_text(json.dumps(dict(reversed(report.items()))))
    assert floodmark.compare(path, exported()).before.to_dict() == report
