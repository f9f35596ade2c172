"""Tells from a log's own figures why the request failed, and gives no reason where they do not settle it."""

from typing import Literal

from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.units import GIB, MIB
from floodmark.frontends.logs.failure import Failure, Kind, Usage

Reason = Literal[
    "full",
    "request_too_large",
    "fragmentation",
    "padding",
    "already_full",
    "other_process",
    "outside_framework",
    "small_share",
    "refused",
    "limit",
    "library",
    "driver",
    "shared_memory",
    "paging_file",
    "job_limit",
    "killed",
    "corrupt_size",
    "warning",
    # These take the model.
    "workspace",
    "leftovers",
    "fits_easily",
]

_BY_KIND: dict[Kind, Reason] = {
    "warning": "warning",
    "driver": "driver",
    "shared_memory": "shared_memory",
    "paging_file": "paging_file",
    "cache": "full",
}
_OF_THE_ENVIRONMENT: set[Reason] = {
    *("other_process", "outside_framework", "small_share", "refused", "limit", "library"),
    *("driver", "shared_memory", "paging_file"),
}
BEYOND_ANY_CARD = 1024 * GIB
_BEYOND_ANY_RAM = 16 * BEYOND_ANY_CARD
_LEAST_POOL = 512 * MIB  # less than any card in use leaves
_SMALL_STEP = 256 * MIB
_USUAL_OVERHEAD = 2 * GIB  # the most that a context, its libraries and a desktop take; of a large card, a quarter
_LEAST_SPARE = 256 * MIB  # a driver cannot hand out all that it calls free
_NEARLY_FULL = 0.75


def reason_for(failure: Failure, device: Device) -> Reason | None:
    size, usage = failure.request.size, failure.usage
    if failure.request.is_corrupt:
        return "corrupt_size"
    if failure.kind in _BY_KIND:
        return _BY_KIND[failure.kind]
    if failure.kind == "killed":
        return "job_limit" if failure.limit else "killed"
    if failure.kind == "library" or (failure.kind == "card" and failure.framework in ("tensorflow", "jax")):
        return _at_start(failure)
    if size is None:
        return "limit" if failure.limit else "small_share" if _is_starved(failure) else None
    if _is_padding(failure):
        return "padding"
    if failure.vendor == "tpu" and failure.program and not failure.space:
        return "full"  # the size is that of the whole step
    if failure.limit == "Metal" or size > (usage.capacity or (BEYOND_ANY_CARD if device.is_gpu else _BEYOND_ANY_RAM)):
        return "request_too_large"
    if failure.limit:
        return "limit"
    if usage.largest_block and usage.free is None and size > usage.largest_block:
        return "request_too_large"
    if failure.vendor == "tpu" and usage.free is not None:
        return "full" if usage.free < size else "fragmentation"
    if failure.kind == "torch":
        return _on_card(size, usage)
    return _in_pool(failure, size) or _by_program(failure, size)


def is_environment(reason: Reason | None, failure: Failure) -> bool:
    """Whether the reason clears the model."""
    if failure.vendor == "apple" and reason == "outside_framework":
        return False  # Metal's buffers are made for the model's own ops
    if failure.framework == "torch" and reason == "library":
        return (
            failure.activity == "start"
        )  # cuBLAS and cuDNN start on first use, when the model may have filled the card
    return reason in _OF_THE_ENVIRONMENT


def outside(usage: Usage) -> int | None:
    """What was neither free nor the framework's."""
    if usage.capacity is None or usage.free is None or usage.held is None:
        return None
    return max(usage.capacity - usage.free - usage.held, 0)


def padding(failure: Failure) -> int:
    """Of the buffers that are listed, so the least that there is."""
    return sum(buffer.padding or 0 for buffer in failure.program.buffers) if failure.program else 0


def is_in_pieces(size: int, usage: Usage, least_share: float) -> bool:
    """Whether the unused memory would have sufficed. A little of it is always there, and does not count."""
    whole = usage.capacity or usage.allowed
    if not (usage.cached and whole):
        return False
    return usage.cached + (usage.free or 0) >= size and usage.cached >= least_share * whole


def _at_start(failure: Failure) -> Reason:
    if (failure.request.size or 0) > BEYOND_ANY_CARD:
        return "driver"  # a pool is sized by what the driver calls free
    if failure.framework == "vllm":
        return "other_process"
    return "driver" if (failure.usage.free or 0) > _USUAL_OVERHEAD else "library"


def _is_padding(failure: Failure) -> bool:
    """Without it the step would fit, or be half as large."""
    size, capacity, padded = failure.request.size or 0, failure.usage.capacity or 0, padding(failure)
    return 4 * padded >= size and (size - padded <= capacity or 2 * padded >= size) and not failure.space


def _on_card(size: int, usage: Usage) -> Reason | None:
    capacity, in_use = usage.capacity, usage.in_use
    if capacity is None or in_use is None:
        return None
    if usage.free is not None and usage.free - size >= max(_LEAST_SPARE, capacity // 50):
        return "refused"
    if in_use + size > capacity:
        return "full"
    foreign = outside(usage)
    is_fragmented = is_in_pieces(size, usage, 0.1)
    if (
        foreign is not None
        and _is_crowded(size, usage, foreign)
        and not (is_fragmented and foreign < (usage.cached or 0))
    ):
        own = 0 if usage.process is None else usage.process - (usage.held or 0)
        return "outside_framework" if 2 * own > foreign else "other_process"
    if is_fragmented:
        return "fragmentation"
    if foreign is None and usage.process is not None and usage.process > 2 * in_use:
        return "outside_framework"
    if foreign is not None or (usage.process or in_use) + size >= _NEARLY_FULL * capacity:
        return "full"
    return "small_share" if 2 * (usage.held or in_use) + 2 * size < capacity else None


def _is_crowded(size: int, usage: Usage, foreign: int) -> bool:
    """Whether more was held outside the framework than a process needs for itself, and the request lacked no more."""
    capacity, held = usage.capacity or 0, usage.held or 0
    if usage.process is not None and (others := capacity - (usage.free or 0) - usage.process) > capacity // 5:
        return others > GIB and usage.process + size <= capacity
    is_unusual = foreign > max(min(_USUAL_OVERHEAD, 2 * capacity // 3), capacity // 4)
    return is_unusual and held + size + min(GIB, capacity // 4) <= capacity


def _is_starved(failure: Failure) -> bool:
    pool, capacity = failure.usage.allowed, failure.usage.capacity
    if pool is None:
        return False
    wanted = (failure.usage.in_use or 0) + (failure.request.size or 0)
    if capacity is None:
        return pool < _LEAST_POOL and wanted < _USUAL_OVERHEAD
    return 2 * pool < capacity - GIB and wanted < _NEARLY_FULL * capacity


def _in_pool(failure: Failure, size: int) -> Reason | None:
    """Of TensorFlow and JAX, whose limit is what was free when they started."""
    usage = failure.usage
    if _is_starved(failure):
        return "small_share"
    if usage.allowed is None:
        return "full" if usage.free is not None and usage.free < size else None
    if size > usage.allowed:
        return "request_too_large"
    if usage.in_use is None:
        return None
    if usage.in_use + size > usage.allowed or usage.in_use >= 0.9 * usage.allowed:
        return "full"
    if usage.held is not None and usage.held + size <= usage.allowed:
        return "small_share"  # the pool was allowed to grow, and the driver had no more
    if usage.held is not None or 2 * (usage.in_use + size) >= usage.allowed:
        return "fragmentation"
    return "small_share" if 4 * (usage.in_use + size) < usage.allowed else None


def _by_program(failure: Failure, size: int) -> Reason | None:
    total = failure.program.total if failure.program else None
    if total is None:
        return None
    if total > (failure.usage.allowed or failure.usage.capacity or BEYOND_ANY_CARD):
        return "full"
    return "already_full" if size <= total < _SMALL_STEP else None
