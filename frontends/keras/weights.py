"""How Keras's variables are watched and left out on JAX and PyTorch, where Keras itself makes their values."""

import contextlib
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import keras

from floodmark.analyzer.units import byte_size
from floodmark.frontends.keras import internals
from floodmark.frontends.tracing.absence import Allowance
from floodmark.frontends.tracing.patching import Original, wrapped_here


@contextlib.contextmanager
def weightless(allowance: int, leave_out: Callable[[Any], None]) -> Iterator[list[Any]]:
    """Yields the variables left without storage. Large ones are real until they have used up the allowance."""
    absent: list[Any] = []
    real = Allowance(allowance)

    def initialize(original: Original, variable: keras.Variable, initializer: object) -> None:
        shape = tuple(variable.shape)
        if real.leaves_out(prod(shape), byte_size(shape, variable.dtype)):
            leave_out(variable)
            absent.append(variable)
        else:
            original(variable, initializer)

    with wrapped_here(internals.INITIALIZE, initialize):
        yield absent


def ensure_built(model: keras.Model, data: object) -> None:
    """From the shapes of a batch alone."""
    if not model.built:
        inputs = data[0] if type(data) is tuple else data
        model(keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs))


@contextlib.contextmanager
def variables_made() -> Iterator[set[int]]:
    made: set[int] = set()

    def note(original: Original, variable: keras.Variable, /, *arguments: object, **keywords: object) -> None:
        made.add(id(variable))
        original(variable, *arguments, **keywords)

    with wrapped_here((keras.Variable, "__init__"), note):
        yield made
