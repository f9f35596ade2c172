"""Stands in for the calls of cuDNN that JAX can trace only on a card. Each is one op, as it is there."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import rnn

from floodmark.analyzer.hardware.devices import Card
from floodmark.frontends.backends.jax import internals
from floodmark.frontends.tracing.patching import Original, wrapped_here

_AMPERE, _HOPPER = (8, 0), (9, 0)


@contextlib.contextmanager
def as_on(card: Card | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if card:
            undo.enter_context(wrapped_here((rnn, "lstm"), _lstm))
            undo.enter_context(wrapped_here(internals.CUDNN_ATTENTION, partial(_attention, card)))
        yield


def has_flash_attention(card: Card, query: Any, key: Any, value: Any) -> bool:
    """check_is_flash_attention in jax/_src/cudnn/fused_attention_stablehlo.py."""
    is_half = query.dtype == key.dtype == value.dtype and query.dtype in (jnp.float16, jnp.bfloat16)
    if not is_half:
        return False
    widest = 256 if card.compute_capability >= _HOPPER else 128
    return bool(card.compute_capability >= _AMPERE and query.shape[-1] in range(8, widest + 1, 8))


def _kernel(name: str, inputs: tuple[Any, ...], results: tuple[Any, ...], kept: object, refusal: str = "") -> Any:
    """Its gradient is another kernel, which reads the inputs, the results and one more array that is `kept`."""

    def call(name: str, like: tuple[Any, ...], *operands: object) -> tuple[Any, ...]:
        return tuple(jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like])(*operands))

    def forward(*xs: object) -> Any:
        *ys, last = call(name, (*results, kept), *xs)
        return tuple(ys), (*xs, ys[0], last)

    def backward(saved: Any, gradients: Any) -> Any:
        if refusal:
            raise NotImplementedError(refusal)
        return call(f"{name}_gradient", inputs, *saved, *gradients)

    run = jax.custom_vjp(lambda *xs: forward(*xs)[0])
    run.defvjp(forward, backward)
    return run(*inputs)


def _lstm(
    original: Original, x: Any, h: Any, c: Any, weights: Any, lengths: Any, *sizes: object, **named: object
) -> object:
    directions = 2 if (sizes[4] if len(sizes) > 4 else named["bidirectional"]) else 1
    y = jax.ShapeDtypeStruct((*x.shape[:2], directions * h.shape[-1]), x.dtype)
    return _kernel("cudnn_lstm", (x, h, c, weights), (y, h, c), jax.ShapeDtypeStruct((0,), "float32"))


def _attention(
    card: Card, _: Original, query: Any, key: Any, value: Any, bias: Any, mask: Any, *others: object, **options: object
) -> object:
    """It raises where the real one does."""
    if not has_flash_attention(card, query, key, value):
        raise NotImplementedError(
            "cuDNN's attention needs a card of Ampere's generation or later, float16 or bfloat16, and heads of a "
            'multiple of 8, up to 128 or from Hopper on 256. Use implementation="xla"'
        )
    if mask is not None:  # it is passed as a bias
        bias = jnp.where(mask, 0 if bias is None else bias, -jnp.inf).astype(query.dtype)
    is_odd = bias is not None and (query.shape[1] % 2 or key.shape[1] % 2)
    refusal = "cuDNN's attention has no gradient with a mask or a bias at an odd length. Pad it" * bool(is_odd)
    sums = jax.ShapeDtypeStruct(query.shape[:-1], "float32")
    (y,) = _kernel("cudnn_attention", (query, key, value, *([] if bias is None else [bias])), (query,), sums, refusal)
    return (y, jnp.zeros(sums.shape, sums.dtype).mT) if options.get("return_residual") else y
