"""List the kernels of ONNX Runtime's CUDA provider. Needs onnxruntime-gpu, and a card or the stub.

Usage: stub_gpu/run.py -- python list_cuda_kernels.py > analyzer/runtimes/onnxruntime/cuda_kernels.json

An op has rows of the first and last opset, and the element types that its data may have there.
"""

import json
from collections import defaultdict

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

NAMES = {"float": "float32", "double": "float64"}
SCHEMAS = defaultdict(list)
for each in runtime.get_all_operator_schema():
    SCHEMAS[each.domain, each.name].append(each)


def first_types(kernel) -> set[str]:
    """Those of its first input, or with no constraint on that, any."""
    schemas = [x for x in SCHEMAS[kernel.domain, kernel.op_name] if x.since_version <= kernel.version_range[0]]
    schema = max(schemas, key=lambda x: x.since_version, default=None)
    slot = kernel.op_name == "Where"
    formal = schema.inputs[slot].typeStr if schema and schema.inputs else ""
    names = (name[7:-1] for name in kernel.type_constraints.get(formal, ()) if name.startswith("tensor("))
    return {NAMES.get(name, name) for name in names} or {"any"}


def opsets(kernel) -> tuple[int, int]:
    """A kernel with no last opset serves only until the op's next version."""
    first, last = kernel.version_range
    later = [x.since_version for x in SCHEMAS[kernel.domain, kernel.op_name] if x.since_version > first]
    return first, min(later, default=1000) - 1 if last > onnx.defs.onnx_opset_version() else last


found: dict[str, dict[tuple[int, int], set[str]]] = defaultdict(lambda: defaultdict(set))
for kernel in runtime.get_all_opkernel_def():
    if kernel.provider == "CUDAExecutionProvider" and "nhwc" not in kernel.domain:
        found[f"{kernel.domain}.{kernel.op_name}".lstrip(".")][opsets(kernel)] |= first_types(kernel)
rows = {op: [[*span, " ".join(sorted(types))] for span, types in sorted(found[op].items())] for op in sorted(found)}
print("{\n" + ",\n".join(f"{json.dumps(op)}: {json.dumps(row)}" for op, row in rows.items()) + "\n}")
