"""A step: its graph, and what a frontend knows of the model around that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Graph, Shape, Tensor

Mode = Literal["training", "inference", "generation"]
BackendName = Literal["tensorflow", "jax", "torch"]
RuntimeName = Literal["tensorflow", "tensorflow_eager", "xla", "onnxruntime", "torch_eager", "plain"]
Framework = Literal["keras", "onnx"] | BackendName
# In loading a model: a verb, a name and bytes. A block comes by "allocate" (aligned, and to last), "borrow" (aligned,
# and briefly) or "copy" (not aligned), and goes by "free". "add" is of other pages. A "table" is a mapped weight, of
# which only some rows get read. "weights" gives the sum of all.
Event = tuple[str, str, int]


@dataclass(slots=True)
class Layer:
    """A layer as its author named it. Ops and tensors refer to it by `name`."""

    name: str
    type: str
    output_bytes: int = 0
    output_shape: Shape | None = None  # of its first output
    config: Mapping[str, object] = field(default_factory=dict)
    fed_by: tuple[str, ...] = ()
    wraps: str = ""  # of a wrapper, the type of the layer that it applies at each timestep
    unrolled: bool = False  # it has ops of its own for each timestep
    depth: int = 0  # of a Keras layer: 1 where it is a layer of the model itself, and more inside another

    @property
    def step_type(self) -> str:
        """The type of what computes one timestep."""
        return self.wraps or self.type


@dataclass
class Origin:
    """What the step was read from."""

    framework: Framework | None = None  # None for a graph that a caller built
    backend: BackendName | None = None
    runtime_version: str = ""
    editable: bool = False  # its frontend can build it again with the edits that advice tries


@dataclass
class Trainer:
    """How the model was compiled."""

    optimizer: str | None = None
    loss: str | None = None
    compile_arguments: dict[str, object] = field(default_factory=dict)  # the others, where they are plain values


@dataclass
class Library:
    """One whose own loop runs the step, such as Transformers' Trainer."""

    runner: str = ""  # the class or function, by its name
    batch_argument: str = ""  # the one that sets this step's batch
    arguments: dict[str, object] = field(default_factory=dict)  # of its, that bear on memory
    places: dict[str, tuple[str, int]] = field(default_factory=dict)  # the file and line at which to set each


@dataclass
class HostUse:
    """What the RAM holds beside the step's own tensors."""

    dataset: tuple[Tensor, ...] = ()  # arrays that came with the model
    unsized: tuple[Tensor, ...] = ()  # one sample of each of those that are absent; `results` are then of one too
    kept_arrays: tuple[Tensor, ...] = ()  # others, of which the step makes no copy
    results: tuple[Tensor, ...] = ()  # of all batches, which a prediction collects and joins
    process_bytes: int = 0  # resident, where the frontend knows
    loading_bytes: int = 0  # the most that its program held beyond that before the first step
    compiled_bytes: int = 0  # the temporaries and results that XLA's own CPU compiler assigns to the step
    merged_ops: int = 0  # that the process traces and keeps, though the graph has one for all that are equal


class Requests(NamedTuple):
    """All that a run asked of PyTorch's allocator, from its start. analyzer/memory/requests.py has the code."""

    events: Sequence[int]
    optional: Sequence[int]  # the positions of workspaces that are taken only where there is room
    spans: Sequence[Sequence[int]]  # the start and end of each stretch that belongs to this step
    fingerprint: Sequence[int]  # of the graph that they go with


@dataclass
class CardUse:
    """How the step shares out the cards."""

    gpus: int = 1  # of a step that its frontend has sharded; the graph is that of one
    total_batch: int = 0  # over all of them
    pool_share: float = 0.0  # of a card, where the program sets what JAX or PyTorch may take
    pool_limit: int = 0  # in bytes, where it sets that for TensorFlow
    pool_grows: bool = False  # TensorFlow or JAX takes the pool as it needs it, and not at the start
    allocator_settings: str = ""  # PyTorch's, as in PYTORCH_CUDA_ALLOC_CONF
    requests: Requests | None = None


@dataclass
class Tokens:
    """The lengths of a generation, and the model's limit on a sequence."""

    prompt: int = 0
    new_tokens: int = 0
    cache_bytes_per_token: int = 0  # of one sequence
    positions: int = 0  # the longest sequence that the model takes, where it has such a limit
    positions_used: int = 0


@dataclass
class Step:
    """One training or inference step at concrete sizes."""

    graph: Graph
    mode: Mode = "inference"
    batch: int = 1
    runtime: RuntimeName = "plain"
    parameters: int = 0
    layers: list[Layer] = field(default_factory=list)
    dims: dict[str, int] = field(default_factory=dict)  # the values of symbolic dimensions or builder arguments
    input_shapes: dict[str, Shape] = field(default_factory=dict)  # with the batch
    origin: Origin = field(default_factory=Origin)
    trainer: Trainer = field(default_factory=Trainer)
    library: Library = field(default_factory=Library)
    host: HostUse = field(default_factory=HostUse)
    cards: CardUse = field(default_factory=CardUse)
    tokens: Tokens = field(default_factory=Tokens)
    sessions: dict[str, list[Event]] = field(default_factory=dict)  # of ONNX Runtime, by name: how each is loaded
    alternatives: list[Step] = field(default_factory=list)  # other readings of the model, which widen the range
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
