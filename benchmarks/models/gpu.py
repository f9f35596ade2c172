"""Compiled Keras models that take paths of their own on a GPU. Each is a FILE.py:FUNCTION target."""

import keras
from keras import layers as L

SPARSE = "sparse_categorical_crossentropy"


def _chain(shape, layers, loss=SPARSE, optimizer="adam", **options):
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def channels_first():
    first, layers = {"data_format": "channels_first"}, []
    for width in (32, 64):
        layers += [L.Conv2D(width, 3, padding="same", **first), L.BatchNormalization(axis=1), L.ReLU()]
        layers += [L.SeparableConv2D(width, 3, activation="relu", **first), L.MaxPooling2D(**first)]
    layers += [L.Conv2DTranspose(16, 3, **first), L.GlobalAveragePooling2D(**first)]
    return _chain((3, 64, 64), [*layers, L.Dense(10, activation="softmax")])


def average_pooled():
    layers = [L.Conv2D(64, 3, padding="same"), L.AveragePooling2D(3, 1, "same"), L.AveragePooling2D(2)]
    return _chain((64, 64, 3), [*layers, L.GlobalAveragePooling2D(), L.Dense(10, activation="softmax")])


def several_steps():
    layers = [L.Dense(512, activation="relu"), L.Dense(512, activation="relu"), L.Dense(10, activation="softmax")]
    return _chain((4096,), layers, steps_per_execution=8)


def recommender(optimizer="adam"):
    user, item = (keras.Input((1,), dtype="int32") for _ in range(2))
    vectors = [L.Flatten()(L.Embedding(rows, 64)(ids)) for rows, ids in ((500_000, user), (200_000, item))]
    score = L.Dense(1)(L.Dense(128, activation="relu")(L.Concatenate()(vectors)))
    model = keras.Model([user, item], score)
    model.compile(optimizer, "mse")
    return model


def recommender_adagrad():
    return recommender("adagrad")
