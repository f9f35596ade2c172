"""A recorded measurement, and the way from its model to a verified prediction."""

import lzma
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.accuracy.claims import checked_run
from benchmarks.records import DATA
from floodmark import analysis, model
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.graph.verify import verify_buffers, verify_order
from floodmark.analyzer.runtimes import runtime_for
from floodmark.analyzer.runtimes.tensorflow import cpu_scratch
from floodmark.analyzer.schedule.execution import Execution, Runtime
from floodmark.analyzer.settings import Settings
from floodmark.frontends.source import Offer, Source

GRAPHS = DATA / "graphs"
_L3_CACHE = 256 * 2**20  # as where the runs were recorded: a Conv3D's scratch follows it, and a replay must not
Figures = dict[str, int]


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    set: str  # as its record names it: whether the model was seen while the rules were written
    measured: Figures
    model: Callable[[], object]  # gives what floodmark.analyze takes
    options: dict[str, Any]
    predict: Callable[[Source, Settings], Figures]  # by the names in `measured`, and perhaps more
    backend: str = "tensorflow"  # that of the process which traces it
    facts: dict[str, Any] = field(default_factory=dict)  # its record

    @property
    def key(self) -> str:
        return f"{self.suite} {self.name}"

    @property
    def file(self) -> Path:
        """Where its graphs are stored, if they are."""
        return GRAPHS / (re.sub(r"\W+", "_", self.key) + ".pickle.xz")


def peak(source: Source, settings: Settings) -> Figures:
    return {"peak": checked_run(source, settings).peak}


def replay(case: Case, store: bool = False) -> Figures:
    """From its stored graphs if it has any. With `store` it is traced, and they are written."""
    with (
        mock.patch.object(analysis, "runtime_for", _Verified),
        mock.patch.object(cpu_scratch, "l3_cache_bytes", lambda: _L3_CACHE),
    ):
        if case.file.exists() and not store:
            stored = _Stored(None, *pickle.loads(lzma.decompress(case.file.read_bytes())))
            return case.predict(stored, model.prepare(None, case.options)[1])
        source, settings, _ = model.prepare(case.model(), case.options)
        assert source
        if not store:
            return case.predict(source, settings)
        figures = case.predict(stored := _Stored(source, source.framework, {}), settings)
    GRAPHS.mkdir(exist_ok=True)
    case.file.write_bytes(lzma.compress(pickle.dumps((stored.framework, stored.graphs))))
    return figures


class _Stored(Source):
    def __init__(self, source: Source | None, framework: Any, graphs: dict[int | None, Any]) -> None:
        """There is no source once the graphs are on disk. They are kept by their batch."""
        self._source, self.framework, self.graphs = source, framework, graphs

    def offer(self, settings: Settings) -> Offer:
        return mock.Mock(Offer)  # its source has taken these settings

    def graph(self, settings: Settings) -> Any:
        if self._source:
            self.graphs[settings.sizes.batch] = self._source.graph(settings)
        return self.graphs[settings.sizes.batch]


class _Verified:
    """A runtime whose plan, and each order that it runs, go through the verifier that callers' graphs go through."""

    def __init__(self, *arguments: Any) -> None:
        self._runtime: Runtime = runtime_for(*arguments)

    def execute(self, order: Sequence[int] | None = None) -> Execution:
        execution = self._runtime.execute(order)
        planned = [(graph, graph.ops) for graph in self._runtime.planned().nested()]
        for graph, ops in (*planned, *execution.timeline.orders.items()):
            verify_order(graph, once := list(dict.fromkeys(ops)))
            verify_buffers(Graph(once, graph.inputs, graph.outputs))
        return execution
