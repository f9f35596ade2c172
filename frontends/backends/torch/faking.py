"""Runs one of PyTorch's operators without its data. What reads a value gets a stand-in."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.backends.torch import internals, truths
from floodmark.frontends.backends.torch.recalling import recalled

# Autograd asks the driver for the streams of a CUDA tensor, and the CPU's build has no driver. So to PyTorch's C++ a
# tensor on the card lies on a meta device of its own, while Python is told "cuda:0".
HOST, CARD, CUDA = torch.device("cpu"), torch.device("meta", 1), torch.device("cuda", 0)
_PRODUCTS = {"mm": 1, "bmm": 1, "addmm": 2, "_sparse_addmm": 2}  # with the position of the right-hand matrix
ASK_DEVICE = torch.ops.prim.device.default


def is_fake(x: object) -> bool:
    return isinstance(x, internals.FakeTensor)


def is_on_card(x: Any) -> bool:
    return isinstance(x, internals.FakeTensor) and x.fake_device == CARD


def device_of(x: Any) -> Any:
    return CARD if is_on_card(x) else HOST


def _tell_python(name: str, answer: object) -> None:
    usual = getattr(internals.FakeTensor, name)

    def get(x: Any) -> object:
        return answer if x.fake_device == CARD and not internals.FAKING.enter_stack else usual.__get__(x)

    setattr(internals.FakeTensor, name, property(get))


for _name, _answer in {"device": CUDA, "is_cuda": True, "is_meta": False, "get_device": lambda: 0}.items():
    _tell_python(_name, _answer)


class _AsCuda(internals.DispatchMode):
    def __init__(self, casts: bool) -> None:
        super().__init__()
        self._as_before = internals.dispatch_as_now(casts)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is ASK_DEVICE and is_on_card(arguments[0]):
            return CUDA
        arguments, keywords = internals.map_only(
            torch.device, lambda x: CARD if x == CUDA else x, (arguments, keywords)
        )
        with self._as_before():
            return operator(*arguments, **keywords or {})


def seen_as_cuda(call: Callable[[], Any], casts: bool = True) -> Any:
    """The C++ function that it calls is told "cuda:0" too. The operators which that calls run as any others."""
    with _AsCuda(casts), internals.below_autograd():
        return call()


def fake(shape: object, dtype: object, device: object = HOST) -> Any:
    with internals.unwatched(), internals.FAKING:
        return torch.empty(shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype, device=device)


def fake_like(x: Any, device: object = None) -> Any:
    with internals.unwatched(), internals.FAKING:
        if x.layout == torch.strided:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device or device_of(x))
        if x.layout == torch.sparse_coo and (device or device_of(x)) != device_of(x):
            empty = torch.empty((x.sparse_dim(), 0), dtype=torch.int64, device=device)
            values = torch.empty((0, *x.shape[x.sparse_dim() :]), dtype=x.dtype, device=device)
            return internals.sparse_of(empty, values, x.shape, device)
    with internals.unwatched():
        return x if hasattr(x, "fake_mode") else internals.FAKING.from_tensor(x)


def run(operator: Any, arguments: Any, keywords: Any, device: Any, truth: bool, bounded: dict[str, None]) -> Any:
    """`truth` is what a test of values gives. `bounded` gains the operators whose size only a real run knows."""

    def there(x: Any) -> Any:  # PyTorch 2.9's autograd hands on fake tensors that have lost their mode
        if x.layout != torch.strided and name in _PRODUCTS and arguments[_PRODUCTS[name]].layout == torch.strided:
            return fake(x.shape, x.dtype, device)  # the result is dense
        if is_fake(x) and type(x) is not internals.FakeTensor:  # a library's own kind of parameter
            x = internals.new_fake(
                (x.dtype, x.shape, x.stride(), x.storage_offset()), x.fake_device, x.untyped_storage()
            )
        return x if hasattr(x, "fake_mode") and x.fake_device == device else fake_like(x, device)

    def work_out() -> Any:
        given, named = internals.map_only(torch.Tensor, there, (arguments, keywords))
        with internals.FAKING:
            return _SHAPES.get(name, operator)(*given, **named)

    name = operator.overloadpacket.__name__
    try:
        return _with_facts(name, recalled(operator, arguments, keywords, device, work_out), *arguments)
    except (
        NotImplementedError,
        internals.HasNoFakeKernel,
        internals.ReadsValues,
        internals.SizeDependsOnValues,
    ) as error:
        problem = type(error)
        if device == HOST and not isinstance(error, internals.ReadsValues | internals.SizeDependsOnValues):
            raise
    arguments, keywords = internals.map_only(torch.Tensor, there, (arguments, keywords))
    with internals.FAKING:
        if problem is internals.ReadsValues:
            is_number = name == "_local_scalar_dense" and arguments[0].dtype != torch.bool
            return (0.0 if arguments[0].is_floating_point() else 0) if is_number else truths.side(truth)
        if problem is internals.SizeDependsOnValues:
            bounded[name] = None
            return _at_its_largest(name, *arguments)
        on_host = run(operator, arguments, keywords, HOST, truth, bounded)  # which tries it on zeros
        return internals.map_only(torch.Tensor, there, on_host)


def _grouped_product(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    groups = (len(offs),) if a.ndim == b.ndim == 2 else (len(a),) if a.ndim == b.ndim else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype or a.dtype)


def _for_channels(x: Any, count: int) -> tuple[Any, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(count))


# For operators whose meta kernel is missing or takes less than the real ones do, and which would not run on zeros.
_SHAPES: dict[str, Callable[..., Any]] = {
    "_ctc_loss_backward": lambda gradient, scores, *_, **__: torch.empty_like(scores),
    "_grouped_mm": _grouped_product,
    # Those of SyncBatchNorm.
    "batch_norm_stats": lambda x, *_: _for_channels(x, 2),
    "batch_norm_gather_stats_with_counts": lambda x, *_: _for_channels(x, 2),
    "batch_norm_backward_reduce": lambda x, *_: _for_channels(x, 4),
    "batch_norm_elemt": lambda x, *_: torch.empty_like(x),
    "batch_norm_backward_elemt": lambda x, *_: torch.empty_like(x),
}


def _with_facts(name: str, results: Any, x: Any = None, *others: Any) -> Any:
    """The indices in a row of topk differ, so at most one of them equals a number. That bounds an expert's tokens."""
    if name == "topk":
        results[1].rows = results[1].numel() // max(others[0], 1)
    elif name == "eq" and hasattr(x, "rows") and (not torch.is_tensor(others[0]) or others[0].numel() == 1):
        results.most_true = x.rows
    return results


def _most_true(mask: Any) -> int:
    return int(getattr(mask, "most_true", mask.numel()))


def _at_its_largest(name: str, x: Any, *others: Any) -> Any:
    def indices(*shape: int) -> Any:
        return x.new_empty(shape, dtype=torch.int64)

    if name == "nonzero":
        return indices(_most_true(x), x.ndim)
    if name == "masked_select":
        return x.new_empty(prod(torch.broadcast_shapes(x.shape, others[0].shape)))
    if name == "index":
        is_mask = [each is not None and each.dtype == torch.bool for each in others[0]]
        parts = ([indices(_most_true(i))] * i.ndim if mask else [i] for i, mask in zip(others[0], is_mask, strict=True))
        return torch.ops.aten.index(x, [each for part in parts for each in part])
    if name == "_ctc_loss":  # it keeps a score for each timestep, and each label or blank
        labels = others[0].shape[1] if others[0].ndim == 2 else min(len(others[0]), len(x))
        return x.new_empty(x.shape[1]), x.new_empty((x.shape[1], len(x), 2 * labels + 1))
    if name in ("_unique2", "unique_consecutive"):
        return x.new_empty(x.numel()), indices(*x.shape), indices(x.numel())
    raise FloodmarkError(
        f"The size that aten.{name} gives depends on values, and has no bound. Use a fixed size there."
    )
