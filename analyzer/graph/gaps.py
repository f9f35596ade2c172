"""What an analysis did not see, where that could hide a larger step."""

from typing import Literal, NamedTuple

from floodmark.analyzer.hardware.devices import DeviceName

GapKind = Literal[
    "error",  # one ended the program, or made it leave out a step
    "budget",  # of work
    "time",
    "data",  # that was not looked at
    "absent",  # a file, a name or a package, without which a step or its data cannot be sized
    "size",  # from a value that only a real run gives
    "branch",  # code that can reach a step, and never ran
    "process",  # another program, thread or child
    "optimizer",  # one that never stepped
    "weights",  # trainable ones that no step used
    "offload",  # a model that a library spreads over the card and the host
    "unmodelled",  # an op, a layer or a way of running
]


class Gap(NamedTuple):
    kind: GapKind
    reason: str  # it ends with what would close the gap
    file: str = ""
    line: int = 0
    device: DeviceName | None = None  # None where it may be on any
    most: int | None = None  # the bytes that it can add to its step on the compute device, where that has a bound
