"""What a log says of a failed allocation."""

from dataclasses import dataclass
from typing import Literal

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.hardware.devices import Device

Kind = Literal[
    "tensor",  # TensorFlow's executor
    "array",  # NumPy
    "xla",
    "onnxruntime",
    "torch",
    "allocator",  # any other that gives a size
    "copy",  # of an array to the GPU
    "cache",  # vLLM's key-value cache
    "card",  # the driver refused memory, at no known moment
    "library",  # the driver, cuDNN or cuBLAS, while starting
    "algorithm",  # cuDNN has none to offer, which may be for lack of memory
    "process",  # the system refused RAM
    "killed",
    "shared_memory",
    "paging_file",
    "driver",  # no lack of memory
    "warning",  # no failure
]
Framework = Literal["tensorflow", "jax", "torch", "onnxruntime", "vllm"]
Vendor = Literal["nvidia", "amd", "apple", "intel", "tpu", "directml"]
Platform = Literal["slurm", "scheduler", "kubernetes", "container", "ray", "kaggle", "colab", "kernel"]
# What the traceback shows the program doing.
Activity = Literal["weights", "batch", "dataset", "attention", "convolution", "backward", "update", "pinning", "start"]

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
class Usage:
    """The memory that ran out, in bytes, as the log gives it. None is what it does not give."""

    capacity: int | None = None  # the card's size, or a job's limit
    free: int | None = None
    in_use: int | None = None  # by the framework's tensors; of RAM, by the process
    cached: int | None = None  # reserved by the framework, and unused
    process: int | None = None  # all that this process has on the card
    allowed: int | None = None  # the most that the framework may take
    largest_block: int | None = None  # the most that one request may be

    @property
    def held(self) -> int | None:
        return None if self.in_use is None or self.cached is None else self.in_use + self.cached


@dataclass(frozen=True)
class Buffer:
    """An entry of XLA's list of its largest buffers."""

    size: int
    shape: str = ""  # as printed, such as f32[8,128]
    op: str = ""
    line: str = ""  # the file and line that made it
    is_argument: bool = False
    padding: int | None = None


@dataclass(frozen=True)
class Program:
    """A step that XLA compiled."""

    total: int | None = None
    arguments: int | None = None
    results: int | None = None
    temporaries: int | None = None
    buffers: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Failure:
    kind: Kind
    request: Request
    device: Device | None  # None where the log does not tell
    node: str = ""
    usage: Usage = Usage()
    program: Program | None = None
    framework: Framework | None = None
    vendor: Vendor | None = None
    platform: Platform | None = None  # what ended the process
    space: str = ""  # a small memory on the chip, where it is that which ran out
    card: str = ""
    before_keras_3: bool = False
    warned_bytes: int | None = None  # the last request that "exceeds 10% of system memory"
    limit: str = ""  # the setting that capped the pool
    compiled: tuple[int, int] | None = None  # what XLA's program needs, and what XLA had
    activity: Activity | None = None
    in_worker: bool = False  # of a DataLoader
    unread: str = ""  # a passage that may hold the size

    @property
    def pool(self) -> int | None:
        """All that the framework could have had."""
        usage = self.usage
        could_take = None if usage.held is None or usage.free is None else usage.held + usage.free
        return min((size for size in (usage.allowed, could_take) if size is not None), default=None)
