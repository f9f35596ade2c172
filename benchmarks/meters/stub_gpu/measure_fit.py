"""Measure TensorFlow's peak of bytes on the stub GPU in a steady step of Keras's fit or predict.

Usage: run.py -- python measure_fit.py FILE.py:FUNCTION training|inference BATCH [--rows N] [--allocator live|bfc]

With `--allocator live` each tensor is its own block on the card, and `bytes` is the peak of live tensor bytes.
With `--allocator bfc`, TensorFlow's default, `bytes` is get_memory_info's peak and `ran` is the real verdict.
The batches come from a tf.data.Dataset on the host, or with --rows from NumPy arrays of that many rows.
With several cards, the model is under a MirroredStrategy. `building` is the peak while the model was made.
"""

import argparse
import contextlib
import functools
import gc
import json
import os
import runpy
import statistics
import traceback
from typing import Any

from bisection import largest
from card import Card

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("target", metavar="FILE.py:FUNCTION")
parser.add_argument("mode", choices=["training", "inference"])
parser.add_argument("batch", type=int)
parser.add_argument("--bisect", action="store_true", help="find the largest batch that runs, starting from BATCH")
parser.add_argument("--rows", type=int, help="pass NumPy arrays of this many rows")
parser.add_argument("--allocator", choices=["live", "bfc"], default="live")
parser.add_argument("--as-compiled", action="store_true", help="leave XLA to the model; by default it is off")
parser.add_argument("--requests", action="store_true", help="also list the last step's requests and releases")
options = parser.parse_args()

card = Card()
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tuning would compare what the kernels wrote, and the stub has no CUDA graphs.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer= {os.getenv('XLA_FLAGS', '')}"
if options.allocator == "live":
    os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"

import keras  # noqa: E402  (TensorFlow reads its settings as it loads)
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

STEPS, WARM_STEPS = (3 if options.bisect else 5), 2
NO_ROOM_FOR_COPY = "Dst tensor is not initialized"


class Enough(Exception):
    pass


class Peaks(keras.callbacks.Callback):
    """Each step's peak."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[int] = []
        self.reads = self.building = 0

    def on_train_batch_begin(self, *_: Any, **__: Any) -> None:
        if options.allocator == "bfc":
            tf.config.experimental.reset_memory_stats("GPU:0")
        card.reset()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        bfc = options.allocator == "bfc"
        self.steps.append(tf.config.experimental.get_memory_info("GPU:0")["peak"] if bfc else card.peak)
        self.reads = card.reads
        if len(self.steps) == STEPS:
            raise Enough


def arrays(model: keras.Model, rows: int) -> tuple[Any, ...]:
    """Inputs, and for training labels. Zeros take no RAM until they are copied."""
    groups = [[np.zeros((rows, *x.shape[1:]), x.dtype) for x in model.inputs]]
    if options.mode == "training":
        losses = model.loss if isinstance(model.loss, list) else [model.loss]
        groups.append([labels(rows, y.shape, loss) for y, loss in zip(model.outputs, losses, strict=True)])
    return tuple(group[0] if len(group) == 1 else tuple(group) for group in groups)


def labels(rows: int, shape: tuple[int, ...], loss: Any) -> np.ndarray:
    if getattr(loss, "name", loss).startswith("sparse"):
        return np.zeros((rows, *shape[1:-1]), "int32")
    return np.zeros((rows, *shape[1:]), "float32")


@functools.cache
def build() -> tuple[keras.Model, int]:
    """With the peak while it was made."""
    path, function = options.target.rsplit(":", 1)
    strategy = tf.distribute.MirroredStrategy() if card.count > 1 else tf.distribute.get_strategy()
    with strategy.scope() if card.count > 1 else contextlib.nullcontext():
        model = runpy.run_path(path)[function]()
    if not options.as_compiled:
        model.jit_compile = False
    return model, card.peak


def run(peaks: Peaks) -> None:
    model, peaks.building = build()
    model.train_function = model.predict_function = None  # or a second batch would be traced with an open size
    if options.rows:
        data, settings = arrays(model, options.rows), {"batch_size": options.batch, "verbose": 0}
    else:
        with tf.device("CPU:0"):
            # Endless, or several cards would count the batches that are left, which the stub cannot.
            batches = tf.data.Dataset.from_tensors(arrays(model, options.batch))
            data, settings = [batches.repeat() if options.mode == "training" else batches], {"verbose": 0}
    if options.mode == "training":
        model.fit(*data, epochs=STEPS, shuffle=bool(options.rows), callbacks=[peaks], **settings)
    while True:  # predict keeps its outputs on the card until it ends, so a step is a whole call
        peaks.on_train_batch_begin()
        model.predict(*data, **settings)
        peaks.on_train_batch_end()


def measure() -> dict[str, Any]:
    peaks = Peaks()
    try:
        run(peaks)
    except Enough:
        steady = peaks.steps[WARM_STEPS:]
        size = {"bytes": statistics.median(steady), "range": [min(steady), max(steady)]}
        listed = {"requests": card.requests} if options.requests else {}
        return {"ran": True, **size, "building": peaks.building, "reads": peaks.reads, **listed}
    except tf.errors.OpError as error:
        if not isinstance(error, tf.errors.ResourceExhaustedError) and NO_ROOM_FOR_COPY not in error.message:
            raise
        traceback.print_exc()
        traceback.clear_frames(error.__traceback__)
    return {"ran": False, "steps": len(peaks.steps)}


def runs(batch: int) -> bool:
    """One model serves every try, so the weights lie in the pool as they would in a new process."""
    options.batch = batch
    gc.collect()
    return measure()["ran"]


if __name__ == "__main__":
    card.teach_logical_and()
    tf.Assert = lambda *_, **__: None  # Keras checks an RNN's mask, which the stub never computes
    print(json.dumps(largest(runs, options.batch) if options.bisect else measure()))
