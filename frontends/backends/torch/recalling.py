"""Remembers the shapes that each call of an operator gave. A model's like layers, and its later steps, repeat them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from floodmark.frontends.backends.torch import internals

_MOST = 50_000  # calls
_PLAIN = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format))


class _Result(NamedTuple):
    form: tuple[Any, ...]  # the type, the shape, the strides and the offset
    device: Any
    operand: int | None  # whose storage it shares
    is_operand: bool


class _Unlike(Exception):
    """A call that has more to it than shapes."""


_KNOWN: dict[Hashable, object] = {}


def recalled(operator: Any, arguments: Any, keywords: Any, device: Any, work_out: Callable[[], Any]) -> Any:
    """`work_out` runs the call on fake tensors, if there has been none like it."""
    operands: list[Any] = []
    try:
        key = operator, device, torch.get_default_dtype(), _key((*arguments, *keywords.items()), operands)
    except _Unlike:
        return work_out()
    if key in _KNOWN:
        return _made(_KNOWN[key], operands)
    before = [_form(x) for x in operands]
    results = work_out()
    if len(_KNOWN) > _MOST:
        _KNOWN.clear()
    try:
        if before == [_form(x) for x in operands]:
            _KNOWN[key] = _outline(results, operands, set())
    except _Unlike:
        pass
    return results


def _form(x: Any) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride(), x.storage_offset()


def _key(values: Any, operands: list[Any]) -> Hashable:
    key: list[Any] = []
    for x in values:
        if (kind := type(x)) in _PLAIN:
            key.append((kind, x))
        elif isinstance(x, internals.FakeTensor) and _is_plain(x):
            operands.append(x)
            key.append((x.fake_device, _form(x)))
        elif isinstance(x, list | tuple):
            key.append(_key(x, operands))
        else:
            raise _Unlike
    return tuple(key)


def _is_plain(x: Any) -> bool:
    return bool(x.layout == torch.strided and not x.dtype.is_complex and hasattr(x, "fake_mode") and not x.is_nested)


def _outline(results: Any, operands: list[Any], made: set[int]) -> object:
    if results is None:
        return None
    if type(results) in (list, tuple):
        return type(results)(_outline(x, operands, made) for x in results)
    if not (isinstance(results, internals.FakeTensor) and _is_plain(results)):
        raise _Unlike
    storage = results.untyped_storage()
    shared = [at for at, x in enumerate(operands) if x.untyped_storage() is storage]
    result = _Result(_form(results), results.fake_device, next(iter(shared), None), False)
    if len(shared) > 1 or (not shared and (id(storage) in made or storage.nbytes() != _size(result))):
        raise _Unlike
    made.add(id(storage))
    return result._replace(is_operand=bool(shared) and results is operands[shared[0]])


def _size(result: _Result) -> int:
    return int(internals.new_fake(result.form, result.device, None).untyped_storage().nbytes())


def _made(outline: Any, operands: list[Any]) -> Any:
    if type(outline) is not _Result:
        return outline and type(outline)(_made(x, operands) for x in outline)
    if outline.is_operand:
        return operands[outline.operand]  # type: ignore[index]
    if outline.operand is None:
        return internals.new_fake(outline.form, outline.device, None)
    base = operands[outline.operand]
    view = partial(internals.new_fake, outline.form, outline.device, base.untyped_storage())
    if base.is_inference() == torch.is_inference_mode_enabled():
        return view()
    with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
        return view()
