"""solve: the largest batch or dimension that fits, the smallest card, or the fewest cards."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

from floodmark.analysis import Analysis, run
from floodmark.analyzer.cards import all_cards, reserve_bytes
from floodmark.analyzer.devices import GPU
from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.source import Source
from floodmark.options import Listing
from floodmark.report.record import SCHEMA
from floodmark.report.report import Report, report_on
from floodmark.report.result import Result
from floodmark.report.verdict import memory_of
from floodmark.search import LARGEST, Search

if TYPE_CHECKING:
    from rich.console import RenderableType

_FIRST_TRY = 64  # for a dimension that has no value yet


class Solution(Result):
    """`value` is None where nothing fits; `report` is then of the nearest miss."""

    def __init__(self, target: str, value: int | str | None, report: Report, explanation: list[str]) -> None:
        self.value = value
        self.report = report
        self._target = target
        self._explanation = explanation

    def _document(self) -> dict[str, Any]:
        answer = {"for": self._target, "value": self.value, "explanation": self._explanation}
        return {"schema": SCHEMA, **answer, "report": self.report._document()}

    def _view(self) -> RenderableType:
        from rich.console import Group

        from floodmark.report.terminal import VERDICT_STYLES, assumptions_view, plain, summary_view

        answer, *details = self._explanation
        opening = (plain(answer, VERDICT_STYLES[self.value is not None]), *map(plain, details))
        record = self.report._record
        return Group(*opening, "", summary_view(record), assumptions_view(record.assumptions))

    def __repr__(self) -> str:
        return f"<floodmark.Solution {self._target}={self.value!r}>"


def solve_for(target: str, source: Source, settings: Settings, by: Listing) -> Solution:
    value: int | str | None
    if target == "device":
        value, analysis, sentences = _smallest_card(source, settings)
    elif target == "gpus":
        value, analysis, sentences = _fewest_cards(source, settings)
    else:
        search = largest(target, source, settings)
        value, analysis = search.value, search.analyses[search.value or min(search.analyses)]
        sentences = _describe(target, search)
        if analysis.stages:
            sentences += _lines_to_change(analysis, search.value) if target == "batch" and search.value else []
            analysis = run(source, analysis.settings) if settings.stage else analysis
    return Solution(target, value, report_on(analysis, by), sentences)


def largest(target: str, source: Source, settings: Settings) -> Search:
    if settings.card is None and settings.host_memory is None:
        raise FloodmarkError(
            f"The largest {target} depends on the memory. Pass --device, or --host-memory for the CPU."
        )

    if source.framework is None:
        raise FloodmarkError(f"A graph has its sizes already, so its {target} cannot vary. Give the model instead.")

    def analyse(size: int) -> Analysis:
        announce(f"Trying {target} {size:,}")
        if target != "batch" or target in settings.dims:
            return run(
                source, replace(settings, dims={**settings.dims, target: size}, batch=other_batch), one_call=True
            )
        return run(source, replace(settings, batch=size), one_call=True)

    other_batch = None if target == "batch" else settings.batch
    try:
        first = run(source, settings, one_call=True)
        start = first.batch if target == "batch" else first.step.dims.get(target)
    except UnboundDimensionError as error:
        if target not in error.names:
            raise
        start = None
    if start is None:
        first, start = analyse(_FIRST_TRY), _FIRST_TRY
    if len(first.stages) > 1:  # each has had a batch of its own
        first = analyse(start)
    search = Search(analyse, start, first, degree=1 if target == "batch" else 2)
    search.run()
    if search.low == LARGEST:
        raise FloodmarkError(f"Memory does not grow with {target}: even {LARGEST:,} fits. Solve for something else.")
    return search


def _describe(target: str, search: Search) -> list[str]:
    if search.value is None:
        least = min(search.analyses)
        miss = search.analyses[least]
        return [f"No {target} fits.", f"Even at {least:,} it {_shortfall(miss)}. {_largest_part(miss)}"]
    beyond = search.tried[search.high]
    reason = f"it {_shortfall(beyond)}." if isinstance(beyond, Analysis) else f"it cannot be built: {beyond}"
    return [f"The largest {target} that fits is {search.value:,}.", f"At {search.high:,} {reason}"]


def _lines_to_change(analysis: Analysis, batch: int) -> list[str]:
    stages = [outcome.stage for outcome in analysis.stages if outcome.batch == batch]
    too_large = [stage for stage in stages if stage.batch > batch]
    return [f"Change the batch of the {x.kind} at {x.place}, now {x.batch:,}." for x in too_large or stages[:1]]


def _smallest_card(source: Source, settings: Settings) -> tuple[str | None, Analysis, list[str]]:
    cards = sorted(all_cards(), key=lambda card: (card.memory_bytes, reserve_bytes(card)))
    roomiest = run(source, replace(settings, card=cards[-1]))
    if not roomiest.fits:
        sentence = f"Even with the {cards[-1].name} it {_shortfall(roomiest)}. {_largest_part(roomiest)}"
        return None, roomiest, ["No card fits.", sentence]
    residents = sum(x.nbytes for x in roomiest.execution.timeline.live_at(0, GPU) if x.op is None)
    # Another generation of card may run other kernels, but hardly at under half the peak.
    hopeless = max(residents, roomiest.execution.demands[GPU].low // 2)
    for card in cards[:-1]:
        announce(f"Trying the {card.name}")
        if card.memory_bytes > hopeless and (analysis := run(source, replace(settings, card=card))).fits:
            return card.name, analysis, [f"The smallest card that fits is the {card.name}."]
    return cards[-1].name, roomiest, [f"The smallest card that fits is the {cards[-1].name}."]


def _fewest_cards(source: Source, settings: Settings) -> tuple[int | None, Analysis, list[str]]:
    if settings.card is None:
        raise FloodmarkError("The number of cards depends on the card. Name it, as in --device T4.")

    @cache
    def analyse(gpus: int) -> Analysis:
        announce(f"Trying {gpus:,} cards")
        return run(source, replace(settings, gpus=gpus))

    name, most = settings.card.name, max([analyse(1).batch, *(outcome.batch for outcome in analyse(1).stages)])
    if not analyse(1).fits and not (last := analyse(most)).fits:
        sentence = f"Each card holds the whole model, and even with one sample on each it {_shortfall(last)}."
        return None, last, ["No number of cards fits.", f"{sentence} {_largest_part(last)}"]
    enough = next(gpus for gpus in (min(2**power, most) for power in count()) if analyse(gpus).fits)
    gpus = bisect_left(range(enough), True, lo=enough // 2 + 1, key=lambda gpus: bool(analyse(gpus).fits))
    fewer = [f"With {gpus - 1:,} it {_shortfall(analyse(gpus - 1))}."] if gpus > 1 else []
    return gpus, analyse(gpus), [f"The fewest cards that fit: {gpus:,} x {name}.", *fewer]


def _shortfall(analysis: Analysis) -> str:
    device = analysis.critical_device
    needed, capacity = analysis.required(device), analysis.capacity(device) or 0
    over = format_bytes(needed - capacity)
    stage = f" in the {analysis.stage.kind} at {analysis.stage.place}" if analysis.stage else ""
    return f"needs {format_bytes(needed)} on {memory_of(device)}{stage}, {over} more than there is"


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
