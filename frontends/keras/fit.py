"""Stops a training script at its first `fit`, and reads the batch and the arrays from that call."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from keras.src.trainers.data_adapters import array_data_adapter, get_data_adapter

from floodmark.analyzer.graph import Tensor
from floodmark.analyzer.units import BITS
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.steps import DEFAULT_BATCH

# The last is where a hand-written training loop first shows.
_TRAINING_METHODS = ((keras.Model, "fit"), (keras.Model, "train_on_batch"), (keras.Optimizer, "apply"))
# Whatever a script saved would be untrained, and without its large weights.
_SAVING = (
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (legacy_h5_format, "save_model_to_hdf5"),
    (keras.Model, "export"),
)


@dataclass
class FitCall:
    model: Any
    method: str
    arguments: dict[str, Any]


class _Stop(BaseException):
    """Not an Exception, so that a script's own handlers let it pass."""


@contextmanager
def stopped_at_fit() -> Iterator[list[FitCall]]:
    """The block ends at the first call, which is then in the list if it is a model's. Nothing is saved in it."""
    calls: list[FitCall] = []
    thread = threading.get_ident()

    def replacement(original: Any) -> Any:
        def stop(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return original(model, *arguments, **keywords)
            if isinstance(model, keras.Model):
                bound = inspect.signature(original).bind(model, *arguments, **keywords)
                calls.append(FitCall(model, original.__name__, bound.arguments))
            raise _Stop

        return stop

    def skipped(original: Any) -> Any:
        return lambda *arguments, **keywords: (
            None if threading.get_ident() == thread else original(*arguments, **keywords)
        )

    savers = [(owner, name, getattr(owner, name)) for owner, name in _SAVING]
    for owner, name, saver in savers:
        setattr(owner, name, skipped(saver))
    for cls, name in _TRAINING_METHODS:
        setattr(cls, name, replacement(getattr(cls, name)))
    try:
        with suppress(_Stop):
            yield calls
    finally:
        for cls, name in _TRAINING_METHODS:
            delattr(cls, name)  # they are inherited
        for owner, name, saver in savers:
            setattr(owner, name, saver)


def read_fit(call: FitCall) -> Built:
    data: list[Any] = [call.arguments.get(name) for name in ("x", "y", "sample_weight")]
    adapt = partial(get_data_adapter, class_weight=call.arguments.get("class_weight"))
    built = Built(call.model, assumptions=[f"The code was stopped at its first {call.method}, which gave the data."])
    if array_data_adapter.can_convert_arrays(data[:2]):
        samples = int(tree.flatten(data[0])[0].shape[0])
        built.batch = (
            min(call.arguments.get("batch_size") or DEFAULT_BATCH, samples) if call.method == "fit" else samples
        )
        # Keras casts and reshapes the arrays. One sample shows how, and saves copying them all.
        first = tree.map_structure(lambda array: None if array is None else array[:1], data)
        batch = next(iter(adapt(*first).get_tf_dataset()))
        if call.method == "fit":
            built.dataset = _arrays([*data, call.arguments.get("validation_data")])
    else:
        batch = next(iter(adapt(*data).get_tf_dataset()))
        built.batch = int(tree.flatten(batch)[0].shape[0])
        built.assumptions.append(
            "Every batch is taken to be as large as the first. What the input pipeline holds in RAM is not counted "
            "(see --dataset)."
        )
    inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
    built.data = _named(call.model, inputs), *tree.map_structure(_spec, [part for part in rest if part is not None])
    return built


def _spec(tensor: Any, name: str | None = None) -> Any:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype, name)


def _named(model: Any, inputs: Any) -> Any:
    """As the model's own inputs are, so that --input-shape NAME=... finds them."""
    flat = tree.flatten(inputs)
    names = sorted(inputs) if isinstance(inputs, dict) else [x.name for x in getattr(model, "inputs", None) or ()]
    fitting = names if len(names) == len(flat) else [None] * len(flat)
    return tree.pack_sequence_as(inputs, [_spec(x, name) for x, name in zip(flat, fitting, strict=True)])


def _arrays(data: list[Any]) -> tuple[Tensor, ...]:
    """Each once: an autoencoder's labels are its inputs."""
    found = {}
    for role, part in zip(("x", "y", "sample_weight", "validation_data"), data, strict=True):
        for array in tree.flatten(part):
            if hasattr(array, "__array__") and id(array) not in found:
                dtype = array.dtype.name if hasattr(array, "dtype") else np.asarray(array[:1]).dtype.name
                found[id(array)] = Tensor(role, tuple(array.shape), dtype if dtype in BITS else "string", "dataset")
    return tuple(found.values())
