"""Keras on one card and on several, against runs of TensorFlow's GPU code on the stub, and by arithmetic."""

import keras
import pytest
from keras import layers as L

import floodmark
from benchmarks.accuracy.case import replay
from benchmarks.accuracy.gate import all_cases
from floodmark.analyzer.units import GIB, MIB
from tests.floodmark.schemas import validate
from tests.frontends.scripts import write


def mlp(width=4096, **options):
    model = keras.Sequential([keras.Input((1024,)), L.Dense(width, use_bias=False), L.Dense(8, use_bias=False)])
    model.compile("sgd", "mse", **options)
    return model


@pytest.mark.parametrize("name", ["average_pooled", "several_steps", "volume_cnn", "wide_mlp"])
def test_the_peak_is_that_on_the_stub(name):
    cases = [x for x in all_cases().values() if (x.suite, x.set) == ("stub_keras", "studied") and name in x.name]
    assert cases
    assert [replay(x)["peak"] for x in cases] == pytest.approx([x.measured["peak"] for x in cases], rel=0.02)


def test_channels_first_is_not_transposed_for_a_card():
    def build():
        return keras.Sequential([keras.Input((8, 16, 16)), L.DepthwiseConv2D(3, data_format="channels_first")])

    ops = floodmark.analyze(build, mode="inference", device="T4", runtime="tensorflow", by="op").to_dict()["ops"]
    assert "Transpose" not in {op["type"] for op in ops}


def test_a_sparse_division_tests_its_whole_divisor():
    def build():
        model = keras.Sequential([keras.Input((1,), dtype="int32"), L.Embedding(100_000, 64)])
        model.compile("adagrad", "mse")
        return model

    report = floodmark.analyze(build, batch=2, device="T4", runtime="tensorflow")
    assert report.peak_bytes == pytest.approx(100_000 * 64 * (3 * 4 + 2), rel=0.01)  # weights, slot, root; two tests


@pytest.mark.parametrize("runtime", ["tensorflow", "xla"])
def test_making_a_weight_takes_three_times_its_size(runtime):
    options = {"mode": "inference", "batch": 1, "device": "T4", "runtime": runtime}
    report = floodmark.analyze(mlp, dims={"width": 5 * 2**18}, **options)  # 5 GiB
    assert report.peak_bytes < 5.1 * GIB
    assert report.required_bytes > 15 * GIB
    assert "Building the model needs more" in str(report)


def test_each_card_has_the_weights_a_share_of_the_batch_and_the_joined_gradients():
    weights = 4 * (1024 + 8) * 4096
    small = floodmark.analyze(mlp, batch=8, device="T4", gpus=4).to_dict()
    assert (small["batch"], small["gpus"], small["runtime"]) == (8, 4, "tensorflow")
    assert small["peak_bytes"] == pytest.approx(3 * weights, rel=0.01)
    validate(small)
    assert floodmark.Report.from_dict(small).to_dict() == small
    shared, alone = (floodmark.analyze(mlp, batch=n * 2**15, device="T4", gpus=n, runtime="tensorflow") for n in (4, 1))
    assert shared.peak_bytes == pytest.approx(alone.peak_bytes, abs=weights)


def test_the_fewest_cards():
    options = {"batch": 2**21, "device": "T4"}
    gpus = floodmark.solve(mlp, "gpus", **options).value
    assert [floodmark.analyze(mlp, gpus=n, **options).fits for n in (gpus - 1, gpus)] == [False, True]
    assert floodmark.solve(mlp, "gpus", dims={"width": 2**22}, device="T4", batch=4).value is None


@pytest.mark.parametrize(("options", "message"), [({}, "--device T4"), ({"device": "T4", "runtime": "xla"}, "XLA")])
def test_several_cards_need_a_card_and_no_xla(options, message):
    with pytest.raises(floodmark.FloodmarkError, match=message):
        floodmark.analyze(mlp, gpus=2, **options)


def test_a_program_under_mirrored_strategy(tmp_path):
    code = """
        strategy = tf.distribute.MirroredStrategy()
        with strategy.scope():
            model = mlp(2**18)
        model.fit(x, y, batch_size=25 * strategy.num_replicas_in_sync)
        mlp(2**18).evaluate(x, y, batch_size=100)

        @tf.function
        def step(batch):
            losses = strategy.run(lambda a: tf.reduce_sum(model(a) ** 2), args=(batch,))
            return strategy.reduce("SUM", losses, axis=None)

        for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(x).batch(100)):
            step(batch)
    """
    program = floodmark.load(write(tmp_path, code), device="T4", gpus=4, runtime="tensorflow")
    reports = [floodmark.analyze(program, stage=number).to_dict() for number in (1, 2, 3)]
    assert [(report["batch"], report.get("gpus")) for report in reports] == [(100, 4), (100, None), (100, 4)]
    hidden = [max(x["bytes"] for x in report["at_peak"] if x["category"] == "activations") for report in reports]
    assert hidden == [25 * MIB, 100 * MIB, 25 * MIB]
