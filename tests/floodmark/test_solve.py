"""solve: N fits and N + 1 does not."""

import keras
import pytest
from keras import layers as L

import floodmark
from benchmarks.keras_runs import builder
from tests.floodmark.schemas import validate

ANY_SIZE = builder("reference.py:cnn_lstm_any_size")


def mlp(width=512):
    model = keras.Sequential([keras.Input((64,)), L.Dense(width, activation="relu"), L.Dense(10)])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("memory", [{"host_memory": "2GiB"}, {"device": "T4"}])
def test_the_largest_batch_takes_few_traces(memory):
    builds = []
    solution = floodmark.solve(lambda: builds.append(1) or mlp(), "batch", **memory)
    assert len(builds) <= 7
    assert floodmark.analyze(mlp, batch=solution.value, **memory).fits
    assert not floodmark.analyze(mlp, batch=solution.value + 1, **memory).fits
    assert solution.to_dict()["report"]["batch"] == solution.value
    validate(solution.to_dict(), "solve")


def test_the_largest_value_of_a_builder_argument():
    options = {"batch": 1, "mode": "inference", "device": "T4"}
    side = floodmark.solve(ANY_SIZE, for_="side", **options).value
    assert [floodmark.analyze(ANY_SIZE, dims={"side": n}, **options).fits for n in (side, side + 1)] == [True, False]


def test_only_sizes_that_can_be_built_are_offered():
    def build(width=64):
        if width % 16:
            raise ValueError("width must be a multiple of 16")
        return mlp(width)

    options = {"mode": "inference", "batch": 4096, "host_memory": "1GiB"}
    solution = floodmark.solve(build, "width", **options)
    assert solution.value % 16 == 0
    assert solution.report.fits
    assert not floodmark.analyze(build, dims={"width": solution.value + 16}, **options).fits


def test_where_nothing_fits_it_says_what_is_too_large():
    solution = floodmark.solve(mlp, dims={"width": 10**8}, device="T4")
    assert solution.value is None
    assert solution.to_dict()["report"]["batch"] == 1
    assert "held by dense" in str(solution)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [("batch", {}, "Pass --device"), ("depth", {"device": "T4"}, "no argument 'depth'")],
)
def test_bad_questions(target, options, message):
    with pytest.raises(floodmark.FloodmarkError, match=message):
        floodmark.solve(mlp, target, **options)
