"""The one definition of a report. It gives the JSON, its schema and its reader; the text and page are drawn from it."""

from functools import cached_property
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from floodmark.analyzer.graph.gaps import GapKind
from floodmark.analyzer.graph.ops import Category, Phase
from floodmark.analyzer.graph.step import Mode
from floodmark.analyzer.hardware.devices import DEVICES, HOST, Device, DeviceName

SCHEMA: Literal[1] = 1
Json = dict[str, Any]
Natural = Annotated[int, Meta(ge=0)]
Range = Annotated[tuple[Natural, Natural], Meta(description="Low and high, where ops may run in several orders.")]
ALWAYS_LISTED = ["weights", "optimizer_state", "inputs", "activations", "gradients", "scratch", "dataset"]
Breakdown = Annotated[
    dict[Category, Natural],
    Meta(
        description="Adds up to peak_bytes. Only a generation has `cache`.",
        extra_json_schema={"required": ALWAYS_LISTED},
    ),
]


def about(description: str) -> Meta:
    return Meta(description=description)


class Row(Struct, omit_defaults=True):
    pass


class Point(Row, gc=False):
    step: Natural
    phase: Phase
    bytes: Natural


class DeviceUse(Row, kw_only=True, dict=True):
    name: str
    peak_bytes: Natural
    peak_range_bytes: Range
    allocator_bytes: Annotated[Natural, about("What serving the range's high end takes.")]
    reserve_bytes: Annotated[Natural, about("A GPU's context and reserve, or the process.")]
    required_bytes: Annotated[Natural, about("allocator_bytes plus reserve_bytes.")]
    reserved_bytes: Annotated[Natural | None, about("What the allocator takes of a card if nothing presses it.")] = None
    nvidia_smi_bytes: Annotated[Natural | None, about("reserved_bytes plus the context.")] = None
    capacity_bytes: Natural | None
    fits: Annotated[bool | None, about("Whether required_bytes is at most capacity_bytes; null if so, but for a gap.")]
    close: Annotated[bool, about("Whether a real run may go either way.")]
    breakdown: Breakdown
    points: Annotated[list[Point], Meta(min_length=1)] = field(name="timeline")

    @cached_property
    def timeline(self) -> list[int]:
        """The live bytes during each step."""
        return [point.bytes for point in self.points]

    @property
    def peak_step(self) -> int:
        return self.timeline.index(self.peak_bytes)


class LayerRow(Row):
    name: str
    type: str
    device: DeviceName
    weight_bytes: Natural
    output_bytes: Natural
    bytes_at_peak: Annotated[Natural, about("With its weights, their state and gradients.")]
    bytes_at_host_peak: Annotated[Natural | None, about("The same for the host, beside a card.")] = None

    def held_on(self, device: Device, compute: Device) -> int:
        return self.bytes_at_peak if device == compute else self.bytes_at_host_peak or 0


class OpRow(Row):
    name: str
    type: str
    layer: str
    phase: Phase
    device: DeviceName
    output_bytes: Natural
    scratch_bytes: Natural
    live_bytes: Natural


class TensorRow(Row):
    name: str
    layer: str
    device: DeviceName
    category: Category
    bytes: Natural
    buffer: Annotated[Natural, about("Tensors with one number follow each other in one allocation.")]
    first: Annotated[Natural, about("The first step at which it is alive, from 0.")]
    last: Natural


class PeakRow(Row):
    name: str
    layer: str
    op: str
    shape: tuple[Natural, ...]
    dtype: str
    count: Annotated[Natural, about("Like tensors, such as one for each timestep.")]
    bytes: Annotated[Natural, about("Of all of them.")]
    category: Category
    kept_for: str


class StageRow(Row):
    number: Annotated[Natural, about("For --stage, from 1.")]
    kind: Annotated[str, about("training, validation, evaluation, prediction, prefill or decode.")]
    file: Annotated[str, about("For a notebook, with the number of the code cell in brackets.")]
    line: Natural
    batch: Natural
    peak_bytes: Natural
    required_bytes: Natural
    fits: bool | None


class GapRow(Row):
    kind: Annotated[str, about(f"{', '.join(get_args(GapKind))}. Later versions may add others.")]
    file: str | None
    line: Natural | None
    device: Annotated[DeviceName | None, about("Null where it may be on any.")]
    reason: Annotated[str, about("It ends with what would close the gap.")]


class ClaimRow(Row):
    kind: Annotated[
        str, about("Such as attention, softmax, weights, timesteps or layer. Later versions may add others.")
    ]
    text: str
    bytes: Annotated[Natural, about("Of its evidence.")]
    evidence: Annotated[list[Natural], about("Positions in at_host_peak if there is one, and else in at_peak.")]
    figures: Annotated[dict[str, int], about("The other sizes in its text, in bytes.")]
    leads: Annotated[bool, about("It is the one cause that the short text tells.")] = False


class LoopRow(Row):
    layer: str
    steps: Natural
    bytes_per_step: Annotated[Natural, about("What one more timestep leaves alive for later ops.")]
    first: Annotated[Natural, about("The timeline's step at which its forward pass starts.")]
    last: Natural


class PartRow(Row):
    name: str
    weight_bytes: Natural
    loaded_bytes: Annotated[Natural, about("What making its session adds, on the compute device.")]
    running_bytes: Annotated[Natural, about("What its runs add to that.")]


class OrderUsed(Row):
    kind: Literal["minimal", "given"]
    exact: Annotated[bool | None, about("Whether no order has a lower peak; null for a given one.")]
    lower_bound_bytes: Annotated[Natural | None, about("No order peaks below this.")]
    runtime_peak_bytes: Annotated[Natural, about("The peak in the runtime's own order.")]
    nodes: Annotated[list[str], about("The graph's op nodes, in order.")]


class Record(Row, kw_only=True, dict=True):
    """The output of floodmark analyze --json."""

    schema: Literal[1]
    model: Annotated[str | None, about("Keras's name for it.")] = None
    mode: Mode
    batch: Natural
    dims: Annotated[dict[str, int], about("The values of symbolic dimensions or a builder's arguments.")]
    prompt: Annotated[Natural | None, about("In a generation, the tokens of the prefill.")] = None
    new_tokens: Annotated[Natural | None, about("And its decoding steps.")] = None
    cache_bytes_per_token: Annotated[Natural | None, about("One token of one sequence: all layers, one copy.")] = None
    backend: Annotated[str | None, about("Keras's, or the framework of a plain module or function.")] = None
    runtime: str
    runtime_version: str
    parameters: Annotated[Natural, about("The model's, not the optimizer's.")]
    peak_bytes: Annotated[Natural, about("Live tensor bytes at the peak on the compute device.")]
    peak_range_bytes: Range
    fits: Annotated[
        bool | None, about("On every device that has a capacity; null where none has, or if it cannot tell.")
    ]
    complete: Annotated[bool | None, about("If false, the figures are lower bounds. An older report has none.")] = None
    gaps: Annotated[list[GapRow] | None, about("What was not seen, and could need more.")] = None
    required_bytes: Annotated[Natural, about("The memory that the compute device must have.")]
    transfer_bytes: Annotated[Natural, about("Copied between devices in one step.")]
    breakdown: Breakdown
    uses: Annotated[dict[DeviceName, DeviceUse], Meta(min_length=1)] = field(name="devices")
    layers: list[LayerRow]
    loops: list[LoopRow] | None = None
    ops: Annotated[list[OpRow] | None, about("With --by op, in order.")] = None
    tensors: Annotated[list[TensorRow] | None, about("With --by tensor, in the order in which they are made.")] = None
    stages: Annotated[list[StageRow] | None, about("Each distinct step that a program runs. All must fit.")] = None
    parts: Annotated[list[PartRow] | None, about("Of a folder, the models that stay loaded together.")] = None
    at_peak: Annotated[list[PeakRow], about("Largest first.")]
    at_host_peak: Annotated[list[PeakRow] | None, about("As at_peak, where only the host runs out.")] = None
    order: Annotated[OrderUsed | None, about("Present where the order is not the runtime's own.")] = None
    stage: Annotated[Natural | None, about("The number of the one that the rest describes.")] = None
    gpus: Annotated[int, Meta(ge=1, description="That share the batch. `devices.gpu` is the fullest.")] = 1
    concurrency: Annotated[int, Meta(ge=1, description="Requests at once in one session.")] = 1
    workers: Annotated[int, Meta(ge=1, description="Such processes. The figures are of all of them.")] = 1
    unified_memory: Annotated[
        bool, about("Card and host draw on one memory: the card's reserve has the host's need.")
    ] = False
    recomputed_bytes: Annotated[Natural, about("Of the tensors that XLA, short of memory, makes twice.")] = 0
    explanation: list[str]
    claims: Annotated[list[ClaimRow] | None, about("The explanation's sentences, with their evidence.")] = None
    assumptions: list[str]
    warnings: list[str]

    @cached_property
    def devices(self) -> dict[Device, DeviceUse]:
        return {DEVICES[name]: use for name, use in self.uses.items()}

    def has_gap_on(self, device: Device) -> bool:
        return any(gap.device in (None, device.name) for gap in self.gaps or ())

    @property
    def cause(self) -> ClaimRow | None:
        return next((claim for claim in self.claims or () if claim.leads), None)

    @cached_property
    def phases(self) -> list[Phase]:
        """Of each step."""
        return [point.phase for point in self.compute.points]

    @property
    def device(self) -> Device:
        """Where the step computes."""
        return max(self.devices, key=lambda device: (device.is_gpu, self.devices[device].allocator_bytes))

    @property
    def compute(self) -> DeviceUse:
        return self.devices[self.device]

    @property
    def leading_device(self) -> Device:
        """The one to show first: where the step computes, unless only the host runs out."""
        return HOST if self.at_host_peak is not None and HOST in self.devices else self.device

    @property
    def leading(self) -> DeviceUse:
        return self.devices[self.leading_device]
