"""A log's own figures, in plain sentences."""

from collections.abc import Iterator

from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.analyzer.units import format_bytes
from floodmark.diagnosis import words
from floodmark.diagnosis.matching import Match
from floodmark.diagnosis.reasons import BEYOND_ANY_CARD, Reason, outside, padding
from floodmark.explain.claims import names
from floodmark.frontends.logs.failure import Activity, Buffer, Failure, Kind, Program

_LONGEST_NODE = 120
_SIZELESS: tuple[Kind, ...] = ("warning", "driver", "killed", "shared_memory", "paging_file", "algorithm", "library")
_MEANINGS: dict[Kind, str] = {
    "copy": '"Dst tensor is not initialized" means that an array from the host found no room on the GPU.',
    "cache": "The cache of past tokens gets what the weights and one step leave of vLLM's share of the card.",
    "shared_memory": "It is /dev/shm, to which Docker and Kubernetes give only 64 MiB unless told otherwise.",
    "paging_file": "Each process that loads a framework's GPU libraries is promised several GiB, used or not.",
}
_MOMENTS: dict[Activity | None, str] = {
    "weights": "It failed while weights were being loaded or moved, so a smaller batch would not help.",
    "update": "It failed in the optimizer's update. Adam keeps two more copies of each weight, whatever the batch.",
    "backward": "It failed in the backward pass, for which the forward pass's results are kept.",
    "attention": "It failed in attention, whose scores grow with the square of the sequence's length.",
    "convolution": "It failed in a convolution, so the request is its result or its workspace (temporary memory).",
    "pinning": "It failed while a batch was being pinned in RAM, of which the driver allows only so much.",
    "start": "It failed as PyTorch first opened the card, before the program had any tensor there.",
}


def evidence(failure: Failure, device: Device, reason: Reason | None) -> Iterator[str]:
    if failure.request.size is not None or failure.kind not in _SIZELESS:
        yield _request(failure)
    if reason == "corrupt_size":
        yield "Such a request comes from a size that overflowed, was negative or was never set."
        return
    if failure.kind != "warning":
        yield from _of_host(failure) if device == HOST else _of_card(failure)
    if failure.program:
        yield from _of_program(failure, failure.program)
    yield from _meaning(failure, device, reason)
    yield from _warnings(failure, device)


def assumptions(failure: Failure, device: Device) -> Iterator[str]:
    if failure.device is None:
        yield f"The log does not name the device, which is taken to be the {device.kind.upper()} (see --device)."
    if failure.request.shape is not None and failure.request.dtype is None:
        yield "The log gives no element type, and float32 is taken."


def of_match(match: Match) -> str:
    first = match.candidates[0]
    layers = names(candidate.layer for candidate in match.candidates if candidate.role == first.role)
    form = f": {_shape(first.shape)}, {match.form}" if match.form else ""
    return f"The tensor that failed is {first.role.format(layers)}{form}."


def _request(failure: Failure) -> str:
    request = failure.request
    if request.size is None:
        unread = f"The size in {failure.unread!r} cannot be read: paste that line whole."
        return unread if failure.unread else "The log does not say how much was asked for."
    if failure.vendor == "tpu" and failure.program:
        return f"The compiled step needs {format_bytes(request.size)}."
    asker = "NumPy" if failure.kind == "array" else words.framework(failure)
    shape = f" for {request.dtype or 'float32'}{_shape(request.shape)}" if request.shape is not None else ""
    where = f", at {failure.node[:_LONGEST_NODE]}" if failure.node else ""
    return words.capital(f"{asker} asked for {format_bytes(request.size)}{shape}{where}.")


def _of_host(failure: Failure) -> Iterator[str]:
    usage = failure.usage
    whole = "the limit is {}" if failure.limit else "the machine has {}"
    if parts := _given({"the process was using {}": usage.in_use, whole: usage.capacity, "{} was left": usage.free}):
        yield words.capital(f"{words.listed(parts)}.")


def _of_card(failure: Failure) -> Iterator[str]:
    usage, who = failure.usage, words.framework(failure)
    tensors = f"{who}'s tensors took {{}}"
    if failure.kind != "torch" and usage.allowed is not None:
        card = "the card" if usage.capacity is None else f"the card's {format_bytes(usage.capacity)}"
        in_use = "" if usage.in_use is None else f", and {format_bytes(usage.in_use)} of it was in use"
        yield words.capital(f"{who} had {format_bytes(usage.allowed)} of {card}{in_use}.")
    elif failure.vendor == "apple" and usage.capacity is not None:
        other = None if usage.process is None or usage.in_use is None else usage.process - usage.in_use
        parts = _given({"its tensors took {}": usage.in_use, "Metal's other buffers {}": other})
        yield _shares(f"PyTorch may take {format_bytes(usage.capacity)} of the Mac's memory", parts)
    elif usage.capacity is not None and usage.in_use is not None and usage.in_use > usage.capacity:
        yield (
            f"{tensors.format(format_bytes(usage.in_use))}, more than the card's {format_bytes(usage.capacity)}: "
            "the driver had already moved some to RAM, as it does on Windows."
        )
    else:
        sizes = {tensors: usage.in_use, f"{{}} was reserved by {who} but unused": usage.cached or None}
        parts = _given(sizes | _others(failure) | {"{} was free": usage.free})
        owner = "That memory" if failure.space else "Each TPU core" if failure.vendor == "tpu" else "The card"
        if usage.capacity is not None:
            yield _shares(f"{owner} has {format_bytes(usage.capacity)}", parts)
        elif parts:
            yield words.capital(f"{words.listed(parts)}.")
    if usage.largest_block is not None and usage.largest_block < (usage.free or failure.request.size or 0):
        yield f"The largest block to be had is {format_bytes(usage.largest_block)}."


def _others(failure: Failure) -> dict[str, int | None]:
    usage, who = failure.usage, words.framework(failure)
    foreign = outside(usage)
    if not foreign or usage.process is None or usage.held is None:
        return {f"{{}} was held outside {who}, by the driver or other programs": foreign or None}
    own = min(max(usage.process - usage.held, 0), foreign)
    return {"this process held {} more": own or None, "other processes and the driver held {}": foreign - own or None}


def _of_program(failure: Failure, program: Program) -> Iterator[str]:
    sizes = {"{} of arguments": program.arguments, "{} of results": program.results}
    parts = _given(sizes | {"{} of temporary arrays": program.temporaries})
    if failure.vendor == "tpu":
        yield from [f"That includes {words.listed(parts)}."] * bool(parts)
    elif program.total is not None:
        yield _shares(f"The compiled step needs {format_bytes(program.total)}", parts)
    if padded := padding(failure):
        yield f"Padding takes {format_bytes(padded)} in the buffers that the log lists."
    alike: dict[tuple[int, str], list[Buffer]] = {}
    for buffer in program.buffers:
        alike.setdefault((buffer.size, buffer.shape), []).append(buffer)
    groups = sorted(alike.values(), key=lambda group: -group[0].size * len(group))
    for opening, group in zip(("The largest in the log's list of arrays", "Next", "Then"), groups, strict=False):
        yield f"{opening}: {_buffers(group)}."


def _buffers(group: list[Buffer]) -> str:
    first = group[0]
    size = f"{len(group)} x {format_bytes(first.size)}" if len(group) > 1 else format_bytes(first.size)
    origin = "an argument" if first.is_argument else f"from {first.op}" if first.op else ""
    origin = f"{origin} at {first.line}".strip() if first.line else origin
    origin = f"the first {origin}" if origin and len(group) > 1 else origin
    return " ".join(filter(None, (size, first.shape and f"for {first.shape}"))) + (f", {origin}" if origin else "")


def _meaning(failure: Failure, device: Device, reason: Reason | None) -> Iterator[str]:
    if failure.kind in _MEANINGS:
        yield _MEANINGS[failure.kind]
    if failure.kind == "xla" and not failure.program and failure.vendor != "tpu":
        yield "The request may be one array, or all of a step's temporary arrays, which XLA asks for as one block."
    if reason == "driver" and failure.request.size:
        yield "No card is that large. The request is sized by what the driver calls free, so the driver is at fault."
    elif reason == "driver" and failure.kind == "library":
        yield "cuDNN could not start though there was room, so it probably does not suit the driver or the framework."
    elif reason == "driver":
        yield "The error blames the version of the driver or its libraries, or a card that is not available."
    elif reason == "library" and failure.framework in ("tensorflow", "jax"):
        retry = " After such a refusal it tries less, and often goes on." if failure.request.size else ""
        yield f"{words.framework(failure)} takes most of a card at once, and its libraries need room too.{retry}"
    elif reason == "library" and failure.framework == "torch" and failure.activity != "start":
        yield "The card may be full, of this program's tensors or another's. An index out of range can also end so."
    elif reason == "limit":
        yield _limit(failure)
    elif reason == "request_too_large" and failure.limit == "Metal":
        yield "Metal, Apple's GPU interface, limits the size of one buffer."
    elif reason == "request_too_large" and device.is_gpu and (failure.request.size or 0) > BEYOND_ANY_CARD:
        yield "No card is that large."
    elif reason == "request_too_large" and failure.kind == "torch" and device.is_gpu and not failure.activity:
        yield "It is one tensor, or the workspace (temporary memory) of one op, such as a convolution."
    elif reason == "killed" and failure.in_worker:
        yield "It was a worker of a DataLoader. Each holds batches, and over time its own copy of the data set's lists."
    is_of_last_frames = failure.framework in ("torch", "onnxruntime") or failure.activity == "convolution"
    if is_of_last_frames and device != HOST and failure.kind != "algorithm" and failure.activity in _MOMENTS:
        is_about_the_model = reason in (None, "full", "request_too_large") and failure.kind != "library"
        yield from [_MOMENTS[failure.activity]] * (is_about_the_model or failure.activity == "start")


def _limit(failure: Failure) -> str:
    if failure.limit == "memory_limit":
        return "That share is a round number, and so probably set by memory_limit."
    allowed = "" if failure.usage.allowed is None else f", at {format_bytes(failure.usage.allowed)}"
    return f"The limit is set by {failure.limit}{allowed}."


def _warnings(failure: Failure, device: Device) -> Iterator[str]:
    if failure.compiled:
        need, limit = map(format_bytes, failure.compiled)
        yield (
            f"XLA warned that the program needs {need} even with recomputation, against a limit of {limit}. "
            "Such a program usually fails when it runs."
        )
    elif failure.kind == "warning" and device.is_gpu:
        yield "An optional workspace (temporary memory) was refused, so the runtime took a slower way and went on."
    if failure.warned_bytes is not None:
        yield (
            f'"Exceeds 10% of system memory" is a mere warning, of a request for {format_bytes(failure.warned_bytes)} '
            "of RAM. TensorFlow prints it for any large tensor, and goes on."
        )


def _given(sizes: dict[str, int | None]) -> list[str]:
    return [phrase.format(format_bytes(size)) for phrase, size in sizes.items() if size is not None]


def _shares(whole: str, parts: list[str]) -> str:
    return f"{whole}: {words.listed(parts)}." if parts else f"{whole}."


def _shape(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"
