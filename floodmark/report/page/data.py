"""What the page's scripts draw. Sizes and counts are decimal strings: a JavaScript number is exact only to 2^53."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from msgspec.structs import asdict

from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import CATEGORIES
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.explain.live import Held, group_key, kept_for, why_spent_ones_stay, written_out_layers
from floodmark.report.record import DeviceUse, LayerRow, OpRow, PeakRow, Record
from floodmark.report.recording import op_rows, peak_row
from floodmark.report.terminal import plain
from floodmark.report.verdict import in_order

Row = dict[str, Any]

_BOTTOM_UP = sorted(CATEGORIES, key=lambda category: category != "dataset")  # what stays lies beneath what changes
_DEVICE_SIZES = ("peak_bytes", "allocator_bytes", "reserve_bytes", "required_bytes", "capacity_bytes")
_TENSOR_KEYS = (
    *("name", "layer", "op", "shape", "dtype", "count", "bytes", "category", "kept_for"),
    *("device", "group", "start", "end", "spent_from", "spent_kept_for"),
)


def page_data(record: Record, analysis: Analysis | None) -> Row:
    tensors = _tensors(analysis) if analysis else _tensors_at_peak(record)
    ops = op_rows(analysis) if analysis else record.ops or []
    return {
        "peak_only": analysis is None,
        "first_device": record.leading_device.name,
        "devices": [_device(device, use, analysis) for device, use in in_order(record)],
        "compute_device": record.device.name,
        "loops": [[visible(x.layer), f"{x.steps:,}", x.first, x.last] for x in record.loops or ()],
        "phases": record.phases,
        "layers": _columns(
            [asdict(row) | {"bytes_at_host_peak": row.bytes_at_host_peak or 0} for row in record.layers],
            LayerRow.__struct_fields__,
        ),
        "ops": _columns([asdict(row) for row in ops], OpRow.__struct_fields__),
        "tensors": _columns(list(tensors), _TENSOR_KEYS),
    }


def visible(text: str) -> str:
    """With control characters spelled out, as in the terminal."""
    return text if text.isprintable() else plain(text).plain


def _device(device: Device, use: DeviceUse, analysis: Analysis | None) -> Row:
    if analysis:
        series: Row = {category: analysis.execution.timeline.live_bytes(device, category) for category in _BOTTOM_UP}
    else:
        series = _split_at_peak_only(use)
    return {
        "kind": device.name,
        "name": visible(use.name),
        "peak_step": use.peak_step,
        **{key: str(size) for key in _DEVICE_SIZES if (size := getattr(use, key)) is not None},
        "series": {category: _texts(sizes) for category, sizes in series.items() if any(sizes)},
    }


def _split_at_peak_only(use: DeviceUse) -> dict[str, list[int]]:
    """A record has a total for each step, and categories for the peak alone."""
    totals, peak = list(use.timeline), use.peak_step
    before, after = [0] * peak, [0] * (len(totals) - peak - 1)
    totals[peak] = 0
    return {"all_tensors": totals, **{name: [*before, use.breakdown.get(name, 0), *after] for name in _BOTTOM_UP}}


def _tensors(analysis: Analysis) -> Iterator[Row]:
    """Every lifetime. The page adds up those of one group, and switches the reason once the last reader has run."""
    timeline, written_out = analysis.execution.timeline, written_out_layers(analysis)
    last_run = {op: step for step, op in enumerate(timeline.steps)}
    spent = why_spent_ones_stay(analysis)
    groups: dict[object, int] = {}
    for life in timeline.lifetimes:
        held = Held(life, life.count, life.nbytes, kept_for(life, running=life.op))
        yield {
            **_peak_facts(peak_row(held)),
            "device": life.device.name,
            "group": groups.setdefault(group_key(life, written_out), len(groups)),
            "start": life.start,
            "end": life.end,
            "spent_from": last_run.get(life.last_reader, -1) + 1 if life.last_reader else life.start + 1,
            "spent_kept_for": kept_for(life, spent=spent),
        }


def _tensors_at_peak(record: Record) -> Iterator[Row]:
    for device, rows in ((record.device, record.at_peak), (HOST, record.at_host_peak or ())):
        for group, tensor in enumerate(rows):
            peak = record.devices[device].peak_step
            stay = {"start": peak, "end": peak + 1, "spent_from": peak + 1, "spent_kept_for": ""}
            yield {**_peak_facts(tensor), **stay, "device": device.name, "group": group}


def _peak_facts(row: PeakRow) -> Row:
    return asdict(row) | {"shape": list(row.shape)}


def _columns(rows: list[Row], keys: Sequence[str]) -> dict[str, list[str]]:
    """Like values side by side compress far better than rows do."""
    return {key: _texts(map(itemgetter(key), rows)) for key in keys}


def _texts(values: Iterable[object]) -> list[str]:
    texts = list(map(str, values))
    return texts if "".join(texts).isprintable() else list(map(visible, texts))
