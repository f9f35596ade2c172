"""What torch.cuda and torch.accelerator answer, to a program and to its libraries alike."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from floodmark.analyzer.hardware.cards import cuda_total_bytes, free_bytes
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.units import KIB, MIB
from floodmark.frontends.backends.torch import internals
from floodmark.frontends.backends.torch.card.ledger import Ledger
from floodmark.frontends.backends.torch.card.shown import names_a_card, shown, shown_card
from floodmark.frontends.backends.torch.cuda import moves
from floodmark.frontends.backends.torch.faking import CUDA
from floodmark.frontends.backends.torch.recorder import current
from floodmark.frontends.tracing.patching import Original, replaced, wrapped
from floodmark.frontends.tracing.user_code import is_called_by_user

CUDA_VERSION, CUDNN_VERSION = "13.0", 92400  # of the build that pip installs
_DO_NOTHING = """init synchronize set_device set_device_index set_stream ipc_collect reset_peak_memory_stats
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached set_rng_state set_rng_state_all
    manual_seed manual_seed_all seed seed_all range_push range_pop mark empty_host_cache""".split()
_ARE_ZERO = "current_device current_device_index utilization temperature power_draw initial_seed".split()
_ARE_CONTEXTS = "stream", "device_index"


class _Properties:
    """A fact is read from the card only when it is asked for, since a run that reads none serves for other cards."""

    multi_processor_count, warp_size, max_threads_per_multi_processor, regs_per_multiprocessor = 80, 32, 2048, 65536
    shared_memory_per_block, shared_memory_per_block_optin, L2_cache_size = 48 * KIB, 64 * KIB, 4 * MIB
    memory_clock_rate, memory_bus_width = 1_593_000, 5120  # an A100's. Only choices for speed are made by them.
    is_integrated, is_multi_gpu_board, uuid = 0, 0, "0"

    def __init__(self, card: Card) -> None:
        self._card = card

    name = property(lambda self: f"NVIDIA {self._card.name}")
    major = property(lambda self: self._card.compute_capability[0])
    minor = property(lambda self: self._card.compute_capability[1])
    total_memory = property(lambda self: cuda_total_bytes(self._card))


class _Queue(contextlib.nullcontext[None]):
    """A stream or an event. All is done at once."""

    device, device_index, cuda_stream, stream_id = CUDA, 0, 0, 0

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def _nothing(self, *_: object, **__: object) -> None:
        pass

    record = wait = synchronize = wait_event = wait_stream = _nothing

    def record_event(self, *_: object) -> "_Queue":
        return self

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, _: object) -> float:
        return 1.0  # programs divide by it


class _Generator(torch.Generator):  # type: ignore[misc]
    device = CUDA


def _ledger() -> Ledger:
    return watch.ledger if (watch := current()) else Ledger()


def _statistics() -> dict[str, int]:
    ledger, found = _ledger(), defaultdict[str, int](int)
    for name, sizes in (("allocated_bytes", (ledger.live, ledger.peak)), ("reserved_bytes", ledger.reserved())):
        found.update(zip((f"{name}.all.current", f"{name}.all.peak"), sizes, strict=True))
    return found


def _free_and_total(card: Card) -> tuple[int, int]:
    return max(free_bytes(card) - _ledger().reserved()[0], 0), cuda_total_bytes(card)


def _count(_: Card) -> int:
    return now.count if (now := shown()) else 0


_OF_THE_CARD: dict[str, Callable[[Card], object]] = {
    "is_available": lambda _: True,
    "device_count": _count,
    "current_accelerator": lambda _: torch.device("cuda"),
    "get_device_properties": _Properties,
    "get_arch_list": lambda card: ["sm_{}{}".format(*card.compute_capability)],
    "mem_get_info": _free_and_total,
    "get_memory_info": _free_and_total,
}
_OF_ANY: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_DO_NOTHING, lambda *_, **__: None),
    **dict.fromkeys(_ARE_ZERO, lambda *_, **__: 0),
    **dict.fromkeys((*_ARE_CONTEXTS, "current_stream", "default_stream"), _Queue),
    **dict.fromkeys(("memory_summary", "list_gpu_processes"), lambda *_, **__: ""),
    "is_current_stream_capturing": lambda: False,
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "memory_stats": lambda *_, **__: _statistics(),
    "memory_allocated": lambda *_, **__: _ledger().live,
    "max_memory_allocated": lambda *_, **__: _ledger().peak,
    "memory_reserved": lambda *_, **__: _ledger().reserved()[0],
    "max_memory_reserved": lambda *_, **__: _ledger().reserved()[1],
    "empty_cache": lambda: _ledger().empty_cache(),
    "set_per_process_memory_fraction": lambda fraction, device=None: setattr(_ledger(), "share", float(fraction)),
    "get_per_process_memory_fraction": lambda device=None: _ledger().share or 1.0,
}


def install(undo: contextlib.ExitStack) -> None:
    def hook(owner: object, name: str, wrapper: Original) -> None:
        undo.enter_context(wrapped((owner, name), wrapper))

    cuda, accelerator, cudnn = torch.cuda, torch.accelerator, torch.backends.cudnn.m  # which is behind a proxy
    for module in (cuda, cuda.memory, cuda.random, cuda.nvtx, accelerator, accelerator.memory):
        for name in vars(module).keys() & _OF_THE_CARD:
            hook(module, name, partial(_of_the_card, _OF_THE_CARD[name]))
        for name in vars(module).keys() & _OF_ANY:
            hook(module, name, partial(_of_any, _OF_ANY[name]))
    for owner, name in ((cudnn, "is_available"), (torch.backends.cuda, "is_built")):
        hook(owner, name, partial(_of_the_card, lambda _: True))
    hook(cudnn, "version", partial(_of_the_card, lambda _: CUDNN_VERSION))
    hook(*internals.ACCELERATOR, partial(_of_the_card, lambda _: torch.device("cuda")))
    hook(cuda, "is_bf16_supported", _has_bfloat16)
    for owner, name in internals.CHOOSE_A_CARD:
        hook(owner, name, partial(_of_any, lambda *_: 0))
    hook(*internals.START_CUDA, partial(_start, internals.has_real_card()))
    for setter in internals.allocator_setters():
        hook(*setter, partial(_of_any, lambda text: _ledger().configure(text)))
    hook(torch.autocast, "__init__", _autocast)
    hook(torch.UntypedStorage, "resize_", _resize)
    kinds = {(cuda, "Stream"): _Queue, (cuda, "Event"): _Queue, (torch, "Stream"): _Queue, (torch, "Event"): _Queue}
    for (owner, name), kind in {**kinds, (torch, "Generator"): _generator, (cuda, "CUDAGraph"): _graph}.items():
        undo.enter_context(replaced((owner, name), _either(getattr(owner, name), kind)))
    if not internals.has_real_card():
        undo.enter_context(replaced((torch.version, "cuda"), CUDA_VERSION))
        for name, typed in moves.TYPED.items():
            undo.enter_context(replaced((cuda, name), typed))


def _of_the_card(answer: Callable[[Card], object], original: Original, /, *given: object, **named: object) -> object:
    now = shown()
    card = now and (now.card or (now.told if now.told and is_called_by_user() else None))
    return answer(card) if card else original(*given, **named)


def _of_any(answer: Original, original: Original, /, *given: object, **named: object) -> object:
    """Also without a card, so that a program which never checks for one still runs."""
    return (answer if shown() else original)(*given, **named)


def _has_bfloat16(original: Original, including_emulation: bool = True) -> object:
    def answer(card: Card) -> bool:
        return including_emulation or card.compute_capability >= (8, 0)

    return _of_the_card(answer, original, including_emulation)


def _start(is_real: bool, original: Original) -> None:
    """PyTorch asks only once in a process, so a real card that the caller has must still be started."""
    if is_real or not shown():
        original()


def _autocast(
    original: Original, context: object, /, device_type: str, dtype: object = None, *others: object, **options: object
) -> object:
    if device_type == "cuda" and shown() and not shown_card():
        device_type, dtype = "cpu", dtype or torch.float16
    return original(context, device_type, dtype, *others, **options)


def _resize(original: Original, storage: Any, size: int) -> object:
    before, result = storage.nbytes(), original(storage, size)
    if size != before and shown() and (watch := current()):
        watch.note_resize(storage)
    return result


def _generator(device: object = "cpu") -> object:
    return _Generator() if names_a_card(device) else _Generator.__base__(device)


def _graph(*_: object, **__: object) -> object:
    raise NotImplementedError("CUDA graphs, which have a pool of their own, are not modelled")


def _either(real: type, make: Original) -> type:
    """A class that libraries can still name in annotations, subclass and test for."""

    class Either(type(real)):  # type: ignore[misc]
        def __call__(cls, *given: object, **named: object) -> Any:
            if cls is not either:
                return super().__call__(*given, **named)
            return (make if shown() else real)(*given, **named)

        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, real) if cls is either else bool(super().__instancecheck__(x))

    either: type = Either(real.__name__, (real,), {"__module__": real.__module__})
    return either
