"""Keras's choices on a GPU. These tests also guard the private names that frontends/keras/gpu.py relies on."""

import json
import threading
from importlib.resources import files
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras import layers
from keras.src.backend.tensorflow import rnn
from keras.src.trainers.trainer import model_supports_jit

import floodmark
from benchmarks.meters.list_gpu_kernels import registrations
from floodmark.analyzer.hardware.cards import find_card
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import GIB
from floodmark.frontends.backends.tensorflow import gpu
from floodmark.frontends.backends.tensorflow.tags import Tags
from floodmark.frontends.keras.recipes import on_cpu

REFERENCE = Path(__file__).parents[2] / "benchmarks" / "models" / "reference.py"


def chain(shape, *parts, dtype="float32", **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *parts])
    model.compile("adam", "mse", **options)
    return model


def choice_for(build):
    with gpu.jit_left_open():
        model = build()
    tags = Tags()
    tags.add(model)
    return gpu.choose(model, tags, Settings(card=find_card("T4")), is_distributed=False)


def on_a_t4(model, **options):
    return floodmark.analyze(model, device="T4", by="op", **options).to_dict()


@pytest.mark.parametrize(
    ("kind", "arguments", "obstacle"),
    [
        (layers.LSTM, {}, None),
        (layers.GRU, {"dropout": 0.1}, None),
        (layers.LSTM, {"activation": "relu"}, 'activation="relu"'),
        (layers.LSTM, {"recurrent_activation": "hard_sigmoid"}, 'recurrent_activation="hard_sigmoid"'),
        (layers.LSTM, {"use_bias": False, "unroll": True}, "use_bias=False and unroll=True"),
        (layers.LSTM, {"use_cudnn": False}, "use_cudnn=False"),
        (layers.LSTM, {"recurrent_dropout": 0.2}, "recurrent_dropout=0.2"),
        (layers.GRU, {"reset_after": False}, "reset_after=False"),
    ],
)
def test_the_choice_is_that_of_keras_when_it_sees_a_gpu(kind, arguments, obstacle):
    def build():
        return chain((3, 2), kind(4, name="reader", **arguments))

    with gpu.as_on(None, cudnn=True):
        model = build()
        takes_xla = model_supports_jit(model)
        forward = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((1, 3, 2)))
    assert any(op.type == "CudnnRNNV3" for op in forward.graph.get_operations()) == (obstacle is None)
    choice = choice_for(build)
    assert choice.runtime == ("xla" if takes_xla else "tensorflow")
    assert f"Keras {keras.__version__}" in choice.reasons[0]
    assert (f"cannot run reader, because of {obstacle}." if obstacle else "cuDNN runs reader") in choice.reasons[1]


@pytest.mark.parametrize(("jit_compile", "runtime"), [("auto", "xla"), (True, "xla"), (False, "tensorflow")])
def test_only_a_written_jit_compile_false_opts_out(jit_compile, runtime):
    assert choice_for(lambda: chain((2,), layers.Dense(1), jit_compile=jit_compile)).runtime == runtime


def test_a_layer_that_opts_out_of_xla_is_named():
    choice = choice_for(lambda: chain((8, 8, 3), layers.RandomRotation(0.1, name="turn")))
    assert choice.runtime == "tensorflow"
    assert "turn (RandomRotation) opts out" in choice.reasons[0]


def test_a_model_compiled_or_saved_without_a_gpu_still_takes_xla(tmp_path):
    model = chain((2,), layers.Dense(1))
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    assert on_a_t4(model)["runtime"] == on_a_t4(tmp_path / "model.keras")["runtime"] == "xla"
    assert choice_for(lambda: keras.saving.load_model(tmp_path / "model.keras")).runtime == "xla"
    assert model.jit_compile is bool(tf.config.list_physical_devices("GPU"))


def test_other_threads_and_later_calls_see_the_real_machine():
    real, seen = rnn._is_gpu_available(), []
    with gpu.as_on(None, cudnn=not real):
        other = threading.Thread(target=lambda: seen.append(rnn._is_gpu_available()))
        other.start()
        other.join()
        seen.append(rnn._is_gpu_available())
    assert [*seen, rnn._is_gpu_available()] == [real, not real, real]


def test_a_masked_bidirectional_gru_keeps_a_reserve_for_each_direction():
    parts = layers.Embedding(50, 8, mask_zero=True), layers.Bidirectional(layers.GRU(64), name="both")
    report = on_a_t4(lambda: chain((300,), *parts, dtype="int32"), batch=16)
    calls = [op for op in report["ops"] if op["type"] == "CudnnRNNV3"]
    sequence, state = 4 * 16 * 300 * 64, 4 * 16 * 64
    assert [(op["layer"], op["device"]) for op in calls] == [("both", "gpu")] * 2
    assert [op["output_bytes"] for op in calls] == [sequence + state + 4 + 6 * sequence] * 2


def test_a_placed_embedding_takes_its_slots_and_gradient_to_the_host():
    def build():
        return chain((10,), layers.Embedding(100_000, 16, name="table"), layers.Dense(1), dtype="int32")

    report = on_a_t4(build, batch=4, place={"tab*": "cpu"})
    table, rows = 4 * 100_000 * 16, 4 * 4 * 10 * 16
    host = report["devices"]["cpu"]["breakdown"]
    assert (report["runtime"], host["weights"], host["optimizer_state"]) == ("tensorflow", table, 2 * table)
    assert report["peak_bytes"] < table / 100
    assert 2 * rows < report["transfer_bytes"] < 4 * rows  # the rows and their gradient travel, the table never


@pytest.mark.parametrize(("precision", "transposes"), [("float32", True), ("mixed_float16", False)])
def test_grappler_picks_the_layout_for_the_card(precision, transposes):
    def build():
        return chain((16, 16, 3), layers.Conv2D(8, 3), layers.Flatten(), layers.Dense(1))

    report = on_a_t4(build, runtime="tensorflow", precision=precision)
    assert any("NHWCToNCHW" in op["name"] for op in report["ops"]) == transposes


def test_the_long_tagger_fits_a_t4_only_with_cudnn():
    relu = floodmark.analyze(f"{REFERENCE}:tagger_relu_20000", batch=1, device="T4")
    tanh = floodmark.analyze(f"{REFERENCE}:tagger_tanh_20000", batch=8, device="T4")
    assert (relu.fits, tanh.fits) == (False, True)
    assert relu.peak_bytes > 20_000 * 4 * (1000 + 100) * 400  # both kernels, at each timestep


@pytest.mark.parametrize(
    ("units", "dataset", "failing"), [(20_000, "10x4", "gpu"), (2, f"{25 * GIB // 4}:int32", "cpu")]
)
def test_the_card_and_the_ram_are_judged_apart(units, dataset, failing):
    def build():
        return chain((units,), layers.Dense(units))

    report = floodmark.analyze(build, device="M1000M", host_memory="64GB", dataset=[dataset]).to_dict()
    assert [name for name, device in report["devices"].items() if not device["fits"]] == [failing]


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="only a CUDA build registers the GPU's kernels")
def test_the_list_of_kernels_is_this_tensorflows():
    listed = json.loads(files("floodmark.analyzer.runtimes.tensorflow").joinpath("gpu_kernels.json").read_text())
    assert listed == registrations()


def test_an_op_with_no_gpu_kernel_runs_on_the_host_and_nothing_is_printed(capfd):
    def build():
        return chain((4096,), layers.IntegerLookup(vocabulary=[5, 7]), layers.Embedding(3, 2), dtype="int64")

    report = on_a_t4(build, batch=32)
    assert {op["device"] for op in report["ops"] if op["type"] == "LookupTableFindV2"} == {"cpu"}
    assert any("run on the host: LookupTableFindV2" in sentence for sentence in report["assumptions"])
    assert capfd.readouterr() == ("", "")


def test_the_recipe_for_the_cpu_pins_every_op_on_a_weight_or_its_gradient():
    model = keras.Sequential([keras.Input((7,)), on_cpu.OnCpu(keras.layers.Dense(5))])
    model.compile(on_cpu.beside_weights(keras.optimizers.Adam()), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    batch = tf.TensorSpec((4, 7)), tf.TensorSpec((4, 5))
    ops = tf.function(model.train_step).get_concrete_function(batch).graph.get_operations()
    readers = [op for op in ops if any(x.shape == (7, 5) for x in op.inputs)]
    assert {op.device[-5:] for op in readers} == {"CPU:0"}
