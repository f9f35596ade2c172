"""How each runtime words a failed allocation. Each finder takes the log as one line."""

import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.units import BITS, MIB, byte_size
from floodmark.frontends.logs.failure import Failure, Request

SIZE = r"(\d{1,30}(?:\.\d{0,6})?) ?([KMGTPE]i?B?\b|B\b|bytes?\b)"
_SHAPE = r"((?: ?\d{1,30}L? ?,){0,31} ?\d{0,30}L? ?)"
_TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "object": "int64", "bool_": "bool"}
_NEARBY = 1500  # characters after an error that still belong to it
_HOST_WORDS = re.compile(r"(?i)cpu|host")
_OF_ONNX_RUNTIME = re.compile(r"(?i:onnx ?runtime)|\[ErrorCode:|Ort(?:Run|Exception)|ERROR_CODE: |status code returned")
# What glibc and bash call SIGKILL, in each of their common languages.
_KILLED = (
    "Killed|Get\xf6tet|Processus arr\xeat\xe9|Tu\xe9|Matado|Ucciso|Morto|Unicestwiony|Ge\xeblimineerd|D\xf6dad|Zabit|"
    "Tapettu|Kil\u0151ve|Dr\xe6bt|Sl\xe5et ihjel|Terbunuh|Dibunuh|S\xfcre\xe7 durduruldu|\xd6ld\xfcr\xfcld\xfc|"
    "\u0423\u0431\u0438\u0442\u043e?|\u0412\u0431\u0438\u0442(?:\u043e|\u0438\u0439)|"
    "\u5f37\u5236\u7d42\u4e86|\u5df2\u6740\u6b7b|\u5f37\u5236\u7d50\u675f|\uc8fd\uc5c8\uc74c|"
    "B\u1ecb (?:bu\u1ed9c k\u1ebft th\xfac|gi\u1ebft)"
)


def _tensor(flat: str) -> Failure | None:
    found = re.search(rf"OOM when allocating tensor (?:with|of) shape ?\[{_SHAPE}\](?: and type (\w+))?", flat)
    if not found:
        return None
    after = flat[found.end() : found.end() + _NEARBY]
    place = re.match(r"\w{0,9}?on\S{0,200}?(?i:(cpu|gpu)):\d+(?:byallocator(\w{1,12}))?", _squeezed(after))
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
    pattern = rf"Unable to allocate (?:{SIZE} for an )?array with shape \({_SHAPE}\) and data type ([\w<>|]+)?"
    found = re.search(pattern, flat)
    if not found:
        return None
    request = _shaped(found[3], found[4] or "unknown")
    if request.size is None and found[1]:
        request = replace(sized(found[1], found[2]), shape=request.shape, dtype=request.dtype)
    return Failure("array", request, HOST)


def _xla(flat: str) -> Failure | None:
    if found := re.search(rf"Attempting to (?:allocate|reserve) {SIZE}[^.]{{0,40}}\. That was not possible", flat):
        return Failure("xla", sized(found[1], found[2]), GPU)
    if found := re.search(rf"Ran out of memory in memory space \w+\. Used {SIZE}", flat):
        return Failure("xla", sized(found[1], found[2]), GPU)
    found = re.search(
        rf"(?:Out of memory (?:while trying to allocate|allocating)|Failed to allocate request for) {SIZE}", flat
    )
    if not found:
        return None
    exact = re.match(r" \((\d{1,30})B\)", flat[found.end() : found.end() + 40])
    request = Request(int(exact[1])) if exact else sized(found[1], found[2])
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
    asked = re.search(
        r"(?:for requested buffer of size|is smaller than requested bytes of|to allocate a buffer of size"
        r"|memory object allocation: requested|Buffer size \((?=\d+\) exceeds the max)) ?(\d{1,30})",
        flat,
    )
    if not asked and not _OF_ONNX_RUNTIME.search(flat):
        return None
    on_card = r"(?:CUDA|HIP) failure 2: out of memory|_ALLOC_FAILED|8007000E|2 \(out of memory\)|out of GPU resources"
    if not (found := asked or re.search(rf"bad allocation|bad_alloc|{on_card}", flat)):
        return None
    starting = r"expr=(?:cu(?:blas(?:Lt)?|dnn)Create|cudaSetDevice|cudaStreamCreate\w*)\("
    if not asked and re.search(starting, _squeezed(flat)):
        return Failure("library", Request(), GPU)
    nodes = re.findall(r"node\. Name: ?\\?'([^'\\]{0,300})", flat[max(0, found.start() - _NEARBY) : found.start()])
    providers = r"cudaMalloc|(?:CUDA|Tensorrt|Dml|ROCM)ExecutionProvider|Arena for Cuda\b|\[GPU\]|max buffer size"
    in_wasm = "a buffer of size" in found[0]
    device: Device | None = (
        GPU if re.search(f"{on_card}|{providers}", flat) else None if asked and not in_wasm else HOST
    )
    limit = "gpu_mem_limit, or the arena's max_mem" if "is smaller than" in found[0] else ""
    return Failure("onnxruntime", Request(int(asked[1]) if asked else None), device, "".join(nodes[-1:]), limit=limit)


def _torch(flat: str) -> Failure | None:
    if found := re.search(r"DefaultCPUAllocator: [^:]{1,40}: you tried to allocate (\d{1,30}) bytes", flat):
        return Failure("torch", Request(int(found[1])), HOST)
    if found := re.search(rf"MPS backend out of memory \([^)]{{1,200}}\)\. Tried to allocate {SIZE}", flat):
        return Failure("torch", sized(found[1], found[2]), GPU)
    if not (found := re.search(rf"(?:CUDA|HIP|XPU) out of memory\. Tried to allocate (?:more than )?{SIZE}", flat)):
        return Failure("torch", Request(), GPU) if re.search("(?:CUDA|HIP|XPU) out of memory", flat) else None
    after, request = flat[found.end() : found.end() + _NEARBY], sized(found[1], found[2])

    def size(*patterns: str) -> int | None:
        """The wording changed in PyTorch 2.1."""
        matches = (re.search(pattern.format(SIZE), after) for pattern in patterns)
        return next((sized(match[1], match[2]).size for match in matches if match), None)

    free, in_use = size("{} (?:is )?free"), size("{} (?:is allocated by PyTorch|already allocated)")
    cached = size("{} is reserved by PyTorch") or 0
    held = size("{} reserved in total") or (None if in_use is None else in_use + cached)
    pool = None if held is None or free is None else held + free
    request = replace(request, slack=request.slack + 2 * MIB)  # it asks the driver for whole multiples of that
    total = size("total capaci?ty of {}", "{} total capacity")
    allowed = size("{} allowed")
    limit = "set_per_process_memory_fraction" if allowed and pool and allowed < pool else ""
    return Failure("torch", request, GPU, pool=allowed if limit else pool, in_use=in_use, card_bytes=total, limit=limit)


def _allocator(flat: str) -> Failure | None:
    """TensorFlow's BFC allocator, unless it goes on to say that the caller did without."""
    pattern = rf"(?:Allocator \((\w{{1,40}})\) r|R)an out of memory trying to allocate {SIZE}"
    for found in re.finditer(pattern, flat):
        after = flat[found.end() : found.end() + 160]
        if not re.match(r"i?B?[^(]{0,60}isnotafailure", _squeezed(after)):
            exact = re.match(r"i?B?\(roundedto(\d{1,30})\)", _squeezed(after))
            request = Request(int(exact[1]), slack=256) if exact else sized(found[2], found[3])
            op = re.search(r"requested by op (\S+)", after)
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
    if found := re.search(r"cuMemAllocAsync failed to allocate (\d{1,30})", flat):
        return Failure("allocator", Request(int(found[1])), GPU)
    if found := re.search(rf"Error allocating {SIZE} of device memory", flat):  # Theano, under Keras 1
        return Failure("allocator", sized(found[1], found[2]), GPU)
    errors = "(failed to allocate memory|OOM when allocating)|Resource ?[Ee]xhausted|RESOURCE_EXHAUSTED"
    for found in re.finditer(errors, flat):
        if not found[1] and re.search("CUBIN|MemoryError|CUDA_ERROR", _squeezed(flat[found.end() : found.end() + 110])):
            continue
        place = re.search(r"device:(CPU|GPU):", flat[max(0, found.start() - 200) : found.end() + 200])
        return Failure("tensor", Request(), _device(place[1]) if place else None, _node(flat[found.end() :][:_NEARBY]))
    return None


def _library(flat: str) -> Failure | None:
    if found := re.search(r"could not allocate pinned host memory of size: (\d{1,30})", flat):
        return Failure("allocator", Request(int(found[1])), HOST)
    exact = rf"{SIZE} \((\d{{1,30}}) ?(?:bytes|B)\)"
    if found := re.search(rf"ailed to allocate (?:device memory of |(?=.{{1,60}}\) from device)){exact}", flat):
        return Failure("library", Request(int(found[3])), GPU)
    signs = "ERROR_OUT_OF_(?:DEVICE_)?MEMORY|_STATUS_ALLOC_FAILED|(?:tatus|(?:CUDA|HIP) error): out of memory"
    return Failure("library", Request(), GPU) if re.search(signs, flat) else None


def _process(flat: str) -> Failure | None:
    """A progress bar ends in no newline, so the shell's word may follow anything."""
    signs = (
        rf"MemoryError|bad_alloc|bad allocation|(?:{_KILLED})(?![a-z])|(?:zsh:|\d|\+) killed\b|\(killed\)|SIGKILL"
        r"|oom[-_]kill|[Ee]xit(?:ed with)? code:? (?:137|-9)\b|Cannot allocate memory|all available RAM"
        r"|task \d+: Out Of Memory|Exceeded job memory limit|WinError 1455|paging file is too small"
        r"|(?:out of|insufficient|allocate) shared memory"
    )
    return Failure("process", Request(), HOST) if re.search(signs, flat) else None


def _driver(flat: str) -> Failure | None:
    signs = (
        "driver version is insufficient|[Pp]ossibly insufficient driver|Loaded runtime CuDNN library|DRIVER_MISMATCH"
        "|driver on your system is too old"
    )
    return Failure("driver", Request(), GPU) if re.search(signs, flat) else None


def _handle(flat: str) -> Failure | None:
    return (
        Failure("library", Request(), GPU)
        if re.search("(?:not|failed to) create cu(?:dnn|blas) handle", flat)
        else None
    )


def _warning(flat: str) -> Failure | None:
    if compiled_need(flat) or "ran out of memory trying to allocate" in flat.lower() or "Skipping tactic" in flat:
        return Failure("warning", Request(), GPU)
    return Failure("warning", Request(), HOST) if warned(flat) else None


FINDERS: tuple[Callable[[str], Failure | None], ...] = (
    *(_tensor, _array, _xla, _onnxruntime, _torch, _copy, _allocator),
    *(_without_shape, _library, _process, _driver, _handle, _warning),
)


def compiled_need(flat: str) -> tuple[int, int] | None:
    """From the warning of XLA's rematerialization pass: what the program still needs, and the limit."""
    exact = r"(?: \((\d{1,30}) bytes\))?"
    found = re.search(
        rf"memory use below {SIZE}{exact} by rematerialization.{{1,3}}only reduced to {SIZE}{exact}", flat
    )
    if not found:
        return None
    limit, need = (int(found[at + 2] or sized(found[at], found[at + 1]).size or 0) for at in (1, 4))
    return need, limit


def warned(flat: str) -> list[int]:
    return numbers(r"Allocation of (\d{1,30}) exceeds \d+% of (?:free )?system memory", flat)


def numbers(pattern: str, flat: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, flat)]


def _squeezed(passage: str) -> str:
    """For words that change an error's meaning, which must be found wherever a wrap has put or lost a space."""
    return passage.replace(" ", "")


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


def sized(number: str, unit: str) -> Request:
    """The units are powers of 1,024, with or without their "i"."""
    scale = 1024 ** ("KMGTPE".find(unit[0]) + 1)
    places = len(number.partition(".")[2])
    return Request(round(Decimal(number) * scale), slack=scale // (2 * 10**places) + (scale > 1))
