"""Devices as values: the host, and any number of GPUs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

DeviceName = Literal["cpu", "gpu"]  # all that an analysis reports: of several cards it shows the fullest


class Device(NamedTuple):
    """A memory that tensors can lie in. Its capacity is part of the question: see `Settings.capacity`."""

    kind: str
    number: int = 0

    @property
    def name(self) -> DeviceName:
        """How options, graphs and JSON write it."""
        return cast(DeviceName, f"{self.kind}:{self.number}" if self.number else self.kind)

    @property
    def is_gpu(self) -> bool:
        return self.kind == GPU.kind


HOST, GPU = Device("cpu"), Device("gpu")
DEVICES: dict[str, Device] = {device.name: device for device in (HOST, GPU)}  # those that a user can name


@dataclass(frozen=True)
class Card:
    """A model of GPU."""

    name: str
    memory_bytes: int
    compute_capability: tuple[int, int]
    notes: tuple[str, ...] = ()  # what was assumed in choosing it
    processors: int = 0  # streaming multiprocessors
    is_unified: bool = False  # it and the host draw on one memory

    @property
    def is_hopper_or_later(self) -> bool:
        return self.compute_capability >= (9, 0)
