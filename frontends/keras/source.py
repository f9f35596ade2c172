"""A Keras model as a source of graphs. This module loads without TensorFlow."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from typing import TYPE_CHECKING

from floodmark.analyzer.dataflow.write import write_step
from floodmark.analyzer.runtime_choice import choose_runtime
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Framework
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.environment import isolated

if TYPE_CHECKING:
    import networkx as nx

_REMEMBERED_GRAPHS = 8


class KerasSource:
    """The graph changes with the sizes and the device, so each new question builds and traces the model again."""

    framework: Framework | None = "keras"

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._graphs: OrderedDict[str, nx.MultiDiGraph[str]] = OrderedDict()

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        choose_runtime("keras", settings)  # refuses a wrong one before the slow import of TensorFlow
        card = settings.card and replace(settings.card, name="", memory_bytes=0, notes=())
        key = repr(replace(settings, card=card, host_memory=None, dataset=(), streamed=False, order="runtime"))
        with isolated():
            from floodmark.frontends.keras.steps import make_step

            if key not in self._graphs:
                self._graphs[key] = write_step(make_step(self._builder, settings))
            self._graphs.move_to_end(key)
            if len(self._graphs) > _REMEMBERED_GRAPHS:
                self._graphs.popitem(last=False)
            return self._graphs[key]
