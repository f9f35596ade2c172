"""A Keras model as a source of graphs. This module loads without Keras."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from floodmark.analyzer.dataflow.write import write_step
from floodmark.analyzer.runtime_choice import choose_runtime
from floodmark.analyzer.settings import Backend, Settings
from floodmark.analyzer.step import Framework, Step
from floodmark.frontends.backends import choose_backend
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.environment import isolated

if TYPE_CHECKING:
    import networkx as nx

_REMEMBERED_GRAPHS = 12


class TracedGraphs:
    """The graph changes with the sizes and the device, so each new question traces the model again."""

    framework: Framework | None = "keras"

    def __init__(self, trace: Callable[[Settings], Step], backend: Backend | None = None) -> None:
        self._trace, self._backend = trace, backend
        self._graphs: OrderedDict[str, nx.MultiDiGraph[str]] = OrderedDict()

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        settings = replace(settings, backend=choose_backend(settings.backend or self._backend))
        choose_runtime("keras", settings)  # refuses a wrong one before the slow import of Keras
        card = settings.card and replace(settings.card, name="", memory_bytes=0, notes=())
        key = repr(
            replace(settings, card=card, host_memory=None, dataset=(), streamed=False, collects=True, order="runtime")
        )
        with isolated(settings.backend):
            if key not in self._graphs:
                self._graphs[key] = write_step(self._trace(settings))
            self._graphs.move_to_end(key)
            if len(self._graphs) > _REMEMBERED_GRAPHS:
                self._graphs.popitem(last=False)
            return self._graphs[key]


class KerasSource(TracedGraphs):
    def __init__(self, builder: Builder, backend: Backend | None = None) -> None:
        def trace(settings: Settings) -> Step:
            from floodmark.frontends.keras.steps import make_step

            return make_step(builder, settings)

        super().__init__(trace, backend)
