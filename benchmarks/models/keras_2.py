"""Models built with Keras 2."""

import tf_keras as keras
from tf_keras import layers as L


def _compiled(shape, layers, dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def convolutions():
    block = [L.Conv2D(32, 3, padding="same"), L.BatchNormalization(), L.ReLU(), L.MaxPool2D()]
    return _compiled((64, 64, 3), [*block, L.Conv2D(64, 3, activation="relu"), L.Flatten(), L.Dense(10, "softmax")])


def tagger():
    layers = [L.Embedding(5000, 128), L.LSTM(128, return_sequences=True), L.TimeDistributed(L.Dense(500, "softmax"))]
    return _compiled((100,), layers, "int32")
