"""Sends tensors and modules to the card, whichever way a program names it."""

import contextlib
import inspect
from functools import partial
from itertools import count
from typing import Any

import torch

from floodmark.frontends.backends.torch import faking, internals
from floodmark.frontends.backends.torch.card.shown import names_a_card, placed, shown
from floodmark.frontends.backends.torch.faking import CARD, CUDA, is_on_card
from floodmark.frontends.tracing.patching import Original, replaced, wrapped

_FROM_DATA = "tensor", "as_tensor", "asarray", "sparse_coo_tensor"  # they ask the driver before any operator runs
_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_TYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_ADDRESSES = count(2**60, 2**40)  # where no real memory lies


def install(undo: contextlib.ExitStack) -> None:
    def hook(owner: object, name: str, wrapper: Original) -> None:
        def only_here(original: Original, /, *arguments: object, **keywords: object) -> object:
            return wrapper(original, *arguments, **keywords) if shown() else original(*arguments, **keywords)

        undo.enter_context(wrapped((owner, name), only_here))

    known = internals.factories()
    factories = {name for name, x in vars(torch).items() if inspect.isbuiltin(x) and x in known}
    is_cpu_build = internals.is_cpu_build()  # which cannot tell what `device=0` means
    for name in {*_FROM_DATA, *(factories if is_cpu_build else ())}:
        original = getattr(torch, name)
        hook(torch, name, _from_data if name in _FROM_DATA else _with_device)
        internals.script_as(getattr(torch, name), original)
    methods: dict[str, Original] = {"to": _to, "cuda": _cuda, "type": _type, "new_tensor": _with_device}
    for name, wrapper in (methods | {"__deepcopy__": _copy}).items():
        hook(torch.Tensor, name, wrapper)
    for name in ("pin_memory", "record_stream"):
        hook(torch.Tensor, name, lambda _, x, *arguments, **keywords: x)
    allowed = [*getattr(*internals.LAZY_METHODS), torch.Tensor.to, torch.Tensor.cuda]
    undo.enter_context(replaced(internals.LAZY_METHODS, allowed))
    hook(internals.LAZY_METHODS[0], "materialize", _materialize)
    undo.enter_context(
        replaced(internals.MAKE_SUBCLASS, staticmethod(partial(_subclass, getattr(*internals.MAKE_SUBCLASS))))
    )
    undo.enter_context(replaced((internals.FakeTensor, "__new__"), partial(_new_fake, internals.FakeTensor.__new__)))
    hook(torch.Tensor, "data_ptr", _address)
    hook(torch.UntypedStorage, "data_ptr", _storage_address)
    hook(*internals.PARSE_TO, _parse)
    hook(*internals.APPLY, _apply)
    hook(*internals.GROUP_BY_DEVICE, _grouped)
    hook(torch.nn.DataParallel, "forward", _on_one_card)
    hook(torch, "set_default_tensor_type", _set_default_type)
    undo.enter_context(replaced((torch.Tensor, "data"), property(internals.DATA.__get__, _set_data)))
    undo.enter_context(internals.foreach_takes_fakes())


def _with_device(original: Original, /, *arguments: object, **keywords: object) -> object:
    return original(*arguments, **keywords | ({"device": placed(keywords["device"])} if "device" in keywords else {}))


def _from_data(original: Original, /, *arguments: object, **keywords: object) -> object:
    keywords.pop("pin_memory", None)
    if keywords.get("device") is None and names_a_card(default := internals.default_device()):
        keywords["device"] = default
    return _with_device(original, *arguments, **keywords)


def _to(original: Original, x: Any, /, *arguments: Any, **keywords: Any) -> object:
    now, named = shown(), keywords.get("device", arguments[0] if arguments else None)
    if named is None or not isinstance(named, str | int | torch.device):
        return original(x, *arguments, **keywords)
    stays = now and not now.is_used and is_on_card(x) and str(named) == "cpu"  # a CPU's program, sized for a card
    device = CARD if stays else placed(named)
    if "device" in keywords:
        return original(x, *arguments, **keywords | {"device": device})
    return original(x, device, *arguments[1:], **keywords)


def _parse(original: Original, /, *arguments: object, **keywords: object) -> object:
    arguments, keywords = internals.map_only(int, lambda x: CUDA if type(x) is int else x, (arguments, keywords))
    return original(*arguments, **keywords)


def _cuda(_: Original, x: Any, /, device: object = None, non_blocking: bool = False, **options: object) -> object:
    return x.to(CUDA, **options)


class _Typed(type):
    """Stands for torch.cuda.FloatTensor and its like."""

    dtype: Any
    is_cuda = True

    def __call__(cls, *arguments: object, **options: object) -> Any:
        if arguments and all(type(x) is int for x in arguments):
            return torch.empty(arguments, dtype=cls.dtype, device=CUDA)
        return getattr(torch, cls.__name__)(*arguments).to(CUDA)

    def __instancecheck__(cls, x: Any) -> bool:
        return is_on_card(x) and x.dtype == cls.dtype


TYPED = {f"{name}Tensor": _Typed(f"{name}Tensor", (), {"dtype": getattr(torch, x)}) for name, x in _TYPES.items()}


def _typed(kind: object) -> Any:
    is_named = isinstance(kind, str) and kind.startswith("torch.cuda.")
    return TYPED.get(str(kind).rpartition(".")[2]) if is_named else kind if isinstance(kind, _Typed) else None


def _type(original: Original, x: Any, /, dtype: object = None, *others: object, **options: object) -> object:
    if dtype is None and is_on_card(x):
        return next(
            (f"torch.cuda.{name}" for name, kind in TYPED.items() if kind.dtype == x.dtype), "torch.cuda.Tensor"
        )
    if kind := _typed(dtype):
        return x.to(CUDA, kind.dtype)
    return original(x) if dtype is None else original(x, dtype, *others, **options)


def _set_default_type(original: Original, kind: object) -> None:
    if typed := _typed(kind):
        torch.set_default_device(CUDA)
        torch.set_default_dtype(typed.dtype)
    else:
        original(kind)


def _copy(original: Original, x: Any, memo: dict[int, Any]) -> object:
    """PyTorch's own way goes by the storage's address."""
    if not faking.is_fake(x):
        return original(x, memo)
    y = x.detach().clone()
    y = (
        torch.nn.Parameter(y, x.requires_grad)
        if isinstance(x, torch.nn.Parameter)
        else y.requires_grad_(x.requires_grad)
    )
    if x.is_leaf and x.grad is not None and not isinstance(x, torch.nn.Parameter):
        y.grad = x.grad.clone()
    return y


def _subclass(original: Original, kind: type, data: Any, require_grad: bool = False, **options: object) -> object:
    if not faking.is_fake(data) or kind is internals.FakeTensor:
        return original(kind, data, require_grad, **options)
    made = data.detach().requires_grad_(require_grad)
    made.__class__ = internals.fake_kind(kind) if kind not in (torch.Tensor, torch.nn.Parameter) else type(made)
    return made


def _new_fake(original: Original, kind: type, /, *arguments: object, **keywords: object) -> object:
    """Libraries make another parameter like one that they have by `type(weight)(values)`."""
    is_parameter = bool(arguments) and isinstance(arguments[0], torch.Tensor)
    return (
        torch.nn.Parameter(arguments[0], keywords.get("requires_grad", True))
        if is_parameter
        else original(kind, *arguments, **keywords)
    )


def _address(original: Original, x: Any) -> object:
    """Libraries tell by it which weights are tied."""
    return x.untyped_storage().data_ptr() + x.storage_offset() * x.element_size() if faking.is_fake(x) else original(x)


def _storage_address(original: Original, storage: Any) -> object:
    if storage.device.type != "meta":
        return original(storage)
    return vars(storage).setdefault("address", next(_ADDRESSES)) if storage.nbytes() else 0


def _set_data(x: Any, value: Any) -> None:
    is_alike = faking.is_fake(x) == faking.is_fake(value) and is_on_card(x) == is_on_card(value)
    if is_alike or not shown() or not isinstance(value, torch.Tensor):
        internals.DATA.__set__(x, value)
    else:
        internals.become(x, value)


def _apply(original: Original, module: torch.nn.Module, convert: Original, recurse: bool = True) -> object:
    """A weight stays the same object, as it does on a card. PyTorch's own way would untie it from its other users."""
    for child in module.children() if recurse else ():
        internals.apply(child, convert)
    with torch.no_grad():
        for name, x in list(module.named_parameters(recurse=False)):
            if _awaits_shape(x, convert):
                continue
            gradient, y = x.grad, convert(x)
            if y.is_meta != x.is_meta:
                module.register_parameter(name, torch.nn.Parameter(y, x.requires_grad))
            elif y is not x:
                x.grad, x.data = None, y
                x.grad = gradient if gradient is None else convert(gradient)
        for name, x in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            internals.set_buffer(module, name, x if _awaits_shape(x, convert) else convert(x))
    return module


def _blank(x: Any) -> Any:
    """An empty tensor of the type and device that a lazy module's weight will have."""
    return vars(x).get("floodmark_blank", x.data)


def _awaits_shape(x: Any, convert: Original) -> bool:
    if is_lazy := torch.nn.parameter.is_lazy(x):
        x.floodmark_blank = convert(_blank(x))
    return bool(is_lazy)


def _materialize(_: Original, x: Any, shape: Any, device: object = None, dtype: object = None) -> None:
    blank = _blank(x)
    internals.become(x, torch.empty(shape, device=device or blank.device, dtype=dtype or blank.dtype))


def _grouped(original: Original, /, *arguments: object, **keywords: object) -> object:
    groups = original(*arguments, **keywords)
    return {(CUDA if device == CARD else device, dtype): x for (device, dtype), x in groups.items()}


def _on_one_card(original: Original, parallel: Any, /, *given: object, **named: object) -> object:
    """The step is that of one card, with its share of the batch."""
    given, named = internals.map_only(torch.Tensor, partial(_cuda, original), (given, named))
    return parallel.module(*given, **named)
