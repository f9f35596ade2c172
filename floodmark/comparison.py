"""compare: what a change did to memory, and which layers did it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from difflib import SequenceMatcher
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
from floodmark.report.verdict import headline, subject, verdicts

if TYPE_CHECKING:
    from rich.console import RenderableType

_ROWS = 15
_HEAD_BYTES = 4096


class _Layer(NamedTuple):
    name: str
    change_bytes: int  # of what it holds at the peak
    before_bytes: int | None  # None where that model has no such layer
    after_bytes: int | None
    former_name: str | None


class Comparison(Result):
    """`passes` is None where no growth was given as a limit, or where a gap could overturn it."""

    def __init__(self, before: Report, after: Report, limit: int | Fraction | None) -> None:
        self.before, self.after = before, after
        self.peak_change_bytes = after.peak_bytes - before.peak_bytes
        self._layers = _changes(before._record, after._record)
        old, new = before._record, after._record
        self.required_change_bytes = new.required_bytes - old.required_bytes
        self._of_peak = _growth(old, new)
        growths = [("peak", self._of_peak, before.peak_bytes)]
        if not _is_only_reordered(old, new):
            growths.append(("need", self.required_change_bytes, old.required_bytes))
        limits = [int(limit * size) if isinstance(limit, Fraction) else limit for *_, size in growths]
        nearest = max(
            range(len(growths)), key=lambda at: growths[at][1] - (limits[at] or 0) if limit is not None else -at
        )
        (self._grown, self._growth, _), self._limit = growths[nearest], limits[nearest]
        both = before.complete, after.complete
        self.complete = False if False in both else None if None in both else True
        self.passes = None if self._limit is None else self._growth <= self._limit
        if (after if self.passes else before).complete is False:  # its peak is only a lower bound
            self.passes = None

    def _document(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "peak_change_bytes": self.peak_change_bytes,
            "required_change_bytes": self.required_change_bytes,
            "growth_bytes": self._growth,
            "max_growth_bytes": self._limit,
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
        if self._limit is not None:
            verdict = "within" if self._growth <= self._limit else "past"
            growth = f"A growth of {signed(self._growth)} in the {self._grown}"
            sentences.append(f"{growth} is {verdict} the limit of {format_bytes(self._limit)}.")
        for name, record in (("earlier", before), ("later", after)):
            if record.gaps:
                sentences.append(f"Cannot tell: the {name} peak is only a lower bound. {record.gaps[0].reason}")
        if self._of_peak != self.peak_change_bytes:
            sentences.append(
                f"Only {signed(self._of_peak)} counts as growth. The rest comes from the order of ops, which changes "
                "with the layers' names."
            )
        if _conditions(before) != _conditions(after):
            sentences.append(f"They are not of the same step. Before: {subject(before)}. After: {subject(after)}.")
        return sentences

    def _table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        def row(x: _Layer) -> tuple[str, ...]:
            sizes = ("-" if size is None else format_bytes(size) for size in (x.before_bytes, x.after_bytes))
            return x.name + (f" (was {x.former_name})" if x.former_name else ""), *sizes, signed(x.change_bytes)

        return ("layer", ">before", ">after", ">change"), [row(layer) for layer in self._layers[:_ROWS]]

    def _view(self) -> RenderableType:
        from rich.console import Group

        from floodmark.report.terminal import VERDICT_STYLES, plain, table, warnings_view

        first, *rest = self._sentences()
        record = self.after._record
        now = (plain(line, VERDICT_STYLES[fits]) for fits, line in verdicts(record))
        layers = [table("What each layer holds at the peak", *self._table())] if self._layers else []
        opening = plain(first, VERDICT_STYLES[self.passes] or "bold"), *map(plain, rest)
        return Group(*opening, "", plain(f"Now: {headline(record)}"), *now, warnings_view(record.warnings), *layers)

    def to_html(self) -> str:
        """The later report's page, with the comparison on top."""
        from floodmark.report.page.extras import Extra

        extra = Extra("Comparison", self._sentences(), *self._table())
        return self.after._page(extra)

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
    return Report.from_dict(data) if isinstance(data, dict) and "schema" in data else None


def _conditions(record: Record) -> object:
    return record.mode, record.batch, record.runtime, record.device, record.gpus, record.concurrency, record.workers


def _form(layer: LayerRow) -> object:
    return layer.type, layer.weight_bytes, layer.output_bytes


def _growth(before: Record, after: Record) -> int:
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
    """Layers are matched by name, and those that are left by their place and form. Largest change first."""
    old, new = ({layer.name: layer for layer in record.layers} for record in (before, after))
    gone, come = (
        [layer for name, layer in own.items() if name not in other] for own, other in ((old, new), (new, old))
    )
    matcher = SequenceMatcher(None, [layer.type for layer in gone], [layer.type for layer in come], autojunk=False)
    renamed = {come[j + n].name: gone[i + n].name for i, j, size in matcher.get_matching_blocks() for n in range(size)}
    rows = []
    for name, layer in new.items():
        earlier = old.pop(renamed.get(name, name), None)
        held = earlier.bytes_at_peak if earlier else None
        rows.append(_Layer(name, layer.bytes_at_peak - (held or 0), held, layer.bytes_at_peak, renamed.get(name)))
    rows += [_Layer(name, -layer.bytes_at_peak, layer.bytes_at_peak, None, None) for name, layer in old.items()]
    return sorted((row for row in rows if row.change_bytes), key=lambda row: -abs(row.change_bytes))
