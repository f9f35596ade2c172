"""A program at one set of sizes, run as often as it takes to follow both sides of its tests of unknown values."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.frontends.programs.messages import Job, Outline, Seen, Turn
from floodmark.frontends.programs.run import Run
from floodmark.frontends.syntax.branches import BranchId
from floodmark.frontends.tracing.streams import MORE_EFFORT, allowed

if TYPE_CHECKING:
    import networkx as nx

_MOST_RUNS = 8
_ASKS_FOR_A_CARD = re.compile(r"cuda|gpu", re.IGNORECASE)
_BACKSTOPS = "optimizer", "weights"
_LISTED = 8


class Found(NamedTuple):
    seen: Seen
    run: Run
    number: int  # of the stage in that run


class Following:
    """A run that adds no stage ends at once."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._first, self._folder = _first_run(job, folder), folder
        self.job, self.outline = self._first.job, self._first.outline
        self.found = [Found(seen, self._first, number) for number, seen in enumerate(self.outline.seen, 1)]
        self._follow_other_sides()

    def _follow_other_sides(self) -> None:
        waiting = [{key: turn} for key, turn in self.outline.turns.items()]
        tried: list[Mapping[BranchId, Turn]] = [{}]
        while waiting and len(tried) < allowed(_MOST_RUNS):
            tried.append(turns := waiting.pop(0))
            announce("Following the other side of the test at {}:{}".format(*list(turns)[-1]))
            more = ({**turns, key: turn} for key, turn in self._follow(turns).items())
            waiting += (each for each in more if not any(each.keys() == old.keys() for old in (*tried, *waiting)))
        places = [f"{file}:{line}" for file, line, _ in dict.fromkeys(key for turns in tried for key in turns)]
        if places:
            self.outline.assumptions.append(
                f"Only a real run decides the tests at {', '.join(places)}, so both sides of each were followed."
            )
        if (calls := self.outline.unreached) and not waiting:
            listed = ", ".join(calls[:_LISTED]) + ", ..." * (len(calls) > _LISTED)
            self.outline.assumptions.append(f"With these arguments and files, the program does not reach: {listed}.")
        if waiting:
            file, line, _ = list(waiting[0])[-1]
            problem = f"The program has more tests of its results than were followed both ways, such as {file}:{line}."
            self.outline.gaps.append(Gap("branch", f"{problem} Fix some of them, or {MORE_EFFORT}", file, line))

    def _follow(self, turns: Mapping[BranchId, Turn]) -> Mapping[BranchId, Turn]:
        """Returns the turns that this run has left. One that only leaves something out may well fail for that."""
        own, is_costly = self.outline, all(turn.is_costly for turn in turns.values())
        try:
            run = Run(replace(self.job, turns=turns), self._folder)
        except UnboundDimensionError:
            raise
        except FloodmarkError as error:
            file, line, _ = list(turns)[-1]
            own.gaps += [
                Gap("error", f"On the other side of the test at {file}:{line}: {error}", file, line)
            ] * is_costly
            return {}
        other = run.outline
        for number, seen in enumerate(other.seen, 1):
            if not any(_covers(old.seen, seen) for old in self.found):
                self.found = [*(old for old in self.found if not _covers(seen, old.seen)), Found(seen, run, number)]
        own.gaps = [x for x in own.gaps if x.kind not in _BACKSTOPS or x in other.gaps or other.has_failed]
        own.gaps += (x for x in other.gaps if x.kind not in _BACKSTOPS and (is_costly or x.kind != "error"))
        own.warnings += other.warnings
        own.unreached = [x for x in own.unreached if x in other.unreached or other.has_failed]
        own.constants = other.constants | own.constants
        own.knobs, own.card_facts = other.knobs | own.knobs, own.card_facts | other.card_facts
        own.options_read |= other.options_read
        return other.turns

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        """That of `settings.stage`, or without one that of the program's model."""
        run, number = self.found[settings.stage - 1][1:] if settings.stage else (self._first, None)
        return with_notes(run.graph(replace(settings, stage=number)), self.outline)


def with_notes(graph: nx.MultiDiGraph[str], outline: Outline) -> nx.MultiDiGraph[str]:
    facts, gaps = graph.graph, [gap._asdict() for gap in dict.fromkeys(outline.gaps)]
    facts["gaps"] = [*gaps, *(gap for gap in facts["gaps"] if gap not in gaps)]
    facts["warnings"] = list(dict.fromkeys([*outline.warnings, *facts["warnings"]]))
    facts["assumptions"] = list(dict.fromkeys([*facts["assumptions"], *outline.assumptions]))
    return graph


def _covers(one: Seen, other: Seen) -> bool:
    return one.identity == other.identity and all(a >= b for a, b in zip(one.sizes, other.sizes, strict=True))


def _first_run(job: Job, folder: Path) -> Run:
    """Its libraries cannot be shown a card that the answer is not for."""
    try:
        return _run_as_if_with_a_card(job, folder)
    except FloodmarkError as error:
        cause = "".join(re.findall(r" failed at \S+ \w+(?:Error|Exception): (.*)", str(error)))
        if type(error) is not FloodmarkError or job.settings.card or not _ASKS_FOR_A_CARD.search(cause):
            raise
        way_out = "Name the one to size it for, as in --device T4."
        raise FloodmarkError(f"{job.path.name} needs a card. {way_out} Without one, {error}") from None


def _run_as_if_with_a_card(job: Job, folder: Path) -> Run:
    """A program that refuses to run without a card is shown one."""
    may_insist = not (job.settings.card or job.shows_card) and any(_ASKS_FOR_A_CARD.search(x.code) for x in job.cells)
    try:
        return Run(job, folder)
    except FloodmarkError as error:
        if not may_insist or isinstance(error, UnboundDimensionError):
            raise
        try:
            return Run(replace(job, shows_card=True), folder)
        except UnboundDimensionError:
            raise
        except FloodmarkError:
            raise error from None
