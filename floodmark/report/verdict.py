"""The lines that a report opens with."""

from itertools import compress
from typing import Literal

from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.units import format_apart, format_bytes
from floodmark.report.record import DeviceUse, OrderUsed, PartRow, Record, StageRow

Verdict = bool | Literal["cannot tell"] | None  # None where nothing is judged
CANNOT_TELL: Verdict = "cannot tell"
NOT_SEEN, PARTS = "Not seen", "Models that stay loaded"
_STAGES_NAMED = 2


def memory_of(device: Device) -> str:
    return "the GPU" if device.is_gpu else "the host's RAM"


def headline(record: Record) -> str:
    """The verdict, or without one the need. It is of the device that runs out, if only the host does."""
    failing = _other_failing_stages(record)
    if record.fits is False and record.leading.fits is not False and failing:
        return f"Does not fit: the {_named(failing[0])} needs {format_bytes(failing[0].required_bytes)}."
    device = record.leading_device
    if record.leading.capacity_bytes is None and record.fits is not None:  # only the host is judged
        device = next(x for x, use in record.devices.items() if use.capacity_bytes is not None)
    return _on(record, device, is_open=bool(record.gaps))[1]


def overall(record: Record) -> Verdict:
    return CANNOT_TELL if record.fits is None and record.gaps else record.fits


def in_order(record: Record) -> list[tuple[Device, DeviceUse]]:
    """The devices, with the leading one first."""
    return sorted(record.devices.items(), key=lambda item: item[0] != record.leading_device)


def stage_table(stages: list[StageRow]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Columns and rows. A column whose name starts with ">" holds numbers."""

    def row(x: StageRow) -> tuple[str, ...]:
        sizes, verdict = map(format_bytes, (x.peak_bytes, x.required_bytes)), {True: "yes", False: "no", None: ""}
        return str(x.number), x.kind, x.file and f"{x.file}:{x.line}", f"{x.batch:,}", *sizes, verdict[x.fits]

    names, rows = (">stage", "kind", "at", ">batch", ">peak", ">needs", "fits"), list(map(row, stages))
    filled = [any(column) for column in zip(*rows, strict=True)]
    return tuple(compress(names, filled)), [tuple(compress(cells, filled)) for cells in rows]


def parts_table(parts: list[PartRow]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    rows = [(x.name, *map(format_bytes, (x.weight_bytes, x.loaded_bytes, x.running_bytes))) for x in parts]
    return ("file", ">weights", ">once loaded", ">its runs add"), rows


def subject(record: Record) -> str:
    if record.runtime == "plain":
        return f"a graph of {len(record.phases):,} steps, with plain liveness"
    if not record.layers:
        return "a dataset alone"
    dims = [f"{name}={value:,}" for name, value in record.dims.items() if name != "batch"]
    stage = next((stage for stage in record.stages or () if stage.number == record.stage), None)
    facts = [
        _named(stage) if stage else record.mode,
        f"batch {record.batch:,}" + (f" over {record.gpus:,} cards" if record.gpus > 1 else ""),
        *([f"{record.prompt:,} + {record.new_tokens:,} tokens"] if record.mode == "generation" else []),
        *dims,
        *([f"{record.concurrency:,} requests at once"] if record.concurrency > 1 else []),
        *([f"{record.workers:,} workers"] if record.workers > 1 else []),
        f"{record.parameters:,} parameters",
    ]
    version = f" ({record.runtime_version})" if record.runtime_version else ""
    return f"{', '.join(facts)}; runtime {record.runtime}{version}"


def _on(record: Record, device: Device, is_open: bool) -> tuple[Verdict, str]:
    use = record.devices[device]
    place = f"on {'each' if record.gpus > 1 else 'the'} {use.name}" if device.is_gpu else "in RAM"
    if use.capacity_bytes is None:
        return (
            CANNOT_TELL if is_open else None,
            f"Needs {'at least ' * is_open}{format_bytes(use.required_bytes)} {place}.",
        )
    needs = "needs {}{} of {}".format("at least " * is_open, *format_apart(use.required_bytes, use.capacity_bytes))
    if use.fits is None or (use.fits and is_open):
        return CANNOT_TELL, f"Cannot tell if it fits {place}: {needs}."
    verdict = f"{'Fits' if use.fits else 'Does not fit'} {place}"
    if device.is_gpu and record.recomputed_bytes:
        verdict += ", with recomputation" if use.fits else ", even with recomputation"
    over = "" if use.fits else f", which is {format_bytes(use.required_bytes - use.capacity_bytes)} too much"
    return use.fits, f"{verdict}{', but it is close' * use.close}: {needs}{over}."


def _parts(record: Record, device: Device) -> str:
    """How the need comes about, in words for a newcomer."""
    use = record.devices[device]
    rest = "that CUDA and the runtime keep for themselves" if device.is_gpu else "for the process itself"
    rest += ", with all that the host needs of the same memory" * (device.is_gpu and record.unified_memory)
    peak, reserve = format_bytes(use.peak_bytes), format_bytes(use.reserve_bytes)
    if (more := use.allocator_bytes - use.peak_bytes) < 0:
        used = format_bytes(use.allocator_bytes)
        return f"That is {used} that are read of the {peak} of tensors at the peak, and {reserve} {rest}."
    why = (
        "for loading and for holes between them"
        if record.runtime == "onnxruntime"
        else "for holes between them and for worse moments"
    )
    between = f" {format_bytes(more)} {why}," * bool(more)
    return f"That is {peak} of tensors at the peak,{between} and {reserve} {rest}."


def _other_failing_stages(record: Record) -> list[StageRow]:
    failing = (x for x in record.stages or () if x.fits is False and x.number != record.stage)
    return [stage for stage in failing if stage.file or record.compute.fits]


def verdicts(record: Record, verbose: bool = True) -> list[tuple[Verdict, str]]:
    """The lines that follow the headline."""
    lines: list[tuple[Verdict, str]] = []
    first, failing = headline(record), _other_failing_stages(record)
    for device, use in in_order(record):
        verdict, line = _on(record, device, record.has_gap_on(device))
        if _on(record, device, bool(record.gaps))[1] == first:
            lines.append((None, _parts(record, device)))
        elif verbose or use.capacity_bytes is not None or device == record.device:
            line = f"This stage alone: {line}" if record.fits is False and failing else line
            lines.append((verdict, f"{line} {_parts(record, device)}" if verbose else line))
    for stage in [x for x in failing if _named(x) not in first][: None if verbose else _STAGES_NAMED]:
        lines.append((False, f"The {_named(stage)} does not fit: see --stage {stage.number}."))
    return [*lines, *_details(record)] if verbose else [*lines, *_order_line(record)]


def _order_line(record: Record) -> list[tuple[Verdict, str]]:
    return [(None, _order(record.order, record.runtime))] if record.order else []


def _details(record: Record) -> list[tuple[Verdict, str]]:
    lines: list[tuple[Verdict, str]] = []
    low, high = map(format_bytes, record.leading.peak_range_bytes)
    if low != high:
        lines.append((None, f"With the order in which ops happen to run, the peak ranges from {low} to {high}."))
    if (card := record.compute).nvidia_smi_bytes and card.reserved_bytes and card.fits is not False:
        shown, reserved = format_bytes(card.nvidia_smi_bytes), format_bytes(card.reserved_bytes)
        lines.append((None, f"nvidia-smi would show about {shown}: the framework takes {reserved}, and keeps it."))
    if record.recomputed_bytes:
        size = format_bytes(record.recomputed_bytes)
        lines.append((None, f"Short of memory, XLA computes {size} of tensors twice in each step, which takes time."))
    if record.transfer_bytes:
        lines.append((None, f"Each step copies {format_bytes(record.transfer_bytes)} between host and GPU."))
    return [*lines, *_order_line(record)]


def gap_reasons(record: Record) -> list[str]:
    return [gap.reason for gap in record.gaps or ()]


def _named(stage: StageRow) -> str:
    return f"{stage.kind} at {stage.file}:{stage.line}" if stage.file else stage.kind


def _order(order: OrderUsed, runtime: str) -> str:
    if order.lower_bound_bytes is None:
        which = "the order given"
    elif order.exact:
        which = "the order with the lowest peak"
    else:
        which = f"the best order found; none peaks below {format_bytes(order.lower_bound_bytes)}"
    usual = "the graph's own order" if runtime == "plain" else "the order that the runtime takes"
    return f"This is for {which}. In {usual}, the peak is {format_bytes(order.runtime_peak_bytes)}."
