"""Builds models whose large variables have a shape and no storage."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from math import prod
from typing import Any

import tensorflow as tf

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.keras import internals

# Smaller variables stay real: Normalization and others read theirs while they build.
LARGE_ELEMENTS = 65_536
# What a builder that reads its weights may hold.
RUNNABLE_BYTES = 512 * MIB
# Called before a weight is left out or a call is skipped. A program's process seals itself then.
before_pretending: ContextVar[Callable[[], None]] = ContextVar("before_pretending", default=lambda: None)


class TooLargeToRun(FloodmarkError):
    def __init__(self) -> None:
        super().__init__(
            f"The builder reads its weights, and they take over {format_bytes(RUNNABLE_BYTES)}. "
            "Return the model without reading them, or analyse the whole script."
        )


class _AbsentWeight(Exception):
    pass


class _Absent(internals.UninitializedVariable):  # type: ignore[misc]
    """Reading it for real would give an empty tensor, and no error."""

    def value(self) -> Any:
        return _unless_eager(super().value)

    def read_value(self) -> Any:
        return _unless_eager(super().read_value)


def _unless_eager(read: Callable[[], Any]) -> Any:
    if tf.executing_eagerly():
        raise _AbsentWeight("a layer reads a large weight while it is traced")
    return read()


def shape_and_type(options: dict[str, Any]) -> dict[str, Any] | None:
    """From the arguments of a variable that is about to be made, if they tell."""
    initial, shape, dtype = options.get("initial_value"), options.get("shape"), options.get("dtype")
    if shape is None:
        shape = internals.shape_to_initialize(initial) if callable(initial) else getattr(initial, "shape", None)
    dtype = dtype or getattr(initial, "dtype", None)
    if shape is None or dtype is None or not tf.TensorShape(shape).is_fully_defined():
        return None
    return {"shape": tf.TensorShape(shape), "dtype": tf.as_dtype(dtype)}


@contextlib.contextmanager
def weightless(allowance: int = 0) -> Iterator[list[Any]]:
    """Yields the variables left without storage. Large ones are real until they have used up the allowance."""
    absent: list[Any] = []

    def create(make_real: Callable[..., Any], **options: Any) -> Any:
        nonlocal allowance
        known = shape_and_type(options)
        if tf.is_symbolic_tensor(initial := options["initial_value"]):  # made while tracing: only its type counts
            options["initial_value"] = lambda: tf.zeros(initial.shape, initial.dtype)
        with tf.init_scope():
            if known is None or prod(known["shape"]) < LARGE_ELEMENTS:
                return make_real(**options)
            allowance -= prod(known["shape"]) * known["dtype"].size
            if allowance >= 0:
                return make_real(**options)
            before_pretending.get()()
            absent.append(_Absent(**options | known))
            return absent[-1]

    with tf.device("/CPU:0"), tf.variable_creator_scope(create):
        yield absent


def read_absent_weight(error: BaseException | None) -> bool:
    """Whether this error, or one behind it, may come from reading a variable that has no storage.

    Inside a compiled function such a read fails in whichever kernel gets the empty tensor.
    """
    while error is not None:
        if isinstance(error, _AbsentWeight | tf.errors.OpError):
            return True
        error = error.__cause__ or error.__context__
    return False
