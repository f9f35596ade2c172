"""The private names of PyTorch that floodmark uses. A test holds each to what floodmark takes it to do."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.jit import _builtins
from torch.nn.attention import SDPBackend
from torch.utils import _device, _foreach_utils, _python_dispatch, _pytree
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from floodmark.frontends.tracing.patching import Hook

_C, _KEY, _ATEN = torch._C, torch._C.DispatchKey, torch.ops.aten
_EMPTY_STRIDED, _META = torch.empty_strided, torch.device("meta")
FakeTensor = fake_tensor.FakeTensor
SizeDependsOnValues = fake_tensor.DynamicOutputShapeException
ReadsValues = fake_tensor.DataDependentOutputException
HasNoFakeKernel = fake_tensor.UnsupportedOperatorException
DATA = _C.TensorBase.data  # the descriptor of Tensor.data
APPLY: Hook = torch.nn.Module, "_apply"  # converts each weight and buffer
GROUP_BY_DEVICE: Hook = _C, "_group_tensors_by_device_and_dtype"
PARSE_TO: Hook = _C._nn, "_parse_to"  # reads the arguments of Module.to
LAZY_METHODS: Hook = torch.nn.parameter.UninitializedTensorMixin, "_allowed_methods"  # of a weight with no shape yet
RUNS_BACKWARD = torch.autograd.graph._engine_run_backward.__name__  # the last Python function ahead of autograd
ACCELERATOR: Hook = _C, "_get_accelerator"
START_CUDA: Hook = torch.cuda, "_lazy_init"
CHOOSE_A_CARD: list[Hook] = [(torch.cuda, "_exchange_device"), (torch.cuda, "_maybe_exchange_device")]
ATTENTION = {
    "flash": _ATEN._scaled_dot_product_flash_attention,
    "efficient": _ATEN._scaled_dot_product_efficient_attention,
    "cudnn": _ATEN._scaled_dot_product_cudnn_attention,
    "math": _ATEN._scaled_dot_product_attention_math,
}
FLASH_ATTENTION = _ATEN._flash_attention_forward  # it takes flash-attn's layout, and packed sequences
RAW_STREAM: Hook = _C, "_cuda_getCurrentRawStream"
MAKE_SUBCLASS: Hook = torch.Tensor, "_make_subclass"
FETCH: Hook = fetch._MapDatasetFetcher, "fetch"  # loads and collates the samples with these indices
NEXT_BATCH: Hook = dataloader._BaseDataLoaderIter, "__next__"
without_function_modes = _C.DisableTorchFunction
only_real = _C._DisableTorchDispatch  # like `unwatched` and quicker, where no tensor is fake
leaves, map_only, unwatched = _pytree.tree_leaves, _pytree.tree_map_only, _python_dispatch._disable_current_modes
suggested_format = suggest_memory_format  # the layout that its strides are nearest to
factories = _device._device_constructors  # `with torch.device(...)` knows them by identity, from the first call


class _Faking(fake_tensor.FakeTensorMode):  # type: ignore[misc]
    def __deepcopy__(self, memo: object) -> "_Faking":
        return self


FAKING = _Faking(allow_non_fake_inputs=True)  # one for all, as fake weights outlive a trace


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the wrapper that it would add is slow


def fetcher_of(iterator: Any) -> Any:
    """Of a DataLoader's iterator that has no workers."""
    return iterator._dataset_fetcher


def base_of(x: Any) -> Any:
    """The tensor of which it is a view, or itself."""
    return x if x._base is None else x._base


def sparse_parts(x: Any) -> tuple[Any, Any]:
    """The indices and the values, whether or not it is coalesced."""
    with unwatched():
        return x._indices(), x._values()


def sparse_of(indices: Any, values: Any, shape: Any, device: Any) -> Any:
    make, options = _ATEN._sparse_coo_tensor_with_dims_and_tensors, {"dtype": values.dtype, "device": device}
    return make(len(indices), values.ndim - 1, shape, indices, values, layout=torch.sparse_coo, **options)


@cache
def writes(operator: Any) -> list[int]:
    """The positions of the arguments that it changes in place."""
    return [at for at, x in enumerate(operator._schema.arguments) if x.alias_info and x.alias_info.is_write]


@cache
def argument_names(operator: Any) -> list[str]:
    return [x.name for x in operator._schema.arguments]


def next_node_number() -> int:
    """That of the next node which autograd makes."""
    return int(torch.autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """In the backward pass, that of the node which runs."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def operator_named(name: str) -> Any:
    """As in "softmax.int"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(_ATEN, packet), overload or "default")


def is_composite(operator: Any) -> bool:
    """Whether it is only a function of other operators, which autograd sees in its place."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has(operator.name(), _KEY.CompositeImplicitAutograd) and not has(operator.name(), _KEY.CPU))


def decompose(operator: Any, /, *arguments: object, **keywords: object) -> Any:
    """Runs the C++ of such a function."""
    return operator._op_dk(_KEY.CompositeImplicitAutograd, *arguments, **keywords)


def run_generic_kernel(operator: Any, /, *arguments: object, **keywords: object) -> Any:
    """The C++ kernel that serves every device by calling other operators."""
    return operator._op_dk(_KEY.CompositeExplicitAutograd, *arguments, **keywords)


def cuda_kernel(operator: Any) -> Callable[..., Any]:
    """Of a library's operator."""
    has_own = _C._dispatch_has_kernel_for_dispatch_key(operator.name(), _KEY.CUDA)
    return partial(operator._op_dk, _KEY.CUDA if has_own else _KEY.CompositeExplicitAutograd)


def is_inside_an_operator() -> bool:
    return bool(FAKING.enter_stack) or not _C._len_torch_dispatch_stack()


def autocast_kernels() -> dict[Any, Callable[..., Any]]:
    """CUDA's, which the CPU's build has too. Each takes the dispatch keys, and then the operator's arguments."""
    names = (name.partition("::") for name in _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    operators = (operator_named(name) for space, _, name in names if space == "aten")
    return {operator: torch.library.get_kernel(operator, "AutocastCUDA").call_boxed for operator in operators}


@contextlib.contextmanager
def kernels() -> Iterator[Callable[[Any, str, Callable[..., Any]], None]]:
    """Yields what puts a function in the place of an operator's kernel, under a dispatch key."""

    def register(operator: Any, key: str, kernel: Callable[..., Any]) -> None:
        with warnings.catch_warnings(action="ignore"):
            library.impl(operator, kernel, key, with_keyset=True, allow_override=True)

    with torch.library._scoped_library("aten", "IMPL") as library:
        yield register


@contextlib.contextmanager
def dispatching_for_a_card() -> Iterator[None]:
    """In this thread, CUDA's autocast sees every tensor, and a tensor from data reaches its device by an operator."""
    lifts = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    was_included = _C._dispatch_tls_is_dispatch_key_included(_KEY.AutocastCUDA)
    _C._dispatch_tls_set_dispatch_key_included(_KEY.AutocastCUDA, True)
    try:
        yield
    finally:
        _C._dispatch_tls_set_dispatch_key_included(_KEY.AutocastCUDA, was_included)
        _C._set_only_lift_cpu_tensors(lifts)


def dispatch_as_now(casts: bool) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives what dispatches later operators as they would be now, with or without autocast."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return lambda: _C._ForceDispatchKeyGuard(included, excluded if casts else excluded.add(_KEY.AutocastCUDA))


def below_autograd() -> contextlib.AbstractContextManager[None]:
    """A mode then gets functions such as `linear` whole."""
    return _C._AutoDispatchBelowADInplaceOrView()  # type: ignore[no-any-return]


def attention_order() -> list[str]:
    """The kernels, as `sdpa_kernel` has ranked them."""
    return [SDPBackend(x).name.lower().removesuffix("_attention") for x in _C._get_sdp_priority_order()]


def allocator_setters() -> list[Hook]:
    hooks = (_C, "_accelerator_setAllocatorSettings"), (torch.cuda.memory, "_set_allocator_settings")
    return [hook for hook in hooks if hasattr(*hook)]


def is_cpu_build() -> bool:
    return not hasattr(_C, "_cuda_getDeviceCount")


def has_real_card() -> bool:
    return not is_cpu_build() and _C._cuda_getDeviceCount() > 0


def default_device() -> Any:
    """That of the innermost `with torch.device(...)`, or of set_default_device. Otherwise None."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def script_as(function: Any, original: Any) -> None:
    """TorchScript knows its builtins by identity."""
    if name := _builtins._find_builtin(original):
        _builtins._register_builtin(function, name)


@contextlib.contextmanager
def foreach_takes_fakes() -> Iterator[None]:
    lists = import_module("torch.optim.optimizer")._foreach_supported_types, _foreach_utils._foreach_supported_types
    for kinds in lists:
        kinds.append(FakeTensor)
    try:
        yield
    finally:
        for kinds in lists:
            kinds.remove(FakeTensor)


@cache
def fake_kind(kind: type) -> type:
    """For a subclass of Parameter: the class of one that is fake too."""
    own = {"plain": kind, "__init__": lambda *_, **__: None, "__module__": kind.__module__}
    return kind if issubclass(kind, FakeTensor) else type(kind)(kind.__name__, (kind, FakeTensor), own)


def new_fake(form: tuple[Any, ...], device: Any, storage: Any) -> Any:
    """Of that type, shape, strides and offset, on that storage or a new one. No operator is seen to run."""
    dtype, shape, strides, offset = form
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        if storage is None:
            meta = _EMPTY_STRIDED(shape, strides, dtype=dtype, device=_META)
        else:
            size = storage.nbytes()
            meta = _EMPTY_STRIDED((0,), (1,), dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
            if storage.nbytes() != size:  # it had been freed, and a view does not undo that
                _C.StorageBase.resize_(storage, size)
        return FakeTensor(FAKING, meta, device)


def become(x: Any, value: Any) -> None:
    """As `x.data = value`, where one is fake and the other is not, or lies elsewhere."""
    is_parameter, gradient, twin = isinstance(x, torch.nn.Parameter), x.grad if x.is_leaf else None, value.detach()
    twin.requires_grad_(x.requires_grad and (twin.is_floating_point() or twin.is_complex()))
    kind = type(twin) if isinstance(twin, FakeTensor) or not is_parameter else torch.nn.Parameter
    if is_parameter and type(x) not in (torch.nn.Parameter, FakeTensor) and not torch.nn.parameter.is_lazy(x):
        plain = vars(type(x)).get("plain", type(x))  # a library's own kind of parameter
        kind = fake_kind(plain) if isinstance(twin, FakeTensor) else plain
    own, others = dict(vars(x)), dict(vars(twin))
    _C._swap_tensor_impl(x, twin)
    x.__class__, twin.__class__ = kind, type(x)
    vars(x).update(others, **{"_is_param": True} if is_parameter else {})
    vars(twin).update(own)
    if gradient is not None and gradient.device == x.device and gradient.dtype == x.dtype:
        x.grad = gradient


def apply(module: Any, convert: Callable[[Any], Any]) -> None:
    module._apply(convert)


def set_buffer(module: Any, name: str, x: Any) -> None:
    module._buffers[name] = x


def is_faking() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


@cache
def is_wrapper(kind: type) -> bool:
    """Whether its tensors only hold others, as a DTensor does."""
    return hasattr(kind, "__tensor_flatten__") and not issubclass(kind, FakeTensor)


def fake_store() -> Any:
    """For the backend "fake", which importing it registers."""
    return import_module("torch.testing._internal.distributed.fake_pg").FakeStore()


def finished(collective: Any, tensors: Any) -> Any:
    """What such an operator returns, given its first argument."""
    work = _C._distributed_c10d._create_work_from_future(future := torch.futures.Future())
    future.set_result(leaves(tensors))
    return (tensors, work.boxed()) if len(collective._schema.returns) == 2 else work.boxed()


def shard_of(x: Any) -> Any:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(x, "_local_tensor", getattr(x, "elem", x)) if hasattr(x, "__tensor_flatten__") else x


def flatten(nest: object, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    return _pytree.tree_flatten(nest, is_leaf)  # type: ignore[no-any-return]
