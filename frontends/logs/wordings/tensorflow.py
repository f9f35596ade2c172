"""The wordings of TensorFlow's executor, and of the BFC allocator, which XLA shares."""

import re

from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.units import MIB
from floodmark.frontends.logs.failure import Failure, Request, Usage
from floodmark.frontends.logs.figures import SHAPE, SIZE, after, before, numbers, shaped, size_in, sized, squeezed


def tensor(flat: str) -> Failure | None:
    found = re.search(rf"OOM when allocating tensor (?:with|of) shape ?\[{SHAPE}\](?: and type (\w+))?", flat)
    if not found:
        return None
    rest = after(found)
    place = re.match(r"\w{0,9}?on\S{0,200}?(?i:(cpu|gpu|dml|xpu)):\d+(?:byallocator(\w{1,12}))?", squeezed(rest))
    refusal = allocator(flat)
    request = shaped(found[1], found[2])
    if not found[2] and refusal and request.shape:  # the allocator's line shows how wide an element is
        widths = (shaped(found[1], dtype) for dtype in ("float32", "float16", "float64", "uint8"))
        asked = refusal.request
        request = next((r for r in widths if abs((r.size or 0) - (asked.size or 0)) <= asked.slack), request)
    device = device_of(f"{place[1]} {place[2]}") if place else refusal.device if refusal else None
    if device is None and (named := re.search(r'_device="[^"]{0,100}?(?i:(cpu|gpu)):', rest)):
        device = device_of(named[1])
    return Failure("tensor", request, device, _node(rest), framework="tensorflow")


def allocator(flat: str) -> Failure | None:
    """Unless it goes on to say that the caller did without."""
    pattern = rf"(?:Allocator \((\w{{1,40}})\) r|R)an out of memory trying to allocate {SIZE}"
    for found in re.finditer(pattern, flat):
        rest = after(found, 160)
        if not re.match(r"i?B?[^(]{0,60}isnotafailure", squeezed(rest)):
            exact = re.match(r"i?B?\(roundedto(\d{1,30})\)", squeezed(rest))
            request = Request(int(exact[1]), slack=256) if exact else sized(found[2], found[3])
            op = re.search(r"requested by op ([A-Za-z_]\S*)", rest)
            node = op[1] if op and not re.fullmatch(r"If|Current|[IWEF]\d{4}", op[1]) else ""  # XLA names none
            return Failure("allocator", request, device_of(found[1] or GPU.name), node)
    return None


def copy(flat: str) -> Failure | None:
    if "Dst tensor is not initialized" not in flat:
        return None
    refusal = allocator(flat)
    op = re.search(r"in order to run (\w+): Dst tensor", flat)
    return Failure("copy", refusal.request if refusal else Request(), GPU, op[1] if op else "", framework="tensorflow")


def without_shape(flat: str) -> Failure | None:
    """Newer kernels say no more than this."""
    if found := re.search(r"cuMemAllocAsync failed to allocate (\d{1,30})", flat):
        return Failure("allocator", Request(int(found[1])), GPU)
    errors = "(failed to allocate memory|OOM when allocating)|Resource ?[Ee]xhausted|RESOURCE_EXHAUSTED"
    for found in re.finditer(errors, flat):
        if not found[1] and re.search("CUBIN|MemoryError|CUDA_ERROR|[Qq]uota|429|gRPC", squeezed(after(found, 110))):
            continue
        place = re.search(r"device:(CPU|GPU):", before(found, 200) + after(found, 200))
        return Failure("tensor", Request(), device_of(place[1]) if place else None, _node(after(found)))
    return None


def warning(flat: str) -> Failure | None:
    if "ran out of memory trying to allocate" in flat.lower() or "Skipping tactic" in flat:
        return Failure("warning", Request(), GPU)
    return Failure("warning", Request(), HOST, framework="tensorflow") if warned(flat) else None


def warned(flat: str) -> list[int]:
    return numbers(r"Allocation of (\d{1,30}) exceeds \d+% of (?:free )?system memory", flat)


def pool_usage(flat: str) -> Usage:
    """From the allocator's statistics, or the line that it starts with."""
    limits = (
        _statistic(r"\bLimit", flat),
        _statistic("memory_limit_", flat),
        *(megabytes * MIB for megabytes in numbers(r"GPU:\d+ with (\d{1,9}) MB memory", flat)[:1]),
    )
    in_use = _statistic(r"\bInUse", flat)
    regions = _statistic("(?:total_region_allocated_bytes_|Total bytes in pool)", flat) or size_in(flat, "pool size {}")
    cached = regions - in_use if regions and in_use is not None and regions >= in_use else None
    return Usage(in_use=in_use, cached=cached, allowed=next(filter(None, limits), None))


def device_of(words: str) -> Device:
    """A GPU's pinned staging memory is the host's."""
    return HOST if re.search("(?i)cpu|host", words) else GPU


def _statistic(name: str, flat: str) -> int | None:
    """It is printed in plain bytes or, in later versions, with a unit."""
    found = re.search(rf"{name}: ?(?:{SIZE}|(\d{{1,30}})(?![\d.]))", flat)
    return None if not found else int(found[3]) if found[3] else sized(found[1], found[2]).size


def _node(passage: str) -> str:
    found = re.search(r"(?:\[\[(?:\{\{)?[Nn]ode:? |\] name: )([^\s}\]]{1,300})", passage)
    return found[1] if found else ""
