"""A Keras model as a source of graphs. This module loads without TensorFlow."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from floodmark.analyzer.dataflow.write import write_step
from floodmark.analyzer.runtime_choice import choose_runtime
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Framework, Step
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.environment import isolated

if TYPE_CHECKING:
    import networkx as nx

_REMEMBERED_GRAPHS = 8


class TracedGraphs:
    """The graph changes with the sizes and the device, so each new question traces the model again."""

    framework: Framework | None = "keras"

    def __init__(self, trace: Callable[[Settings], Step]) -> None:
        self._trace = trace
        self._graphs: OrderedDict[str, nx.MultiDiGraph[str]] = OrderedDict()

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        choose_runtime("keras", settings)  # refuses a wrong one before the slow import of TensorFlow
        card = settings.card and replace(settings.card, name="", memory_bytes=0, notes=())
        key = repr(
            replace(settings, card=card, host_memory=None, dataset=(), streamed=False, collects=True, order="runtime")
        )
        with isolated():
            if key not in self._graphs:
                self._graphs[key] = write_step(self._trace(settings))
            self._graphs.move_to_end(key)
            if len(self._graphs) > _REMEMBERED_GRAPHS:
                self._graphs.popitem(last=False)
            return self._graphs[key]


class KerasSource(TracedGraphs):
    def __init__(self, builder: Builder) -> None:
        def trace(settings: Settings) -> Step:
            from floodmark.frontends.keras.steps import make_step

            return make_step(builder, settings)

        super().__init__(trace)
