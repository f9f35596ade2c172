"""What a log says of a failed allocation."""

from dataclasses import dataclass
from typing import Literal

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.hardware.devices import Device

# "copy" is of an array to the GPU; "library" is CUDA, cuDNN or cuBLAS starting. The last two are no lack of memory.
Kind = Literal[
    "tensor", "array", "xla", "onnxruntime", "torch", "allocator", "copy", "library", "process", "driver", "warning"
]
# What the traceback shows the program doing.
Activity = Literal["weights", "batch", "dataset"]

_BEYOND_ANY_MACHINE = 2**56


@dataclass(frozen=True)
class Request:
    size: int | None = None
    slack: int = 0  # how far off `size` may be, where the log rounds it
    shape: Shape | None = None
    dtype: str | None = None  # None with a shape: the log does not say, and float32 is taken

    @property
    def is_corrupt(self) -> bool:
        return (self.size or 0) >= _BEYOND_ANY_MACHINE


@dataclass(frozen=True)
class Failure:
    kind: Kind
    request: Request
    device: Device | None  # None where the log does not tell
    node: str = ""
    pool: int | None = None  # all that the allocator was allowed
    in_use: int | None = None
    card: str = ""
    card_bytes: int | None = None  # where the log gives the card's size
    before_keras_3: bool = False
    warned_bytes: int | None = None  # the last request that "exceeds 10% of system memory"
    limit: str = ""  # the setting that capped the pool
    compiled: tuple[int, int] | None = None  # what XLA's program needs, and what XLA had
    activity: Activity | None = None
    unread: str = ""  # a passage that may hold the size
