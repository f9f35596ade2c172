"""The wordings of GPUs' drivers and libraries, and of frameworks that pass them on."""

import re

from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.frontends.logs.failure import Failure, Request, Usage
from floodmark.frontends.logs.figures import SIZE, after, size_in, sized

_REFUSALS = (
    r"ERROR_OUT_OF_(?:DEVICE_)?MEMORY|ErrorOutOf(?:Device)?Memory|ERROR_OutOfMemory|_STATUS_ALLOC_FAILED"
    r"|cudaErrorMemoryAllocation|miopenStatusAllocFailed|CL_MEM_OBJECT_ALLOCATION_FAILURE|PI_ERROR_OUT_OF_RESOURCES"
    r"|tatus: out of memory|\b(?i:cuda|hip).{0,80}?(?:error|fail|\(2 vs\. 0\)).{0,40}?out of memory"
    r"|Cuda Runtime \(out of memory\)|not enough GPU video memory"
)
_STARTING = (
    r"(?:not|failed to) create cu(?:dnn|blas) handle|cuDNN failed to initialize|DNN library initialization failed"
    r"|(?:ALLOC_FAILED|NOT_INITIALIZED) when calling cu(?:blas|sparse|solverDn)Create|CUDNN_STATUS_NOT_INITIALIZED"
)
_CONTEXT = r"cuDevicePrimaryCtxRetain|cuCtxCreate|cuInit|implicit initialization|initializing StreamExecutor"


def request(flat: str) -> Failure | None:
    """Of frameworks that floodmark does not analyse."""
    if found := re.search(r"Out of memory allocating ([\d,]{1,30}) bytes \(allocated so far: ([\d,]{1,30})", flat):
        size, held = (int("0" + figure.replace(",", "")) for figure in found.groups())  # CuPy
        return Failure("allocator", Request(size), GPU, usage=Usage(in_use=held), vendor="nvidia")
    if found := re.search(r"out of resource: shared memory, Required: (\d{1,30}), Hardware limit: (\d{1,30})", flat):
        return Failure("allocator", Request(int(found[1])), GPU, usage=Usage(int(found[2])), space="shared memory")
    others = (
        rf"Error allocating {SIZE} of device memory",  # Theano, under Keras 1
        rf"out of memory to allocate {SIZE} \(total",  # CuPy, before 7
        rf"Cannot allocate {SIZE} memory on GPU",  # Paddle
        rf"allocating {SIZE} on device \d+: cudaMalloc failed",  # llama.cpp
        rf"Requested amount of GPU memory \({SIZE}\) could not be allocated",  # TensorRT
        rf"Could not allocate tensor with {SIZE}",  # DirectML
    )
    for pattern in others:
        if found := re.search(pattern, flat):
            usage = Usage(free=size_in(after(found, 200), "available memory is only {}"))
            return Failure("allocator", sized(found[1], found[2]), GPU, usage=usage)
    return None


def refusal(flat: str) -> Failure | None:
    if found := re.search(r"(?:could not allocate pinned host memory of size:|failed to alloc) (\d{1,30})", flat):
        return Failure("allocator", Request(int(found[1])), HOST)
    exact = rf"{SIZE} \((\d{{1,30}}) ?(?:bytes|B)\)"
    if found := re.search(rf"ailed to allocate (?:device memory of |(?=.{{1,60}}\) from device)){exact}", flat):
        return Failure("library", Request(int(found[3])), GPU)
    if "out of memory" not in flat and not re.search("(?i)out_?of_?|alloc|video", flat):
        return None
    if not re.search(_REFUSALS, flat):
        return None
    return start(flat) or Failure("library" if re.search(_CONTEXT, flat) else "card", Request(), GPU)


def driver(flat: str) -> Failure | None:
    signs = (
        "driver version is insufficient|[Pp]ossibly insufficient driver|Loaded runtime CuDNN library|DRIVER_MISMATCH"
        "|driver on your system is too old|Driver/library version mismatch|busy or unavailable"
    )
    return Failure("driver", Request(), GPU) if re.search(signs, flat) else None


def start(flat: str) -> Failure | None:
    if not re.search(_STARTING, flat):
        return None
    free, capacity = size_in(flat, "Memory usage: {} free"), size_in(flat, "bytes free, {} total")
    return Failure("library", Request(), GPU, usage=Usage(capacity, free))


def algorithm(flat: str) -> Failure | None:
    if "Failed to determine best cudnn convolution algorithm" in flat:  # XLA
        return Failure("algorithm", Request(), GPU)
    signs = "Unable to find a valid cuDNN algorithm|was unable to find an engine to execute|No algorithm worked"
    if not (found := re.search(signs, flat)):
        return None
    return Failure("algorithm", Request(), GPU, framework="tensorflow" if "worked" in found[0] else "torch")


def any_error(flat: str) -> Failure | None:
    """The last resort: an error in words that no other finder knows."""
    if not (found := re.search(r"(?i)(?:error|exception|fatal)\w{0,20}[:\]].{0,120}?out[ _]?of[ _]?memory", flat)):
        return None
    is_of_card = re.search(r"(?i)gpu|vram|device", found[0] + after(found, 60))
    return Failure("allocator", Request(), GPU if is_of_card else None)
