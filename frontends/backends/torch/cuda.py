"""Makes code that is traced for the CPU take the kernels that PyTorch would take on a card."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as functional

from floodmark.analyzer.hardware.devices import Card
from floodmark.frontends.backends.torch import faking, internals
from floodmark.frontends.backends.torch.recorder import current
from floodmark.frontends.tracing.patching import Original, wrapped_here


@contextlib.contextmanager
def as_on(card: Card | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if card:
            undo.enter_context(wrapped_here((functional, "dropout"), _dropout))
            undo.enter_context(wrapped_here((functional, "scaled_dot_product_attention"), _attention))
            for cell, hook in internals.RECURRENT.items():
                undo.enter_context(wrapped_here(hook, partial(_recurrent, cell)))
        yield


def _dropout(original: Original, input: object, p: float = 0.5, training: bool = True, inplace: bool = False) -> object:
    """The fused kernel keeps a mask of bools, where the CPU's keeps floats."""
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else original(input, p, training, inplace)


def _attention(original: Original, /, *arguments: object, **options: object) -> object:
    """The card's fused kernels also drop out; the CPU's would fall back to whole scores for that."""
    positional = [0.0 if at == 4 else x for at, x in enumerate(arguments)]
    return original(*positional, **{name: x for name, x in options.items() if name != "dropout_p"})


def _recurrent(cell: str, original: Original, x: Any, states: Any, weights: Any, *options: Any) -> Any:
    if isinstance(weights, torch.Tensor) or (x.is_meta and not faking.is_fake(x)):  # the former for packed sequences
        return original(x, states, weights, *options)
    _, layers, _, _, is_bidirectional, is_batch_first = options
    states = list(states) if cell == "lstm" else [states]
    attrs = {"cell": cell, "layers": layers, "directions": 1 + is_bidirectional, "states": len(states)}
    attrs["time_axis"] = int(is_batch_first)
    return _Cudnn.apply(
        attrs, x.transpose(0, 1).contiguous().transpose(0, 1) if is_batch_first else x, *states, *weights
    )


class _Cudnn(torch.autograd.Function):  # type: ignore[misc]
    """The last result of the op is the reserve space, which the runtime sizes."""

    @staticmethod
    def forward(context: Any, attrs: dict[str, Any], x: Any, *others: Any) -> Any:
        states = others[: attrs["states"]]
        y = faking.fake((*x.shape[:2], attrs["directions"] * states[0].shape[-1]), x.dtype)
        results, reserve = (y, *map(faking.fake_like, states)), faking.fake((1,), "uint8")
        context.attrs = attrs
        context.save_for_backward(x, *others, y, reserve)
        _note("_cudnn_rnn", (x, *others), (*results, reserve), attrs | {"train": any(context.needs_input_grad)})
        return results

    @staticmethod
    def backward(context: Any, *gradients: object) -> Any:
        saved = context.saved_tensors
        results = [faking.fake_like(x) for x in saved[:-2]]
        _note("_cudnn_rnn_backward", (*saved, *gradients), results, context.attrs | {"weights": len(results)})
        return None, *results


def _note(kind: str, xs: Any, ys: Any, attrs: dict[str, Any]) -> None:
    if watch := current():
        watch.note(kind, xs, ys, **attrs)
