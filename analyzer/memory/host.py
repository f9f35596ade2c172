"""What the host's RAM holds besides the step: the process, and the arrays of a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from floodmark.analyzer.graph.ops import Op, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.execution import Execution
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline
from floodmark.analyzer.units import KIB, MIB

# Resident bytes after a tiny model has run on the CPU. For TensorFlow, see benchmarks/data/fit_copies.json.
TENSORFLOW_PROCESS, ONNXRUNTIME_PROCESS = 660 * MIB, 62 * MIB
CUDA_LIBRARIES = 500 * MIB  # with cuBLAS and cuDNN loaded; measured under JAX (docs/accuracy.md)
# What tracing, optimising and instantiating a function leaves for each op; eagerly, a kernel and the Python objects.
# Both are measured on models with tiny tensors: python -m benchmarks.programs process.
_BYTES_PER_OP, _BYTES_PER_EAGER_OP = 42 * KIB, 2 * KIB


def function_bytes(step: Step) -> int:
    """What a TensorFlow process keeps of a step that it has run."""
    ops = sum(1 for _ in step.graph.walk()) + step.host.merged_ops
    return ops * (_BYTES_PER_EAGER_OP if step.runtime == "tensorflow_eager" else _BYTES_PER_OP)


def process_bytes(step: Step, has_card: bool) -> int:
    return (step.host.process_bytes or TENSORFLOW_PROCESS) + function_bytes(step) + CUDA_LIBRARIES * has_card


@dataclass
class HostArrays:
    """A dataset, with the copies that its framework makes of it."""

    kept: list[Tensor]  # alive throughout; on the host, unless one names its device
    transient: list[Tensor] = field(default_factory=list)  # alive only before the first step
    assumptions: list[str] = field(default_factory=list)


def add_arrays(execution: Execution, arrays: HostArrays) -> Execution:
    """The execution with the arrays in RAM. The transient ones get a step of their own, ahead of the others."""
    timeline = _with_arrays(execution.timeline, arrays.kept, arrays.transient)
    demands = {}
    for device, own in execution.demands.items():
        kept = total_bytes([array for array in arrays.kept if (array.device or HOST) == device])
        starting = timeline.live_bytes(device)[0]
        low, high, allocator = (max(starting, size + kept) for size in (own.low, own.high, own.allocator))
        # The arrays' sizes are exact: only the step's share stays uncertain.
        uncertainty = own.uncertainty * own.allocator / max(allocator, 1)
        demands[device] = replace(own, low=low, high=high, allocator=allocator, uncertainty=uncertainty)
    return replace(
        execution, timeline=timeline, demands=demands, assumptions=execution.assumptions + arrays.assumptions
    )


def total_bytes(arrays: Sequence[Tensor]) -> int:
    return sum(array.nbytes * array.count for array in arrays)


def _with_arrays(timeline: Timeline, kept: list[Tensor], transient: list[Tensor]) -> Timeline:
    steps, lifetimes = timeline.steps, list(timeline.lifetimes)
    if transient:
        steps = [Op("convert_dataset", "ConvertDataset", [], transient), *steps]
        lifetimes = [
            replace(life, start=0 if life.op is None and life.start == 0 else life.start + 1, end=life.end + 1)
            for life in lifetimes
        ]
    first = 1 + max((life.buffer for life in lifetimes), default=0)
    stays = [(array, None, len(steps)) for array in kept] + [(array, steps[0], 1) for array in transient]
    for buffer, (array, maker, end) in enumerate(stays, start=first):
        device = array.device or HOST
        lifetimes.append(Lifetime(array, maker, buffer, 0, end, array.nbytes, array.count, device, "dataset"))
    return Timeline(steps, lifetimes)
