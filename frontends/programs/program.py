"""Runs a program in this process, with everything in place that records its steps."""

import builtins
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.frameworks.backend import Backend
from floodmark.frontends.frameworks.versions import process_bytes
from floodmark.frontends.keras.environment import load_keras
from floodmark.frontends.programs import ending
from floodmark.frontends.programs.compiling import HELPER, Compiler
from floodmark.frontends.programs.dry_run import DryRun, Ended
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.isolation.entry import as_seen
from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.programs.loops import Loops
from floodmark.frontends.programs.messages import Job
from floodmark.frontends.programs.reading import MAGICS_THAT_RUN_THEIR_CODE, RUNS_A_PROGRAM
from floodmark.frontends.programs.resident import Resident
from floodmark.frontends.programs.stages import Stages, current_place, users_frame
from floodmark.frontends.tracing.patching import Original, wrapped_here
from floodmark.frontends.tracing.user_code import describe, where

_USES_THE_SHELL = re.compile(r"get_ipython\(\)\.(?:system|getoutput|magic|run_)")
_USAGE_ERROR = 2  # the exit status of argparse and click


class Program:
    def __init__(self, job: Job, backend: Backend, scratch: Scratch) -> None:
        self.job, self.scratch, self.dry_run = job, scratch, DryRun()
        self.stages = Stages(Resident(process_bytes(backend)))
        self.namespace: dict[str, Any] = {}
        self.failure: str | None = None  # as in " at train.py:9: KeyError: 'x'"
        self.follower: Follower = backend.part("follower").Steps(backend, self.dry_run, self.stages, job.settings)
        self.compiler = Compiler(Loops(self.follower))
        wrapt.register_post_import_hook(self._watch_keras, "keras")
        vars(builtins).update({HELPER: self.compiler, "display": print})

    def _watch_keras(self, _: ModuleType) -> None:
        load_keras(self.job.settings.backend)
        from floodmark.frontends.programs.keras_calls.watching import watch_keras

        watch_keras(self.follower, self.dry_run)

    def run(self, *, as_main: bool) -> None:
        path = Path(as_seen(self.scratch, str(self.job.path.resolve())))
        sys.path.insert(0, str(path.parent))
        sys.argv = [str(self.job.path), *self.job.arguments]
        name = "__main__" if as_main else f"_floodmark_{self.job.path.stem}"
        module = sys.modules[name] = ModuleType(name)  # dataclasses, pickle and AutoGraph look classes up there
        module.__file__, self.namespace = str(path), vars(module)
        # Scripts and libraries take another path wherever get_ipython exists.
        if self.job.path.suffix != ".py" or any(_USES_THE_SHELL.search(cell.code) for cell in self.job.cells):
            self.namespace["get_ipython"] = lambda: _Shell(self)
        codes = [self.compiler.compile(c.code, c.filename, is_main=not c.is_history) for c in self.job.cells]
        watchdog = ending.Watchdog(self.stages, self.dry_run, self.scratch)
        try:
            with watchdog.watching(), self.follower.running():
                for cell, code in zip(self.job.cells, codes, strict=True):
                    self._run_cell(code, cell.is_history)
                if as_main:
                    ending.wait_for_the_rest()
        except SystemExit as stop:
            if stop.code == _USAGE_ERROR and not self.stages.steps:
                flags = " ".join(self.job.arguments)
                problem = f"refuses the command-line arguments {flags}" if flags else "needs command-line arguments"
                raise FloodmarkError(f"{self.job.path} {problem}. Give them after --, as in -- --epochs 3.") from None
            self.failure = f"{where(stop)}: {describe(stop)}" if stop.code else None
        except Ended as stop:
            self.failure = f"{where(stop)}: {str(stop) or watchdog.reason}"
        except BaseException as error:
            self.failure = f"{where(error)}: {describe(error)}"

    def _run_cell(self, code: Any, is_history: bool) -> None:
        self.follower.finish_step()
        self.stages.is_history = is_history
        try:
            with _changes_made_already() if is_history else contextlib.nullcontext():
                exec(code, self.namespace)
        except (Exception, Ended):
            if not is_history:  # an earlier cell may have failed in the notebook too
                raise

    def warnings(self) -> Iterator[str]:
        """What was not analysed."""
        name = self.job.path.name
        if self.failure:
            yield f"{name} was ended{self.failure}. What it does from there on is not analysed."
        yield from (*self.job.warnings, *self.stages.warnings)
        if unreached := [f"{method} at {place}" for place, method in self.compiler.unreached.items()]:
            more = f" and {len(unreached) - 5} more" if len(unreached) > 5 else ""
            yield f"Never reached, and so not analysed: {', '.join(unreached[:5])}{more}."
        yield from dict.fromkeys(self.scratch.notes("child", "held back"))
        for script in dict.fromkeys(ending.scripts_still_running()) if not self.scratch.notes("child") else ():
            yield f"{name} starts {Path(script).name} and does not wait for it, so that is not analysed."
        if "keras" in sys.modules and (backend := os.environ.get("KERAS_BACKEND")) != self.job.settings.backend:
            yield f"{name} asks for Keras's {backend} backend. These figures are for {self.job.settings.backend}."


@contextlib.contextmanager
def _changes_made_already() -> Iterator[None]:
    """A cell that is replayed finds the folders that it has made, and misses the files that it has deleted or moved."""

    def change(original: Original, /, *arguments: object, **options: object) -> None:
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            original(*arguments, **options)

    with contextlib.ExitStack() as undo:
        for name in ("mkdir", "rmdir", "remove", "unlink", "rename", "replace"):
            undo.enter_context(wrapped_here((os, name), change))
        yield


class _Shell:
    """What the export of a notebook gets from get_ipython()."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name in MAGICS_THAT_RUN_THEIR_CODE:
            frame, program = users_frame(), self._program
            exec(program.compiler.compile(cell, frame.f_code.co_filename, line=frame.f_lineno), program.namespace)

    def run_line_magic(self, name: str, line: str) -> None:
        self.system(f"{name} {line}")
        self.run_cell_magic(name, "", line)

    def system(self, command: str) -> list[str]:
        if RUNS_A_PROGRAM.match(command):
            self._program.stages.warn(f"{current_place()} runs another program, which is not analysed.")
        return []

    getoutput = magic = system
