"""Programs for the tests. Each takes seconds to start, so one test checks several things."""

from textwrap import dedent

START = """\
import os, sys, keras, numpy as np, tensorflow as tf
from keras import layers as L
def mlp(width=8, inputs=4, outputs=2):
    model = keras.Sequential([keras.Input((inputs,)), L.Dense(width, activation="relu"), L.Dense(outputs)])
    model.compile("sgd", "mse", metrics=["mae"])
    return model
x, y = np.zeros((100, 4), "float32"), np.zeros((100, 2), "float32")
"""


def write(folder, code, name="train.py"):
    (folder / name).write_text(START + dedent(code).removeprefix("\n"))
    return str(folder / name)


def stages(report):
    """Lines count from the first after START."""
    return [(stage["kind"], stage["line"] - START.count("\n"), stage["batch"]) for stage in report["stages"]]
