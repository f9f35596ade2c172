"""A report for the terminal."""

import io
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from floodmark.analyzer.graph.ops import Phase
from floodmark.analyzer.units import format_bytes
from floodmark.explain.explanation import percentages
from floodmark.report.next_step import next_step
from floodmark.report.record import LayerRow, OpRow, PeakRow, Record, TensorRow
from floodmark.report.verdict import (
    CANNOT_TELL,
    NOT_SEEN,
    PARTS,
    gap_reasons,
    headline,
    memory_of,
    overall,
    parts_table,
    stage_table,
    subject,
    verdicts,
)

_TENSOR_ROWS = 8
_LAYER_ROWS = 25
_TEXT_WIDTH = 110
MOST_LINES, NARROW = 30, 78  # of a short text: its columns beside a dash, in the narrowest usual terminal
_FRAME = 8  # a report's blank lines, titles and last line
_CATEGORY_NAMES = {
    "optimizer_state": "optimizer state",
    "activations": "activations (layers' results)",
    "scratch": "scratch (ops' temporaries)",
}
_CHART_ROWS, _CHART_COLUMNS = 4, 64
VERDICT_STYLES = {True: "bold green", False: "bold red", CANNOT_TELL: "bold yellow", None: ""}


def plain(text: object, style: str = "") -> Text:
    """Names come from model files: they stay text, never markup or terminal codes."""
    shown = (ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs") else c for c in str(text))
    return Text("".join(shown), style)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Group:
    """A column whose name starts with ">" is aligned to the right."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        grid.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    return Group("", plain(title, "bold"), grid)


def paragraphs(title: str, sentences: Sequence[str], style: str = "bold") -> Group:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for sentence in sentences:
        grid.add_row("-", plain(sentence))
    return Group("", plain(title, style), grid) if sentences else Group()


def as_text(view: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=_TEXT_WIDTH, color_system=None, force_jupyter=False).print(view, crop=False)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def summary_view(record: Record, verbose: bool = True, with_next: bool = False) -> Group:
    lines = verdicts(record, verbose)
    opening = [plain(headline(record), VERDICT_STYLES[overall(record)] or "bold")]
    opening += [*(plain(line, VERDICT_STYLES[fits]) for fits, line in lines), plain(subject(record), "dim")]
    closing = [plain(f"Next: {step}", "bold")] if with_next and (step := next_step(record)) else []
    if not verbose:
        return _brief(record, opening, closing)
    stages = [table("Stages", *stage_table(record.stages))] if record.stages and len(record.stages) > 1 else []
    parts = [table(PARTS, *parts_table(record.parts))] if record.parts else []
    why = paragraphs("Why", record.explanation)
    notes = gaps_view(gap_reasons(record)), warnings_view(record.warnings)
    return Group(*opening, *notes, *stages, *parts, why, *[""] * bool(closing), *closing)


def _brief(record: Record, opening: list[Text], closing: list[Text]) -> Group:
    """One cause, and as many gaps and warnings as there is room for on a narrow screen."""

    def height(text: str) -> int:
        return len(textwrap.wrap(text, NARROW))

    cause = record.cause.text if record.cause else "" if record.claims else " ".join(record.explanation[:1])
    why = [plain(f"Why: {cause}")] * bool(cause)
    room = MOST_LINES - sum(height(line.plain) for line in (*opening, *why, *closing)) - _FRAME
    reasons, shown = gap_reasons(record), list[str]()
    for note in (*reasons, *record.warnings):
        if (room := room - height(note)) < 0 and shown:
            break
        shown.append(note)
    notes = gaps_view(shown[: len(reasons)]), warnings_view(shown[len(reasons) :])
    left_out = len(reasons) + len(record.warnings) - len(shown)
    hidden = f"{left_out:,} more of these notes, " * bool(left_out)
    more = plain(f"--verbose adds {hidden}the other causes, tables and assumptions.", "dim")
    return Group(*opening, *[""] * bool(why), *why, *notes, "", *closing, more)


def gaps_view(reasons: Sequence[str]) -> Group:
    return paragraphs(NOT_SEEN, reasons, "bold yellow")


def warnings_view(warnings: Sequence[str]) -> Group:
    return paragraphs("Warnings", warnings, "yellow")


def assumptions_view(assumptions: Sequence[str]) -> Group:
    return paragraphs("Assumptions", assumptions)


def report_view(record: Record, verbose: bool = False) -> Group:
    """A list of ops or tensors was asked for, so it is shown with all else."""
    if not verbose and record.ops is None and record.tensors is None:
        return summary_view(record, verbose=False, with_next=True)
    parts: list[RenderableType] = [summary_view(record, with_next=True), _breakdown(record), _at_peak(record)]
    if record.layers:
        parts += ["", plain("Memory over the step", "bold"), _Chart(record.leading.timeline, record.phases)]
    if record.tensors is not None:
        parts.append(_tensors(record.tensors))
    elif record.layers:
        parts.append(_layers(record) if record.ops is None else _ops(record.ops))
    return Group(*parts, assumptions_view(record.assumptions))


def _breakdown(record: Record) -> Group:
    parts = sorted((part for part in record.leading.breakdown.items() if part[1]), key=lambda part: -part[1])
    shares = percentages(dict(parts))
    rows = ((_CATEGORY_NAMES.get(name, name), format_bytes(size), f"{shares[name]}%") for name, size in parts)
    return table(f"What the peak{_where(record)} is made of", ("category", ">size", ">share"), rows)


def _where(record: Record) -> str:
    return f" in {memory_of(record.leading_device)}" if record.leading_device != record.device else ""


def _at_peak(record: Record) -> Group:
    tensors = record.at_peak if record.leading_device == record.device else record.at_host_peak or []

    def shape(tensor: PeakRow) -> str:
        copies = f"{tensor.count:,} x " if tensor.count > 1 else ""
        return f"{copies}{tensor.dtype}[{','.join(map(str, tensor.shape))}]"

    rows = ((format_bytes(t.bytes), shape(t), t.layer, t.op, t.kept_for) for t in tensors[:_TENSOR_ROWS])
    return table(f"Largest tensors at the peak{_where(record)}", (">size", "shape", "layer", "op", "kept for"), rows)


def _layers(record: Record) -> Group:
    def sizes(layer: LayerRow) -> tuple[int, int, int]:
        return layer.weight_bytes, layer.output_bytes, layer.held_on(record.leading_device, record.device)

    layers = [layer for layer in record.layers if any(sizes(layer))]
    title = "Layers"
    if len(layers) > _LAYER_ROWS:
        title = f"The {_LAYER_ROWS} of {len(layers):,} layers that hold most at the peak (--json lists all)"
        layers = sorted(layers, key=lambda layer: -sizes(layer)[2])[:_LAYER_ROWS]
    rows = ((layer.name, layer.type, layer.device, *map(format_bytes, sizes(layer))) for layer in layers)
    return table(title, ("layer", "type", "device", ">weights", ">output", f">at the peak{_where(record)}"), rows)


def _ops(ops: list[OpRow]) -> Group:
    rows = []
    for op in ops:
        sizes = map(format_bytes, (op.output_bytes, op.scratch_bytes, op.live_bytes))
        rows.append((op.type, op.layer, op.phase, op.device, *sizes, op.name))
    return _long_table(
        "Ops, in order", ("type", "layer", "phase", "device", ">output", ">scratch", ">alive", "op"), rows
    )


def _tensors(tensors: list[TensorRow]) -> Group:
    columns = ("layer", "category", "device", ">size", ">buffer", ">first", ">last", "tensor")
    rows = [
        (x.layer, x.category, x.device, format_bytes(x.bytes), str(x.buffer), str(x.first), str(x.last), x.name)
        for x in tensors
    ]
    return _long_table("Tensors, with the first and last op at which each is alive", columns, rows)


def _long_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Group:
    """Aligned by hand: rich takes minutes to lay out 100,000 rows."""
    rows = [[column.lstrip(">") for column in columns], *rows]
    widths = [min(max(map(len, cells)), 28) for cells in zip(*rows, strict=True)]
    cells = (f"{{:{'>' if name[0] == '>' else '<'}{width}}}" for name, width in zip(columns[:-1], widths, strict=False))
    pattern = "  ".join([*cells, "{}"])
    return Group("", plain(title, "bold"), *(plain(pattern.format(*row)) for row in rows))


class Code:
    """Never wrapped or cut, so that it can be pasted."""

    def __init__(self, code: str) -> None:
        self.lines = [plain(line).plain for line in code.split("\n")]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        yield from (Segment(f"{line}\n", Style(color="cyan")) for line in self.lines)


class _Chart:
    """Live bytes as columns of blocks, with the phases beneath."""

    def __init__(self, live: list[int], phases: list[Phase]) -> None:
        # Most ops work on scalars, and would stretch the chart with flat ground.
        visible, points = max(live) // 500, list(zip(live, phases, strict=True))
        self.timeline = [points[0], *(now for before, now in pairwise(points) if abs(now[0] - before[0]) > visible)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        blocks = " ..::||##" if options.ascii_only else " ▁▂▃▄▅▆▇█"
        steps, width = len(self.timeline), min(_CHART_COLUMNS, options.max_width)
        spans = (self.timeline[steps * i // width : -(-steps * (i + 1) // width)] for i in range(width))
        highest = [max(span, key=lambda point: point[0]) for span in spans]
        top = max(size for size, _ in highest) or 1
        eighths = [-(-size * 8 * _CHART_ROWS // top) for size, _ in highest]
        for row in reversed(range(_CHART_ROWS)):
            yield Text("".join(blocks[min(max(height - 8 * row, 0), 8)] for height in eighths), "cyan")
        runs = [(phase, len(list(run))) for phase, run in groupby(phase for _, phase in highest)]
        yield Text("".join((phase if len(phase) < size else phase[0]).ljust(size, "-") for phase, size in runs), "dim")
