"""A Keras model as a source of graphs. This module loads without Keras."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.dataflow.write import write_step
from floodmark.analyzer.graph.step import BackendName, Step
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.backend import Backend, backend_of
from floodmark.frontends.frameworks.choice import choose_backend, keras_backend
from floodmark.frontends.frameworks.offers import keras_offer
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.environment import isolated
from floodmark.frontends.source import Offer, Source
from floodmark.frontends.tracing.traces import Traces

if TYPE_CHECKING:
    import networkx as nx


OF_A_GENERATION = frozenset({"compute_capability", "is_hopper_or_later"})


class _WatchedCard(Card):
    """Notes which of its fields are read. What reads none is the same for every card."""

    def __getattribute__(self, name: str) -> Any:
        if name not in (*OF_A_GENERATION, "name", "memory_bytes"):
            return super().__getattribute__(name)
        vars(self).setdefault("read", set()).add(name)
        return getattr(Card(**_fields(self)), name)  # what a property reads of that one is not noted


def _fields(card: Card) -> dict[str, Any]:
    return {key: value for key, value in vars(card).items() if key != "read"}


def watched(card: Card | None) -> Card | None:
    return card and _WatchedCard(**_fields(card))


def facts_read(card: Card | None) -> frozenset[str]:
    return frozenset(vars(card).get("read", ()) if card else ())


def traced_graph(
    trace: Callable[[Settings], Step], settings: Settings, with_keras: bool = True
) -> nx.MultiDiGraph[str]:
    card = watched(settings.card)
    with contextlib.ExitStack() as undo:
        if with_keras:
            undo.enter_context(isolated(settings.backend))
            if keras_backend().has_graph_mode:  # all that it traces stays alive; an eager step's garbage must go
                undo.enter_context(collector_paused())
        step = trace(replace(settings, card=card))
        backend_of(step).note_pool(step.cards)
        graph = write_step(step)
    graph.graph["capability_matters"] = bool(OF_A_GENERATION & facts_read(card))
    return graph


def built_step(builder: Builder, settings: Settings) -> Step:
    from floodmark.frontends.keras.steps import make_step

    return make_step(builder, settings)


class KerasSource(Source):
    """A model that is built and traced in this process. `more` are the options that its builder adds."""

    framework, derives_graphs = "keras", True

    def __init__(self, builder: Builder, subject: str, *more: str, backend: BackendName | None = None) -> None:
        self._subject, self._more, self._backend = subject, more, backend
        self._graphs = Traces(partial(_traced_here, builder))

    def backend(self, settings: Settings) -> Backend:
        return choose_backend(settings.backend or self._backend)

    def offer(self, settings: Settings) -> Offer:
        return keras_offer(self._subject, self.backend(settings), settings, *self._more)

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        return self._graphs.graph(replace(settings, backend=self.backend(settings).name))


def _traced_here(builder: Builder, settings: Settings) -> nx.MultiDiGraph[str]:
    return traced_graph(partial(built_step, builder), settings)
