"""Keras models of every kind, traced."""

import gc
import os
import random
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import floodmark
from benchmarks.keras_runs import MODELS, builder, measure
from floodmark.analyzer.dataflow.read import read_step
from floodmark.analyzer.graph.unroll import unroll
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.runtimes.tensorflow.kernels import mark_sharing
from floodmark.analyzer.schedule.scheduler import simulate


def chain(shape, *layers, loss="mse", optimizer="sgd", dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model.compile(optimizer, loss)
    return model


def analyze(model, **options):
    report = floodmark.analyze(model, **options).to_dict()
    assert sum(report["breakdown"].values()) == report["peak_bytes"]
    assert sum(tensor["bytes"] for tensor in report["at_peak"]) == report["peak_bytes"]
    assert sum(layer["bytes_at_peak"] for layer in report["layers"]) == report["peak_bytes"]
    assert report["peak_range_bytes"][0] <= report["peak_bytes"] <= report["peak_range_bytes"][1]
    return report


def nearly(size):
    """Counters, learning rates and axes add a few bytes."""
    return pytest.approx(size, abs=512)


def test_inference_holds_the_weights_the_batch_and_two_layers_outputs():
    report = analyze(lambda: chain((100,), L.Dense(300, activation="relu"), L.Dense(200), L.Dense(1)), mode="inference")
    parameters = 101 * 300 + 301 * 200 + 201
    assert report["parameters"] == parameters
    assert report["peak_bytes"] == nearly(4 * (parameters + 32 * (100 + 300 + 200)))


@pytest.mark.parametrize(("optimizer", "slots"), [("sgd", 0), ("rmsprop", 1), ("adam", 2), ("nadam", 2)])
def test_optimizer_slots_belong_to_their_layer(optimizer, slots):
    report = analyze(lambda: chain((300,), L.Dense(400, name="wide")), optimizer=optimizer)
    state = [t["bytes"] for t in report["at_peak"] if t["category"] == "optimizer_state" and t["shape"]]
    assert sum(state) == slots * 4 * 301 * 400
    assert {t["layer"] for t in report["at_peak"] if t["shape"] == [300, 400]} == {"wide"}


def test_frozen_layers_keep_no_activations():
    def deep(trainable):
        return chain((64,), *(L.Dense(64, activation="relu", trainable=trainable) for _ in range(10)), L.Dense(1))

    output = 4 * 4096 * 64
    trained, frozen = (analyze(lambda t=t: deep(t), batch=4096)["breakdown"]["activations"] for t in (True, False))
    assert trained >= 8 * output
    assert frozen <= 2 * output + 4 * 4096


def test_an_embedding_has_a_sparse_gradient():
    report = analyze(lambda: chain((4,), L.Embedding(100_000, 64), L.Flatten(), L.Dense(1), dtype="int32"))
    assert report["breakdown"]["gradients"] < 4 * 100_000 * 64 / 100


def test_mixed_precision_halves_activations_and_keeps_the_weights():
    model = chain((64,), L.Dense(64), L.Dense(64, name="last"))
    for source in (model, lambda: chain((64,), L.Dense(64), L.Dense(64, name="last"))):
        last = analyze(source, precision="mixed_float16")["layers"][-1]
        assert (last["weight_bytes"], last["output_bytes"]) == (4 * 65 * 64, 2 * 32 * 64)
    assert analyze(model, precision="bfloat16")["layers"][-1]["weight_bytes"] == 2 * 65 * 64
    assert model.layers[-1].dtype_policy.name == keras.config.dtype_policy().name == "float32"
    assert model.layers[-1].kernel.dtype == "float32"


class Decay(L.Layer):
    state_size = 16

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 16))

    def call(self, x, states):
        state = keras.ops.tanh(x @ self.kernel + 0.5 * states[0])
        return state, [state]


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((8,), lambda: [L.LSTM(16, return_sequences=True)]),
        ((8,), lambda: [L.Masking(), L.Bidirectional(L.GRU(16))]),
        ((8,), lambda: [L.SimpleRNN(16), L.Dense(2)]),
        ((8,), lambda: [L.RNN(Decay())]),
        ((6, 2), lambda: [L.ConvLSTM1D(4, 3)]),
    ],
)
def test_recurrent_layers_fold_to_what_unrolling_gives(shape, layers):
    graph = read_step(floodmark.load(lambda: chain((23, *shape), *layers()), batch=4).to_networkx()).graph
    mark_sharing(graph)
    assert {op.trips for op in graph.ops if op.body} == {23}
    assert simulate(graph).peak(HOST) == simulate(unroll(graph)).peak(HOST)


def test_each_timestep_of_an_lstm_is_counted():
    report = analyze(builder("reference.py:tagger_relu_20000"), batch=2)
    states = [t for t in report["at_peak"] if t["shape"] == [2, 100] and t["count"] > 19_990]
    assert len(states) == 7  # three gates, the candidate, the cell, its activation and the output
    assert {(t["layer"], t["kept_for"]) for t in states} == {("lstm", "the gradient of lstm")}


def test_a_long_time_distributed_may_hold_a_gradient_for_every_step():
    report = analyze(builder("reference.py:time_distributed_softmax"), batch=2, dims={"steps": 20_000})
    assert report["peak_range_bytes"][1] == pytest.approx(20_000 * (4 * 20_000 * 2 * 256), rel=0.01)


def test_a_model_of_24_billion_parameters_is_not_allocated():
    first = analyze(builder("reference.py:cnn_lstm_640px"), batch=1)["at_peak"][0]
    assert (first["shape"], first["category"]) == ([213 * 213 * 128, 4096], "weights")


class Towers(keras.Model):
    """No config, a closure over itself, a shared layer, and a nested model."""

    def __init__(self, width):
        super().__init__()
        self.shared = L.Dense(width, name="shared")
        self.twice = L.Lambda(lambda x: x * self.scale)
        self.scale = 2.0
        self.parts = {"head": keras.Sequential([L.Dropout(0.1), L.Dense(1, name="score")])}

    def call(self, pair):
        return self.parts["head"](self.twice(self.shared(pair[0]) - self.shared(pair[1])))


def test_a_live_model_is_analysed_and_left_as_it_was():
    model, x, y = Towers(300), [np.ones((8, 300), "float32")] * 2, np.ones((8, 1))
    model.compile("adam", "mse", metrics=["mae"])
    model(x)
    weights, random_state, next_name = model.get_weights(), random.getstate(), L.GaussianNoise(1.0).name
    random.setstate(random_state)

    layers = {layer["name"]: layer for layer in analyze(model, batch=8)["layers"]}
    assert (layers["shared"]["weight_bytes"], layers["shared"]["output_bytes"]) == (4 * 301 * 300, 2 * 4 * 8 * 300)
    assert random.getstate() == random_state
    assert not model.optimizer.built
    assert all((old == new).all() for old, new in zip(weights, model.get_weights(), strict=True))
    assert L.GaussianNoise(1.0).name != next_name

    losses = model.fit(x, y, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert analyze(model, batch=8)["breakdown"]["optimizer_state"] == nearly(2 * 4 * (301 * 300 + 301))
    assert model.evaluate(x, y, verbose=0)[0] < losses[0]


def test_a_call_leaves_the_environment_the_settings_and_each_stream_of_random_numbers_alone():
    model = keras.Sequential([keras.Input((4,)), L.Dropout(0.5), L.Dense(3)])

    def draws():
        return random.random(), np.random.rand(), float(tf.random.uniform(())), float(keras.random.uniform(()))

    def after(call):
        keras.utils.set_random_seed(7)
        draws()
        call()
        return draws(), dict(os.environ), keras.config.dtype_policy().name, sys.getrecursionlimit(), gc.isenabled()

    assert after(lambda: floodmark.analyze(model, device="T4", precision="mixed_float16")) == after(lambda: None)


class Adversaries(keras.Model):
    def __init__(self):
        super().__init__()
        self.critic = keras.Sequential([keras.Input((50,)), L.Dense(70), L.Dense(1)], name="critic")
        self.forger = keras.Sequential([keras.Input((5,)), L.Dense(50)], name="forger")

    def compile(self):
        super().compile()
        self.for_critic, self.for_forger = keras.optimizers.Adam(), keras.optimizers.RMSprop()

    def train_step(self, real):
        for part, optimizer in ((self.critic, self.for_critic), (self.forger, self.for_forger)):
            with tf.GradientTape() as tape:
                fake = self.forger(tf.random.normal((tf.shape(real)[0], 5)))
                loss = tf.reduce_mean(self.critic(fake) - self.critic(real))
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


def test_a_custom_train_step_with_two_optimizers():
    model = Adversaries()
    model.compile()
    report = analyze(model)
    assert report["breakdown"]["optimizer_state"] == nearly(4 * (2 * (51 * 70 + 71) + 6 * 50))
    assert any("critic" in assumption for assumption in report["assumptions"])


def test_several_inputs_and_outputs_get_labels_to_suit_their_losses():
    def build():
        inputs = {"a": keras.Input((None, 3), name="a"), "b": keras.Input((7,), name="b")}
        joined = L.Concatenate()([L.GlobalMaxPooling1D()(inputs["a"]), inputs["b"]])
        model = keras.Model(inputs, {"kind": L.Dense(11, activation="softmax")(joined), "size": L.Dense(2)(joined)})
        model.compile("sgd", {"kind": "sparse_categorical_crossentropy", "size": "mse"})
        return model

    with pytest.raises(floodmark.FloodmarkError, match="--input-shape a=N,3"):
        floodmark.analyze(build)
    assert analyze(build, input_shape={"a": (5, 3)})["breakdown"]["inputs"] == 4 * 32 * (5 * 3 + 7 + 1 + 2)


def test_an_uncompiled_model_says_what_was_assumed():
    report = analyze(lambda: keras.Sequential([L.Dense(3, activation="softmax")]), input_shape="9")
    assumed = " ".join(report["assumptions"])
    assert "Adam" in assumed
    assert "sparse_categorical_crossentropy" in assumed
    assert report["parameters"] == 10 * 3


def test_a_builder_may_call_a_model_of_any_size():
    def build(width):
        model = keras.Sequential([L.Dense(width)])
        model(np.zeros((1, 1000), "float32"))
        return model

    assert analyze(build, dims={"width": 100})["parameters"] == 1001 * 100
    assert analyze(build, dims={"width": 10**7})["parameters"] == 1001 * 10**7


def test_a_size_that_depends_on_values_is_bounded_with_a_warning():
    positives = lambda x: x + tf.reduce_sum(tf.boolean_mask(x, x > 0))  # noqa: E731
    report = analyze(lambda: chain((10,), L.Lambda(positives, (10,))), mode="inference")
    assert "Where" in report["warnings"][0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + tf.reduce_sum(tf.zeros(tf.cast(x[0], "int32"))), "cannot be sized"),
        (lambda x: tf.while_loop(lambda y: y[0, 0] > 1, lambda y: [y / 2], [x])[0], "maximum_iterations"),
    ],
)
def test_a_size_without_a_bound_is_an_error(function, message):
    with pytest.raises(floodmark.FloodmarkError, match=message):
        floodmark.analyze(lambda: chain((2,), L.Lambda(function, (2,))), mode="inference")


def test_a_model_without_an_input_shape_says_what_to_pass():
    with pytest.raises(floodmark.FloodmarkError, match="--input-shape"):
        floodmark.analyze(lambda: keras.Sequential([L.Dense(3)]))


def test_layers_of_one_name_and_of_any_name_stay_apart():
    def build():
        parts = [keras.Sequential([keras.Input((4,)), L.Dense(4, name="same")], name=name) for name in ("a", "b")]
        return chain((4,), *parts, L.Dense(2, name="größe 1"))

    weights = {layer["name"].rpartition("sequential/")[2]: layer["weight_bytes"] for layer in analyze(build)["layers"]}
    assert (weights["a/same"], weights["b/same"], weights["größe 1"]) == (4 * 5 * 4, 4 * 5 * 4, 4 * 5 * 2)


@pytest.mark.skipif(not shutil.which("cc"), reason="the meter is compiled from C")
@pytest.mark.parametrize(
    ("model", "batch"),
    [("reference.py:small_cnn", 64), ("further.py:simple_rnn", 16), ("further.py:two_towers", 256)],
)
def test_the_prediction_is_within_a_tenth_of_a_real_run(model, batch):
    target = str(MODELS / model)
    predicted = floodmark.analyze(builder(model), batch=batch).peak_bytes
    assert predicted == pytest.approx(measure(target, "training", batch)["bytes"], rel=0.1)


def test_text_is_counted_from_its_tokens_on():
    def build():
        words = L.TextVectorization(vocabulary=["a", "b"], output_sequence_length=20, name="words")
        return chain((), words, L.Embedding(4, 8), dtype="string")

    assert [layer["output_bytes"] for layer in analyze(build)["layers"][2:]] == [32 * 20 * 8, 32 * 20 * 8 * 4]


def test_a_declared_shape_sizes_an_op_that_depends_on_values():
    def declared(x):
        return x + tf.reduce_sum(tf.ensure_shape(tf.fill(tf.cast(x[0], "int32"), x[0, 0]), (1000, 1000)))

    assert analyze(lambda: chain((2,), L.Lambda(declared, (2,))), mode="inference")["at_peak"][0]["bytes"] == 4 * 10**6


def test_the_gradient_of_a_loop_in_a_loop():
    def scans(x):
        return tf.map_fn(lambda row: tf.scan(lambda total, y: total * y, row), x)

    graph = read_step(
        floodmark.load(lambda: chain((12, 4), L.Dense(4), L.Lambda(scans, (12, 4))), batch=7).to_networkx()
    ).graph
    assert [op.trips for op in graph.walk() if op.body] == [7, 11, 7, 11]


def wide():
    layers = keras.layers.Embedding(1000, 128), keras.layers.Dense(1024), keras.layers.Dense(3)
    return keras.Sequential([keras.Input((5,), dtype="int32"), *layers])


@pytest.mark.parametrize("mode", ["int8", "int4", "float8"])
def test_quantize_gives_the_weights_that_keras_does(mode):
    real = wide()
    real.quantize(mode)
    found = floodmark.analyze(wide, mode="inference", quantize=mode).to_dict()
    assert found["breakdown"]["weights"] == sum(keras.ops.convert_to_numpy(x).nbytes for x in real.weights)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_lora_trains_only_the_adapters(quantize):
    found = floodmark.analyze(wide, lora=2, quantize=quantize).to_dict()
    adapters = 2 * ((1000 + 128) + (128 + 1024) + (1024 + 3))
    assert found["breakdown"]["optimizer_state"] == pytest.approx(2 * 4 * adapters, abs=64)  # Adam's two slots


def test_a_model_with_no_cache_does_not_generate():
    with pytest.raises(floodmark.FloodmarkError, match="use --mode inference"):
        floodmark.analyze(wide, prompt=4, new_tokens=4)


@pytest.mark.parametrize("batch", [2**31, 2**32 + 5, 2**63])
def test_a_batch_past_32_bits_is_named_as_the_cause(batch):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(2)])
    with pytest.raises(floodmark.FloodmarkError, match=r"32 bits.*Lower --batch"):
        floodmark.analyze(model, batch=batch)


def test_an_rnn_in_a_long_time_distributed_is_traced_three_times_and_keeps_every_step():
    model = chain((160, 500, 2), L.TimeDistributed(L.SimpleRNN(8)))
    loaded = floodmark.load(model, batch=2)
    types = [kind for _, kind in loaded.to_networkx().nodes(data="type")]
    assert sum("While" in kind for kind in types) == 2 * 3  # a loop and its gradient for each group
    assert analyze(loaded)["breakdown"]["activations"] >= 2 * 160 * 500 * 8 * 4 * 2 / 3
