"""What ONNX Runtime's arena reserves, and what loading a model takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from floodmark.analyzer.allocator import Pool, replay
from floodmark.analyzer.devices import HOST, Device
from floodmark.analyzer.graph import Graph
from floodmark.analyzer.onnx_ir.operators import MS, NCHWC
from floodmark.analyzer.runtimes.onnxruntime.scratch import cpu_scratch
from floodmark.analyzer.timeline import Lifetime, Timeline
from floodmark.analyzer.units import GIB, MIB

_PACKING = {"MatMul", "Gemm", "LSTM", "GRU", "ConvTranspose", "MatMulInteger", f"{MS}Attention", f"{MS}MatMulNBits"}
_PACKING |= {f"{MS}FusedGemm", f"{MS}FusedMatMul", f"{MS}DynamicQuantizeMatMul", f"{MS}MatMulIntegerToFloat"}


class _Arena(Pool):
    """Regions double from 1 MiB; past 1 GiB, only as far as a request needs. None is ever given back."""

    first_region = MIB

    def __init__(self) -> None:
        super().__init__(growth=True)
        self._regions: list[tuple[int, int]] = []

    def reset(self) -> None:
        """The caller drops the last run's outputs."""
        self._holes, self._size_from, self._start_before = [], {}, {}
        for address, size in self._regions:
            self._add_hole(address, size)

    def _extend(self, size: int) -> None:
        fitted, address, before = size <= self._next_region, self._next_address, self.size
        super()._extend(size)
        self._regions.append((address, self.size - before))
        if fitted:
            self._next_region = min(self._next_region, GIB)


class _Pattern(Pool):
    """Offsets in one block: the best-fitting gap, else the end."""

    alignment = 64
    largest_slack = 1

    def _extend(self, size: int) -> None:
        start = self._start_before.get(self.size, self.size)
        if start < self.size:
            self._remove_hole(start)
        self._add_hole(start, size)
        self.size = start + size


@dataclass(frozen=True)
class Reserve:
    first_run: int
    later: int


def arena_reserve(timeline: Timeline, device: Device, pattern: bool) -> Reserve:
    """The first run takes each tensor from the arena, and records a pattern. Later runs take the pattern as one block.

    Outputs, scratch and what loops pile up stay outside the pattern. Weights and the host's inputs are not in the
    arena at all.
    """
    lives = [block for life in timeline.lifetimes if life.op and life.device == device for block in _blocks(life)]
    lives.sort(key=lambda life: not _precedes_output(life))  # matters only among those of one step
    arena = _Arena()
    first_run = replay(Timeline(timeline.steps, lives), device, arena).size
    if pattern:
        planned: list[Lifetime] = []
        others: list[Lifetime] = []
        for life in lives:
            is_output = life.end == len(timeline.steps) and life.last_reader is not timeline.steps[-1]
            (others if is_output or life.category == "scratch" or life.count > 1 else planned).append(life)
        arena.reset()
        arena.allocate(replay(Timeline(timeline.steps, planned), device, _Pattern(growth=True)).size)
        replay(Timeline(timeline.steps, others), device, arena)
    return Reserve(first_run, arena.size)


def _precedes_output(life: Lifetime) -> bool:
    return life.category == "scratch" and life.op is not None and life.op.type in ("Where", "Einsum")


def _blocks(life: Lifetime) -> list[Lifetime]:
    if life.tensor.role != "scratch" or life.device != HOST or not life.op:
        return [life]
    sizes = cpu_scratch(life.op)
    if len(sizes) < 2 or sum(sizes) != life.size:
        return [life]
    return [replace(life, buffer=-(life.buffer << 20 | part), size=size) for part, size in enumerate(sizes)]


def loading_copies(graph: Graph) -> int:
    """Bytes of the weights that exist twice while the session is made: as stored, and in their kernel's layout."""
    copied = {
        tensor.name: tensor.nbytes
        for op in graph.walk()
        if op.type == f"{NCHWC}Conv" or (op.type in _PACKING and not op.attrs.get("weights_mapped"))
        for tensor in op.inputs
        if tensor.category == "weights"
    }
    return sum(copied.values())
