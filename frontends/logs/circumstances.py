"""What a log shows around its error: the framework, the card's maker, and what the program was doing."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.units import MIB
from floodmark.frontends.logs.failure import Activity, Failure, Framework, Usage, Vendor
from floodmark.frontends.logs.wordings import onnxruntime, tensorflow, xla

_Name = TypeVar("_Name")

# In each table the more particular comes first: JAX prints TensorFlow's paths, and ROCm's builds some of CUDA's words.
_FRAMEWORKS: dict[Framework, str] = {
    "torch": r"\b(?:py)?torch(?:_xla|run)?[/\\.]|</torch_|DataLoader worker|THC|CUDA error: |cuDNN error: ",
    "jax": r"\bjax(?:lib)?[/\\.]|(?:Xla|Jax)RuntimeError|\bp?jit\(|pjrt_|external/org_tensorflow",
    "onnxruntime": onnxruntime.SIGNS,
    "tensorflow": r"(?i:tensorflow|keras)|ResourceExhaustedError|cuDNN failed to init|op_kernel\.cc|gpu_device\.cc",
}
_VENDORS: dict[Vendor, str] = {
    "amd": r"\bHIP[ _]|\bhip[A-Z ]|rocm_(?:driver|executor)|ROCMExecution|[Mm][Ii][Oo]pen|name: (?:AMD|Radeon)",
    "apple": r"kIOGPUCommandBuffer|MPS backend|name: METAL",
    "intel": r"\bXPU\b|UR_RESULT_|\bPI_ERROR_|ZE_RESULT_",
    "directml": r"device:DML|Dml(?:Allocat|Execution|Committed)|8007000E|GPU video memory",
    "nvidia": r"CUDA|\bcuda|(?i:cudnn|cublas|nvidia)|\bCuda |THC|name: (?:Tesla|GeForce|Quadro)",
}
_ACTIVITIES: dict[Activity, str] = {
    "convolution": "determine best cudnn convolution",
    "weights": r"\b(?:(?:load|set|get|save|add)_weights?|load_model|from_pre(?:set|trained)|load_own_variables)\b"
    r"|numpy_helper",
    "batch": r"op_kernel\.cc[^A-Z]{0,20}(?:Resource exhausted|RESOURCE_EXHAUSTED|Unknown|UNKNOWN): \w*MemoryError"
    r"|generator_py_func|PyFunc|_get_batches_of_transformed_samples|data_generation|py_dataset_adapter|collate"
    r"|(?:train|test|predict)_on_batch|in DataLoader worker process",
    "dataset": r"\.(?:fit|predict|evaluate)\(|data_adapter|from_tensor_slices|to_categorical|train_test_split",
}
_BEFORE_KERAS_3 = re.compile(r"see above for traceback|Resource exhausted:|\[\[Node: |keras[/\\](src[/\\])?engine")
_ROUND_POOLS = 512 * MIB, 1000 * MIB  # as people write a memory_limit


def with_circumstances(failure: Failure, flat: str) -> Failure:
    if failure.request.size is None and failure.kind in ("tensor", "array", "torch", "xla"):
        passage = re.search(r"allocating tensor (?:with|of) shape.{1,50}|to allocate -?\d.{1,50}", flat)
        failure = replace(failure, unread=passage[0] if passage else "")
    failure = replace(
        failure,
        framework=failure.framework or _first(_FRAMEWORKS, flat),
        vendor=None if failure.device == HOST else failure.vendor or _first(_VENDORS, flat),
        in_worker=re.search(r"DataLoader worker|encountered in worker|w\.start\(\)", flat) is not None,
    )
    if failure.kind in ("torch", "onnxruntime"):  # their finders read the last frames
        return failure
    failure = replace(failure, activity=failure.activity or _first(_ACTIVITIES, flat))
    return _with_pool(failure, flat) if failure.framework in ("tensorflow", "jax", None) else failure


def _with_pool(failure: Failure, flat: str) -> Failure:
    card = re.search(r"device: \d+, name: ([^,]{1,60}),", flat)
    failure = replace(
        failure,
        card=card[1] if card else "",
        before_keras_3=_BEFORE_KERAS_3.search(flat) is not None,
        warned_bytes=next(reversed(tensorflow.warned(flat)), None),
        compiled=xla.compiled_need(flat),
    )
    if failure.device == HOST or failure.usage != Usage():
        return failure
    usage = tensorflow.pool_usage(flat)
    is_round = usage.allowed and failure.framework != "jax" and any(usage.allowed % x == 0 for x in _ROUND_POOLS)
    return replace(failure, usage=usage, limit="memory_limit" if is_round else "")


def _first(signs: Mapping[_Name, str], flat: str) -> _Name | None:
    return next((name for name, pattern in signs.items() if re.search(pattern, flat)), None)
