"""The tensors alive at one step, each with the reason that it is kept."""

from dataclasses import dataclass

from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import CATEGORIES, Category, Op, Shape, TensorRole
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.schedule.timeline import IN_FLIGHT, Lifetime

FOR_SAMPLING = "choosing the next token"


@dataclass
class Held:
    """A tensor, with its like from other timesteps."""

    life: Lifetime
    count: int
    nbytes: int
    kept_for: str

    @property
    def layer(self) -> str:
        return self.life.layer

    @property
    def shape(self) -> Shape:
        return self.life.tensor.shape

    @property
    def category(self) -> Category:
        return self.life.category

    @property
    def is_shapeless(self) -> bool:
        """Scratch and cuDNN's reserve are plain bytes."""
        is_made = self.life.op is not None or self.life.tensor.role in ("earlier", "results")
        return len(self.shape) == 1 and is_made and self.life.tensor.dtype in ("uint8", "int8")

    @property
    def op_type(self) -> str:
        return self.life.op.type if self.life.op else _RESIDENT_TYPES.get(self.category, "Variable")


_RESIDENT_TYPES: dict[Category, str] = {
    "inputs": "Input",
    "dataset": "Array",
    "cache": "Input",
    "scratch": "Const",
    "activations": "Result",
}
_RESIDENT_REASONS: dict[Category, str] = {
    "weights": "the layer's weights",
    "optimizer_state": "the optimizer's state",
    "inputs": "the batch",
    "dataset": "the dataset",
    "cache": "the key-value cache",
    "scratch": "a constant or counter of the step",
}
_ROLE_REASONS: dict[TensorRole | None, str] = {
    "labels": "the labels",
    "earlier": "another part of the program",
    "results": "the results of predict",
}


def called(layer: str) -> str:
    """PyTorch's Sequential only numbers its layers."""
    return f"layer {layer}" if layer[:1].isdigit() else layer


def held_at_peak(analysis: Analysis, device: Device) -> list[Held]:
    """Largest first."""
    timeline = analysis.execution.timeline
    step = timeline.peak_step(device)
    written_out = written_out_layers(analysis)
    to_come = set(timeline.steps[step:])
    spent = why_spent_ones_stay(analysis)
    groups: dict[object, Held] = {}
    for life in timeline.live_at(step, device):
        reason = kept_for(life, timeline.steps[step], spent if life.last_reader not in to_come else "")
        held = groups.setdefault(group_key(life, written_out), Held(life, 0, 0, reason))
        held.count += life.count
        held.nbytes += life.nbytes
    return sorted(groups.values(), key=lambda held: (-held.nbytes, CATEGORIES.index(held.category)))


def group_key(life: Lifetime, written_out: set[str]) -> object:
    """Equal for one tensor's timesteps."""
    if life.op and life.layer in written_out and life.op.phase != "update":
        return life.layer, life.op.type, life.tensor.shape, life.tensor.dtype, life.category
    return life.tensor


def written_out_layers(analysis: Analysis) -> set[str]:
    """Those with ops of their own for each timestep."""
    return {layer.name for layer in analysis.step.layers if layer.unrolled}


def why_spent_ones_stay(analysis: Analysis) -> str:
    is_eager = analysis.step.origin.backend and analysis.step.runtime.endswith("eager")
    return "code that still refers to it" if is_eager else "a later reader or reuse of its buffer"


def kept_for(life: Lifetime, running: Op | None = None, spent: str = "") -> str:
    """Why it is alive while `running` runs. `spent` is the reason if its last reader has run by then."""
    maker, reader = life.op, life.last_reader
    if life.tensor.role in _ROLE_REASONS:
        return _ROLE_REASONS[life.tensor.role]
    if maker is None or life.category in ("weights", "optimizer_state", "inputs", "dataset", "cache"):
        return _RESIDENT_REASONS.get(life.category, "the whole step")
    if life.tensor.role == "scratch":
        return f"the scratch of {maker.type}"
    if life.tensor.role == "old_value":
        return "ops that read the weights before they were updated"
    if maker.type == IN_FLIGHT:
        return "timesteps that the executor runs at once"
    if reader is None:
        return f"the result of {maker.type}" if maker is running else "a result of the step"
    if spent:
        return "the weight's gradient" if life.category == "gradients" and reader.phase == "update" else spent
    layer = called(reader.layer or reader.name)
    if reader.type == "Sample":
        return FOR_SAMPLING
    if reader.phase == "update":
        return f"the update of {layer}"
    if reader.role in ("loss", "metrics"):
        return f"the gradient of the {reader.role}" if reader.phase == "backward" else f"the {reader.role}"
    return f"the gradient of {layer}" if reader.phase == "backward" else f"the forward pass of {layer}"
