"""Saved models as sources of graphs. This module loads without Keras."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from floodmark.analyzer.errors import FloodmarkError, MissingObjectError
from floodmark.analyzer.graph.step import BackendName
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.tensorflow import BACKEND as TENSORFLOW
from floodmark.frontends.keras.built import Built
from floodmark.frontends.programs.reading import program_at
from floodmark.frontends.programs.source import PortableSource, ProgramSource
from floodmark.frontends.saved.config import Saved
from floodmark.frontends.saved.custom import file_of, imported_objects
from floodmark.frontends.saved.files import read_keras_metadata
from floodmark.frontends.source import Offer, Source

if TYPE_CHECKING:
    import networkx as nx


def saved_source(saved: Saved, custom_objects: str | None, trust: bool, backend: BackendName | None) -> Source:
    """A file of custom objects is a program, and often the training script itself."""
    if custom_objects and (path := file_of(custom_objects)):
        return ProgramSource(
            replace(program_at(path, Settings(backend=backend)), load_saved=partial(_loaded, saved, trust))
        )
    return PortableSource(partial(_build_saved, saved, custom_objects, trust), "A saved model", backend=backend)


def _build_saved(saved: Saved, custom_objects: str | None, trust: bool, settings: Settings) -> Built:
    return _loaded(saved, trust, imported_objects(custom_objects))


def _loaded(saved: Saved, trust: bool, objects: dict[str, Any]) -> Built:
    from floodmark.frontends.saved.load import load

    return load(saved, objects, trust)


def _build_exported(graph_file: Path, trust: bool, settings: Settings) -> Built:
    from floodmark.frontends.saved.exported import load_exported

    return load_exported(graph_file, trust)


class SavedModelSource(Source):
    """Keras 2's layers where the folder describes them; else its exported graph, which serves only inference."""

    framework, derives_graphs = "keras", True

    def __init__(self, graph_file: Path, custom_objects: str | None, trust: bool) -> None:
        self._graph_file = graph_file
        saved = read_keras_metadata(graph_file.parent)
        self._layers = saved and saved_source(saved, custom_objects, trust, TENSORFLOW.name)
        self._exported = PortableSource(
            partial(_build_exported, graph_file, trust), "A SavedModel", backend=TENSORFLOW.name
        )

    def offer(self, settings: Settings) -> Offer:
        usual = self._exported.offer(replace(settings, backend=None))
        ways_out = {**usual.ways_out, "backend": "It is TensorFlow's. For another backend, give the .keras file."}
        return Offer(
            usual.subject, {*usual.free} - {"backend"}, {**usual.limited, "backend": [TENSORFLOW.name]}, ways_out
        )

    def graph(self, settings: Settings) -> nx.DiGraph[Any]:
        if self._layers:
            try:
                return self._layers.graph(settings)
            except MissingObjectError as error:
                if settings.mode != "inference":
                    raise FloodmarkError(f"{error} With --mode inference, the exported graph will do.") from error
        if settings.mode == "training" or settings.changes.precision:
            raise FloodmarkError(
                f"{self._graph_file.parent} is a graph exported for inference, in a fixed precision. "
                "To train or change it, give the .keras file or the code that builds the model."
            )
        return self._exported.graph(replace(settings, mode="inference"))
