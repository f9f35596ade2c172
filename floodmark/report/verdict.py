"""The lines that a report opens with."""

from itertools import compress
from typing import Literal

from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.units import format_bytes
from floodmark.report.record import DeviceUse, OrderUsed, Record, StageRow

Verdict = bool | Literal["cannot tell"] | None  # None where nothing is judged
CANNOT_TELL: Verdict = "cannot tell"
NOT_SEEN = "Not seen"


def memory_of(device: Device) -> str:
    return "the GPU" if device.is_gpu else "the host's RAM"


def headline(record: Record) -> str:
    """Of the device that runs out, if only the host does."""
    low, high = map(format_bytes, record.leading.peak_range_bytes)
    spread = f" (range {low} to {high})" if low != high else ""
    peak = format_bytes(record.leading.peak_bytes)
    peak = f"at least {peak}" if record.gaps else peak
    if record.leading_device != record.device:
        return f"Peak {peak} in the host's RAM{spread}, and {format_bytes(record.compute.peak_bytes)} on the GPU"
    return f"Peak {peak} on {'the GPU' if record.device.is_gpu else 'the CPU'}{spread}"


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


def verdicts(record: Record) -> list[tuple[Verdict, str]]:
    """For each device: whether it fits, and a sentence that keeps the three numbers apart."""
    lines: list[tuple[Verdict, str]] = []
    for device, use in in_order(record):
        place = f"on {'each' if record.gpus > 1 else 'the'} {use.name}" if device.is_gpu else "in the host's RAM"
        rest = "the context and the runtime's reserve" if device.is_gpu else "the process"
        rest += ", and all that the host needs of the same memory" * (device.is_gpu and record.unified_memory)
        is_open = any(gap.device in (None, device.name) for gap in record.gaps or ())
        needs = "at least " * is_open + format_bytes(use.required_bytes)
        parts = f"{format_bytes(use.allocator_bytes)} for the allocator, {format_bytes(use.reserve_bytes)}"
        if use.capacity_bytes is None:
            opening = f"Needs {needs} {place}"
        elif use.fits is None:
            opening = f"Cannot tell if it fits {place}: needs {needs} of {format_bytes(use.capacity_bytes)}"
        else:
            verdict = f"{'Fits' if use.fits else 'Does not fit'} {place}"
            if device.is_gpu and record.recomputed_bytes:
                verdict += ", with recomputation" if use.fits else ", even with recomputation"
            close = ", but it is close" if use.close else ""
            opening = f"{verdict}{close}: needs {needs} of {format_bytes(use.capacity_bytes)}"
            opening += (
                "" if use.fits else f", which is {format_bytes(use.required_bytes - use.capacity_bytes)} too much"
            )
        lines.append((CANNOT_TELL if is_open and use.fits is None else use.fits, f"{opening} ({parts} for {rest})."))
    if (card := record.compute).nvidia_smi_bytes and card.reserved_bytes and card.fits is not False:
        shown, reserved = format_bytes(card.nvidia_smi_bytes), format_bytes(card.reserved_bytes)
        lines.append((None, f"nvidia-smi would show about {shown}: the allocator takes {reserved}, and keeps it."))
    for stage in record.stages or ():
        if stage.fits is False and stage.number != record.stage and (stage.file or record.compute.fits):
            lines.append((False, f"The {_named(stage)} does not fit: see --stage {stage.number}."))
    if record.recomputed_bytes:
        size = format_bytes(record.recomputed_bytes)
        lines.append((None, f"Short of memory, XLA computes {size} of tensors twice in each step, which takes time."))
    if record.transfer_bytes:
        lines.append((None, f"Each step copies {format_bytes(record.transfer_bytes)} between host and GPU."))
    if record.order:
        lines.append((None, _order(record.order, record.runtime)))
    return lines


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
