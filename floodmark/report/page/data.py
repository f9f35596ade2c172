"""What the page's scripts draw of one stage. Sizes are decimal strings: a JavaScript number is exact only to 2^53."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import CATEGORIES, Category
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.explain.live import Held, group_key, kept_for, why_spent_ones_stay, written_out_layers
from floodmark.explain.loops import own_steps
from floodmark.report.page.modules import Module, Modules
from floodmark.report.record import DeviceUse, Json, OpRow, PeakRow, Record
from floodmark.report.recording import op_rows, peak_row
from floodmark.report.terminal import plain
from floodmark.report.verdict import in_order

_LASTING: tuple[Category, ...] = ("dataset", "weights", "optimizer_state", "cache")  # they lie beneath what changes
_BOTTOM_UP = list(dict.fromkeys((*_LASTING, *CATEGORIES)))
_DEVICE_SIZES = ("peak_bytes", "allocator_bytes", "reserve_bytes", "required_bytes", "capacity_bytes")


class Earlier(NamedTuple):
    """The first side of a comparison, whose curve is drawn over the later one's."""

    name: str
    record: Record


class _Stay(NamedTuple):
    tensor: PeakRow
    device: str
    group: int  # the page adds up the tensors of one group
    start: int
    end: int
    spent_from: int  # once its last reader has run, it stays for another reason
    spent_kept_for: str
    retained: bool  # made by the forward pass, and read by the backward pass


def page_data(record: Record, analysis: Analysis | None, earlier: Earlier | None = None) -> Json:
    stays = list(_stays(analysis) if analysis else _stays_at_peak(record))
    tensors = [stay.tensor for stay in stays]
    tree = Modules(analysis.step.layers if analysis else [Layer(row.name, row.type) for row in record.layers])
    numbers = [tree.number_of(tensor.layer) for tensor in tensors]
    return {
        "peak_only": analysis is None,
        "devices": [_device(device, use, record, analysis, earlier) for device, use in in_order(record)],
        "loops": list(_loops(record, analysis)),
        "phases": record.phases,
        "layers": _columns(record.layers, ("name", "type", "device", "weight_bytes", "output_bytes")),
        "ops": _columns(op_rows(analysis) if analysis else record.ops or [], OpRow.__struct_fields__),
        "modules": _columns(tree.modules, Module._fields),
        "tensors": {
            **_columns(tensors, ("name", "layer", "op", "dtype", "count", "bytes", "category", "kept_for")),
            **_columns(stays, _Stay._fields[1:]),
            "shape": _texts(list(tensor.shape) for tensor in tensors),
            "module": numbers,
        },
    }


def visible(text: str) -> str:
    """With control characters spelled out, as in the terminal."""
    return text if text.isprintable() else plain(text).plain


def _device(device: Device, use: DeviceUse, record: Record, analysis: Analysis | None, earlier: Earlier | None) -> Json:
    if analysis:
        series: Json = {category: analysis.execution.timeline.live_bytes(device, category) for category in _BOTTOM_UP}
    else:
        series = _split_at_peak_only(use)
    return {
        "kind": device.name,
        "name": visible(use.name),
        "fits": use.fits,
        "is_lower_bound": record.has_gap_on(device),
        "peak_step": use.peak_step,
        "sizes": {key: str(size) for key in _DEVICE_SIZES if (size := getattr(use, key)) is not None},
        "series": {category: _texts(sizes) for category, sizes in series.items() if any(sizes)},
        "held_by_layer": _texts(layer.held_on(device, record.device) for layer in record.layers),
        "earlier": _earlier_curve(earlier, device, record) if earlier else None,
    }


def _earlier_curve(earlier: Earlier, device: Device, record: Record) -> Json | None:
    """The devices that compute are set against each other, whichever they are."""
    use = earlier.record.compute if device == record.device else earlier.record.devices.get(device)
    return {"name": visible(earlier.name), "totals": _texts(use.timeline)} if use else None


def _split_at_peak_only(use: DeviceUse) -> dict[str, list[int]]:
    """A record has a total for each step, and categories for the peak alone."""
    totals, peak = list(use.timeline), use.peak_step
    before, after = [0] * peak, [0] * (len(totals) - peak - 1)
    totals[peak] = 0
    return {"all_tensors": totals, **{name: [*before, use.breakdown.get(name, 0), *after] for name in _BOTTOM_UP}}


def _loops(record: Record, analysis: Analysis | None) -> Iterator[Json]:
    """The one that keeps most comes first. A record has only the first and last op of its forward pass."""
    own = own_steps(analysis) if analysis and record.loops else {}
    for loop in sorted(record.loops or (), key=lambda loop: -loop.steps * loop.bytes_per_step):
        steps = own.get(loop.layer) or range(loop.first, min(loop.last + 1, len(record.phases)))
        sizes = {"timesteps": str(loop.steps), "bytes_per_step": str(loop.bytes_per_step)}
        if steps:
            yield {"layer": visible(loop.layer), "steps": list(steps), **sizes}


def _stays(analysis: Analysis) -> Iterator[_Stay]:
    timeline, written_out = analysis.execution.timeline, written_out_layers(analysis)
    last_run = {op: step for step, op in enumerate(timeline.steps)}
    spent = why_spent_ones_stay(analysis)
    groups: dict[object, int] = {}
    for life in timeline.lifetimes:
        maker, reader = life.op, life.last_reader
        phases = maker and maker.phase, reader and reader.phase
        yield _Stay(
            peak_row(Held(life, life.count, life.nbytes, kept_for(life, running=maker))),
            life.device.name,
            groups.setdefault(group_key(life, written_out), len(groups)),
            life.start,
            life.end,
            spent_from=last_run.get(reader, -1) + 1 if reader else life.start + 1,
            spent_kept_for=kept_for(life, spent=spent),
            retained=life.category == "activations" and phases == ("forward", "backward"),
        )


def _stays_at_peak(record: Record) -> Iterator[_Stay]:
    for device, rows in ((record.device, record.at_peak), (HOST, record.at_host_peak or ())):
        for group, tensor in enumerate(rows if device in record.devices else ()):
            peak = record.devices[device].peak_step
            yield _Stay(tensor, device.name, group, peak, peak + 1, peak + 1, "", retained=False)


def _columns(rows: Sequence[object], keys: Sequence[str]) -> dict[str, list[Any]]:
    """Like values side by side compress far better than rows do. Positions and flags stay as they are."""
    columns = {key: list(map(attrgetter(key), rows)) for key in keys}
    plain_keys = ("group", "start", "end", "spent_from", "retained", "parent")
    return {key: values if key in plain_keys else _texts(values) for key, values in columns.items()}


def _texts(values: Iterable[object]) -> list[str]:
    texts = list(map(str, values))
    return texts if "".join(texts).isprintable() else list(map(visible, texts))
