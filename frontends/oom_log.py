"""Reads an out-of-memory log as pasted: what was asked for, by whom, and of which memory."""

import html
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Literal

from floodmark.analyzer.devices import GPU, HOST, Device
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph import Shape
from floodmark.analyzer.units import BITS, MIB, byte_size
from floodmark.frontends import text

# "copy" is of an array to the GPU; "library" is CUDA, cuDNN or cuBLAS starting; "warning" is no failure at all.
Kind = Literal["tensor", "array", "xla", "onnxruntime", "torch", "allocator", "copy", "library", "process", "warning"]

_SIZE = r"(\d{1,30}(?:\.\d{0,6})?) ?([KMGTPE]i?B?\b|B\b|bytes?\b)"
_SHAPE = r"((?: ?\d{1,30}L? ?,){0,31} ?\d{0,30}L? ?)"
_TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "object": "int64", "bool_": "bool"}
_NEARBY = 1500  # characters after an error that still belong to it
_BEFORE_KERAS_3 = re.compile(r"see above for traceback|Resource exhausted:|\[\[Node: |keras[/\\](src[/\\])?engine")
_HOST_WORDS = re.compile(r"(?i)cpu|host")


@dataclass(frozen=True)
class Request:
    size: int | None = None
    slack: int = 0  # how far off `size` may be, where the log rounds it
    shape: Shape | None = None
    dtype: str | None = None  # None with a shape: the log does not say, and float32 is taken


@dataclass(frozen=True)
class Failure:
    kind: Kind
    request: Request
    device: Device | None  # None where the log does not tell
    node: str = ""
    pool: int | None = None  # all that the allocator was allowed
    in_use: int | None = None
    card: str = ""
    card_bytes: int | None = None  # where the log gives the card's size
    before_keras_3: bool = False
    warned_bytes: int | None = None  # the last request that "exceeds 10% of system memory"


def read_log(log: object) -> Failure:
    """`log` is a path, "-" for standard input, the log's text, or the exception itself."""
    if isinstance(log, BaseException):
        return parse_log(f"{type(log).__name__}: {log}")
    if not isinstance(log, str | os.PathLike):
        raise FloodmarkError("The log must be a file, the error's text, or the exception.")
    given = os.fsdecode(log)
    if isinstance(log, str) and ("\n" in log or (" " in log and not os.path.exists(log))):  # noqa: PTH110 (never raises)
        try:
            return parse_log(log)
        except FloodmarkError:
            if "\n" in log or not re.search(r"\.\w{1,4}$", log):
                raise
    return parse_log(text.decode(text.read_bytes(given if log == "-" else Path(given))))


def parse_log(log: str) -> Failure:
    """The most telling error counts; of several alike, the first, since the rest follow from it."""
    flat = _flattened(log)
    failure = next((found for finder in _FINDERS if (found := finder(flat))), None)
    if failure is None:
        raise FloodmarkError(
            "The log shows no failed allocation. Paste the lines with OOM, ResourceExhausted, MemoryError or "
            "'Failed to allocate'."
        )
    if failure.kind == "torch":
        return failure
    pools = _numbers(r"\bLimit: ?(\d{1,30})", flat) or _numbers(r"memory_limit_: (\d{1,30})", flat)
    pools = pools or [megabytes * 2**20 for megabytes in _numbers(r"GPU:\d+ with (\d{1,9}) MB memory", flat)]
    card = re.search(r"device: \d+, name: ([^,]{1,60}),", flat)
    return replace(
        failure,
        pool=next(iter(pools), None) if failure.device != HOST else None,
        in_use=next(iter(_numbers(r"\bInUse: ?(\d{1,30})", flat)), None),
        card=card[1] if card else "",
        before_keras_3=_BEFORE_KERAS_3.search(flat) is not None,
        warned_bytes=next(reversed(_warned(flat)), None),
    )


def _flattened(log: str) -> str:
    """One line, so that it does not matter where a terminal or a mail has wrapped it."""
    pieces = (line.strip(" \t>") for line in text.lines(html.unescape(text.normalise(log))))
    return re.sub(r"[ \t]{2,}|\t", " ", " ".join(pieces)).replace("\\[", "[").replace("\\]", "]").replace("\\_", "_")


def _tensor(flat: str) -> Failure | None:
    found = re.search(rf"OOM when allocating tensor (?:with|of) shape ?\[{_SHAPE}\](?: and type (\w+))?", flat)
    if not found:
        return None
    after = flat[found.end() : found.end() + _NEARBY]
    place = re.match(r" on \S{0,200}?(?i:(cpu|gpu)):\d+\b(?: by allocator (\w+))?", after)
    allocator = _allocator(flat)
    request = _shaped(found[1], found[2])
    if not found[2] and allocator and request.shape:  # the allocator's line shows how wide an element is
        widths = (_shaped(found[1], dtype) for dtype in ("float32", "float16", "float64", "uint8"))
        asked = allocator.request
        request = next((r for r in widths if abs((r.size or 0) - (asked.size or 0)) <= asked.slack), request)
    device = _device(f"{place[1]} {place[2]}") if place else allocator.device if allocator else None
    if device is None and (named := re.search(r'_device="[^"]{0,100}?(?i:(cpu|gpu)):', after)):
        device = _device(named[1])
    return Failure("tensor", request, device, _node(after))


def _array(flat: str) -> Failure | None:
    pattern = rf"Unable to allocate (?:{_SIZE} for an )?array with shape \({_SHAPE}\) and data type ([\w<>|]+)?"
    found = re.search(pattern, flat)
    if not found:
        return None
    request = _shaped(found[3], found[4] or "unknown")
    if request.size is None and found[1]:
        request = replace(_sized(found[1], found[2]), shape=request.shape, dtype=request.dtype)
    return Failure("array", request, HOST)


def _xla(flat: str) -> Failure | None:
    found = re.search(
        rf"(?:Out of memory (?:while trying to allocate|allocating)|Failed to allocate request for) {_SIZE}", flat
    )
    if not found:
        return None
    exact = re.match(r" \((\d{1,30})B\)", flat[found.end() : found.end() + 40])
    request = Request(int(exact[1])) if exact else _sized(found[1], found[2])
    allocator = _allocator(flat)
    if allocator and allocator.request.slack < request.slack >= abs(
        (allocator.request.size or 0) - (request.size or 0)
    ):
        request = allocator.request
    if named := re.match(r" with allocator (\w+)", flat[found.end() : found.end() + 80]):
        return Failure("xla", request, _device(named[1]))
    is_host = "memory allocating" in found[0]  # the words of XLA's CPU client
    return Failure("xla", request, allocator.device if allocator else HOST if is_host else None)


def _onnxruntime(flat: str) -> Failure | None:
    sized = re.search(r"(?:for requested buffer of size|is smaller than requested bytes of) (\d{1,30})", flat)
    unsized = re.search(r"bad allocation|bad_alloc|CUDA failure 2: out of memory|_ALLOC_FAILED", flat)
    found = sized or (unsized if re.search("(?i)onnx ?runtime", flat) else None)
    if not found:
        return None
    nodes = re.findall(r"node\. Name: ?\\?'([^'\\]{0,300})", flat[max(0, found.start() - _NEARBY) : found.start()])
    on_gpu = re.search(
        r"CUDA failure|_ALLOC_FAILED|cudaMalloc|(?:CUDA|Tensorrt)ExecutionProvider|Arena for Cuda\b", flat
    )
    device: Device | None = GPU if on_gpu else None if sized else HOST
    return Failure("onnxruntime", Request(int(sized[1]) if sized else None), device, nodes[-1] if nodes else "")


def _torch(flat: str) -> Failure | None:
    if found := re.search(r"DefaultCPUAllocator: [^:]{1,40}: you tried to allocate (\d{1,30}) bytes", flat):
        return Failure("torch", Request(int(found[1])), HOST)
    if not (found := re.search(rf"CUDA out of memory\. Tried to allocate {_SIZE}", flat)):
        return None
    after, request = flat[found.end() : found.end() + _NEARBY], _sized(found[1], found[2])

    def size(*patterns: str) -> int | None:
        """The wording changed in PyTorch 2.1."""
        matches = (re.search(pattern.format(_SIZE), after) for pattern in patterns)
        return next((_sized(match[1], match[2]).size for match in matches if match), None)

    free, in_use = size("{} (?:is )?free"), size("{} (?:is allocated by PyTorch|already allocated)")
    cached = size("{} is reserved by PyTorch") or 0
    held = size("{} reserved in total") or (None if in_use is None else in_use + cached)
    pool = None if held is None or free is None else held + free
    request = replace(request, slack=request.slack + 2 * MIB)  # it asks the driver for whole multiples of that
    total = size("total capaci?ty of {}", "{} total capacity")
    return Failure("torch", request, GPU, pool=pool, in_use=in_use, card_bytes=total)


def _allocator(flat: str) -> Failure | None:
    """TensorFlow's BFC allocator, unless it goes on to say that the caller did without."""
    pattern = rf"(?:Allocator \((\w{{1,40}})\) r|R)an out of memory trying to allocate {_SIZE}"
    for found in re.finditer(pattern + r"(?: ?\(rounded to (\d{1,30})\))?", flat):
        after = flat[found.end() : found.end() + 120]
        if "is not a failure" not in after:
            request = Request(int(found[4]), slack=256) if found[4] else _sized(found[2], found[3])
            op = re.match(r" ?requested by op (\S+)", after)
            return Failure("allocator", request, _device(found[1] or GPU.name), op[1] if op else "")
    return None


def _copy(flat: str) -> Failure | None:
    if "Dst tensor is not initialized" not in flat:
        return None
    allocator = _allocator(flat)
    op = re.search(r"in order to run (\w+): Dst tensor", flat)
    return Failure("copy", allocator.request if allocator else Request(), GPU, op[1] if op else "")


def _without_shape(flat: str) -> Failure | None:
    """Newer kernels say no more than this."""
    if found := re.search(rf"Error allocating {_SIZE} of device memory", flat):  # Theano, under Keras 1
        return Failure("allocator", _sized(found[1], found[2]), GPU)
    if found := re.search(
        r"failed to allocate memory|OOM when allocating|Resource ?[Ee]xhausted|RESOURCE_EXHAUSTED", flat
    ):
        place = re.search(r"device:(CPU|GPU):", flat[max(0, found.start() - 200) : found.end() + 200])
        return Failure("tensor", Request(), _device(place[1]) if place else None, _node(flat[found.end() :][:_NEARBY]))
    return None


def _library(flat: str) -> Failure | None:
    if found := re.search(r"could not allocate pinned host memory of size: (\d{1,30})", flat):
        return Failure("allocator", Request(int(found[1])), HOST)
    if found := re.search(rf"ailed to allocate {_SIZE} \((\d{{1,30}}) ?(?:bytes|B)\) from device", flat):
        return Failure("library", Request(int(found[3])), GPU)
    signs = (
        "ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED|(?:not|failed to) create cu(?:dnn|blas) handle|tatus: out of memory"
    )
    return Failure("library", Request(), GPU) if re.search(signs, flat) else None


def _process(flat: str) -> Failure | None:
    signs = (
        r"MemoryError|bad_alloc|\bKilled\b|OOMKilled|oom-kill|exit code 137|Cannot allocate memory|all available RAM"
    )
    return Failure("process", Request(), HOST) if re.search(signs, flat) else None


def _warning(flat: str) -> Failure | None:
    if _warned(flat):
        return Failure("warning", Request(), HOST)
    return Failure("warning", Request(), GPU) if "ran out of memory trying to allocate" in flat.lower() else None


_FINDERS: tuple[Callable[[str], Failure | None], ...] = (
    *(_tensor, _array, _xla, _onnxruntime, _torch, _copy, _allocator),
    *(_without_shape, _library, _process, _warning),
)


def _warned(flat: str) -> list[int]:
    return _numbers(r"Allocation of (\d{1,30}) exceeds \d+% of (?:free )?system memory", flat)


def _numbers(pattern: str, flat: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, flat)]


def _device(words: str) -> Device:
    """A GPU's pinned staging memory is the host's."""
    return HOST if _HOST_WORDS.search(words) else GPU


def _node(after: str) -> str:
    found = re.search(r"(?:\[\[(?:\{\{)?[Nn]ode:? |\] name: )([^\s}\]]{1,300})", after)
    return found[1] if found else ""


def _shaped(sizes: str, type_name: str | None) -> Request:
    shape = tuple(int(size) for size in re.findall(r"\d+", sizes))
    dtype = type_name and _TYPE_NAMES.get(type_name, type_name)
    if coded := re.fullmatch(r"[<>|]([USfiu])(\d{1,9})", dtype or ""):  # NumPy's codes; a U is four bytes a character
        return Request(byte_size((*shape, int(coded[2])), "int32" if coded[1] == "U" else "int8"), 0, shape, dtype)
    return Request(byte_size(shape, dtype or "float32") if dtype in (*BITS, None) else None, 0, shape, dtype)


def _sized(number: str, unit: str) -> Request:
    """The units are powers of 1,024, with or without their "i"."""
    scale = 1024 ** ("KMGTPE".find(unit[0]) + 1)
    places = len(number.partition(".")[2])
    return Request(round(Decimal(number) * scale), slack=scale // (2 * 10**places) + (scale > 1))
