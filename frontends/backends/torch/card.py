"""Lets a program use a card that is not there, and read results that have no values."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from floodmark.analyzer.hardware.devices import Card
from floodmark.frontends.backends.torch import faking
from floodmark.frontends.programs import stand_ins
from floodmark.frontends.tracing.patching import Original, skip, wrap
from floodmark.frontends.tracing.specs import dtype_name
from floodmark.frontends.tracing.user_code import is_users

_DOES_NOTHING = "empty_cache synchronize set_device reset_peak_memory_stats set_per_process_memory_fraction"
_IS_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


class Moves(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """All stays on the CPU. `sent` has the data that would be on the card."""

    def __init__(self, card: Card | None) -> None:
        super().__init__()
        self._card = card
        self.sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if name in _READERS and faking.is_fake(arguments[0]):
            return _READERS[name](stand_ins.array(tuple(arguments[0].shape), _numpy_type(arguments[0])), *arguments[1:])
        if name == "pin_memory":
            return arguments[0]
        if not self._card or function is torch.device:
            return function(*arguments, **keywords)
        named = [keywords.get("device"), *(arguments[1:2] if name == "to" else ())]
        if name == "cuda" or any(map(_is_card, named)):
            if name == "cuda":
                return self._send(arguments[0])
            arguments = [arguments[0], "cpu", *arguments[2:]] if _is_card(named[-1]) and named[1:] else arguments
            return self._send(function(*arguments, **keywords | ({"device": "cpu"} if "device" in keywords else {})))
        if name == "cpu" and faking.is_fake(arguments[0]) and not arguments[0].requires_grad:
            return faking.fake_like(arguments[0])  # a copy that the recorder does not count
        return function(*arguments, **keywords)

    def _send(self, x: object) -> Any:
        if isinstance(x, torch.Tensor) and not x.requires_grad and id(x) not in self.sent:
            x = x.detach()  # another object, whose life is that of the copy on the card
            self.sent[id(x)] = x
        return x


def _is_card(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _numpy_type(x: Any) -> str:
    return dtype_name(x.dtype).replace("bfloat16", "float32")


_READERS: dict[str, Callable[..., Any]] = {
    "numpy": lambda zeros: zeros,
    "__array__": lambda zeros, dtype=None: zeros.astype(dtype) if dtype else zeros,
    "tolist": lambda zeros: zeros.tolist(),
    "__format__": lambda zeros, spec: format(zeros[()], spec),
}


def show(card: Card, count: int) -> None:
    """Programs check for their card before they start. The libraries still see none."""

    def for_users(answer: object, original: Original, *arguments: object) -> object:
        return answer if is_users(sys._getframe(2).f_code.co_filename) else original(*arguments)

    answers = {"is_available": True, "device_count": count, "get_device_capability": card.compute_capability}
    answers |= {"get_device_name": card.name, "is_bf16_supported": card.compute_capability >= (8, 0)}
    for name, answer in answers.items():
        wrap((torch.cuda, name), partial(for_users, answer))
    for names, result in ((_DOES_NOTHING, None), (_IS_ZERO, 0)):
        for name in names.split():
            skip((torch.cuda, name), result)
    wrap((torch.autocast, "__init__"), _autocast)
    wrap((torch.optim.Optimizer, "__init__"), _updates_all_at_once)


def _autocast(
    original: Original, context: object, /, device_type: str, dtype: object = None, *others: object, **options: object
) -> object:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.float16
    return original(context, device_type, dtype, *others, **options)


def _updates_all_at_once(
    original: Original, optimizer: torch.optim.Optimizer, params: object, defaults: dict[str, Any]
) -> None:
    """The default on a card, which needs a temporary for every weight."""
    is_open = defaults.get("foreach", False) is None and not defaults.get("fused")
    original(optimizer, params, defaults | ({"foreach": True} if is_open else {}))
