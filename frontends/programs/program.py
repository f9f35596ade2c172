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
from floodmark.frontends.programs import ending, searches
from floodmark.frontends.programs.absent import loaders
from floodmark.frontends.programs.code.compiling import Compiler
from floodmark.frontends.programs.code.script import Code
from floodmark.frontends.programs.code.templates import HELPER
from floodmark.frontends.programs.dry_run import DryRun, Ended
from floodmark.frontends.programs.failure import Failure, failure_of
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.helper import Helper
from floodmark.frontends.programs.isolation.entry import as_seen
from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.programs.messages import Job
from floodmark.frontends.programs.resident import Resident
from floodmark.frontends.programs.shell import Shell
from floodmark.frontends.programs.stages import Stages
from floodmark.frontends.programs.values.arrays import LEDGER
from floodmark.frontends.tracing.patching import Original, wrapped_here

_USES_THE_SHELL = re.compile(r"get_ipython\(\)\.(?:system|getoutput|magic|run_)")
_USAGE_ERROR = 2  # the exit status of argparse and click


class Program:
    def __init__(self, job: Job, backend: Backend, scratch: Scratch) -> None:
        self.job, self.scratch, self.dry_run = job, scratch, DryRun()
        self.stages, self.code = Stages(Resident(process_bytes(backend))), Code()
        self.namespace: dict[str, Any] = {}
        self.failure: Failure | None = None
        self.follower: Follower = backend.part("follower").Steps(backend, self.dry_run, self.stages, job)
        self.helper = Helper(self.code, self.follower, job)
        self.absences, self.compiler = self.helper.absences, Compiler(self.code, self.helper.absences)
        loaders.watch(self.absences)
        self.follower.watch_absences(self.absences)
        if backend.libraries:
            backend.part("libraries").watch(self.follower, self.helper)
        wrapt.register_post_import_hook(self._watch_keras, "keras")
        LEDGER.last_step = self.stages.last_identity
        searches.watch(self.stages)
        ending.watch_threads(self.follower, self.code)
        vars(builtins).update({HELPER: self.helper, "display": print})

    def _watch_keras(self, _: ModuleType) -> None:
        load_keras(self.job.settings.backend)
        from floodmark.frontends.programs.keras_calls.watching import watch_keras

        watch_keras(self.follower, self.dry_run, self.compiler, self.absences)
        self.helper.old_keras.watch()

    def run(self, *, as_main: bool) -> None:
        path = Path(as_seen(self.scratch, str(self.job.path.resolve())))
        if not self.job.cells[0].filename.startswith("<"):  # which is floodmark's own, and has no folder
            sys.path.insert(0, str(path.parent))
        sys.argv = [str(self.job.path), *self.job.arguments]
        name = "__main__" if as_main else f"_floodmark_{self.job.path.stem}"
        module = sys.modules[name] = ModuleType(name)  # dataclasses, pickle and AutoGraph look classes up there
        module.__file__, self.namespace = str(path), vars(module)
        # Scripts and libraries take another path wherever get_ipython exists.
        if self.job.path.suffix != ".py" or any(_USES_THE_SHELL.search(cell.code) for cell in self.job.cells):
            shell = Shell(self.compiler, self.stages, self.namespace)
            self.namespace["get_ipython"] = lambda: shell
        codes = [self.compiler.compile(c.code, c.filename, is_main=not c.is_history) for c in self.job.cells]
        watchdog, waiting = ending.Watchdog(self.stages, self.dry_run, self.scratch), list(self.job.cells)
        try:
            with watchdog.watching(), self.follower.running():
                for code in codes:
                    self._run_cell(code, waiting.pop(0).is_history)
                if as_main:
                    ending.wait_for_the_rest()
        except SystemExit as stop:
            if stop.code == _USAGE_ERROR and not self.stages.steps:
                flags = " ".join(self.job.arguments)
                problem = f"refuses the command-line arguments {flags}" if flags else "needs command-line arguments"
                raise FloodmarkError(f"{self.job.path} {problem}. Give them after --, as in -- --epochs 3.") from None
            self.failure = failure_of(stop, self.code, [cell.filename for cell in waiting]) if stop.code else None
        except BaseException as error:
            self.failure = failure_of(error, self.code, [cell.filename for cell in waiting])

    def _run_cell(self, code: Any, is_history: bool) -> None:
        self.follower.finish_step()
        self.stages.is_history = is_history
        try:
            with _changes_made_already() if is_history else contextlib.nullcontext():
                exec(code, self.namespace)
        except (Exception, Ended):
            if not is_history:  # an earlier cell may have failed in the notebook too
                raise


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
