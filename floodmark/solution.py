"""solve: the largest batch or dimension that fits, the smallest card, or the fewest cards."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from floodmark.analysis import Analysis, run
from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import format_bytes
from floodmark.choosing import OnCard, on_common_cards
from floodmark.frontends.source import Source
from floodmark.options import Listing
from floodmark.report.record import SCHEMA, Json
from floodmark.report.report import Report, report_on
from floodmark.report.result import Result
from floodmark.report.verdict import CANNOT_TELL
from floodmark.search import LARGEST, Search

if TYPE_CHECKING:
    from rich.console import RenderableType

_TOKENS = "prompt", "new-tokens", "new_tokens"
_OF_A_SERVICE = "concurrency", "workers"
_CARDS = "The batches are estimates. For one that holds at the edge, use --for batch --device CARD."
_MOST_SAMPLES, _SAMPLED_OPS = 24, 40_000  # for looking below the answer, where no size costs a trace
_ALWAYS = "schema", "for", "value", "complete", "explanation", "report"
_MOST_RANKS = 64  # of a distributed program
_FIRST_TRY = 64  # for a dimension that has no value yet


class Solution(Result):
    """`value` is None where nothing fits; `report` is then of the nearest miss."""

    def __init__(
        self, target: str, value: int | str | None, report: Report, explanation: list[str], limit: Json
    ) -> None:
        self.value = value
        self.report, self.complete = report, report.complete
        self._target, self._limit = target, limit
        self._explanation = explanation

    @classmethod
    def _restored(cls, data: Json) -> Solution:
        limit = {key: data[key] for key in data if key not in _ALWAYS}
        return cls(data["for"], data["value"], Report(data["report"]), data["explanation"], limit)

    def _document(self) -> dict[str, Any]:
        answer = {"for": self._target, "value": self.value, "complete": self.complete, **self._limit}
        return {"schema": SCHEMA, **answer, "explanation": self._explanation, "report": self.report._document()}

    def _view(self) -> RenderableType:
        from rich.console import Group

        from floodmark.report.terminal import VERDICT_STYLES, assumptions_view, plain, summary_view, table

        answer, *details = self._explanation
        verdict = self.value is not None and (self.complete or CANNOT_TELL)
        opening = (plain(answer, VERDICT_STYLES[verdict]), *map(plain, details))
        record = self.report._record
        cards = [table(_CARDS, *self._cards())] if "cards" in self._limit else []
        if self._verbose:
            return Group(*opening, *cards, "", summary_view(record), assumptions_view(record.assumptions))
        if cards and not record.gaps:
            return Group(*opening, *cards)
        return Group(*opening, *cards, "", summary_view(record, False))

    def _cards(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        def row(x: Json) -> tuple[str, ...]:
            fits, batch = {True: "yes", False: "no", None: "cannot tell"}[x["fits"]], x["largest_batch"]
            return x["name"], format_bytes(x["capacity_bytes"]), fits, "" if batch is None else f"{batch:,}"

        return ("card", ">memory", "fits", ">largest batch, about"), list(map(row, self._limit["cards"]))

    def to_html(self) -> str:
        """The page of the report, with the answer on top."""
        from floodmark.report.page.extras import Extra

        return self.report._page(Extra("Answer", self._explanation, *self._cards() if "cards" in self._limit else ()))

    def __repr__(self) -> str:
        return f"<floodmark.Solution {self._target}={self.value!r}>"


def solve_for(target: str, source: Source, settings: Settings, by: Listing) -> Solution:
    value: int | str | None
    limit: Json = {}
    if target == "device":
        value, analysis, sentences = _smallest_card(cards := on_common_cards(source, settings))
        limit = {"cards": list(map(_card_row, cards))}
    elif target == "gpus":
        value, analysis, sentences = _fewest_cards(source, settings)
    else:
        search = largest(target, source, settings)
        value, analysis = search.value, search.analyses[search.value or min(search.analyses)]
        sentences, limit = _describe(target, search), {"limited_by": _limited_by(search)}
        if search.value and (within := _within_positions(search)) < search.value:
            sentences = _positions_first(target, within, search)
            value, limit = within or None, {"limited_by": "model", "memory_allows": search.value}
            analysis = search.analyse(within) if within else analysis
        samples = min(_MOST_SAMPLES, _SAMPLED_OPS // len(analysis.execution.timeline.steps))
        if value == search.value and (stretch := search.failing_below(samples * (source.framework == "onnx"))):
            limit["smaller_that_fail"] = list(stretch)
            sizes = "{:,} to {:,} do".format(*stretch) if stretch[0] < stretch[1] else f"{stretch[0]:,} does"
            sentences.append(f"Not every smaller {target} fits: {sizes} not, since the allocator grows in leaps.")
        sentences += [f"{name} follows {target}, as the graph has it." for name in source.following(target, settings)]
        if analysis.stage and analysis.stage.place.line:
            sentences += _lines_to_change(analysis, search.value) if target == "batch" and search.value else []
            analysis = run(source, analysis.settings) if settings.stage else analysis
    if value is not None and analysis.gaps:
        sentences[0] = f"Cannot tell. Of what was seen, {sentences[0][0].lower()}{sentences[0][1:]}"
    return Solution(target, value, report_on(analysis, by), sentences, limit)


def largest(target: str, source: Source, settings: Settings) -> Search:
    if settings.card is None and settings.host.host_memory is None:
        raise FloodmarkError(
            f"The largest {target} depends on the memory. Pass --device, or --host-memory for the CPU."
        )

    if source.framework is None:
        raise FloodmarkError(f"A graph has its sizes already, so its {target} cannot vary. Give the model instead.")

    def analyse(size: int, is_guess: bool = False) -> Analysis:
        announce(f"Trying {target} {size:,}")
        analysis = run(source, replace(_resized(settings, target, size), is_guess=is_guess), one_call=True)
        errors = [gap for gap in analysis.gaps if gap.kind == "error"]
        if first and analysis.fits and len(errors) > sum(gap.kind == "error" for gap in first.gaps):
            raise FloodmarkError(errors[0].reason)  # the program does not take this size
        return analysis

    if target in _TOKENS:
        if settings.mode not in (None, "generation"):
            raise FloodmarkError(f"--for {target} is about a generation. Leave out --mode {settings.mode}.")
        settings = replace(settings, mode="generation")
    if target in _OF_A_SERVICE:
        source.offer(settings).check(_resized(settings, target, 2))
    tied, known = source.following(target, settings), settings
    settings = settings.having(dims={name: size for name, size in settings.sizes.dims.items() if name not in tied})
    first: Analysis | None = None
    try:
        first = run(source, known, one_call=True)
        leading = target.partition(",")[0].strip()
        start = own = (
            source.size_of(leading, settings) if _size_in(first, leading) is None else _size_in(first, leading)
        )
    except UnboundDimensionError as error:
        if {target.replace("_", "-"), *target.split(",")}.isdisjoint(error.names):
            raise
        start = own = None
    if start is None:
        start = _FIRST_TRY
    elif not start:  # an empty cache
        start = 1
    if (
        first is None
        or own != start
        or "," in target
        or (target == "batch" and any(x.batch != first.batch for x in first.stages))
    ):
        first = analyse(start)
    search = Search(
        partial(analyse, is_guess=source.derives_graphs),
        start,
        first,
        degree=1 if target in ("batch", *_OF_A_SERVICE) else 2,
    )
    search.run()
    if source.derives_graphs:
        search.confirm(analyse)
    if search.low == LARGEST:
        raise FloodmarkError(f"Memory does not grow with {target}: even {LARGEST:,} fits. Solve for something else.")
    return search


def _resized(settings: Settings, target: str, size: int) -> Settings:
    if target in ("prompt", *_OF_A_SERVICE):
        return settings.having(**{target: size})
    if target in _TOKENS:
        return settings.having(new_tokens=size)
    if target == "batch" and target not in settings.sizes.dims:
        return settings.having(batch=size)
    return settings.having(
        dims={**settings.sizes.dims, **dict.fromkeys(map(str.strip, target.split(",")), size)},
        batch=None if target == "batch" else settings.sizes.batch,
    )


def _size_in(analysis: Analysis, target: str) -> int | None:
    if target in _OF_A_SERVICE:
        return int(analysis.settings.value_of(target) or 1)
    if target in _TOKENS:
        return analysis.step.tokens.prompt if target == "prompt" else analysis.step.tokens.new_tokens
    return analysis.batch if target == "batch" else analysis.step.dims.get(target)


def _is_invalid(search: Search) -> bool:
    """Whether the search has ended at a size that the model does not take."""
    return search.value is not None and not isinstance(search.tried[search.high], Analysis)


def _limited_by(search: Search) -> str:
    return "model" if _is_invalid(search) and all(each.fits for each in search.analyses.values()) else "memory"


def _within_positions(search: Search) -> int:
    """The largest size up to the search's that keeps within the model's positions; 0 if none does."""
    value, analyses = search.value or 0, search.analyses
    step = analyses[value].step
    if (
        not 0 < step.tokens.positions < step.tokens.positions_used
        or len({x.step.tokens.positions_used for x in analyses.values()}) == 1
    ):
        return value
    return max(value - (step.tokens.positions_used - step.tokens.positions), 0)


def _positions_first(target: str, within: int, search: Search) -> list[str]:
    limit = f"own limit of {search.analyses[search.low].step.tokens.positions:,} positions comes first"
    answer = f"The largest {target} that the model takes is {within:,}." if within else f"No {target} will run."
    return [answer, f"The model's {limit}. Memory would allow {'at least ' * _is_invalid(search)}{search.low:,}."]


def _describe(target: str, search: Search) -> list[str]:
    if target in ("workers", "new-tokens"):
        target = f"number of {target.replace('-', ' ')}"
    if search.value is None:
        least = min(search.analyses)
        miss = search.analyses[least]
        return [f"No {target} fits.", f"Even at {least:,} it {_shortfall(miss)}. {_largest_part(miss)}"]
    if isinstance(beyond := search.tried[search.high], Analysis):
        return [f"The largest {target} that fits is {search.value:,}.", f"At {search.high:,} it {_shortfall(beyond)}."]
    reason = f"At {search.high:,} it cannot be built: {beyond}"
    if too_large := [size for size in search.analyses if size > search.value]:
        least = min(too_large)
        answer = f"The largest {target} that the model takes and that fits is {search.value:,}."
        return [answer, reason, f"At {least:,} it {_shortfall(search.analyses[least])}."]
    return [f"The largest {target} that the model takes is {search.value:,}. Memory is not the limit.", reason]


def _lines_to_change(analysis: Analysis, batch: int) -> list[str]:
    stages = [outcome.stage for outcome in analysis.stages if outcome.batch == batch]
    too_large = [stage for stage in stages if stage.batch * stage.ranks > batch]
    return [
        f"Change {x.knob or 'the batch'} of the {x.kind} at {x.place}, now {x.batch:,}"
        + (f", to {batch // x.ranks:,}: that is the share of each card." if x.ranks > 1 else ".")
        for x in too_large or stages[:1]
    ]


def _smallest_card(cards: list[OnCard]) -> tuple[str | None, Analysis, list[str]]:
    smallest = next((x.analysis for x in cards if x.analysis.fits), None)
    if smallest is None:
        roomiest = cards[-1].analysis
        sentence = f"Even with the {_card_of(roomiest).name} it {_shortfall(roomiest)}. {_largest_part(roomiest)}"
        return None, roomiest, ["No card fits.", sentence]
    name = _card_of(smallest).name
    return name, smallest, [f"The smallest card that fits, of today's common ones, is the {name}."]


def _card_of(analysis: Analysis) -> Card:
    assert analysis.settings.card
    return analysis.settings.card


def _card_row(on_card: OnCard) -> Json:
    card, verdict = _card_of(on_card.analysis), on_card.analysis.verdict
    return {
        "name": card.name,
        "capacity_bytes": card.memory_bytes,
        "fits": verdict,
        "largest_batch": on_card.largest_batch,
    }


def _fewest_cards(source: Source, settings: Settings) -> tuple[int | None, Analysis, list[str]]:
    if settings.card is None:
        raise FloodmarkError("The number of cards depends on the card. Name it, as in --device T4.")

    @cache
    def analyse(gpus: int) -> Analysis:
        announce(f"Trying {gpus:,} cards")
        return run(source, settings.having(gpus=gpus))

    name, most = settings.card.name, max([analyse(1).batch, *(outcome.batch for outcome in analyse(1).stages)])
    if not analyse(1).fits and any(outcome.stage.ranks > 1 for outcome in analyse(2).stages):
        most = _MOST_RANKS
    if not analyse(1).fits and not (last := analyse(most)).fits:
        few = "Each card holds the whole model, and even with one sample on each"
        sentence = (
            f"{f'Even as one of {most} ranks' if last.stage and last.stage.ranks > 1 else few} it {_shortfall(last)}."
        )
        return None, last, ["No number of cards fits.", f"{sentence} {_largest_part(last)}"]
    enough = next(gpus for gpus in (min(2**power, most) for power in count()) if analyse(gpus).fits)
    gpus = bisect_left(range(enough), True, lo=enough // 2 + 1, key=lambda gpus: bool(analyse(gpus).fits))
    fewer = [f"With {gpus - 1:,} it {_shortfall(analyse(gpus - 1))}."] if gpus > 1 else []
    return gpus, analyse(gpus), [f"The fewest cards that fit: {gpus:,} x {name}.", *fewer]


def _shortfall(analysis: Analysis) -> str:
    device = analysis.critical_device
    needed, capacity = analysis.required(device), analysis.capacity(device) or 0
    over = format_bytes(needed - capacity)
    stage = f" in the {analysis.stage}" if analysis.stage else ""
    place = "on the GPU" if device.is_gpu else "of RAM"
    return f"needs {format_bytes(needed)} {place}{stage}, {over} more than there is"


def _largest_part(analysis: Analysis) -> str:
    device, timeline = analysis.critical_device, analysis.execution.timeline
    if analysis.execution.demands[device].reserve >= (analysis.capacity(device) or 0):
        return "The runtime alone takes more than that, with no model."
    sizes: dict[str, int] = {}
    for life in timeline.live_at(timeline.peak_step(device), device):
        owner = life.layer or f"the {life.category}"
        sizes[owner] = sizes.get(owner, 0) + life.nbytes
    owner = max(sizes, key=sizes.__getitem__)
    return f"The most is held by {owner}: {format_bytes(sizes[owner])}."
