"""A pasted summary as a source of graphs. This module loads without Keras."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, get_args

from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.edits import ForTheBuilder
from floodmark.frontends.programs.source import PortableSource
from floodmark.frontends.summary.reading import Summary
from floodmark.frontends.summary.spec import Reading
from floodmark.frontends.summary.table import Table

if TYPE_CHECKING:
    import networkx as nx

_ROUNDING = 0.1  # bytes for each parameter


@dataclass(frozen=True)
class _ReadAs(ForTheBuilder):
    reading: Reading


class SummarySource(PortableSource):
    """The usual reading gives the graph, and the others its alternatives."""

    def __init__(self, tables: list[Table]) -> None:
        self._summary = Summary(tables)
        super().__init__(partial(_build, self._summary), "A summary")

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        self._summary.read("usual", settings.sizes.input_shapes)  # its errors come before the slow import of Keras
        if settings.changes.precision is None:
            settings = settings.having(precision=_printed_type(self._summary, settings))
        graph = super().graph
        usual, *others = (
            graph(settings.having(edits=(_ReadAs(reading), *settings.changes.edits))) for reading in get_args(Reading)
        )
        usual.graph["alternatives"] = others
        return usual


def _build(summary: Summary, settings: Settings) -> Built:
    from floodmark.frontends.summary.build import build_model

    reading = next(edit.reading for edit in settings.changes.edits if isinstance(edit, _ReadAs))
    built = build_model(summary.read(reading, settings.sizes.input_shapes, settings.card is not None), settings)
    if (width := summary.weight_width) and abs(width - 4) > _ROUNDING:
        taken = (
            f"The weights are taken to be {settings.changes.precision or 'float32'} (see --precision and --quantize)."
        )
        notes = built.assumptions if _printed_type(summary, settings) else built.warnings
        notes.append(f"The summary's size is {width:.1f} bytes for each parameter. {taken}")
    return built


def _printed_type(summary: Summary, settings: Settings) -> str | None:
    half = "float16" if settings.card and settings.card.compute_capability < (8, 0) else "bfloat16"
    width = summary.weight_width or 4
    return half if abs(width - 2) <= _ROUNDING else "float64" if abs(width - 8) <= _ROUNDING else None
