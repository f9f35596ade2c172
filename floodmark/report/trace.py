"""The timeline in the Chrome trace format, which Perfetto opens. Each op takes one microsecond: the axis counts ops."""

import json
from collections.abc import Iterator, Sequence

from floodmark.analysis import Analysis
from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.graph.ops import CATEGORIES
from floodmark.analyzer.hardware.devices import Device
from floodmark.report.record import DeviceUse, Json, Record
from floodmark.report.recording import op_rows
from floodmark.report.verdict import headline, in_order, subject


@collector_paused()
def trace(record: Record, analysis: Analysis | None) -> str:
    """A process for each device. Without the analysis, the categories are known only at the peak."""
    events: list[Json] = []
    processes: dict[str, int] = {}
    for process, (device, use) in enumerate(in_order(record), 1):
        processes[device.name] = process
        events += ({**event, "pid": process, "tid": process} for event in _of_device(device, use, analysis))
    events += _slices(record, analysis, processes)
    about = {"verdict": headline(record), "step": subject(record), "axis": "One microsecond is one op, not a time."}
    return json.dumps({"traceEvents": events, "otherData": about}, separators=(",", ":")) + "\n"


def _of_device(device: Device, use: DeviceUse, analysis: Analysis | None) -> Iterator[Json]:
    yield {"ph": "M", "name": "process_name", "args": {"name": use.name}}
    yield {"ph": "M", "name": "thread_name", "args": {"name": "ops"}}
    yield from _counter(f"{device.name} total", use.timeline)
    if analysis:
        for category in CATEGORIES:
            if any(sizes := analysis.execution.timeline.live_bytes(device, category)):
                yield from _counter(f"{device.name} {category}", sizes)
    figures = {"peak_bytes": use.peak_bytes, "required_bytes": use.required_bytes, "capacity_bytes": use.capacity_bytes}
    yield {"ph": "i", "s": "p", "name": "peak", "ts": use.peak_step, "args": {**figures, **use.breakdown}}


def _counter(name: str, sizes: Sequence[int]) -> Iterator[Json]:
    """A sample at each change, and one that closes the last op."""
    for step, size in enumerate([*sizes, 0]):
        if step in (0, len(sizes)) or size != sizes[step - 1]:
            yield {"ph": "C", "name": name, "ts": step, "args": {"bytes": size}}


def _slices(record: Record, analysis: Analysis | None, processes: dict[str, int]) -> Iterator[Json]:
    ops = op_rows(analysis) if analysis else record.ops
    compute = processes[record.device.name]
    for step, phase in enumerate(record.phases):
        name, process, facts = f"op {step + 1}", compute, {}
        if ops:
            op = ops[step]
            name, process = op.type, processes.get(op.device, compute)
            sizes = {"output_bytes": op.output_bytes, "scratch_bytes": op.scratch_bytes, "live_bytes": op.live_bytes}
            facts = {"name": op.name, "layer": op.layer, **sizes}
        yield {
            "ph": "X",
            "name": name,
            "cat": phase,
            "ts": step,
            "dur": 1,
            "pid": process,
            "tid": process,
            "args": facts,
        }
