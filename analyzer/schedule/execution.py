"""The protocol of a runtime, and the timeline and demands that it gives for a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.schedule.timeline import Timeline


@dataclass
class Demand:
    """What a step asks of one device."""

    low: int  # live bytes at the peak, in the best order that the runtime may take
    high: int  # and in the worst
    allocator: int  # what the allocator needs to serve the high end
    reserve: int  # the context and the runtime's reserve on a GPU; the process itself on the host
    uncertainty: float = 0.0  # the share by which a real run may differ, beyond the range
    avoidable: int = 0  # bytes that recomputation would save, where that is still too little
    reserved: int = 0  # what the allocator takes of a card when nothing presses it, if that is more than it needs


class Part(NamedTuple):
    """One of several models that stay loaded together, and what it takes on the compute device."""

    name: str
    weight_bytes: int
    loaded_bytes: int  # once its session is made
    running_bytes: int  # what its runs add


@dataclass
class Execution:
    """A step as one runtime would run it."""

    timeline: Timeline  # a typical order
    demands: dict[Device, Demand]
    transfer_bytes: int = 0
    assumptions: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    recomputed_bytes: int = 0  # of the tensors that a compiler short of memory makes twice
    parts: list[Part] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def compute_device(self) -> Device:
        """The fullest GPU, or the host if there is none."""
        return max(self.demands, key=lambda device: (device.is_gpu, self.demands[device].allocator))


class Runtime(Protocol):
    """One step under one runtime, made from a Step and the Settings. It may fill in the plans of the step's ops."""

    def planned(self) -> Graph:
        """The ops that it would run, fused and placed, in its own order.

        Their plans hold the sharing that every order has. An order's true peak may be higher where buffers are
        assigned afterwards, and lower by at most `spare_bytes`.
        """

    def spare_bytes(self) -> int:
        """The bytes of long-lived buffers that it may lend to temporaries."""

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        """Simulates the step in its own order, or in one given as positions in `planned().ops`."""


class OpByOp:
    """The base of a runtime that plans its graph once, and lends no buffer."""

    _graph: Graph

    def planned(self) -> Graph:
        return self._graph

    def spare_bytes(self) -> int:
        return 0
