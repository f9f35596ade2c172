"""A command's own sections: its answer, with a table, advice or a curve. They can be read without scripts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from floodmark.analyzer.units import format_bytes
from floodmark.report.page.data import visible
from floodmark.report.verdict import CANNOT_TELL

VERDICT_CLASSES = {True: "fits", False: "overflows", CANNOT_TELL: "untold", None: "unjudged"}
_ANSWERS = ("fits", "change", "needs")  # columns that come right after the first
_PHONE_WIDTH = 44  # in characters: a table that is wider is laid out anew there
_LEFT, _TOP, _WIDTH, _HEIGHT = 76, 12, 360, 150  # of the curve's area


class Offer(NamedTuple):
    title: str
    effect: str
    cost: str
    code: str
    fits: bool | None


@dataclass
class Extra:
    title: str
    sentences: Sequence[str] = ()
    columns: Sequence[str] = ()  # one whose name starts with ">" holds numbers
    rows: Sequence[Sequence[str]] = ()
    marked: int | None = None  # the row that the rest of the page describes
    offers: Sequence[Offer] = ()
    curve: Sequence[tuple[int, float]] = ()  # bytes, and a ratio of times
    curve_title: str = ""
    passes: bool | None = None  # colours the title
    is_detail: bool = False  # it goes under the timeline; an answer goes above

    def html(self) -> str:
        parts = [f"<p>{text(sentence)}</p>" for sentence in self.sentences]
        parts += [self._table()] if self.rows else []
        parts += [_offer(offer, is_open=not number) for number, offer in enumerate(self.offers)]
        if len(self.curve) > 1:
            curve = f"<h3>{text(self.curve_title)}</h3>{''.join(_curve(self.curve))}"
            parts = [f'<div class="beside"><div>{"".join(parts)}</div><div>{curve}</div></div>']
        kind = "extra" if self.is_detail else "extra answer"
        title = f'<h2 class="{VERDICT_CLASSES[self.passes]}">{text(self.title)}</h2>'
        return f'<section class="{kind}">{title}\n{"".join(parts)}</section>'

    def _table(self) -> str:
        names = [column.lstrip(">") for column in self.columns]
        answers = [names.index(name) for name in _ANSWERS if name in names[1:]]
        order = list(dict.fromkeys([0, *answers, *range(len(names))]))
        titles = [name[:1].upper() + name[1:] for name in names]
        kinds = [' class="number"' * column.startswith(">") for column in self.columns]

        def cells(row: Sequence[str]) -> str:
            return "".join(f'<td{kinds[at]} data-title="{text(titles[at])}">{text(row[at])}</td>' for at in order)

        marks = {self.marked: ' aria-current="true"'}
        rows = "".join(f"<tr{marks.get(at, '')}>{cells(row)}</tr>" for at, row in enumerate(self.rows))
        head = "".join(f"<th{kinds[at]}>{text(titles[at])}</th>" for at in order)
        widths = (
            max(len(name.partition(" ")[0]), *(len(row[at]) for row in self.rows)) for at, name in enumerate(names)
        )
        kind = "sheet wide" if sum(width + 2 for width in widths) > _PHONE_WIDTH else "sheet"
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
        return f'<div class="{kind}" tabindex="0">{table}</div>'


def text(raw: str) -> str:
    """ASCII, so that the page survives being saved in any encoding."""
    return escape(visible(raw)).encode("ascii", "xmlcharrefreplace").decode()


def _offer(offer: Offer, is_open: bool) -> str:
    code = "\n".join(map(text, offer.code.split("\n")))
    effect = f'<span class="{VERDICT_CLASSES[offer.fits]}">{text(offer.effect)}</span>'
    summary = f'<summary><b>{text(offer.title)}</b> {effect} <span class="quiet">{text(offer.cost)}</span></summary>'
    listing = f'<div class="code"><button class="copy" hidden>Copy</button><pre tabindex="0">{code}</pre></div>'
    return f'<details class="offer"{" open" * is_open}>{summary}{listing}</details>'


def _curve(points: Sequence[tuple[int, float]]) -> Iterator[str]:
    most, slowest = max(size for size, _ in points), max(max(ratio for _, ratio in points), 1.01)
    spots = [
        (_LEFT + _WIDTH * (ratio - 1) / (slowest - 1), _TOP + _HEIGHT * (1 - size / most)) for size, ratio in points
    ]
    bottom = _TOP + _HEIGHT
    yield f'<svg class="curve" role="img" aria-label="The peak against the time" viewBox="0 0 470 {bottom + 26}">'
    yield f'<path d="M{_LEFT} {_TOP}V{bottom}h{_WIDTH}"/>'
    yield f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in spots)}"/>'
    for (x, y), (size, ratio) in zip(spots, points, strict=True):
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"><title>{format_bytes(size)}, {ratio:.2f}x</title></circle>'
    for share in (0, 0.5, 1):
        label = format_bytes(int(most * share))
        yield f'<text x="{_LEFT - 8}" y="{bottom - _HEIGHT * share + 4}" text-anchor="end">{label}</text>'
        ratio = 1 + (slowest - 1) * share
        yield f'<text x="{_LEFT + _WIDTH * share}" y="{bottom + 18}" text-anchor="middle">{ratio:.2f}x time</text>'
    yield "</svg>"
