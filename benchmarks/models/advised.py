"""Models after the advice's recipes, for JAX and PyTorch. The recipes stand alone, so a meter needs no floodmark."""

import runpy
from pathlib import Path

import keras
from keras import layers as L


def _recipe(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "frontends" / "keras" / "recipes" / f"{name}.py"))


def deep():
    blocks = (L.Dense(256, activation="tanh", name=f"level_{number}") for number in range(16))
    model = keras.Sequential([keras.Input((256, 256)), *blocks])
    model.compile("sgd", "mse")
    return model


def deep_recomputed():
    segments = [(f"level_{last}", last < 15) for last in (2, 5, 8, 11, 14, 15)]
    model = _recipe("recompute")["recompute"](deep(), segments, _recipe("recomputed")["Recomputed"])
    model.compile("sgd", "mse")
    return model


def words():
    layers = [L.Embedding(8000, 64), L.Dense(64), L.Dense(8000, activation="softmax", name="words")]
    model = keras.Sequential([keras.Input((128,), dtype="int32"), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def words_in_chunks():
    return _recipe("chunk_head")["chunk_head"](words(), "words", 8)
