"""A program as a source of graphs. It is followed again for each size that its own code sets."""

from __future__ import annotations

import ast
import re
import threading
from copy import copy
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import BackendName, Framework
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.choice import choose_backend, would_load
from floodmark.frontends.frameworks.offers import hand_step_offer, keras_offer
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.source import KerasSource
from floodmark.frontends.programs.following import Following
from floodmark.frontends.programs.messages import Job
from floodmark.frontends.programs.version import Version
from floodmark.frontends.source import Offer, Source, Stage
from floodmark.frontends.tracing.streams import allowed

if TYPE_CHECKING:
    import networkx as nx

_KEPT = 3  # versions of the program, each with its processes
_LISTED = 12
_OF_A_RUN = "gpus", "prompt", "new_tokens", "lora", "quantize", "edits"  # what its libraries may ask for


class ProgramSource(Source):
    """The program runs on first use. Another card, or another size for one of its constants, may run it again."""

    framework: Framework | None = "keras"
    derives_graphs = True

    def __init__(self, job: Job) -> None:
        allowed(1)  # a wrong setting is named before the slow start
        self._backend = choose_backend(job.settings.backend or job.backend, with_keras=job.names_keras)
        self._job = replace(job, settings=replace(job.settings, backend=self._backend.name))
        self._folder, self._lock = Path.cwd(), threading.RLock()
        self._versions: list[Version] = []
        self._failed: dict[str, FloodmarkError] = {}
        self._on_other_backends: dict[BackendName, Source] = {}
        trees = [ast.parse(cell.code) for cell in job.cells if not cell.is_history]
        functions = {x.name for tree in trees for x in ast.walk(tree) if isinstance(x, ast.FunctionDef | ast.ClassDef)}
        lambdas = bool(job.name) and any(f"{job.name} = lambda" in cell.code for cell in job.cells)
        self._has_constants = bool(job.cells) and not (job.load_saved or job.name in functions or lambdas)

    def offer(self, settings: Settings) -> Offer:
        for stage in self.stages(settings)[settings.stage - 1 : settings.stage] if settings.stage else ():
            if stage.is_by_hand:
                precision = self._job.settings.changes.precision if stage.uses_keras else None
                read = self._version(settings).following.outline.options_read
                return hand_step_offer(self._backend, stage.mode, precision, read)
        subject = "A saved model" if self._job.load_saved else f"The model in {self._job.path.name}"
        more = ["dims"] * (not self._job.load_saved) + ["quantize"] * (not self._job.names_keras)
        return keras_offer(subject, self._backend, settings, "args", "loss", *more)

    def asked(self, settings: Settings, names_device: bool) -> tuple[Source, Settings]:
        """A program's process has one backend for life."""
        if not settings.backend or settings.backend == self._backend.name:
            return self, settings
        if settings.backend not in self._on_other_backends:
            self._on_other_backends[settings.backend] = ProgramSource(replace(self._job, settings=settings))
        return self._on_other_backends[settings.backend], settings

    def stages(self, settings: Settings) -> list[Stage]:
        return [found.seen.stage for found in self._version(settings).following.found]

    def size_of(self, name: str, settings: Settings) -> int | None:
        return self._version(settings).following.outline.constants.get(name) if self._has_constants else None

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        """That of `settings.stage`, or without one that of the program's model."""
        with self._lock:
            return self._version(settings).graphs.graph(replace(settings, order="runtime", backend=self._backend.name))

    def _version(self, settings: Settings) -> Version:
        sizes = dict(settings.sizes.dims) if self._has_constants else {}
        with self._lock:
            known = next((x for x in self._versions if x.serves(sizes, settings)), None)
            self._versions = [x for x in self._versions if x is not known][1 - _KEPT :]
            self._versions.append(known or Version(self._follow(sizes, settings), self._folder))
            self.framework = self._versions[-1].following.outline.framework
            return self._versions[-1]

    def _follow(self, sizes: dict[str, int], settings: Settings) -> Following:
        card, options = settings.card, {name: settings.value_of(name) for name in _OF_A_RUN}
        if (key := repr((sizes, card, options))) in self._failed:
            raise self._failed[key]
        announce(f"Loading {self._backend.title}")
        job, plain = self._job, Settings(card=card, backend=self._backend.name)
        parses = any("argparse" in cell.code for cell in job.cells)
        flags = [word for name in sizes if name[0] == "-" and not parses for word in (name, str(sizes[name]))]
        job = replace(job, sizes=sizes, arguments=(*job.arguments, *flags), for_children=plain)
        try:
            following = Following(replace(job, settings=job.settings.having(card=card, **options)), self._folder)
            if not following.outline.has_builder:
                _refuse_unset([name for name in sizes if name not in flags], following)
        except FloodmarkError as error:
            self._failed[key] = copy(error)  # without the frames, which hold a process
            raise
        return following


def _refuse_unset(names: list[str], following: Following) -> None:
    own = list(following.outline.constants)
    words = {x for cell in following.job.cells for x in re.findall(r"\w+", cell.code)}
    # One that was asked for may turn out not to be needed, once the others are given.
    spare = [x for x in names if following.outline.has_absences and ("." in x or x in words)]
    if (unset := [name for name in names if name not in {*own, *spare}]) and not following.outline.has_failed:
        offered = get_close_matches(unset[0], own, n=_LISTED, cutoff=0)
        has = (
            f"It has: {', '.join(offered)}."
            if own
            else "Assign the size to a name at its top level, or use --input-shape."
        )
        raise FloodmarkError(
            f"{following.job.path.name} has no constant or option {unset[0]!r} with a whole number. {has}"
        )


class PortableSource(KerasSource):
    """A model whose builder can be pickled. It is traced here if Keras has the backend here, or else in a process."""

    def __init__(self, builder: Builder, subject: str, *more: str, backend: BackendName | None = None) -> None:
        super().__init__(builder, subject, *more, backend=backend)
        self._builder, self._elsewhere = builder, dict[BackendName, ProgramSource]()

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        if would_load(backend := self.backend(settings)):
            return super().graph(settings)
        if backend.name not in self._elsewhere:
            job = Job(Path("the model"), (), Settings(backend=backend.name), builder=self._builder)
            self._elsewhere[backend.name] = ProgramSource(job)
        return self._elsewhere[backend.name].graph(settings)
