"""Settles a size that depends on values by the dimension that the model declares for its output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.onnx_ir.net import UNKNOWN, Model
from floodmark.frontends.onnx.sizes import Sizes, dim_words

_TRIED = 16, 48


def by_declared_output(
    model: Model,
    sizes: Sizes,
    inner: str | None,
    error: UnboundDimensionError,
    probe: Callable[[Sizes], Mapping[str, Shape]],
) -> Sizes:
    """`error` is for want of the inner value. An output's length that grows evenly with that gives it."""
    if inner is None:
        raise error
    try:
        short, long = (probe(replace(sizes, values=sizes.values | {inner: size})) for size in _TRIED)
    except FloodmarkError:
        raise error from None
    rates = {}
    for output, shape in short.items():
        declared = model.declared.get(output, UNKNOWN).shape or ()
        for name, low, high in zip(declared, shape, long[output], strict=False):
            if isinstance(name, str) and name != inner and name not in sizes.dims and high > low:
                rates[name] = low, high - low
    for name, (low, growth) in rates.items():
        if name in sizes.values:
            value = _TRIED[0] - (low - sizes.values[name]) * (_TRIED[1] - _TRIED[0]) // growth  # rounded up
            return replace(sizes, values=sizes.values | {inner: max(value, 1)})
    if not rates:
        raise error
    name = next(iter(rates))
    raise UnboundDimensionError(
        f"The length of the model's output depends on values that only a run would show. Give it: {dim_words([name])}.",
        [*rates, *error.names],
    )
