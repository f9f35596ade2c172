"""Estimates a step's time from its arithmetic, the bytes that it moves, and its launches. Only ratios are reported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from floodmark.analyzer.graph.ops import RELEASE, Graph, Op, Phase
from floodmark.analyzer.graph.placement import COPIES
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.devices import HOST, Card
from floodmark.analyzer.schedule.execution import Execution
from floodmark.analyzer.schedule.timeline import IN_FLIGHT
from floodmark.analyzer.timing.work import operations
from floodmark.analyzer.units import BITS


class Rates(NamedTuple):
    single: float  # operations a second in float32, or in TF32 where the card has it
    half: float  # in 16 bits, on tensor cores where it has them
    memory: float  # bytes a second
    launch: float = 5e-6  # seconds for each kernel


# From NVIDIA's data sheets, without sparsity. A card takes those of the latest generation up to its own: a ratio
# depends on the balance of arithmetic and bandwidth, which a generation's cards roughly share.
_CARDS = {
    (0, 0): Rates(4.4e12, 4.4e12, 240e9),  # K80, one of its two GPUs
    (6, 0): Rates(9.3e12, 18.7e12, 732e9),  # P100
    (6, 1): Rates(11.3e12, 11.3e12, 484e9),  # GTX 1080 Ti
    (7, 0): Rates(15.7e12, 125e12, 900e9),  # V100
    (7, 5): Rates(8.1e12, 65e12, 320e9),  # T4
    (8, 0): Rates(156e12, 312e12, 1555e9),  # A100
    (8, 6): Rates(35.6e12, 71e12, 936e9),  # RTX 3090
    (8, 9): Rates(82.6e12, 165e12, 1008e9),  # RTX 4090
    (9, 0): Rates(495e12, 989e12, 3350e9),  # H100
    (10, 0): Rates(1100e12, 2250e12, 7700e9),  # B200
    (12, 0): Rates(105e12, 210e12, 1792e9),  # RTX 5090
}
_CORE = Rates(60e9, 60e9, 10e9, 2e-6)  # one core with AVX2; more cores raise all of these
_HOST_BESIDE_A_CARD = Rates(8 * _CORE.single, 8 * _CORE.half, 40e9, _CORE.launch)
_PCIE = 16e9  # version 3, 16 lanes
_ONLY_NAME_A_BUFFER = ("ReadVariableOp", "Const", "NoOp", "Shape", IN_FLIGHT, RELEASE)
_READ_WHAT_THEY_WRITE = ("gather", "slice", "embedding", "read_row", "tensorlist")


def times(step: Step, execution: Execution, card: Card | None) -> Counter[tuple[str, Phase]]:
    """Seconds, by layer and phase. The arithmetic is that of the model's ops, and the bytes those of the kernels."""
    gpu = _CARDS[max(key for key in _CARDS if key <= card.compute_capability)] if card else _CORE
    host = _HOST_BESIDE_A_CARD if card else _CORE
    seconds: Counter[tuple[str, Phase]] = Counter()

    def add(op: Op, time: float) -> None:
        seconds[op.layer, op.phase] += time  # type: ignore[assignment]

    for op, runs in _counted(step.graph.ops, step):
        if work := operations(op):
            rates = host if op.requested == HOST else gpu
            add(op, runs * work / (rates.single if BITS[op.inputs[0].dtype] > 16 else rates.half))
    outermost = next(iter(execution.timeline.orders), Graph([], [], []))
    for op, runs in _counted(outermost.ops, step):
        if op.type in COPIES:
            add(op, runs * op.outputs[0].nbytes / _PCIE)
        elif not (op.body or op.type in _ONLY_NAME_A_BUFFER or _is_view(op, step)):
            rates = gpu if op.plan.device.is_gpu else host
            add(op, runs * (rates.launch + _moved(op) / rates.memory))
    return seconds


def _counted(ops: Sequence[Op], step: Step, runs: float = 1) -> Iterator[tuple[Op, float]]:
    """Each op, with how often it runs. An eager generation shows only two of its decoding steps."""
    for op in ops:
        own = runs * step.tokens.new_tokens / 2 if op.role == "decode" and step.runtime == "torch_eager" else runs
        yield op, own
        if op.body:
            yield from _counted(op.body.ops, step, own * op.trips * op.attrs.get("steps", 1))


def _is_view(op: Op, step: Step) -> bool:
    """In PyTorch and ONNX Runtime, a write in place is planned as a view too."""
    shares = len(op.plan.views) == len(op.outputs) and bool(op.outputs)
    return shares and (step.runtime != "torch_eager" or op.type.istitle())


def _moved(op: Op) -> int:
    written = sum(y.nbytes for y in op.outputs)
    if any(word in op.type.lower() for word in _READ_WHAT_THEY_WRITE):
        return 2 * written
    return sum(x.nbytes for x in dict.fromkeys(op.inputs)) + written + op.plan.scratch
