"""The wordings of ONNX Runtime, from any language."""

import re

from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.frontends.logs.failure import Failure, Request, Usage
from floodmark.frontends.logs.figures import before, numbers, squeezed

SIGNS = r"(?i:onnx ?runtime)|\[ErrorCode:|Ort(?:Run|Exception)|ERROR_CODE: |status code returned"
_ON_CARD = r"(?:CUDA|HIP) failure 2: out of memory|_ALLOC_FAILED|8007000E|2 \(out of memory\)|out of GPU resources"
_PROVIDERS = r"cudaMalloc|(?:CUDA|Tensorrt|Dml|ROCM)ExecutionProvider|Arena for Cuda\b|\[GPU\]|max buffer size"


def request(flat: str) -> Failure | None:
    asked = re.search(
        r"(?:for requested buffer of size|is smaller than requested bytes of|to allocate a buffer of size"
        r"|memory object allocation: requested|Buffer size \((?=\d{1,30}\) exceeds the max)) ?(\d{1,30})",
        flat,
    )
    if not asked and not re.search(SIGNS, flat):
        return None
    if not (found := asked or re.search(rf"bad allocation|bad_alloc|{_ON_CARD}", flat)):
        return None
    starting = r"expr=(?:cu(?:blas(?:Lt)?|dnn)Create|cudaSetDevice|cudaStreamCreate\w{0,20})\("
    if not asked and re.search(starting, squeezed(flat)):
        return Failure("library", Request(), GPU, framework="onnxruntime")
    nodes = re.findall(r"running (\w{1,60}) node\. Name: ?\\?'([^'\\]{0,300})", before(found))
    op, node = nodes[-1] if nodes else ("", "")
    device: Device | None = None if asked and "a buffer of size" not in found[0] else HOST  # those are WebAssembly's
    if re.search(f"{_ON_CARD}|{_PROVIDERS}", flat):
        device = GPU
    left = numbers(r"Available memory of (\d{1,30}) $", before(found, 60))
    return Failure(
        "onnxruntime",
        Request(int(asked[1]) if asked else None),
        device,
        node,
        Usage(free=left[0] if left else None),
        framework="onnxruntime",
        limit="gpu_mem_limit, or the arena's max_mem" if "is smaller than" in found[0] else "",
        activity="convolution" if "Conv" in op else None,
    )
