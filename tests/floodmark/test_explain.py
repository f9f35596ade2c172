"""The explanation names the real cause."""

import keras
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers as L

import floodmark
from benchmarks.accuracy.claims import faults
from benchmarks.keras_runs import builder
from tests.frontends.onnx_models import block


def explanation(model, **options):
    target = builder(f"reference.py:{model}") if isinstance(model, str) else model
    report = floodmark.analyze(target, **options).to_dict()
    assert not list(faults(report))
    return " ".join(report["explanation"])


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_wide_softmax_and_its_one_hot_labels_are_the_cause(device):
    text = explanation("vocabulary_one_hot", batch=16, device=device)
    assert "20,000-way softmax in dense is the cause" in text
    assert "batch 16 x steps 100 x classes 20,000 x 4 bytes" in text
    assert "one-hot labels are a cause (122.1 MiB" in text  # 16 * 100 * 20,000 * 4 / 2**20
    assert "quadratically" not in text


def test_a_narrow_softmax_is_innocent():
    text = explanation("tagger_relu_20000", batch=8)
    assert "4-way softmax in dense is innocent: its scores take 2.4 MiB" in text  # 8 * 20,000 * 4 * 4 / 2**20
    assert "output of embedding" in text
    assert "each of 20,000 timesteps" in text


def test_on_a_gpu_relu_loses_cudnn_and_no_batch_helps():
    text = explanation("tagger_relu_20000", device="T4")
    assert 'loses cuDNN because of activation="relu"' in text
    assert "No batch size helps" in text


def test_the_time_distributed_wrapper_is_the_cause():
    text = explanation("time_distributed_softmax", batch=64)
    assert "TimeDistributed wrapper time_distributed is the cause" in text
    assert "grows quadratically" in text


def test_attention_is_quadratic_in_length():
    def build():
        x = keras.Input((2048, 32))
        return keras.Model(x, L.MultiHeadAttention(4, 8, name="attend")(x, x))

    text = explanation(build, batch=2)
    assert "attention softmax in attend is the cause" in text
    assert "batch 2 x heads 4 x steps 2,048 x steps 2,048 x 4 bytes" in text


def test_a_width_equal_to_the_length_is_not_called_quadratic():
    assert "quadratic" not in explanation(lambda: keras.Sequential([keras.Input((128, 128)), L.Dense(128)]), batch=64)


def test_the_dense_after_flatten_is_the_cause():
    text = explanation("cnn_lstm_640px", batch=1, host_memory="64GB")
    assert "Dense after Flatten, time_distributed_4, holds 23.8 billion weights" in text
    assert "No batch size helps" in text


def test_square_images_are_no_attention():
    def build():
        return keras.Sequential([keras.Input((28, 28)), L.Flatten(), L.Dense(10, activation="softmax")])

    text = explanation(build, dataset=["60000x28x28"], device="T4")
    assert "The data set's arrays" in text
    assert not any(word in text for word in ("attention", "steps", "length"))


def test_a_kernels_gradient_for_each_sample_is_not_the_softmaxs_scores():
    class Head(L.Dense):
        def call(self, x):
            return self.activation(keras.ops.matmul(x, keras.ops.tile(self.kernel[None], (64, 1, 1))))

    def build():
        return keras.Sequential([keras.Input((20, 256)), Head(15000, activation="softmax", use_bias=False)])

    assert "softmax in head is the cause" not in explanation(build, batch=64)


BLOCK = floodmark.load(block())  # 32 features, in 4 heads of 8


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([2, 4, 8, 32, 128]), st.sampled_from([128, 256, 512]))
def test_axes_keep_their_roles_where_their_sizes_are_equal(batch, steps):
    text = explanation(BLOCK, batch=batch, dims={"steps": steps})
    assert f"batch {batch} x heads 4 x steps {steps} x steps {steps} x 4 bytes" in text


def test_a_wrong_figure_is_found():
    report = floodmark.analyze(BLOCK, batch=8, dims={"steps": 512}).to_dict()
    text = report["claims"][1]["text"]
    for right, wrong in (("steps 512", "steps 513"), (" MiB", " GiB"), ("% of", "0% of")):
        report["claims"][1]["text"] = text.replace(right, wrong, 1)
        assert list(faults(report))


@pytest.mark.parametrize(
    ("layout", "axes"),
    [
        ("channels_last", "batch 8 x height 64 x width 64 x channels 64"),
        ("channels_first", "batch 8 x channels 64 x height 64 x width 64"),
    ],
)
def test_a_convolution_tells_where_the_channels_are(layout, axes):
    def build():
        return keras.Sequential([keras.Input((64, 64, 64)), L.Conv2D(8, 1, data_format=layout)])

    text = explanation(build, batch=8, mode="inference", device="T4")
    assert axes in text.partition("(InputLayer) holds")[2].partition(". ")[0]
