"""compare: what a change did to memory, and which layers did it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import GIB, format_bytes
from floodmark.frontends.files import text
from floodmark.parsing import parse_size
from floodmark.report.record import SCHEMA, LayerRow, Record
from floodmark.report.report import Report
from floodmark.report.result import Result
from floodmark.report.verdict import headline, subject

if TYPE_CHECKING:
    from rich.console import RenderableType

_ROWS = 15  # of the text
_LAYERS = "What each layer holds at the peak"
_HEAD_BYTES = 4096


class _Layer(NamedTuple):
    name: str
    change_bytes: int  # of what it holds at the peak
    before_bytes: int | None  # None where that model has no such layer
    after_bytes: int | None
    former_name: str | None


class _Growth(NamedTuple):
    subject: str  # "peak" or "need"
    size: int
    limit: int | None

    @property
    def excess(self) -> int:
        """With no limit, nothing is in excess."""
        return 0 if self.limit is None else self.size - self.limit


class Comparison(Result):
    """`passes` is None where no growth was given as a limit, or where a gap could overturn it."""

    def __init__(self, before: Report, after: Report, limit: int | Fraction | None) -> None:
        self.before, self.after = before, after
        self.peak_change_bytes = after.peak_bytes - before.peak_bytes
        self.required_change_bytes = after.required_bytes - before.required_bytes
        self._layers = _changes(before._record, after._record)
        growths = _growths(before._record, after._record, limit)
        self._of_peak, self._judged = growths[0], max(growths, key=lambda growth: growth.excess)
        both = before.complete, after.complete
        self.complete = False if False in both else None if None in both else True
        is_within = self._judged.excess <= 0
        # A lower bound may hide growth in the later figure, and make it up in the earlier.
        is_open = (after if is_within else before).complete is False
        self.passes = None if limit is None or is_open else is_within

    def _document(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "peak_change_bytes": self.peak_change_bytes,
            "required_change_bytes": self.required_change_bytes,
            "growth_bytes": self._judged.size,
            "max_growth_bytes": self._judged.limit,
            "passes": self.passes,
            "complete": self.complete,
            "layers": [layer._asdict() for layer in self._layers],
            "explanation": self._sentences(),
            "before": self.before._document(),
            "after": self.after._document(),
        }

    def _sentences(self) -> list[str]:
        before, after = self.before._record, self.after._record
        sentences = [
            _course(
                f"The need {'on the GPU' if after.device.is_gpu else 'of RAM'}",
                before.required_bytes,
                after.required_bytes,
            ),
            _course("The peak", before.compute.peak_bytes, after.compute.peak_bytes),
        ]
        if (judged := self._judged).limit is not None:
            verdict = "within" if judged.excess <= 0 else "past"
            change = f"A {'growth' if judged.size > 0 else 'change'} of {signed(judged.size)} in the {judged.subject}"
            sentences.append(f"{change} is {verdict} the limit of {format_bytes(judged.limit)}.")
        for name, record in (("earlier", before), ("later", after)):
            if record.gaps:
                sentences.append(f"Cannot tell: the {name} peak is only a lower bound. {record.gaps[0].reason}")
        if self._of_peak.size != self.peak_change_bytes:
            sentences.append(
                f"Only {signed(self._of_peak.size)} counts as growth. The rest comes from the order of ops, which "
                "changes with the layers' names."
            )
        if _conditions(before) != _conditions(after):
            sentences.append(f"They are not of the same step. Before: {subject(before)}. After: {subject(after)}.")
        return sentences

    def _names(self) -> tuple[str, str]:
        """Of the files, which the JSON leaves out."""
        first, second = (x._file or x._record.model or "a model" for x in (self.before, self.after))
        return first, second

    def _table(self, most: int | None = None) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        def row(x: _Layer) -> tuple[str, ...]:
            sizes = ("-" if size is None else format_bytes(size) for size in (x.before_bytes, x.after_bytes))
            return x.name + (f" (was {x.former_name})" if x.former_name else ""), signed(x.change_bytes), *sizes

        return ("layer", ">change", ">before", ">after"), [row(layer) for layer in self._layers[:most]]

    def _view(self) -> RenderableType:
        from rich.console import Group

        from floodmark.report.terminal import VERDICT_STYLES, plain, table, warnings_view

        first, *rest = self._sentences()
        parts: list[RenderableType] = [plain(first, VERDICT_STYLES[self.passes] or "bold"), *map(plain, rest), ""]
        for side, name, report in zip(("Before", "After"), self._names(), (self.before, self.after), strict=True):
            parts.append(plain(f"{side}, {name}. {headline(report._record)}", VERDICT_STYLES[report.fits]))
        parts.append(warnings_view(self.after._record.warnings))
        if self._layers:
            parts.append(table(_LAYERS, *self._table(_ROWS)))
        if others := self._layers[_ROWS:]:
            change = signed(sum(layer.change_bytes for layer in others))
            parts.append(plain(f"And {len(others):,} more, {change} in all: --html and --json list them."))
        return Group(*parts)

    def to_html(self) -> str:
        """The later report's page, with the comparison on top and the earlier curve over its timeline."""
        from floodmark.report.page.data import Earlier
        from floodmark.report.page.extras import Extra

        first, second = self._names()
        verdict = {True: ": within the limit", False: ": past the limit", None: ""}[self.passes]
        extras = [Extra(f"From {first} to {second}{verdict}", self._sentences(), passes=self.passes)]
        if count := len(self._layers):
            changed = f"{count:,} {'layer holds' if count == 1 else 'layers hold'} more or less than before."
            extras.append(Extra(_LAYERS, [changed], *self._table(), is_detail=True))
        return self.after._page(*extras, earlier=Earlier(first, self.before._record))

    def __repr__(self) -> str:
        return f"<floodmark.Comparison peak_change_bytes={self.peak_change_bytes}>"


def _course(subject: str, before: int, after: int) -> str:
    share = f", {after / before - 1:+.1%}" if before else ""
    sizes = f"from {format_bytes(before)} to {format_bytes(after)} ({signed(after - before)}{share})"
    return f"{subject} goes {sizes}." if after != before else f"{subject} stays the same."


def signed(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_bytes(abs(size))}"


def parse_growth(given: str | int) -> int | Fraction:
    if found := re.fullmatch(r"\s*\+?(\d{1,9}(?:[.,]\d{1,9})?)\s*%\s*", str(given)):
        return Fraction(found[1].replace(",", ".")) / 100
    if re.fullmatch(r"\s*0+\s*[a-zA-Z]*\s*", str(given)):
        return 0
    try:
        return parse_size(given, "--max-growth")
    except FloodmarkError:
        raise FloodmarkError(
            f"--max-growth takes a size or a share, such as 100MiB or 5%, not {given!r:.60}."
        ) from None


def saved_report(given: object) -> Report | None:
    """None for a model."""
    if isinstance(given, Report):
        return given
    if type(given) is dict:
        return Report.from_dict(given)
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):  # noqa: PTH113 (it never raises)
        return None
    head = b""
    with contextlib.suppress(OSError), Path(given).open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not (text.is_text(head) and re.match(r"\W*\{", text.decode(head))):
        return None
    content = text.decode(text.read_bytes(Path(given), GIB)).removeprefix("\ufeff")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        if re.search(r'"(schema|\w+_bytes)"\s*:', content):
            raise FloodmarkError(f"{given} is a report that is cut short or damaged. Save it again.") from None
        return None
    if not isinstance(data, dict) or "schema" not in data:
        return None
    report = Report.from_dict(data)
    report._file = Path(given).name
    return report


def _conditions(record: Record) -> object:
    return record.mode, record.batch, record.runtime, record.device, record.gpus, record.concurrency, record.workers


def _form(layer: LayerRow) -> object:
    return layer.type, layer.weight_bytes, layer.output_bytes


def _growths(before: Record, after: Record, limit: int | Fraction | None) -> list[_Growth]:
    """Of the peak, and then of the need unless other names alone explain that."""

    def growth(subject: str, size: int, earlier: int) -> _Growth:
        return _Growth(subject, size, int(limit * earlier) if isinstance(limit, Fraction) else limit)

    of_peak = growth("peak", _peak_growth(before, after), before.peak_bytes)
    of_need = growth("need", after.required_bytes - before.required_bytes, before.required_bytes)
    return [of_peak] if _is_only_reordered(before, after) else [of_peak, of_need]


def _peak_growth(before: Record, after: Record) -> int:
    """Names move the typical order within the range, and the range a little. Real growth moves it all."""
    change = after.compute.peak_bytes - before.compute.peak_bytes
    (low, high), (later_low, later_high) = before.compute.peak_range_bytes, after.compute.peak_range_bytes
    if change <= 0 or (low == high and later_low == later_high) or _conditions(before) != _conditions(after):
        return change
    is_renamed = [x.name for x in before.layers] != [x.name for x in after.layers]
    if is_renamed and _stored(before) == _stored(after) and [*map(_form, before.layers)] == [*map(_form, after.layers)]:
        return 0
    return max(min(change, max(later_low - low, later_high - high)), 0) if is_renamed else change


def _is_only_reordered(before: Record, after: Record) -> bool:
    """Other names give another order of ops, and so other holes in the allocator."""
    names, forms = ([[f(x) for x in each.layers] for each in (before, after)] for f in (lambda x: x.name, _form))
    is_alike = forms[0] == forms[1] and _stored(before) == _stored(after) and _conditions(before) == _conditions(after)
    return names[0] != names[1] and is_alike and len(set(before.compute.peak_range_bytes)) > 1


def _stored(record: Record) -> object:
    return [record.compute.breakdown[category] for category in ("weights", "optimizer_state", "inputs")]


def _changes(before: Record, after: Record) -> list[_Layer]:
    """Layers are matched by name, or as renamed. Largest change first."""
    old, new = ({layer.name: layer for layer in record.layers} for record in (before, after))
    renamed = _former_names(old, new)
    rows = []
    for name, layer in new.items():
        earlier = old.pop(renamed.get(name, name), None)
        held = earlier.bytes_at_peak if earlier else None
        rows.append(_Layer(name, layer.bytes_at_peak - (held or 0), held, layer.bytes_at_peak, renamed.get(name)))
    rows += [_Layer(name, -layer.bytes_at_peak, layer.bytes_at_peak, None, None) for name, layer in old.items()]
    return sorted((row for row in rows if row.change_bytes), key=lambda row: -abs(row.change_bytes))


def _former_names(old: dict[str, LayerRow], new: dict[str, LayerRow]) -> dict[str, str]:
    """A stretch of layers was renamed if one of the same types stood in its place, and more than the types agrees."""
    gone = _stretches(old, new)
    former: dict[str, str] = {}
    for place, later in _stretches(new, old).items():
        earlier = gone.get(place, [])
        if [x.type for x in earlier] != [x.type for x in later]:
            continue
        pairs = list(zip(earlier, later, strict=True))
        is_only_change = len(pairs) == 1 and len(old) == len(new) > 1 and len(gone) == 1
        if is_only_change or all(_form(a) == _form(b) or _stem(a) == _stem(b) for a, b in pairs):
            former |= {b.name: a.name for a, b in pairs}
    return former


def _stretches(own: dict[str, LayerRow], other: dict[str, LayerRow]) -> dict[str | None, list[LayerRow]]:
    """The layers that the other model lacks, by the name of the last shared one before them."""
    stretches: dict[str | None, list[LayerRow]] = {}
    shared = None
    for name, layer in own.items():
        if name in other:
            shared = name
        else:
            stretches.setdefault(shared, []).append(layer)
    return stretches


def _stem(layer: LayerRow) -> str:
    """Without the number that Keras adds to a name which is taken."""
    return re.sub(r"_\d+$", "", layer.name)
