"""The options of an analysis, parsed into records."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from floodmark.analyzer.graph.ops import Shape, Tensor
from floodmark.analyzer.graph.step import BackendName, Mode, RuntimeName
from floodmark.analyzer.hardware.devices import GPU, HOST, Card, Device

Level = Literal["none", "basic", "extended", "all"]  # of ONNX Runtime's graph optimisation
Quantization = Literal["int8", "int4", "nf4", "float8"]
OrderChoice = Literal["runtime", "minimal"] | tuple[Hashable, ...]  # or the graph's op nodes, in a caller's order
_RECORDS = "sizes", "changes", "session", "spread", "host"


class Edit:
    """A change to try on a model or its session. The frontend or runtime that applies it defines the subclasses."""


@dataclass(frozen=True)
class Sizes:
    batch: int | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)  # under "" where no input is named
    prompt: int | None = None  # tokens, in a generation
    new_tokens: int | None = None


@dataclass(frozen=True)
class Changes:
    """What is to differ from the model as it was given."""

    optimizer: str | None = None
    loss: str | None = None
    precision: str | None = None
    lora: int | None = None  # the adapters' rank
    quantize: Quantization | None = None
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True)
class SessionOptions:
    """Those of ONNX Runtime, and how a service uses it."""

    ort_optimization: Level | None = None
    ort_arena: bool | None = None
    ort_memory_pattern: bool | None = None
    ort_memory_reuse: bool | None = None
    concurrency: int | None = None  # requests at once, in one session
    workers: int | None = None  # such processes on one machine


@dataclass(frozen=True)
class Spread:
    """How the step is spread over devices."""

    gpus: int | None = None  # like cards, each with a share of the batch
    total_batch: int | None = None  # over all of them, where `batch` is that of one
    are_optional: bool = False  # they are a machine's, so a program uses them only if it is written for several
    place: tuple[tuple[str, Device], ...] = ()  # glob patterns of layers


@dataclass(frozen=True)
class Host:
    """The RAM, and the data in it. No graph depends on these."""

    host_memory: int | None = None
    dataset: tuple[Tensor, ...] = ()
    streamed: bool = False  # the dataset stays on disk
    shortened: tuple[tuple[str, int], ...] = ()  # buffers of an input pipeline, by name, with the elements left to each
    collects: bool = True  # a prediction keeps the results of all its batches


@dataclass(frozen=True)
class Settings:
    """The options, parsed. None leaves the choice to the model or its framework."""

    mode: Mode | None = None
    card: Card | None = None
    backend: BackendName | None = None
    runtime: RuntimeName | None = None
    order: OrderChoice = "runtime"
    stage: int | None = None  # of a program, from 1
    is_guess: bool = False  # of a search, so the graph may be derived from those at other sizes
    sizes: Sizes = Sizes()
    changes: Changes = Changes()
    session: SessionOptions = SessionOptions()
    spread: Spread = Spread()
    host: Host = Host()

    def having(self, **values: Any) -> Settings:
        """A copy with these values, each in the record that has a field of its name."""
        for name in _RECORDS:
            part = getattr(self, name)
            if own := {key: values.pop(key) for key in vars(part) if key in values}:
                values[name] = replace(part, **own)
        return replace(self, **values)

    def value_of(self, name: str) -> Any:
        return next(vars(x)[name] for x in (self, *map(vars(self).get, _RECORDS)) if name in vars(x))

    @property
    def compute_device(self) -> Device:
        """Where an op runs unless it is asked to run elsewhere."""
        return GPU if self.card else HOST

    def capacity(self, device: Device) -> int | None:
        if device.is_gpu:
            return self.card.memory_bytes if self.card else None
        return self.host.host_memory
