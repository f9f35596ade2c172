"""advise: what is offered, and that its code works on a real model."""

import ast
import json

import keras
import numpy as np
import pytest
from keras import layers as L

import floodmark
from tests.floodmark.schemas import validate


def language_model():
    layers = [L.Embedding(3000, 8), L.GRU(8, return_sequences=True), L.Dense(3000, activation="softmax", name="words")]
    model = keras.Sequential([keras.Input((64,), dtype="int32"), *layers])
    model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
    return model


def wrapped():
    model = keras.Sequential([keras.Input((12, 4)), L.Dense(512), L.TimeDistributed(L.Dense(2), name="each")])
    model.compile("sgd", "mse")
    return model


def deep():
    model = keras.Sequential([keras.Input((64, 16))])
    for number in range(14):
        model.add(L.Dense(16, activation="tanh", name=f"level_{number}"))
    model.compile("sgd", "mse", metrics=["mae", keras.metrics.RootMeanSquaredError(name="root")])
    return model


def advice_for(model, **options):
    result = floodmark.advise(model, **options).to_dict()
    validate(result, "advise")
    return result


def pasted(code, model):
    names = {"model": model}
    exec(code, names)
    return names["model"]


def weights_after_a_step(model, x, y):
    model.fit(x, y, batch_size=len(x), verbose=0, shuffle=False)
    return model.get_weights()


@pytest.fixture(scope="module")
def language_advice():
    return advice_for(language_model, batch=8)


def test_advice_is_ranked_and_only_what_applies_is_offered(language_advice):
    rows = language_advice["advice"]
    assert {row["kind"] for row in rows} - {"precision"} == {"labels", "chunks", "windows", "batch"}
    assert [row["saved_bytes"] for row in rows] == sorted((row["saved_bytes"] for row in rows), reverse=True)
    assert all(row["saved_bytes"] == language_advice["peak_bytes"] - row["peak_bytes"] > 0 for row in rows)


@pytest.mark.parametrize("kind", ["labels", "chunks", "batch"])
def test_pasted_code_trains_a_language_model_to_the_same_weights(language_advice, kind):
    code = next(row["code"] for row in language_advice["advice"] if row["kind"] == kind)
    x, classes = np.random.default_rng(0).integers(3000, size=(2, 8, 64))
    y = keras.utils.to_categorical(classes, 3000)
    original, changed = language_model(), language_model()
    start = original.get_weights()
    changed.set_weights(start)
    changed = pasted(code, changed)
    changed.fit(x, classes if kind == "labels" else y, batch_size=4 if kind == "batch" else 8, verbose=0)
    for before, ours, theirs in zip(start, changed.get_weights(), weights_after_a_step(original, x, y), strict=True):
        assert np.abs(ours - theirs).max() <= 0.05 * np.abs(theirs - before).max() + 2e-8


@pytest.mark.parametrize(("build", "kind"), [(wrapped, "unwrap"), (deep, "recompute")])
def test_pasted_code_that_rebuilds_the_model_trains_it_alike(build, kind):
    code = next(row["code"] for row in advice_for(build, batch=256)["advice"] if row["kind"] == kind)
    original, changed = build(), build()
    changed.set_weights(original.get_weights())
    x, y = (
        np.random.default_rng(0).normal(size=(4, *shape[1:])) for shape in (original.input_shape, original.output_shape)
    )
    ours, theirs = weights_after_a_step(changed := pasted(code, changed), x, y), weights_after_a_step(original, x, y)
    assert all(np.allclose(a, b, atol=1e-5) for a, b in zip(ours, theirs, strict=True))
    assert changed.history.history.keys() == original.history.history.keys()  # the metrics are kept


@pytest.mark.parametrize(("build", "batch"), [(language_model, 8), (wrapped, 256), (deep, 256)])
@pytest.mark.slow
def test_the_printed_code_makes_the_model_that_was_analysed(build, batch):
    rows = [row for row in advice_for(build, batch=batch)["advice"] if row["kind"] not in ("precision", "batch")]
    assert rows
    for row in rows:
        changed = floodmark.analyze(lambda code=row["code"]: pasted(code, build()), batch=batch)
        assert changed.peak_range_bytes[0] <= row["peak_bytes"] <= changed.peak_range_bytes[1], row["kind"]


@pytest.mark.parametrize(("mode", "device"), [("inference", "cpu"), ("training", "cpu"), ("training", "T4")])
def test_a_layers_name_is_never_code(mode, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a\nopen('ran', 'w')\n#'\"{0}"
    layers = [L.Embedding(90_000, 8, name=f"{name}1"), L.GRU(8, return_sequences=True, name=f"{name}2")]
    model = keras.Sequential([keras.Input((64,), dtype="int32"), *layers, L.Dense(3000, name=f"{name}3")])
    model.compile("sgd", "mse")
    config = keras.saving.serialize_keras_object(model)
    (tmp_path / "model.json").write_text(json.dumps(config))
    rows = advice_for("model.json", mode=mode, device=device, batch=4)["advice"]
    assert any("ran" in row["code"] for row in rows)
    for row in rows:
        assert "open" not in {node.id for node in ast.walk(ast.parse(row["code"])) if isinstance(node, ast.Name)}
    assert not (tmp_path / "ran").exists()


def test_where_no_single_change_fits_a_combination_does():
    def build():
        layers = [L.Dense(10_000, activation="relu"), L.Dense(10_000, activation="relu"), L.Dense(1)]
        model = keras.Sequential([keras.Input((10,)), *layers])
        model.compile("adam", "mse")
        return model

    first, *others = advice_for(build, batch=65_536, host_memory="3.3GiB")["advice"]
    assert (first["kind"], first["fits"]) == ("optimizer+batch", True)
    assert not any(row["fits"] for row in others)


def test_a_dataset_too_large_for_ram_is_streamed(tmp_path, monkeypatch):
    (row,) = advice_for(None, dataset="1000000x10000:uint8", host_memory="8GiB")["advice"]
    assert (row["fits"], row["saved_bytes"]) == (True, 3 * 10**10)  # the array, and two copies while fit starts
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(40))
    names = {}
    exec(row["code"], names)
    batches = names["FromDisk"]("x.npy")
    assert [len(batches[index][0]) for index in range(len(batches))] == [32, 8]
