"""What holds for Keras on both JAX and PyTorch."""

import sys

import keras
import numpy as np
import pytest
from keras import layers as L

import floodmark
from benchmarks.accuracy.case import replay
from benchmarks.accuracy.gate import all_cases
from tests.backends.programs import analyze, stages
from tests.floodmark.schemas import validate

BACKEND = keras.backend.backend()
WEIGHTS = 4 * (100 * 700 + 700 + 700 * 10 + 10)


def mlp(width=700):
    model = keras.Sequential([keras.Input((100,)), L.Dense(width, activation="relu", name="wide"), L.Dense(10)])
    model.compile("adam", "mse")
    return model


def test_a_report_has_the_backend_the_layers_and_the_phases():
    result = floodmark.analyze(mlp, batch=4096, device="T4", by="op")
    report = result.to_dict()
    validate(report, "analyze")
    assert (report["backend"], report["runtime"]) == (BACKEND, {"jax": "xla", "torch": "torch_eager"}[BACKEND])
    assert report["breakdown"]["weights"] == WEIGHTS
    assert report["breakdown"]["optimizer_state"] == pytest.approx(2 * WEIGHTS, abs=16)
    assert {op["phase"] for op in report["ops"] if op["layer"] == "wide"} >= {"forward", "backward"}
    assert "wide" in result.to_html() and "tensorflow" not in sys.modules


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_the_graph_gives_the_same_peak(device):
    model = floodmark.load(mlp, batch=64, device=device)
    assert floodmark.analyze(model.to_networkx()).peak_bytes == floodmark.analyze(model).peak_bytes


@pytest.mark.parametrize("name", ["small_cnn", "transformer", "big_embedding", "tagger_relu"])
def test_against_the_meter(name):
    case = next(case for key, case in all_cases().items() if key.startswith(f"{BACKEND} reference.py:{name} "))
    assert replay(case) == pytest.approx(case.measured, rel={"jax": 0.15, "torch": 0.02}[BACKEND])


@pytest.mark.parametrize(("name", "slots"), [("adamw", 2), ("lion", 1), ("adagrad", 1), ("sgd", 0)])
def test_a_model_that_has_been_trained_keeps_its_optimizer(name, slots):
    model = mlp()
    model.compile(keras.optimizers.get({"class_name": name, "config": {"weight_decay": 0.1}}), "mse")
    model.optimizer.exclude_from_weight_decay(model.weights[:1])
    model.train_on_batch(np.ones((2, 100)), np.ones((2, 10)))
    assert floodmark.analyze(model).to_dict()["breakdown"]["optimizer_state"] == pytest.approx(slots * WEIGHTS, abs=16)


def test_weights_are_never_allocated():
    report = floodmark.analyze(mlp, dims={"width": 10**9}, batch=1, device="T4").to_dict()
    assert (report["breakdown"]["weights"], report["fits"]) == (4 * (111 * 10**9 + 10), False)


def test_each_timestep_of_a_long_loop_costs_what_one_of_a_short_loop_does():
    def tagger(steps):
        model = keras.Sequential([keras.Input((steps, 8)), L.LSTM(64, activation="relu", return_sequences=True)])
        model.compile("sgd", "mse")
        return model

    reports = {n: floodmark.analyze(tagger, dims={"steps": n}, batch=256) for n in (30, 60, 30_030)}
    peak = {n: report.peak_bytes for n, report in reports.items()}
    assert "each of 30,030 timesteps" in " ".join(reports[30_030].to_dict()["explanation"])
    assert peak[30_030] - peak[30] == pytest.approx(1000 * (peak[60] - peak[30]), rel=0.05)


@pytest.mark.parametrize("layer", [L.LSTM, L.GRU])
def test_cudnn_is_taken_on_a_card_where_keras_takes_it(layer):
    def types(device, **arguments):
        model = keras.Sequential([keras.Input((20, 8)), layer(16, **arguments)])
        graph = floodmark.load(model, device=device, loss="mse").to_networkx()
        assert floodmark.analyze(graph).peak_bytes > 0
        assert ("without_cudnn" in graph.graph["layers"][-1]["config"]) == bool(arguments)
        return " ".join(kind for _, kind in graph.nodes(data="type"))

    assert ("cudnn" in types("T4")) == (layer is L.LSTM or BACKEND == "torch")
    assert "cudnn" not in types("cpu") + types("T4", activation="relu")


def test_a_live_model_trains_as_if_it_had_not_been_analysed():
    x, y, results = np.ones((8, 100), "float32"), np.ones((8, 10), "float32"), []
    for analysed in (False, True):
        keras.utils.set_random_seed(0)
        model = mlp()
        if analysed:
            floodmark.analyze(model, device="T4")
        model.fit(x, y, epochs=2, verbose=0)
        results.append(model.get_weights())
    np.testing.assert_equal(*results)


def test_saved_files_and_summaries_give_the_models_peak(tmp_path):
    model, lines = mlp(), []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    (tmp_path / "summary.txt").write_text("\n".join(lines), encoding="utf-8")
    model.save(tmp_path / "model.keras")
    live = floodmark.analyze(model, batch=512, device="T4").peak_bytes
    assert floodmark.analyze(tmp_path / "model.keras", batch=512, device="T4").peak_bytes == live
    options = {"input_shape": "100", "loss": "mse", "batch": 512, "device": "T4"}
    low, high = floodmark.analyze(tmp_path / "summary.txt", **options).to_dict()["peak_range_bytes"]
    assert low <= live <= high


def test_solve_gives_the_last_batch_that_fits():
    model = floodmark.load(mlp, device="4GB")
    batch = floodmark.solve(model).value
    assert [floodmark.analyze(model, batch=size).fits for size in (batch, batch + 1)] == [True, False]


def test_diagnose_names_the_layer_that_fills_the_card():
    log = {
        "jax": "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 22400000000 bytes.",
        "torch": "CUDA out of memory. Tried to allocate 10.43 GiB. GPU 0 has a total capacity of 14.74 GiB",
    }[BACKEND]
    found = floodmark.diagnose(mlp, log=log, batch=4 * 10**6).to_dict()  # 700 floats for each are 10.43 GiB
    assert (found["device"], found["cause"], found["cause_layers"][0]) == ("gpu", "activations", "wide")
    assert ("wide" in found["failed_layers"]) == (BACKEND == "torch")


def language_model():
    layers = [L.Embedding(3000, 8), L.Dense(8), L.Dense(3000, activation="softmax", name="words")]
    model = keras.Sequential([keras.Input((64,), dtype="int32"), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def deep():
    model = keras.Sequential([keras.Input((64, 16)), *(L.Dense(16, activation="tanh") for _ in range(14))])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(("build", "kind"), [(language_model, "chunks"), (deep, "recompute")])
def test_printed_code_saves_what_was_said_and_trains_the_same_weights(build, kind):
    options, results = {"batch": 64, "device": "T4"}, []
    advice = floodmark.advise(build, **options).to_dict()
    row = next(row for row in advice["advice"] if row["kind"] == kind)
    assert "tensorflow" not in row["code"]
    for code in ("", row["code"]):
        keras.utils.clear_session()
        keras.utils.set_random_seed(0)
        original = build()
        exec(code, names := {"model": original})
        x = np.random.default_rng(0).integers(9, size=(8, *original.inputs[0].shape[1:]))
        names["model"].fit(x, x, batch_size=8, verbose=0)
        results.append((original.get_weights(), floodmark.analyze(names["model"], **options).peak_bytes))
    for before, after in zip(results[0][0], results[1][0], strict=True):
        np.testing.assert_allclose(before, after, atol=1e-5)
    assert results[0][1] > results[1][1] == pytest.approx(row["peak_bytes"], rel=0.01)


def test_a_program_has_its_stages_and_saves_nothing(tmp_path):
    code = f"""
        import os; os.environ["KERAS_BACKEND"] = "{BACKEND}"
        import keras, numpy as np
        model = keras.Sequential([keras.Input((10,)), keras.layers.Dense(10**7), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        x, y = np.zeros((1000, 10), "float32"), np.zeros((1000, 1), "float32")
        model.fit(x, y, batch_size=256, validation_split=0.2).history["val_mae"]
        model.save({str(tmp_path / "model.keras")!r})
        model.predict(x).argmax(1)
        model(x[:7]).shape
    """
    (tmp_path / "model.keras").write_text("trained")
    report = analyze(tmp_path, code)
    assert stages(report) == [("training", 6, 256), ("validation", 6, 200), ("prediction", 8, 32), ("prediction", 9, 7)]
    assert (report["backend"], report["fits"], (tmp_path / "model.keras").read_text()) == (BACKEND, False, "trained")


def test_a_missing_backend_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(
        "floodmark.frontends.frameworks.backend.find_spec", lambda name: None if name == "tensorflow" else name
    )
    with pytest.raises(floodmark.FloodmarkError, match=r'pip install "\.\[keras\]"'):
        floodmark.analyze(mlp, backend="tensorflow")


def test_keras_may_come_in_through_another_module(tmp_path):
    (tmp_path / "networks.py").write_text("from keras import Input, Sequential\nfrom keras.layers import Dense\n")
    code = f"""
        import {BACKEND}, numpy as np
        from networks import Dense, Input, Sequential
        model = Sequential([Input((2**15,)), Dense(2**15, use_bias=False)])
        model.compile("sgd", "mse")
        model.fit(np.zeros((4, 2**15)), np.zeros((4, 2**15)))
        model(np.zeros((3, 2**15), "float32"))
    """
    report = analyze(tmp_path, code)
    assert (stages(report), report["parameters"]) == ([("training", 5, 4), ("prediction", 6, 3)], 2**30)
    assert "Keras" in report["runtime_version"]
