"""Makes the record of an analysis."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from floodmark.analysis import Analysis, StageOutcome
from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.graph.placement import COPIES, layer_devices
from floodmark.analyzer.hardware.cards import process_context_bytes
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.analyzer.orders.ordering import Ordering
from floodmark.analyzer.units import format_bytes
from floodmark.explain.claims import Claim, total
from floodmark.explain.explanation import explain, lead, which_memory
from floodmark.explain.live import Held, held_at_peak
from floodmark.explain.loops import loops_of
from floodmark.report.record import (
    SCHEMA,
    ClaimRow,
    DeviceUse,
    GapRow,
    LayerRow,
    LoopRow,
    OpRow,
    OrderUsed,
    PartRow,
    PeakRow,
    Point,
    Record,
    StageRow,
    TensorRow,
)
from floodmark.report.verdict import memory_of


@collector_paused()
def record_of(analysis: Analysis, with_ops: bool, with_tensors: bool) -> Record:
    step, execution, card = analysis.step, analysis.execution, analysis.settings.card
    held, generates = held_at_peak(analysis, analysis.device), step.mode == "generation"
    on_host = held_at_peak(analysis, HOST) if analysis.device.is_gpu else None
    loops = loops_of(analysis)
    critical = held if analysis.critical_device == analysis.device else on_host or []
    claims = [*which_memory(analysis), *explain(analysis, critical, loops)]
    uses = {device.name: _device(analysis, device) for device in sorted(execution.demands)}
    compute = uses[analysis.device.name]
    return Record(
        schema=SCHEMA,
        peak_bytes=compute.peak_bytes,
        peak_range_bytes=compute.peak_range_bytes,
        required_bytes=compute.required_bytes,
        breakdown=compute.breakdown,
        mode=step.mode,
        batch=analysis.batch,
        gpus=analysis.gpus,
        dims=dict(step.dims),
        concurrency=analysis.settings.session.concurrency or 1,
        workers=analysis.settings.session.workers or 1,
        unified_memory=bool(card and card.is_unified),
        backend=step.origin.backend,
        runtime=step.runtime,
        runtime_version=step.origin.runtime_version,
        parameters=step.parameters,
        fits=analysis.verdict,
        complete=not analysis.gaps,
        gaps=gap_rows(analysis),
        transfer_bytes=execution.transfer_bytes,
        recomputed_bytes=execution.recomputed_bytes,
        uses=uses,
        layers=_layers(analysis, held, on_host),
        ops=op_rows(analysis) if with_ops else None,
        tensors=_tensors(analysis) if with_tensors else None,
        at_peak=[peak_row(item) for item in held],
        at_host_peak=[peak_row(x) for x in on_host or ()] if analysis.critical_device != analysis.device else None,
        loops=[LoopRow(*loop) for loop in loops],
        model=_name(analysis),
        order=_order(analysis.ordering) if analysis.ordering else None,
        stages=[_stage(outcome) for outcome in analysis.stages] or None,
        stage=analysis.settings.stage,
        prompt=step.tokens.prompt if generates else None,
        new_tokens=step.tokens.new_tokens if generates else None,
        cache_bytes_per_token=step.tokens.cache_bytes_per_token if generates else None,
        parts=[PartRow(*part) for part in execution.parts] or None,
        explanation=[claim.text for claim in claims],
        claims=_claim_rows(claims, critical),
        assumptions=[*step.assumptions, *(card.notes if card else ()), *execution.assumptions],
        warnings=[*step.warnings, *execution.warnings, *_too_long(analysis), *_close_calls(analysis)],
    )


def _claim_rows(claims: list[Claim], held: list[Held]) -> list[ClaimRow]:
    places, first = {id(item): at for at, item in enumerate(held)}, lead(claims, total(held))
    return [
        ClaimRow(x.kind, x.text, total(x.evidence), [places[id(y)] for y in x.evidence], dict(x.figures), x is first)
        for x in claims
    ]


def gap_rows(analysis: Analysis) -> list[GapRow]:
    return [GapRow(gap.kind, gap.file or None, gap.line or None, gap.device, gap.reason) for gap in analysis.gaps]


def op_rows(analysis: Analysis) -> list[OpRow]:
    timeline = analysis.execution.timeline
    live = {device: timeline.live_bytes(device) for device in analysis.execution.demands}
    rows = []
    for step, op in enumerate(timeline.steps):
        made, device = sum(tensor.nbytes for tensor in op.outputs), op.plan.device
        rows.append(OpRow(op.name, op.type, op.layer, op.phase, device.name, made, op.plan.scratch, live[device][step]))
    return rows


def peak_row(held: Held) -> PeakRow:
    name, dtype = held.life.tensor.name, held.life.tensor.dtype
    return PeakRow(
        name, held.layer, held.op_type, held.shape, dtype, held.count, held.nbytes, held.category, held.kept_for
    )


def _device(analysis: Analysis, device: Device) -> DeviceUse:
    timeline, demand, card = analysis.execution.timeline, analysis.execution.demands[device], analysis.settings.card
    breakdown = timeline.breakdown(timeline.peak_step(device), device)
    if analysis.step.mode != "generation" and not breakdown["cache"]:
        del breakdown["cache"]
    reserved = max(demand.reserved, demand.allocator)
    return DeviceUse(
        name=(card.name if card else "GPU") if device.is_gpu else "host",
        peak_bytes=timeline.peak(device),
        peak_range_bytes=(demand.low, demand.high),
        allocator_bytes=demand.allocator,
        reserve_bytes=analysis.reserve(device),
        required_bytes=analysis.required(device),
        reserved_bytes=reserved if card and device.is_gpu else None,
        nvidia_smi_bytes=reserved + process_context_bytes(card) if card and device.is_gpu else None,
        capacity_bytes=analysis.capacity(device),
        fits=analysis.verdict_on(device),
        close=analysis.is_close(device),
        breakdown=breakdown,
        points=list(map(Point, count(), (op.phase for op in timeline.steps), timeline.live_bytes(device))),
    )


def _layers(analysis: Analysis, held: list[Held], on_host: list[Held] | None) -> list[LayerRow]:
    steps, compute = analysis.execution.timeline.steps, analysis.device.name
    at_peak, at_host_peak = Counter[str](), Counter[str]()
    weights: Counter[str] = Counter()
    for item in held:
        at_peak[item.layer] += item.nbytes
    for item in on_host or ():
        at_host_peak[item.layer] += item.nbytes
    for tensor in analysis.step.graph.inputs:
        if tensor.category == "weights":
            weights[tensor.layer] += tensor.nbytes
    made = Counter[tuple[str, Device]]()
    for op in steps:
        if op.type not in COPIES:
            made[op.layer, op.plan.device] += 1 + sum(tensor.nbytes for tensor in op.outputs)
    moved = layer_devices((layer.name for layer in analysis.step.layers), analysis.settings.spread.place)
    rows = []
    for layer in analysis.step.layers:
        name = layer.name
        is_on_host = moved.get(name) == HOST or made[name, HOST] > made[name, analysis.device]
        sizes = weights[name], layer.output_bytes, at_peak[name], None if on_host is None else at_host_peak[name]
        rows.append(LayerRow(name, layer.type, HOST.name if is_on_host else compute, *sizes))
    return rows


def _name(analysis: Analysis) -> str | None:
    """The program's or the ONNX files', or the one that Keras has for the model."""
    step, stage = analysis.step, analysis.stage
    if stage and stage.place.file:
        return stage.place.file
    return ", ".join(step.sessions) or (step.layers[0].name if step.layers and step.origin.backend else None)


def _tensors(analysis: Analysis) -> list[TensorRow]:
    lifetimes = sorted(analysis.execution.timeline.lifetimes, key=lambda life: life.start)
    return [
        TensorRow(x.tensor.name, x.layer, x.device.name, x.category, x.nbytes, x.buffer, x.start, x.end - 1)
        for x in lifetimes
    ]


def _stage(outcome: StageOutcome) -> StageRow:
    file, line = outcome.stage.place
    figures = outcome.batch, outcome.peak, outcome.required, outcome.verdict
    return StageRow(outcome.number, outcome.stage.kind, file, line, *figures)


def _order(ordering: Ordering) -> OrderUsed:
    nodes = list(map(str, ordering.nodes))
    return OrderUsed(ordering.kind, ordering.exact, ordering.lower_bound, ordering.runtime_peak, nodes)


def _too_long(analysis: Analysis) -> Iterator[str]:
    if 0 < (limit := analysis.step.tokens.positions) < (used := analysis.step.tokens.positions_used):
        yield f"This takes {used:,} positions, past the model's own limit of {limit:,}. No memory helps with that."


def _close_calls(analysis: Analysis) -> Iterator[str]:
    for device in sorted(analysis.execution.demands):
        if analysis.may_go_either_way(device):
            needed, side = analysis.required(device), "more" if analysis.fits_on(device) else "less"
            opening = f"It is close on {memory_of(device)}: a real run may take a little {side} than"
            if not analysis.is_close(device):
                opening = f"This step varies much from run to run. On {memory_of(device)} it may take far {side} than"
            yield f"{opening} {format_bytes(needed)}, and so go either way."
