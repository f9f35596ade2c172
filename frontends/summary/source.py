"""A pasted summary as a source of graphs. This module loads without TensorFlow."""

from __future__ import annotations

from typing import TYPE_CHECKING, get_args

from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Framework
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.keras.function import refuse_dims
from floodmark.frontends.keras.source import KerasSource
from floodmark.frontends.summary.reading import Summary
from floodmark.frontends.summary.spec import Reading
from floodmark.frontends.summary.table import Table

if TYPE_CHECKING:
    import networkx as nx


class SummarySource:
    """The usual reading gives the graph, and the others its alternatives."""

    framework: Framework | None = "keras"

    def __init__(self, tables: list[Table]) -> None:
        self._summary = Summary(tables)
        self._readings = [KerasSource(self._builder(reading)) for reading in get_args(Reading)]

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        refuse_dims(settings, "A summary")
        self._summary.read("usual", settings.input_shapes)  # its errors come before the slow import of TensorFlow
        usual, *others = (source.graph(settings) for source in self._readings)
        usual.graph["alternatives"] = others
        return usual

    def _builder(self, reading: Reading) -> Builder:
        def build(settings: Settings) -> Built:
            from floodmark.frontends.summary.build import build_model

            return build_model(self._summary.read(reading, settings.input_shapes, settings.card is not None), settings)

        return build
