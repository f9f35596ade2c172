"""A pasted summary as a source of graphs. This module loads without Keras."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, get_args

from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Framework
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.edits import ForTheBuilder
from floodmark.frontends.keras.function import refuse_dims
from floodmark.frontends.programs.source import PortableSource
from floodmark.frontends.summary.reading import Summary
from floodmark.frontends.summary.spec import Reading
from floodmark.frontends.summary.table import Table

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class _ReadAs(ForTheBuilder):
    reading: Reading


class SummarySource:
    """The usual reading gives the graph, and the others its alternatives."""

    framework: Framework | None = "keras"

    def __init__(self, tables: list[Table]) -> None:
        self._summary = Summary(tables)
        self._source = PortableSource(partial(_build, self._summary))

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        refuse_dims(settings, "A summary")
        self._summary.read("usual", settings.input_shapes)  # its errors come before the slow import of Keras
        usual, *others = (
            self._source.graph(replace(settings, edits=(_ReadAs(reading), *settings.edits)))
            for reading in get_args(Reading)
        )
        usual.graph["alternatives"] = others
        return usual


def _build(summary: Summary, settings: Settings) -> Built:
    from floodmark.frontends.summary.build import build_model

    reading = next(edit.reading for edit in settings.edits if isinstance(edit, _ReadAs))
    return build_model(summary.read(reading, settings.input_shapes, settings.card is not None), settings)
