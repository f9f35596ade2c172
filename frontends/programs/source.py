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
from floodmark.analyzer.progress import announce
from floodmark.analyzer.runtime_choice import choose_runtime
from floodmark.analyzer.settings import Backend, Settings
from floodmark.analyzer.step import Framework
from floodmark.frontends.backends import TITLES, choose_backend, would_load
from floodmark.frontends.keras.built import Builder
from floodmark.frontends.keras.environment import ONLY_TO_ANALYSE
from floodmark.frontends.keras.source import KerasSource
from floodmark.frontends.programs import launch
from floodmark.frontends.programs.messages import Job, Progress, Stage
from floodmark.frontends.remembered import Remembered

if TYPE_CHECKING:
    import networkx as nx

_SECONDS_TO_CLEAN_UP = 60


class ProgramSource:
    """The program runs once, on first use. Its process then stays to trace its models at other sizes."""

    framework: Framework | None = "keras"

    def __init__(self, job: Job) -> None:
        self.backend = choose_backend(job.settings.backend or job.backend)
        job = replace(job, settings=replace(job.settings, backend=self.backend))
        choose_runtime("keras", job.settings)  # refuses a wrong one before the slow start
        self._job, self._folder, self._lock = job, Path.cwd(), threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stages: list[Stage] | FloodmarkError | None = None
        ask = weakref.WeakMethod(self._ask)  # a cycle would keep the process until the collector ran
        self._graphs = Remembered(lambda settings: ask()(settings))  # type: ignore[misc]

    def stages(self) -> list[Stage]:
        """Empty where the program only defines a model."""
        with self._lock:
            if self._stages is None:
                self._start()
                try:
                    self._stages = self._ask(self._job)
                except FloodmarkError as error:
                    self._stages = error
                    _end(self._process)
            if isinstance(self._stages, FloodmarkError):
                raise self._stages
            return self._stages or []

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        """That of `settings.stage`, or without one that of the program's model."""
        with self._lock:
            self.stages()
            choose_runtime("keras", settings := replace(settings, order="runtime", backend=self.backend))
            return self._graphs.graph(settings)

    def _start(self) -> None:
        announce(f"Loading {TITLES[self.backend]}")
        self._process = subprocess.Popen(
            launch.command_for_builder() if self._job.builder else launch.command_for_program(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._job.builder else subprocess.PIPE,
            cwd=self._folder,
            # With a window, plt.show() would wait for it.
            env={**os.environ, **ONLY_TO_ANALYSE, "KERAS_BACKEND": self.backend, "MPLBACKEND": "Agg"},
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


class PortableSource:
    """A model whose builder can be pickled. It is traced here if Keras has the backend here, or else in a process."""

    framework: Framework | None = "keras"

    def __init__(self, builder: Builder, backend: Backend | None = None) -> None:
        self._builder, self._backend, self._here = builder, backend, KerasSource(builder, backend)
        self._elsewhere: dict[Backend, ProgramSource] = {}

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        if would_load(backend := choose_backend(settings.backend or self._backend)):
            return self._here.graph(settings)
        if backend not in self._elsewhere:
            job = Job(Path("the model"), (), Settings(backend=backend), builder=self._builder)
            self._elsewhere[backend] = ProgramSource(job)
        return self._elsewhere[backend].graph(settings)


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
