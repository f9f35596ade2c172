"""What a log says by itself, in plain sentences."""

from collections.abc import Iterator

from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.units import format_bytes
from floodmark.diagnosis.matching import Match
from floodmark.explain.causes import names
from floodmark.frontends.logs.failure import Failure, Kind

MEMORY: dict[Device, str] = {HOST: "the host's RAM", GPU: "the GPU's memory"}
OTHER_USERS: dict[Device, str] = {
    GPU: "Look in nvidia-smi for another process or notebook: TensorFlow and JAX take most of a card at once. "
    "Models built earlier in the same process hold memory too, until keras.backend.clear_session().",
    HOST: "Look for data held in RAM, other processes, a container's limit, 32-bit Python, or models built in a loop.",
}
_ASKER: dict[Kind, str] = {
    "array": "NumPy",
    "xla": "XLA",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
    "library": "The CUDA driver",
}
_MEANING: dict[Kind, str] = {
    "xla": "XLA asks for all of a step's temporaries as one block, so the request is usually no single tensor.",
    "copy": '"Dst tensor is not initialized" means that an array from the host found no room on the GPU.',
    "library": "It ran out outside the framework's pool, so the card was probably full before the model ran.",
    "driver": "Update the driver, or install a build of the framework for the CUDA and cuDNN that you have.",
    "process": "The process was refused RAM, or was killed for using too much.",
}


def from_log(failure: Failure, device: Device) -> Iterator[str]:
    if failure.kind == "warning":
        yield "The log shows no failed allocation, only a warning."
        if device.is_gpu and not failure.compiled:
            yield "The allocator refused an optional workspace, so the runtime took a slower algorithm and went on."
    elif failure.kind == "driver":
        yield "The log shows no failed allocation. It blames the version of the GPU's driver or libraries."
    elif failure.request.is_corrupt:
        yield f"The size is corrupt, and no amount of memory would help. {_request(failure)}"
    elif failure.limit:
        likely = "which is a round number, and so probably" if failure.limit == "memory_limit" else "which is"
        yield f"The process reached its share of {MEMORY[device]}, {likely} set by {failure.limit}. {_request(failure)}"
    elif failure.kind == "onnxruntime" and failure.device is None:  # its arena has the same words on every device
        yield f"Memory ran out: the card's if the session uses one, and otherwise the host's RAM. {_request(failure)}"
    else:
        yield f"It is {MEMORY[device]} that ran out. {_request(failure)}"
    if failure.kind in _MEANING and not failure.request.is_corrupt:
        yield _MEANING[failure.kind]
    if failure.compiled:
        need, limit = map(format_bytes, failure.compiled)
        yield (
            f"XLA warned that the program needs {need} even with recomputation, against a limit of {limit}. "
            "Such a program usually fails when it runs."
        )
    if failure.warned_bytes is not None:
        yield (
            f'"Exceeds 10% of system memory" is a mere warning, of a request for {format_bytes(failure.warned_bytes)} '
            "of RAM. TensorFlow prints it for any large tensor, and goes on."
        )
    if failure.pool is not None and failure.kind != "warning":
        in_use = "" if failure.in_use is None else f", and {format_bytes(failure.in_use)} of it was in use"
        yield f"{owner(failure)} had {format_bytes(failure.pool)} of the card{in_use}."


def owner(failure: Failure) -> str:
    """Of the pool."""
    return {"torch": "PyTorch", "xla": "XLA"}.get(failure.kind, "TensorFlow")


def assumptions(failure: Failure, device: Device) -> Iterator[str]:
    request = failure.request
    if failure.device is None:
        yield f"The log does not name the device, which is taken to be the {device.kind.upper()} (see --device)."
    if request.shape is not None and request.dtype is None:
        yield "The log gives no element type, and float32 is taken."
    if request.slack:
        yield f"The log rounds the size, which may be off by {format_bytes(request.slack)}."


def of_match(match: Match) -> str:
    first = match.candidates[0]
    layers = names(candidate.layer for candidate in match.candidates if candidate.role == first.role)
    form = f": {_shape(first.shape)}, {match.form}" if match.form else ""
    return f"The tensor that failed is {first.role.format(layers)}{form}."


def _request(failure: Failure) -> str:
    request, asker = failure.request, _ASKER.get(failure.kind, "TensorFlow")
    if request.size is None:
        unread = f"The size in {failure.unread!r} cannot be read: paste that line whole."
        return unread if failure.unread else "The log does not say how much was asked for."
    shape = f" for {request.dtype or 'float32'}{_shape(request.shape)}" if request.shape is not None else ""
    where = f", at {failure.node}" if failure.node else ""
    verb = "was asked for" if failure.kind == "library" else "asked for"
    return f"{asker} {verb} {format_bytes(request.size)} ({request.size:,} bytes){shape}{where}."


def _shape(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"
