"""Takes a process into the isolation: the worker once, and each Python process of the program as it starts."""

import inspect
import os
import socket
import sys
import time
from dataclasses import replace
from functools import partial

from floodmark.frontends.programs.isolation import (
    backstop,
    denial,
    downloads,
    linux,
    network,
    proof,
    renaming,
    trackers,
)
from floodmark.frontends.programs.isolation.large_files import LargeFiles
from floodmark.frontends.programs.isolation.redirection import Redirection
from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.programs.isolation.shadow import Shadow

_SECONDS_FOR_THE_KEEPER = 300


def enter(scratch: Scratch, keeper: int) -> Scratch:
    """In the worker. It returns once the keeper has seen the proof, and raises where the level cannot be had."""
    if scratch.level == "namespaces":
        from floodmark.frontends.programs.isolation import namespaces

        scratch = namespaces.enter(scratch, socket.socket(fileno=keeper))
    else:
        scratch = replace(scratch, redirects=True)
        if sys.platform == "linux":
            linux.die_with_parent()
        if scratch.level == "landlock":
            denial.enter(scratch)
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), scratch.own("tmp")), PYTHONDONTWRITEBYTECODE="1")
    if scratch.gateway:
        os.environ.update(network.variables(scratch))
    install(scratch)
    if scratch.redirects and "HOME" in os.environ:
        os.environ["HOME"] = as_seen(scratch, os.environ["HOME"])
    proof.tamper(scratch)
    os.mkdir(scratch.own("tampered"))
    deadline = time.monotonic() + _SECONDS_FOR_THE_KEEPER
    while not os.path.exists(scratch.own("proved")):
        if time.monotonic() > deadline:
            raise TimeoutError("the keeper has gone")
        time.sleep(0.005)
    return scratch


def install(scratch: Scratch) -> None:
    """What Python adds to the kernel's means. Each layer calls those before it."""
    if scratch.level == "landlock":
        denial.let_python_change_facts()
    if scratch.redirects:
        Redirection(scratch).install()
    if scratch.level != "namespaces":
        backstop.guard_files(scratch)
    if scratch.level == "python":
        backstop.forbid_programs(scratch)
    renaming.install()
    LargeFiles(scratch).install()
    downloads.install(scratch)
    trackers.install()
    if scratch.gateway:
        network.Network(scratch).install()
    _update_aliases()


def _update_aliases() -> None:
    """Modules that were loaded earlier have their own names for the replaced functions, as bz2 has for `open`."""
    replaced = {id(inspect.unwrap(x)): x for x in (open, *vars(os).values()) if isinstance(x, partial)}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in sys.stdlib_module_names and getattr(module, "__file__", "").endswith(".py"):
            classes = (x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name)
            for owner in (module, *classes):
                for key, value in list(vars(owner).items()):
                    if new := replaced.get(id(value.__func__ if type(value) is staticmethod else value)):
                        setattr(owner, key, new)


def as_seen(scratch: Scratch, path: str) -> str:
    """The name under which native code and imports, too, see the program's writes there."""
    return Shadow(scratch).in_view(path) if scratch.redirects else path
