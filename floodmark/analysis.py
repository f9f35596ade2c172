"""The one analysis that every command goes through."""

from __future__ import annotations

from dataclasses import dataclass, replace

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.dataflow.read import read_step
from floodmark.analyzer.devices import HOST, Device
from floodmark.analyzer.graph import Graph, Op
from floodmark.analyzer.host import TENSORFLOW_PROCESS, add_arrays
from floodmark.analyzer.orders.ordering import Ordering, execute_in_order
from floodmark.analyzer.placement import layer_devices, refuse_gpu, request_devices, uses_host
from floodmark.analyzer.progress import announce
from floodmark.analyzer.runtime import Demand, Execution
from floodmark.analyzer.runtime_choice import runtime_for_graph
from floodmark.analyzer.runtimes import runtime_for
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Framework, Step
from floodmark.analyzer.timeline import Timeline
from floodmark.frontends.datasets import held_arrays
from floodmark.frontends.source import Source


@dataclass(frozen=True, eq=False)
class Analysis:
    settings: Settings
    step: Step
    execution: Execution
    ordering: Ordering | None = None  # None in the runtime's own order

    @property
    def device(self) -> Device:
        """Where the step computes."""
        return self.execution.compute_device

    @property
    def peak(self) -> int:
        return self.execution.timeline.peak(self.device)

    @property
    def fits(self) -> bool | None:
        verdicts = [verdict for device in self.execution.demands if (verdict := self.fits_on(device)) is not None]
        return all(verdicts) if verdicts else None

    @property
    def critical_device(self) -> Device:
        """The one to explain: the compute device, unless only the other runs out."""
        return HOST if self.fits_on(HOST) is False and self.fits_on(self.device) is not False else self.device

    def required(self, device: Device) -> int:
        demand = self.execution.demands[device]
        return demand.allocator + demand.reserve

    def capacity(self, device: Device) -> int | None:
        return self.settings.capacity(device)

    def fits_on(self, device: Device) -> bool | None:
        capacity = self.capacity(device)
        return None if capacity is None else self.required(device) <= capacity

    def is_close(self, device: Device) -> bool:
        """Whether a real run might fall on the other side of the capacity."""
        demand, capacity = self.execution.demands[device], self.capacity(device)
        if capacity is None:
            return False
        least = demand.allocator - (demand.high - demand.low)
        thousandths = round(1000 * demand.uncertainty)
        worst = demand.allocator * (1000 + thousandths) + 1000 * demand.possible_extra
        room = 1000 * (capacity - demand.reserve)
        return least * (1000 - thousandths) <= room < worst


def run(source: Source | None, settings: Settings) -> Analysis:
    """With no source, only the dataset is judged."""
    if source is None:
        return _with_dataset(_no_model(settings), "keras")
    dataflow = source.graph(settings)
    announce("Simulating the step")
    with collector_paused():
        step = read_step(dataflow)
        del dataflow  # a large graph takes more memory than its simulation
        moved = layer_devices((layer.name for layer in step.layers), settings.place)
        for reading in (step, *step.alternatives):
            _assign(reading, moved, settings, handed_back=source.framework is None)
        execution, ordering = execute_in_order(step, settings, runtime_for)
        # A caller's order names the nodes of the main reading alone.
        for_others = settings if settings.order == "minimal" else replace(settings, order="runtime")
        for alternative in step.alternatives:
            execution = _widened(execution, execute_in_order(alternative, for_others, runtime_for)[0])
    return _with_dataset(Analysis(settings, step, execution, ordering), step.framework)


def _assign(step: Step, moved: dict[str, Device], settings: Settings, handed_back: bool) -> None:
    """Settles the step's devices. A frontend has chosen its runtime, unless a caller handed the graph in."""
    if settings.card:
        request_devices(step.graph, moved, settings.compute_device)
    if not handed_back:
        return
    named = step.runtime
    step.runtime = runtime_for_graph(named, settings.runtime, bool(settings.card), uses_host(step.graph))
    if step.runtime != named and not settings.runtime:
        step.warnings.append("XLA compiles a whole step for one GPU, so this graph is taken to run without XLA.")
    if not settings.card and step.runtime != "plain":
        refuse_gpu(step.graph)


def _no_model(settings: Settings) -> Analysis:
    step = Step(Graph([], [], []), settings.mode or "training", settings.batch or 32, "tensorflow")
    assumption = "No model was given, so only the arrays are counted, as Keras's fit would hold them."
    timeline, demand = Timeline([Op("train", "NoOp", [], [])], []), Demand(0, 0, 0, TENSORFLOW_PROCESS)
    return Analysis(settings, step, Execution(timeline, {HOST: demand}, assumptions=[assumption]))


def _with_dataset(analysis: Analysis, framework: Framework | None) -> Analysis:
    settings, device = analysis.settings, analysis.device
    if settings.streamed or not (arrays := settings.dataset or analysis.step.dataset):
        return analysis
    capacity = analysis.capacity(device) if device.is_gpu else None
    held = held_arrays(arrays, framework, capacity and capacity - analysis.required(device))
    return replace(analysis, execution=add_arrays(analysis.execution, held))


def _widened(execution: Execution, other: Execution) -> Execution:
    demands = {}
    for device, ours in execution.demands.items():
        theirs = other.demands.get(device, ours)
        low, high = min(ours.low, theirs.low), max(ours.high, theirs.high)
        demands[device] = replace(ours, low=low, high=high, allocator=max(ours.allocator, theirs.allocator))
    return replace(execution, demands=demands)
