"""A program with one set of constants, and its steps by hand at other batches."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras.source import OF_A_GENERATION
from floodmark.frontends.programs.following import Following, Found
from floodmark.frontends.programs.messages import Job, for_any_stage
from floodmark.frontends.tracing.traces import Traces

if TYPE_CHECKING:
    import networkx as nx

_KEPT = 2  # runs at other batches, each with its processes


class Version:
    """A step by hand is followed again at each batch that is asked for."""

    def __init__(self, following: Following, folder: Path) -> None:
        self.following, self._folder = following, folder
        self._knobs: dict[str, tuple[str, ...]] = {}  # by the identity of a stage, those that have set its batch
        self._again: dict[str, Following] = {}
        trace = weakref.WeakMethod(self._trace)  # a cycle would keep the processes until the collector ran
        self.graphs = Traces(lambda settings: trace()(settings))  # type: ignore[misc]

    def serves(self, sizes: Mapping[str, int], settings: Settings) -> bool:
        job, outline = self.following.job, self.following.outline
        card, own = settings.card, job.settings.card
        if any(_plain(settings, name) != _plain(job.settings, name) for name in outline.options_read):
            return False
        is_same_card = (
            all(getattr(card, x) == getattr(own, x) for x in outline.card_facts) if card and own else card == own
        )
        constants = outline.constants | dict(job.sizes)
        has_sizes = job.sizes.keys() <= sizes.keys() and all(constants.get(x) == size for x, size in sizes.items())
        return (is_same_card or not outline.seen) and (has_sizes or outline.has_builder)

    def _trace(self, settings: Settings) -> nx.MultiDiGraph[str]:
        following, batch = self.following, settings.sizes.batch
        found = following.found[settings.stage - 1] if settings.stage else None
        if found and found.seen.stage.kind == "decode":  # which is one step with its prefill
            found = following.found[following.found.index(found) - 1]
        if found and batch and found.seen.stage.is_followed and batch != found.seen.stage.batch:
            graph = self._at_batch(found, batch, settings)
        elif found:
            graph = self._graph(found, following, settings)
        else:
            graph = _graph_of(following, settings)
        if not following.outline.has_builder:
            graph.graph["dims"] = {**graph.graph["dims"], **settings.sizes.dims}
        return graph

    def _graph(self, found: Found, following: Following, settings: Settings) -> nx.MultiDiGraph[str]:
        wanted = for_any_stage(settings.having(batch=None) if found.seen.stage.is_followed else settings)
        if found.seen.is_in_child and wanted != following.job.for_children:
            following = self._followed(replace(following.job, for_children=wanted))
            if not (same := _counterparts(found, following)):
                raise FloodmarkError(f"The {found.seen.stage} did not run again. Have the program run it directly.")
            found = same[0]
        return _graph_of(following, replace(settings, stage=following.found.index(found) + 1))

    def _followed(self, job: Job) -> Following:
        generation = job.settings.card and job.settings.card.compute_capability
        if (key := repr((job.sizes, job.batch, job.for_children, generation))) not in self._again:
            self._again = dict(list(self._again.items())[1 - _KEPT :])
            self._again[key] = Following(job, self._folder)
        return self._again[key]

    def _at_batch(self, found: Found, batch: int, settings: Settings) -> nx.MultiDiGraph[str]:
        """Only a run tells which knob sets the batch: it must give the step that batch, and leave its weights alone."""
        job, stage, problem = self.following.job, found.seen.stage, ""
        job = replace(job, settings=job.settings.having(card=settings.card))  # at this batch, more may depend on it
        known = (stage.knob,) if stage.knob else self._knobs.get(found.seen.identity)
        for knobs in [known] if known else self.following.outline.knobs.get(stage.batch, ()):
            announce(f"Following the {stage} at batch {batch:,}")
            try:
                again = self._followed(replace(job, sizes={**job.sizes, **dict.fromkeys(knobs, batch)}, batch=batch))
            except FloodmarkError as error:
                problem = problem or f" With it changed, {error}"
                continue
            same = [x for x in _counterparts(found, again) if x.seen.stage.batch == batch]
            if same and (known or self.following.outline.has_failed or not again.outline.has_failed):
                self._knobs[found.seen.identity] = knobs
                graph = self._graph(same[0], again, settings)
                graph.graph["assumptions"].append(
                    f"For this batch, the program was followed with {_named(knobs)} set to it."
                )
                return graph
        trains = any(x.seen.stage.kind == "training" for x in self.following.found)
        if stage.kind == "training" or not trains:
            raise FloodmarkError(
                f"The {stage} could not be followed at batch {batch:,}.{problem} Have the program take its batch from "
                "one constant or option, and give it at least that many samples."
            )
        # Its batch is fixed, or follows from that of the training.
        resized = [
            x
            for x in self._again.values()
            if x.job.batch == batch and tuple(x.job.sizes)[len(job.sizes) :] in self._knobs.values()
        ]
        following = next((x for x in resized if _counterparts(found, x)), self.following)
        graph = self._graph(_counterparts(found, following)[0], following, settings)
        graph.graph["assumptions"].append(f"The program sets the batch of the {stage} in its own way.")
        return graph


def _graph_of(following: Following, settings: Settings) -> nx.MultiDiGraph[str]:
    graph = following.graph(settings)
    graph.graph["capability_matters"] |= bool(OF_A_GENERATION & following.outline.card_facts)
    return graph


def _plain(settings: Settings, option: str) -> object:
    return (settings.spread.gpus or 1) if option == "gpus" else settings.value_of(option)


def _counterparts(found: Found, following: Following) -> list[Found]:
    own = found.seen.identity, found.seen.stage.kind
    return [x for x in following.found if (x.seen.identity, x.seen.stage.kind) == own]


def _named(knobs: tuple[str, ...]) -> str:
    names = (f"the number at {x.rpartition(':')[0]}" if ":" in x else x for x in knobs)
    return ", ".join(dict.fromkeys(names))
