"""The XLA model on traced Keras steps, against what the real compiler assigned to them."""

import json
from pathlib import Path

import pytest

from benchmarks.keras_runs import builder
from floodmark.analysis import run
from floodmark.model import prepare

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
RECORDED = {
    (case["model"], case["mode"], case["card"]): case
    for case in json.loads((BENCHMARKS / "data" / "xla_cases.json").read_text())
}


def analyze(model, **options):
    source, settings, _ = prepare(builder(model), {"runtime": "xla", **options})
    return run(source, settings)


@pytest.mark.parametrize(
    "key",
    [
        ("further.py:trashnet", "training", "H100"),
        ("further.py:simple_rnn", "inference", "A100"),
        ("reference.py:big_embedding", "training", "A100"),
        ("reference.py:conv_lstm", "training", "T4"),
        ("reference.py:transformer", "inference", "A100"),
        ("reference.py:time_distributed_softmax", "training", "A100"),
        ("xla_passes.py:word_model", "training", "T4"),
    ],
    ids=" ".join,
)
def test_the_peak_is_what_the_compiler_assigned(key):
    case = RECORDED[key]
    analysis = analyze(case["model"], mode=case["mode"], batch=case["batch"], device=case["card"])
    assert analysis.peak == pytest.approx(case["bytes"], rel=0.02)


def test_a_sparse_division_has_room_for_its_branch_that_spans_the_table():
    analysis = analyze("further.py:two_towers", batch=512, device="A100 40GB")
    assert analysis.peak > 4 * 50_000 * 64 * 4  # the table, Adagrad's sums, their root, and the quotient


@pytest.mark.parametrize("batch", [1, 32])
def test_stacked_kernels_rule_out_a_long_lstm_at_any_batch(batch):
    analysis = analyze("reference.py:tagger_relu_20000", batch=batch, device="T4")
    assert analysis.peak > 20_000 * (1000 + 100) * 400 * 4 > 35 * 10**9
    assert analysis.fits is False
    largest = max(analysis.execution.timeline.lifetimes, key=lambda life: life.nbytes)
    assert (largest.layer, largest.tensor.shape, largest.count) == ("lstm", (1000, 400), 20_000)


def many_features():
    import keras

    inputs = [keras.Input((3,)) for _ in range(40)]
    joined = keras.layers.Concatenate()([keras.layers.Dense(1000)(x) for x in inputs])
    model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    return model


def test_the_gradient_of_a_wide_concatenation_is_sized():
    """TensorFlow works out its split from a table of every input's shape."""
    source, settings, _ = prepare(many_features, {"batch": 100, "device": "T4", "runtime": "xla"})
    assert run(source, settings).peak > 100 * 40 * 1000 * 4
