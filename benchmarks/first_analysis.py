"""What a first analysis for a T4 costs, beside what Keras itself takes to trace the same train_step.

Usage: python -m benchmarks.first_analysis [MODEL ...]      Models are those of keras.applications.

Both are CPU time in this process, from a model that is built and compiled; the least of three, after a warm-up.
"""

import gc
import os
import sys
import time
from collections.abc import Callable

import floodmark

BATCH = 32


def seconds(work: Callable[[object], object], name: str) -> float:
    import keras

    model = getattr(keras.applications, name)(weights=None)
    model.compile("adam", "sparse_categorical_crossentropy")
    gc.collect()
    start = time.process_time()
    work(model)
    return time.process_time() - start


def trace(model) -> None:
    import tensorflow as tf

    data = tf.TensorSpec((BATCH, *model.input_shape[1:])), tf.TensorSpec((BATCH,), "int32")
    tf.function(model.train_step).get_concrete_function(data)


def analyze(model) -> None:
    floodmark.analyze(model, batch=BATCH, device="T4")


if __name__ == "__main__":
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")
    for work in (trace, analyze):
        seconds(work, "MobileNet")
    for name in sys.argv[1:] or ("ResNet50", "DenseNet121"):
        theirs, ours = map(
            min, zip(*([seconds(work, name) for work in (trace, analyze)] for _ in range(3)), strict=True)
        )
        print(f"{name}: {ours:.1f} s on Keras's {theirs:.1f} s, {ours / theirs:.2f} times", flush=True)
