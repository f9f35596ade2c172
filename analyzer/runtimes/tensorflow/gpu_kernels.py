"""Which ops TensorFlow can run on a GPU, from its own kernel registry (benchmarks/meters/list_gpu_kernels.py)."""

import json
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any

from floodmark.analyzer.graph.ops import Op
from floodmark.analyzer.graph.placement import Kernel

# The registry lists a variable's handle as a host argument, but here that input is the variable's storage.
_VARIABLE_OPS = ("VariableShape", "VarIsInitializedOp", "Resource")


def gpu_kernel(op: Op) -> Kernel | None:
    """The first registration that accepts the op's types."""
    entry = _registry().get(op.type)
    if entry is None:
        return None
    for kernel in entry["kernels"]:
        if all(
            op.attrs[name] in allowed.split() for name, allowed in kernel.get("types", {}).items() if name in op.attrs
        ):
            inputs = _positions(op, kernel.get("host_inputs"), entry.get("inputs"), len(op.inputs))
            outputs = _positions(op, kernel.get("host_outputs"), entry.get("outputs"), len(op.outputs))
            if op.type.startswith(_VARIABLE_OPS) or op.type.endswith("VariableOp") or op.attrs.get("T") == "resource":
                return Kernel(inputs - {0}, outputs, variable=0)
            return Kernel(inputs, outputs)
    return None


def _positions(op: Op, arguments: list[int] | None, lengths: list[int | str] | None, count: int) -> frozenset[int]:
    """Where those arguments' tensors stand among the op's, when some arguments are lists."""
    if not (arguments and lengths):
        return frozenset(arguments or ())
    known = [1 if length == 1 else op.attrs.get(str(length), 0) for length in lengths]
    sizes = [count - sum(known) if length == "*" else size for length, size in zip(lengths, known, strict=True)]
    starts = [0, *accumulate(sizes)]
    return frozenset(position for argument in arguments for position in range(starts[argument], starts[argument + 1]))


@cache
def _registry() -> Any:
    return json.loads(files(__package__).joinpath("gpu_kernels.json").read_text(encoding="utf-8"))
