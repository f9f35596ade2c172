"""Decides whether an operator really runs. Small ones do, since counters, masks and shapes steer the code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from floodmark.frontends.backends.torch import faking, internals
from floodmark.frontends.backends.torch.card import values
from floodmark.frontends.backends.torch.card.layouts import CORRECTIONS
from floodmark.frontends.backends.torch.faking import CARD, HOST
from floodmark.frontends.tracing.absence import LARGE_ELEMENTS, before_leaving_out
from floodmark.frontends.tracing.streams import SKIMMING

# In elements: of floats in a model, of a card's floats elsewhere, of its masks and indices, and of the host's data.
_SMALL, _LARGEST_FLOATS, _LARGEST_MASK, _LARGEST_MADE = 4096, 2**20, 2**22, 2**28
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_DECISIVE = {f"{kind}_{name}": name == "or" for kind in ("bitwise", "logical") for name in ("or", "and")}
TAKE_ONLY_A_SHAPE = "_like", "new_zeros", "new_ones", "new_empty", "new_empty_strided", "new_full"


@dataclass
class Call:
    operator: Any
    name: str
    arguments: Any
    keywords: dict[str, Any]
    operands: list[Any]
    written: list[Any]  # the operands that it changes in place
    device: Any  # of its results
    reads_result: bool

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(internals.argument_names(self.operator), self.arguments, strict=False)) | self.keywords

    @property
    def uses_card(self) -> bool:
        return self.device == CARD or any(map(faking.is_on_card, self.operands))


@dataclass
class Manner:
    is_dry: bool  # nothing large is made for real
    is_recorded: bool
    truth: bool  # what a test of unknown values gives
    bounded: dict[str, None]  # it gains the operators whose size only a real run knows


def run(call: Call, manner: Manner) -> Any:
    return (_with_card if call.uses_card else _on_host)(call, manner)


def settled(call: Call, result: Any, is_result: Callable[[Any], bool]) -> Any:
    """The result of a flag that is known, beside one that is not, where the first decides. So a generation ends."""
    decisive = _DECISIVE.get(call.name)
    if decisive is None or result.is_floating_point() or result.numel() > _SMALL:
        return None
    with internals.unwatched():
        known = (values.real(x) for x in call.operands if not is_result(x) and (x.dtype == torch.bool or not decisive))
        if not any(bool((x == decisive).all()) for x in known):
            return None
        flags = torch.full(result.shape, decisive, dtype=result.dtype, device=HOST)
    return values.give(result, flags) if call.device == CARD else None if call.written else flags


def _faked(call: Call, manner: Manner) -> Any:
    return faking.run(call.operator, call.arguments, call.keywords, call.device, manner.truth, manner.bounded)


def _draws(call: Call, manner: Manner) -> bool:
    return manner.is_recorded and torch.Tag.nondeterministic_seeded in call.operator.tags


def tensors_in(values: Iterable[object]) -> list[Any]:
    """Of an operator's arguments or results. A general walk of the nest would take longer than a small op."""
    found = []
    for x in values:
        if isinstance(x, torch.Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += tensors_in(x)
    return found


def _on_host(call: Call, manner: Manner) -> Any:
    operator, xs = call.operator, call.operands
    is_real = not any(map(faking.is_fake, xs))
    is_scalar = bool(xs) and torch.Tag.pointwise in operator.tags and all(x.numel() == 1 for x in xs)
    if is_real and (
        is_scalar
        or call.name == "set_"
        or _READ_VALUES & {*operator.tags}
        or not (manner.is_dry or _makes_too_much(call))
    ):
        return operator(*call.arguments, **call.keywords)
    results = _faked(call, manner)
    if is_real and not _draws(call, manner) and all(x.numel() <= _SMALL for x in (*xs, *tensors_in([results]))):
        return operator(*call.arguments, **call.keywords)
    before_leaving_out.get()()
    return results


def _makes_too_much(call: Call) -> bool:
    """From nothing, as torch.zeros does. A search for a size may ask for any, and a skimmed batch is dropped."""
    given = () if call.operands else call.arguments[:3]
    shapes = (x for x in given if isinstance(x, list | tuple) and all(type(n) is int for n in x))
    return any(prod(shape) > (LARGE_ELEMENTS if SKIMMING.is_on else _LARGEST_MADE) for shape in shapes)


def _with_card(call: Call, manner: Manner) -> Any:
    read = [] if call.name.endswith(TAKE_ONLY_A_SHAPE) else call.operands
    is_known = not (read and call.reads_result) and all(x.layout == torch.strided for x in read)
    if is_known and _READ_VALUES & {*call.operator.tags} and not call.written:
        return internals.map_only(torch.Tensor, lambda y: values.give(faking.fake_like(y, CARD), y), _really(call))
    if is_known and call.name in ("fill_", "copy_") and values.are_known(call.written[0]):
        _really(call)  # a program may fill a tensor one element at a time
        return call.written[0]
    results, most = _faked(call, manner), _SMALL if manner.is_dry else _LARGEST_FLOATS
    if call.device == CARD and not call.written and (correct := CORRECTIONS.get(call.name)):
        results = correct(results, **call.named)
    made = [] if call.written else tensors_in([results])
    is_small = all(x.numel() <= (most if x.is_floating_point() else _LARGEST_MASK) for x in (*read, *made))
    if is_known and is_small and not _draws(call, manner):
        try:
            real = _really(call)
            if call.device == HOST:
                return real
            for y, value in zip(made, tensors_in([real]), strict=False):
                values.give(y, value)
            return results
        except (RuntimeError, IndexError):  # the CPU has no such kernel, or the values were never set
            pass
    for y in (*call.written, *made):
        values.forget(y)
    before_leaving_out.get()()
    return results


def _really(call: Call) -> Any:
    def on_host(x: Any) -> Any:
        return values.real(x) if values.are_known(x) else torch.empty((), dtype=x.dtype, device=HOST).expand(x.shape)

    arguments, keywords = internals.map_only(torch.Tensor, on_host, (call.arguments, call.keywords))
    return call.operator(*arguments, **keywords | ({"device": HOST} if "device" in keywords else {}))
