"""The wordings of PyTorch, from 0.1 on, and of vLLM."""

import re
from dataclasses import replace

from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.units import GIB, MIB
from floodmark.frontends.logs.failure import Activity, Failure, Request, Usage, Vendor
from floodmark.frontends.logs.figures import SIZE, after, before, size_in, sized, squeezed

_VENDORS: dict[str, Vendor] = {"CUDA": "nvidia", "HIP": "amd", "XPU": "intel"}
_LAST_FRAMES = 500  # characters
_ACTIVITIES: dict[Activity, str] = {
    "weights": r"in (?:_apply|convert|set_module_tensor_to_device|_load_state_dict\w{0,30}|_cuda_deserialize)\b",
    "update": r"optim[/\\]|exp_avg|optimizer\.step\(",
    "pinning": r"pin_memory",
    "backward": r"run_backward|\.backward\(|allow_unreachable",
    "attention": r"dot_product_attention|\battn_weights|\battention_(?:scores|probs)",
    "convolution": r"\bF\.conv|_conv_forward|\bconv_transpose\dd",
}
# A tensor's own failure has had figures since 1.0. These calls come before there is any tensor.
_STARTING = r"_lazy_init|_lazy_new|_cuda_init|_cuda_setDevice|cudaMemGetInfo|cudaGetDeviceCount"


def allocator(flat: str) -> Failure | None:
    finders = _on_cpu, _on_mps, _on_card, _of_the_driver_s_pool
    return next((failure for finder in finders if (failure := finder(flat))), None)


def without_figures(flat: str) -> Failure | None:
    found = re.search(
        r"(?:CUDA|HIP|XPU|MPS backend) out of memory|(?:CUDA|HIP) error: out of memory"
        r"|(?:cuda|hip) runtime err(?:or)? ?\(2\) ?: out of memory|error=2 : out of memory"
        r"|(?:OutOfMemoryError: |Processing!{0,3} )Allocation on device|Error 2: out of memory"
        r"|torch\.(?:cuda\.)?OutOfMemoryError",
        flat,
    )
    if not found:
        return None
    failure = _failure(found, Request(), Usage())
    is_of_driver = "asynchronously reported" in after(found, 200)
    is_starting = re.search(_STARTING, before(found, _LAST_FRAMES)) or (is_of_driver and failure.activity == "weights")
    return replace(failure, kind="library", activity="start") if is_starting else failure


def vllm(flat: str) -> Failure | None:
    figure = r"(\d{1,9}(?:\.\d{1,6})?)"
    start = rf"Free memory on device \S{{0,9}} ?\({figure}/{figure} GiB\) on startup is less than [^(]{{1,60}}"
    if found := re.search(rf"{start}\([\d.]{{1,9}}, {figure} GiB", flat):
        free, capacity, wanted = (sized(number, "GiB") for number in found.groups())
        return Failure("library", wanted, GPU, usage=Usage(capacity.size, free.size), framework="vllm")
    if found := re.search(rf"\({SIZE} KV cache is needed, which is larger than the available", flat):
        usage = Usage(free=size_in(after(found, 60), r"memory \({}"))
        return Failure("cache", sized(found[1], found[2]), GPU, usage=usage, framework="vllm")
    signs = "No available memory for the cache blocks|number of tokens that can be stored in KV cache"
    return Failure("cache", Request(), GPU, framework="vllm") if re.search(signs, flat) else None


def _on_cpu(flat: str) -> Failure | None:
    found = re.search(
        rf"(?:DefaultCPUAllocator: [^:]{{1,40}}|Torch: not enough memory): you tried to allocate {SIZE}", flat
    )
    if not found:
        return None
    request = sized(found[1], found[2])
    if found[2].startswith("G"):  # rounded down, so 0GB is any size under one
        request = replace(request, slack=GIB) if request.size else Request()
    return _failure(found, request, Usage(), HOST)


def _on_mps(flat: str) -> Failure | None:
    if found := re.search(rf"MPS backend out of memory \(([^)]{{1,200}})\)\. Tried to allocate {SIZE}", flat):
        tensors, other = size_in(found[1], "MPS allocated: {}"), size_in(found[1], "other allocations: {}")
        process = None if tensors is None or other is None else tensors + other
        usage = Usage(size_in(found[1], "max allowed: {}"), in_use=tensors, process=process)
        return replace(_failure(found, sized(found[2], found[3]), usage), vendor="apple")
    if found := re.search(rf"Invalid buffer size: {SIZE}", flat):
        return replace(_failure(found, sized(found[1], found[2]), Usage()), vendor="apple", limit="Metal")
    return None


def _on_card(flat: str) -> Failure | None:
    opening = r"(?:(CUDA|HIP|XPU) out of memory\.|block with size larger than (\d{1,3})GB!)"
    found = re.search(rf"{opening} Tried to allocate (?:more than )?{SIZE}", flat)
    if not (found := found or re.search(rf"()()Tried to allocate {SIZE}(?=\.? \(?GPU \d)", flat)):  # pasted in part
        return None
    rest, request = after(found).partition("Tried to allocate")[0], sized(found[3], found[4])
    in_use = size_in(rest, "{} (?:is allocated by PyTorch|already allocated)")
    cached = size_in(rest, "{} is reserved by PyTorch", "{} cached")
    if in_use is not None and (reserved := size_in(rest, "{} reserved in total")) is not None:  # from 1.4 to 2.0
        cached = max(reserved - in_use, 0)
    usage = Usage(
        capacity=size_in(rest, "total capaci?ty of {}", "{} total capacity"),
        free=size_in(rest, "{} (?:is )?free"),
        in_use=in_use,
        cached=cached,
        process=size_in(rest, "this process has {}"),
        allowed=size_in(rest, "{} allowed"),
        largest_block=int(found[2]) * GIB if found[2] else None,
    )
    if usage.process is not None and not (in_use or 0) <= usage.process <= 2 * (usage.capacity or 0):
        usage = replace(usage, process=None)  # where the driver cannot tell, it is 0 or 2^64
    request = replace(request, slack=request.slack + 2 * MIB)  # it asks the driver for whole multiples of that
    vendor: Vendor | None = "intel" if found[2] else "amd" if "HIP_ALLOC" in squeezed(rest) else _VENDORS.get(found[1])
    return replace(_failure(found, request, usage), vendor=vendor)


def _of_the_driver_s_pool(flat: str) -> Failure | None:
    """The backend cudaMallocAsync."""
    if not (found := re.search("would exceed allowed memory", flat)):
        return None
    rest = after(found, 400)
    if not (asked := re.search(rf"Requested ?: {SIZE}", rest)):
        return _failure(found, Request(), Usage())
    capacity, allowed = size_in(rest, "Device limit ?: {}"), size_in(rest, r"memory fraction\) ?: {}")
    usage = Usage(
        capacity,
        free=size_in(rest, r"according to \w+\) ?: {}"),
        in_use=size_in(rest, "Currently allocated ?: {}"),
        allowed=allowed if allowed and capacity and allowed < capacity else None,
    )
    return _failure(found, sized(asked[1], asked[2]), usage)


def _failure(found: re.Match[str], request: Request, usage: Usage, device: Device = GPU) -> Failure:
    frames = before(found, _LAST_FRAMES)
    seen = [(sign.start(), name) for name, signs in _ACTIVITIES.items() for sign in re.finditer(signs, frames)]
    is_capped = usage.allowed and request.size and (usage.held or usage.in_use or 0) + request.size > usage.allowed
    return Failure(
        "torch",
        request,
        device,
        usage=usage,
        framework="torch",
        limit="set_per_process_memory_fraction" if is_capped and (usage.free or 0) > (request.size or 0) else "",
        activity=max(seen)[1] if seen else None,
    )
