"""The Python processes that a program starts. Their steps are run dry like the program's own, but are not reported."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from floodmark.frontends.programs.isolation import entry
from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.tracing.patching import Original, when_imported

if TYPE_CHECKING:
    from floodmark.frontends.programs.messages import Job
    from floodmark.frontends.programs.stages import Stages

# In ops followed. A child's main script is not compiled by us, so its loops cannot be cut short.
_MOST_WORK = 10_000
_FOLLOWING = contextlib.ExitStack()  # it is never left


def prepare(scratch: Scratch, job: Job) -> None:
    """In the worker: has every new Python process run `startup.py`."""
    folder = Path(scratch.own("startup"))
    folder.mkdir()
    shutil.copyfile(Path(__file__).with_name("startup.py"), folder / "sitecustomize.py")
    worker = {"scratch": scratch.to_json(), "notes": scratch.own("notes"), "prefix": sys.prefix, "path": sys.path}
    (folder / "worker.json").write_text(json.dumps(worker))
    (folder / "job").write_bytes(pickle.dumps(replace(job, cells=(), load_saved=None)))
    os.environ["PYTHONPATH"] = _python_path(scratch, os.environ)
    _keep_in_environments(scratch)
    if scratch.level == "namespaces":  # this reaches a Python that ignores its environment too
        with contextlib.suppress(OSError):
            line = f"import runpy; runpy.run_path({str(folder / 'sitecustomize.py')!a})['main']({str(folder)!a})"
            Path(sysconfig.get_path("purelib"), "~floodmark.pth").write_text(line)


def isolate(described: str) -> Callable[[str], None]:
    """In a new process. Returns what to call before it imports a framework."""
    scratch = Scratch.from_json(described)
    sys.dont_write_bytecode = True
    entry.install(scratch)
    _keep_in_environments(scratch)
    return partial(_follow, scratch)


def note_steps(scratch: Scratch, stages: Stages, most_work: float = float("inf")) -> None:
    """In a child: tells the worker of its first step, and ends the child once it has done that much work."""
    from floodmark.frontends.programs.stages import current_place

    first, start = stages.steps, stages.work

    def before_step() -> None:
        if stages.steps == first:
            place = current_place()
            at = f" at {place}" if place.line else ""
            scratch.note("child", f"A child process runs a step{at}, which is not analysed.")
        if stages.work - start > most_work:
            scratch.note("stopped", "")
            os._exit(0)

    stages.before_step = before_step


def _follow(scratch: Scratch, framework: str) -> None:
    try:
        from floodmark.frontends.frameworks.choice import backend_named_in
        from floodmark.frontends.programs.loading import load_program
        from floodmark.frontends.programs.messages import Cell

        script = Path(sys.argv[0])
        code = script.read_text(errors="replace") if script.suffix == ".py" and script.is_file() else ""
        cell = Cell(script.name, f"{code}\nimport {framework}")
        job: Job = pickle.loads(Path(scratch.own("startup", "job")).read_bytes())
        settings = replace(job.settings, backend=backend_named_in(cell.code))
        program = load_program(replace(job, cells=(cell,), settings=settings), scratch)
    except Exception as error:  # to let it go on would be to let it train
        raise ImportError(f"floodmark cannot follow {framework} in a child process: {error}") from error
    note_steps(scratch, program.stages, _MOST_WORK)
    _FOLLOWING.enter_context(program.follower.running())


def _python_path(scratch: Scratch, environment: Any) -> str:
    return os.pathsep.join(filter(None, (scratch.own("startup"), environment.get("PYTHONPATH"))))


def _keep_in_environments(scratch: Scratch) -> None:
    """A program may set PYTHONPATH, or give a child an environment of its own."""

    def start(original: Original, /, *arguments: object, env: Any = None, **options: object) -> None:
        given = os.environ if env is None else env
        original(*arguments, env={**given, "PYTHONPATH": _python_path(scratch, given)}, **options)

    when_imported("subprocess", "Popen.__init__", start)
