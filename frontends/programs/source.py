"""A program as a source of graphs: the caller's end of its process."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import BackendName, Framework
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.choice import choose_backend, would_load
from floodmark.frontends.frameworks.offers import hand_step_offer, keras_offer
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.environment import ONLY_TO_ANALYSE
from floodmark.frontends.keras.source import KerasSource
from floodmark.frontends.programs import launch
from floodmark.frontends.programs.messages import Job, Outline, Progress
from floodmark.frontends.source import Offer, Source, Stage
from floodmark.frontends.tracing.traces import Traces

if TYPE_CHECKING:
    import networkx as nx

_SECONDS_TO_CLEAN_UP = 60


class ProgramSource(Source):
    """The program runs once, on first use. Its process then stays to trace its models at other sizes."""

    framework: Framework | None = "keras"
    derives_graphs = True

    def __init__(self, job: Job) -> None:
        self._backend = choose_backend(job.settings.backend or job.backend, with_keras=job.names_keras)
        self._job = replace(job, settings=replace(job.settings, backend=self._backend.name))
        self._folder, self._lock = Path.cwd(), threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._outline: Outline | FloodmarkError | None = None
        self._on_other_backends: dict[BackendName, Source] = {}
        ask = weakref.WeakMethod(self._ask)  # a cycle would keep the process until the collector ran
        self._graphs = Traces(lambda settings: ask()(settings))  # type: ignore[misc]

    def offer(self, settings: Settings) -> Offer:
        for stage in self.stages()[settings.stage - 1 : settings.stage] if settings.stage else ():
            if stage.is_by_hand:
                precision = self._job.settings.changes.precision if stage.uses_keras else None
                return hand_step_offer(self._backend, stage.mode, precision)
        may_have_builder = not isinstance(self._outline, Outline) or self._outline.has_builder
        subject = "A saved model" if self._job.load_saved else f"The model in {self._job.path.name}"
        return keras_offer(subject, self._backend, settings, "args", "loss", *["dims"] * may_have_builder)

    def asked(self, settings: Settings, names_device: bool) -> tuple[Source, Settings]:
        """A program's process has one backend for life."""
        if not settings.backend or settings.backend == self._backend.name:
            return self, settings
        if settings.backend not in self._on_other_backends:
            self._on_other_backends[settings.backend] = ProgramSource(replace(self._job, settings=settings))
        return self._on_other_backends[settings.backend], settings

    def stages(self) -> list[Stage]:
        with self._lock:
            if self._outline is None:
                self._start()
                try:
                    self._outline = self._ask(self._job)
                except FloodmarkError as error:
                    self._outline = error
                    _end(self._process)
            if not isinstance(self._outline, Outline):
                raise self._outline
            self.framework = self._outline.framework
            return self._outline.stages

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        """That of `settings.stage`, or without one that of the program's model."""
        with self._lock:
            self.stages()
            return self._graphs.graph(replace(settings, order="runtime", backend=self._backend.name))

    def _start(self) -> None:
        announce(f"Loading {self._backend.title}")
        self._process = subprocess.Popen(
            launch.command_for_builder() if self._job.builder else launch.command_for_program(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._job.builder else subprocess.PIPE,
            cwd=self._folder,
            # With a window, plt.show() would wait for it.
            env={**os.environ, **ONLY_TO_ANALYSE, "KERAS_BACKEND": self._backend.name, "MPLBACKEND": "Agg"},
            start_new_session=True,
        )
        weakref.finalize(self, _end, self._process)

    def _send(self, message: object) -> None:
        assert self._process and self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _ask(self, message: Job | Settings) -> Any:
        assert self._process and self._process.stdout
        try:
            self._send(message)
            while isinstance(answer := pickle.load(self._process.stdout), Progress):
                announce(answer.text)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise FloodmarkError(
                _end(self._process)
                or f"The process that ran {self._job.path.name} ended with status {self._process.returncode}. If the "
                "machine ran out of memory, have the program load less data, or give FILE.py:FUNCTION."
            ) from None
        except BaseException:  # the answer would come to the next question
            _end(self._process)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer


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


def _end(process: subprocess.Popen[bytes] | None) -> str:
    """Waits until the program's processes and its scratch are gone. Returns the keeper's reason, if it had one."""
    if process is None or process.returncode is not None:
        return ""
    assert process.stdin
    with contextlib.suppress(OSError):
        process.stdin.close()  # the worker ends on this, unless it is stuck
    if os.name == "posix":
        process.terminate()
    try:
        process.wait(_SECONDS_TO_CLEAN_UP)
    except subprocess.TimeoutExpired:  # the keeper goes on alone
        return ""
    with process:  # which closes the pipes
        said = process.stderr.read() if process.stderr and process.returncode == 1 else b""
    return said.decode(errors="replace").strip().rpartition("\n")[2]
