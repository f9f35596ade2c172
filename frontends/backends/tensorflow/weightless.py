"""Builds models whose large variables have a shape and no storage."""

import contextlib
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import tensorflow as tf

from floodmark.frontends.backends.tensorflow import internals as tf_internals
from floodmark.frontends.tracing.absence import AbsentWeight, Allowance


class _Absent(tf_internals.UninitializedVariable):  # type: ignore[misc]
    """Reading it for real would give an empty tensor, and no error."""

    def value(self) -> Any:
        return _unless_eager(super().value)

    def read_value(self) -> Any:
        return _unless_eager(super().read_value)


def _unless_eager(read: Callable[[], Any]) -> Any:
    if tf.executing_eagerly():
        raise AbsentWeight("a layer reads a large weight while it is traced")
    return read()


def shape_and_type(options: dict[str, Any]) -> dict[str, Any] | None:
    """From the arguments of a variable that is about to be made, if they tell."""
    initial, shape, dtype = options.get("initial_value"), options.get("shape"), options.get("dtype")
    if shape is None:
        shape = tf_internals.shape_to_initialize(initial) if callable(initial) else getattr(initial, "shape", None)
    dtype = dtype or getattr(initial, "dtype", None)
    if shape is None or dtype is None or not tf.TensorShape(shape).is_fully_defined():
        return None
    return {"shape": tf.TensorShape(shape), "dtype": tf.as_dtype(dtype)}


@contextlib.contextmanager
def weightless(allowance: int = 0) -> Iterator[list[Any]]:
    """Yields the variables left without storage. Large ones are real until they have used up the allowance."""
    absent: list[Any] = []
    real = Allowance(allowance)

    def create(make_real: Callable[..., Any], **options: Any) -> Any:
        known = shape_and_type(options)
        if tf.is_symbolic_tensor(initial := options["initial_value"]):  # made while tracing: only its type counts
            options["initial_value"] = lambda: tf.zeros(initial.shape, initial.dtype)
        with tf.init_scope():
            if known is None or not real.leaves_out(count := prod(known["shape"]), count * known["dtype"].size):
                return make_real(**options)
            absent.append(_Absent(**options | known))
            return absent[-1]

    with tf.device("/CPU:0"), tf.variable_creator_scope(create):
        yield absent
