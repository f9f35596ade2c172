"""The arrays that skipped calls give a program, and what each of them is."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial, partialmethod
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from floodmark.analyzer.graph.ops import Tensor
from floodmark.frontends.backends.jax.absent import Absent, is_tracing
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.programs import stand_ins
from floodmark.frontends.tracing.absence import LARGE_ELEMENTS


class Result(Absent):
    """Arithmetic on it gives another. The rest of JAX reads it as zeros, if those are few enough."""

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return stand_ins.array(self.shape, dtype or self.dtype)

    def __jax_array__(self) -> Any:
        is_affordable = self.nbytes <= stand_ins.LARGEST_REAL_ARRAY or is_tracing()
        return jnp.zeros(self.shape, self.dtype) if is_affordable else self._refuse()

    def _apply(self, function: Callable[..., Any], /, *others: object, **options: object) -> Any:
        return dry(function, self, *others, **options)


def _method(name: str, x: object, /, *arguments: object, **options: object) -> Any:
    return getattr(x, name)(*arguments, **options)


def _swapped(function: Callable[[Any, Any], Any], x: object, y: object) -> Any:
    return function(y, x)


for _name in "add sub mul matmul truediv pow lt gt le ge".split():
    setattr(Result, f"__{_name}__", partialmethod(Result._apply, getattr(operator, _name)))  # noqa: SLF001
    setattr(Result, f"__r{_name}__", partialmethod(Result._apply, partial(_swapped, getattr(operator, _name))))  # noqa: SLF001
for _name in "__getitem__ __neg__ astype reshape transpose squeeze flatten ravel sum mean max min argmax".split():
    setattr(Result, _name, partialmethod(Result._apply, partial(_method, _name)))  # noqa: SLF001


def is_array(x: object) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not is_instance(x, "keras:KerasTensor")


def values(arguments: object) -> Any:
    """With each variable's value in its place."""
    return jax.tree.map(lambda x: x.value if is_instance(x, "keras:Variable") else x, arguments)


def abstract(x: Any) -> Any:
    """It keeps how an array is split, and not the array."""
    if not (is_array(x) and x.shape):
        return x
    sharding = getattr(x, "sharding", None)
    split = sharding if isinstance(sharding, jax.sharding.NamedSharding) else None
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True), sharding=split)


def result(like: Any, sharding: Any = None) -> Any:
    if prod(like.shape) >= LARGE_ELEMENTS:
        return Result(like.shape, like.dtype, sharding=sharding)
    return jnp.zeros(like.shape, like.dtype, device=sharding)


def on_arrays(function: Callable[..., Any], arguments: object) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The call as a function of its arrays alone. `arguments` is the positional ones and the named ones."""
    leaves, structure = jax.tree.flatten(values(arguments))
    fixed = [(is_array(x), None if is_array(x) else x) for x in leaves]

    def call(*arrays: object) -> Any:
        given = iter(arrays)
        positional, named = structure.unflatten(next(given) if is_traced else x for is_traced, x in fixed)
        return function(*positional, **named)

    return call, tuple(filter(is_array, leaves))


def dry(function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
    call, arrays = on_arrays(function, (arguments, keywords))
    if is_tracing():
        return call(*map(jnp.asarray, arrays))
    return jax.tree.map(result, jax.eval_shape(call, *map(abstract, arrays)))


class Results:
    """Those that the program still holds."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Tensor]] = {}

    def add(self, array: object, tensor: Tensor) -> None:
        key = id(array)
        self._known[key] = weakref.ref(array, lambda _: self._known.pop(key, None)), tensor

    def label(self, array: object) -> Tensor | None:
        return self._known[id(array)][1] if id(array) in self._known else None

    def forget(self, array: object) -> None:
        self._known.pop(id(array), None)

    def beside(self, arrays: list[Any]) -> list[Tensor]:
        own = set(map(id, arrays))
        return [replace(x, role="earlier") for key, (_, x) in list(self._known.items()) if key not in own]
