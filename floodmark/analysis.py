"""The one analysis that every command goes through."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Graph, Op
from floodmark.analyzer.graph.placement import layer_devices, request_devices
from floodmark.analyzer.graph.step import Framework, Step
from floodmark.analyzer.hardware.cards import reserve_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.memory.host import TENSORFLOW_PROCESS, HostArrays, add_arrays, function_bytes, total_bytes
from floodmark.analyzer.memory.results import add_results
from floodmark.analyzer.orders.ordering import Ordering, execute_in_order
from floodmark.analyzer.progress import announce
from floodmark.analyzer.runtimes import runtime_for
from floodmark.analyzer.schedule.execution import Demand, Execution, Runtime
from floodmark.analyzer.schedule.generation import stage_of
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.timing.estimate import times
from floodmark.frontends.frameworks.backend import backend_of
from floodmark.frontends.frameworks.datasets import held_arrays, kept_arrays, results_of, unsized_gaps
from floodmark.frontends.source import Offer, Place, Source, Stage, StageKind

_CLOSE = Fraction(1, 8)  # of the capacity
_OF_A_GENERATION: tuple[StageKind, ...] = "prefill", "decode"


@dataclass(frozen=True)
class StageOutcome:
    number: int
    stage: Stage
    batch: int
    peak: int
    required: int
    fits: bool | None
    verdict: bool | None
    analysis: Analysis  # of this stage alone


@dataclass(frozen=True, eq=False)
class Analysis:
    settings: Settings
    step: Step
    execution: Execution
    ordering: Ordering | None = None  # None in the runtime's own order
    stages: tuple[StageOutcome, ...] = ()  # of a program or a generation; the rest describes `settings.stage`
    unseen: tuple[Gap, ...] = ()  # of all stages. Here `most` is all that the stage would then need.

    @property
    def gpus(self) -> int:
        return self.settings.spread.gpus or 1

    @property
    def batch(self) -> int:
        """Over all cards. The step's is that of one."""
        return (self.settings.sizes.batch if self.gpus > 1 else None) or self.step.batch

    @property
    def device(self) -> Device:
        """Where the step computes."""
        return self.execution.compute_device

    @property
    def peak(self) -> int:
        return self.execution.timeline.peak(self.device)

    @cached_property
    def seconds(self) -> float:
        """An estimate for the whole step, which is good only for comparing."""
        return float(times(self.step, self.execution, self.settings.card).total())

    @property
    def fits(self) -> bool | None:
        """Of what was seen. A user is told the `verdict`."""
        verdicts = [verdict for device in self.execution.demands if (verdict := self.fits_on(device)) is not None]
        return all(verdicts) and all(outcome.fits for outcome in self.stages) if verdicts else None

    @cached_property
    def gaps(self) -> list[Gap]:
        """Those that could change the answer."""
        room = self.capacity(self.device) or max([self.required(self.device), *(x.required for x in self.stages)])
        judged = {self.device.name, *(x.name for x in self.execution.demands if self.capacity(x))}
        counted = (x for x in self.unseen if x.device in (None, *judged) and (x.most is None or x.most > room))
        return list(dict.fromkeys(gap._replace(most=None) for gap in counted))

    @property
    def verdict(self) -> bool | None:
        return None if self.fits and self.gaps else self.fits

    def verdict_on(self, device: Device) -> bool | None:
        fits = self.fits_on(device)
        return None if fits and any(gap.device in (None, device.name) for gap in self.gaps) else fits

    @property
    def stage(self) -> Stage | None:
        return next((outcome.stage for outcome in self.stages if outcome.number == self.settings.stage), None)

    @property
    def critical_device(self) -> Device:
        """The one to explain: the compute device, unless only the other runs out."""
        return HOST if self.fits_on(HOST) is False and self.fits_on(self.device) is not False else self.device

    def required(self, device: Device) -> int:
        return self.execution.demands[device].allocator + self.reserve(device)

    def reserve(self, device: Device) -> int:
        """What the device's allocator cannot have. Where card and host share a memory, that has the host's need."""
        is_unified = device.is_gpu and self.settings.card and self.settings.card.is_unified
        return self.execution.demands[device].reserve + (self.required(HOST) if is_unified else 0)

    def capacity(self, device: Device) -> int | None:
        return self.settings.capacity(device)

    def room(self, device: Device) -> int:
        """What is left to the allocator of a device that has a capacity."""
        return (self.capacity(device) or 0) - self.reserve(device)

    def fits_on(self, device: Device) -> bool | None:
        capacity = self.capacity(device)
        return None if capacity is None else self.required(device) <= capacity

    def is_close(self, device: Device) -> bool:
        capacity = self.capacity(device) or 0
        return self.may_go_either_way(device) and abs(self.required(device) - capacity) <= _CLOSE * capacity

    def may_go_either_way(self, device: Device) -> bool:
        """Whether a real run might fall on the other side of the capacity."""
        demand, capacity = self.execution.demands[device], self.capacity(device)
        if capacity is None:
            return False
        least = demand.allocator - (demand.high - demand.low) - demand.avoidable
        thousandths = round(1000 * demand.uncertainty)
        worst = demand.allocator * (1000 + thousandths)
        room = 1000 * self.room(device)
        return least * (1000 - thousandths) <= room < worst


def run(source: Source | None, settings: Settings, one_call: bool = False) -> Analysis:
    """With no source, only the dataset is judged. `one_call` leaves out the stages of a program's other calls."""
    if source is None:
        Offer("A dataset alone", ("mode", "batch", "backend"), ways_out={"": "Give the model too."}).check(settings)
        return _with_dataset(_no_model(settings), "keras")
    source.offer(replace(settings, stage=None)).check(settings)  # before a program's slow start
    stages = source.stages(settings)
    chosen = stages[settings.stage - 1 : settings.stage] if settings.stage else stages
    if settings.mode == "generation" and all(stage.mode != "generation" for stage in chosen):
        return _in_stages(_run_step(source, replace(settings, stage=None)), settings)
    if stages or source.framework is not None:  # a graph may be that of a generation
        _check_stage(settings, len(stages))
    if numbers := [n for n, x in enumerate(stages, 1) if settings.mode in (None, x.mode) or n == settings.stage]:
        if one_call and settings.stage:
            numbers = [number for number in numbers if stages[number - 1].place == stages[settings.stage - 1].place]
        return _run_stages(source, settings, {number: stages[number - 1] for number in numbers})
    analysis = _run_step(source, settings)
    if analysis.step.mode == "generation":
        return _in_stages(analysis, settings)
    _check_stage(settings, 0)
    return analysis


def _check_stage(settings: Settings, count: int) -> None:
    if settings.stage and settings.stage > count:
        listed = f"There are {count}" if count else "Only a program that runs a model, or a generation, has stages"
        raise FloodmarkError(f"There is no stage {settings.stage}. {listed}: see the report without --stage.")


def _in_stages(whole: Analysis, settings: Settings) -> Analysis:
    """A generation that no program runs."""
    _check_stage(settings, len(_OF_A_GENERATION))
    stages = {n: Stage(kind, Place("", 0), whole.batch, "generate") for n, kind in enumerate(_OF_A_GENERATION, 1)}
    analyses = {number: _part_of(whole, number, stage) for number, stage in stages.items()}
    return _chosen(analyses, stages, settings)


def _part_of(whole: Analysis, number: int, stage: Stage) -> Analysis:
    execution = stage_of(whole.execution, whole.step, stage.kind) if stage.mode == "generation" else whole.execution
    return replace(whole, settings=replace(whole.settings, stage=number), execution=execution)


def _run_stages(source: Source, settings: Settings, stages: dict[int, Stage]) -> Analysis:
    """The stage that was chosen, or else the one that needs most."""
    analyses: dict[int, Analysis] = {}
    failures: list[Gap] = []
    wholes: dict[int, Analysis] = {}
    for number, stage in stages.items():
        try:
            if stage.kind != "decode" or number - 1 not in wholes:  # which is one step with its prefill
                own = _run_step(source, _for_stage(settings, number, stages))
                earlier = sum(function_bytes(whole.step) for whole in wholes.values())
                wholes[number] = _with_host(own, reserve=own.execution.demands[HOST].reserve + earlier)
            analyses[number] = _part_of(wholes[max(wholes)], number, stage)
        except FloodmarkError as error:
            if settings.stage == number or len(stages) == 1:
                raise
            failures.append(Gap("error", f"The {stage} cannot be analysed: {error}", *stage.place))
    if not analyses:
        raise FloodmarkError(failures[0].reason)
    chosen = _chosen(analyses, stages, settings)
    return replace(chosen, unseen=(*failures, *chosen.unseen))


def _chosen(analyses: dict[int, Analysis], stages: dict[int, Stage], settings: Settings) -> Analysis:
    outcomes = [
        StageOutcome(n, stages[n], x.batch, x.peak, x.required(x.device), x.fits, x.verdict, x)
        for n, x in analyses.items()
    ]
    chosen = analyses[settings.stage] if settings.stage else max(analyses.values(), key=_size)
    if not settings.stage and chosen.device == HOST:  # the process grows from stage to stage, whichever holds most
        allocator = chosen.execution.demands[HOST].allocator
        chosen = _with_host(chosen, reserve=max(outcome.required for outcome in outcomes) - allocator)
    others = (warning for analysis in analyses.values() for warning in analysis.step.warnings)
    chosen.step.warnings = list(dict.fromkeys([*chosen.step.warnings, *others]))
    kept: dict[str, Any] = {"stage": chosen.settings.stage}
    kept |= {"gpus": chosen.gpus, "batch": chosen.batch} if chosen.gpus > 1 else {"gpus": settings.spread.gpus and 1}
    placed: dict[object, Gap] = {}
    for number, analysis in sorted(analyses.items(), key=lambda entry: _size(entry[1]), reverse=True):
        for gap in analysis.unseen:  # of the stages with absent arrays, the one that leaves least room tells
            is_of_arrays = gap.kind == "absent" and not gap.file
            gap = gap._replace(**stages[number].place._asdict()) if is_of_arrays else gap
            placed.setdefault(gap.device if is_of_arrays else gap, gap)
    unseen = tuple(placed.values())
    return replace(chosen, settings=settings.having(**kept), stages=tuple(outcomes), unseen=unseen)


def _size(analysis: Analysis) -> tuple[bool, int, int]:
    demand = analysis.execution.demands[analysis.device]
    # In RAM, the need of every stage is at least what the program took to load its data.
    size = demand.allocator + demand.reserve if analysis.device.is_gpu else demand.high
    return analysis.fits is False, size, analysis.peak


def _for_stage(settings: Settings, number: int, stages: dict[int, Stage]) -> Settings:
    """Sizes apply to every stage; with one chosen, only to it and to those of its call that have its batch."""
    stage, chosen = stages[number], stages.get(settings.stage or 0)
    own = replace(settings, stage=number, mode=settings.mode if number == settings.stage else None)
    if stage.mode == "generation" and settings.mode not in (None, "generation"):
        raise FloodmarkError(f"The {stage} is part of a generation. Leave out --mode, or --stage.")
    if any(other.gpus for other in stages.values()):
        own = own.having(gpus=stage.gpus and (settings.spread.gpus or stage.gpus) if settings.card else None)
    if settings.spread.are_optional and not (stage.gpus or stage.ranks > 1):
        own = own.having(gpus=None)
    if chosen and stage.place != chosen.place:
        return own.having(batch=None, input_shapes={}, order="runtime")
    is_shape_check = stage.call == "eager" and stage.kind == "prediction" and stage.batch == 1 and len(stages) > 1
    if ((chosen.batch, chosen.knob) != (stage.batch, stage.knob)) if chosen else is_shape_check:
        own = own.having(batch=None)
    if not chosen and stage.is_by_hand and stage.kind != "training":
        own = own.having(optimizer=None, loss=None)
    return own


def _run_step(source: Source, settings: Settings) -> Analysis:
    source.offer(settings).check(settings)
    settings, share = split_batch(source, settings)
    step = source.step(share)
    with collector_paused():
        if step.cards.gpus > 1:
            settings = settings.having(gpus=step.cards.gpus, batch=step.cards.total_batch)
        announce("Simulating the step")
        moved = layer_devices((layer.name for layer in step.layers), settings.spread.place)
        for reading in (step, *step.alternatives):
            if settings.card:
                request_devices(reading.graph, moved, settings.compute_device)
            source.settle(reading, settings)
        execution, ordering = execute_in_order(step, settings, _runtime)
        # A caller's order names the nodes of the main reading alone.
        for_others = settings if settings.order == "minimal" else replace(settings, order="runtime")
        for alternative in step.alternatives:
            execution = _widened(execution, execute_in_order(alternative, for_others, _runtime)[0])
    if step.host.results and settings.host.collects:
        execution = add_results(
            execution, results_of(step, settings), total_bytes(step.graph.outputs), not backend_of(step).has_graph_mode
        )
    if step.host.kept_arrays:
        execution = add_arrays(execution, HostArrays(kept_arrays(step, settings)))
    analysis = _with_dataset(Analysis(settings, step, execution, ordering), step.origin.framework)
    analysis = _with_host(analysis, allocator=max(analysis.execution.demands[HOST].allocator, step.host.loading_bytes))
    needed, gaps = analysis.required(analysis.device), (*step.gaps, *execution.gaps)
    gaps += tuple(unsized_gaps(step, settings, {x: analysis.required(x) for x in analysis.execution.demands}))
    return replace(analysis, unseen=tuple(x if x.most is None else x._replace(most=needed + x.most) for x in gaps))


def split_batch(source: Source, settings: Settings) -> tuple[Settings, Settings]:
    """The settings with their batch over all cards, and those of one card's step."""
    if settings.spread.are_optional and source.framework == "onnx":  # a session runs on one card
        settings = settings.having(gpus=None)
    if (settings.spread.gpus or 1) == 1:
        return settings, settings
    if settings.card is None:
        raise FloodmarkError(f"--gpus {settings.spread.gpus} needs to know the card. Add it, as in --device T4.")
    if settings.stage and source.stages(settings):
        stage = source.stages(settings)[settings.stage - 1]
        batch = settings.sizes.batch or stage.batch * stage.ranks
    else:
        facts = {} if settings.sizes.batch else source.graph(settings).graph
        batch = settings.sizes.batch or facts["total_batch"] or facts["batch"]
    dims = {
        name: size for name, size in settings.sizes.dims.items() if source.framework != "onnx" or "batch" not in name
    }
    settings = settings.having(batch=batch, dims=dims)
    return settings, settings.having(batch=-(-batch // (settings.spread.gpus or 1)), total_batch=batch)


def _with_host(analysis: Analysis, **changes: int) -> Analysis:
    demands = analysis.execution.demands
    changed = {**demands, HOST: replace(demands[HOST], **changes)}
    return replace(analysis, execution=replace(analysis.execution, demands=changed))


def _runtime(step: Step, settings: Settings) -> Runtime:
    return runtime_for(step, settings, backend_of(step).runtimes)


def _no_model(settings: Settings) -> Analysis:
    step = Step(Graph([], [], []), settings.mode or "training", settings.sizes.batch or 32, "tensorflow")
    assumption = "No model was given, so only the arrays are counted, as Keras's fit would hold them."
    timeline, demand = Timeline([Op("train", "NoOp", [], [])], []), Demand(0, 0, 0, TENSORFLOW_PROCESS)
    on_card = {GPU: Demand(0, 0, 0, reserve_bytes(settings.card))} if settings.card else {}
    return Analysis(settings, step, Execution(timeline, {HOST: demand, **on_card}, assumptions=[assumption]))


def _with_dataset(analysis: Analysis, framework: Framework | None) -> Analysis:
    settings, device = analysis.settings, analysis.device
    if settings.host.streamed or not (arrays := settings.host.dataset or analysis.step.host.dataset):
        return analysis
    held = held_arrays(arrays, framework, device, backend_of(analysis.step, settings.backend))
    return replace(analysis, execution=add_arrays(analysis.execution, held))


def _widened(execution: Execution, other: Execution) -> Execution:
    demands = {}
    for device, ours in execution.demands.items():
        theirs = other.demands.get(device, ours)
        low, high = min(ours.low, theirs.low), max(ours.high, theirs.high)
        allocator, reserved = max(ours.allocator, theirs.allocator), max(ours.reserved, theirs.reserved)
        demands[device] = replace(ours, low=low, high=high, allocator=allocator, reserved=reserved)
    return replace(execution, demands=demands)
