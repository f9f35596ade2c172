"""Runs a script under the keeper and the isolation alone, with no framework, so that it starts at once."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

_WORKER = """
import os, runpy, sys
from floodmark.frontends.programs.isolation import entry, scratch
own = entry.enter(scratch.Scratch.from_json(sys.argv[2]), int(sys.argv[3]))
from floodmark.analyzer.settings import Settings
from floodmark.frontends.programs import children, messages
children.prepare(own, messages.Job(None, (), Settings()))
os.dup2(1, 2)
print(own.level, flush=True)
runpy.run_path(sys.argv[1], {"scratch": own}, "__main__")
"""
_KEEPER = """
import sys
from floodmark.frontends.programs.isolation.keeper import Keeper
script, worker, limit, network, *levels = sys.argv[1:]
sys.exit(Keeper([sys.executable, "-B", "-P", "-c", worker, script], int(limit), network == "open").run(levels))
"""
# As a user with no rights: the kernel then allows an overlay less than it allows root.
_AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def _works(*command):
    return sys.platform == "linux" and subprocess.run(command, capture_output=True).returncode == 0


_HAS_NAMESPACES = _works("unshare", "-Urmpf", "--mount-proc", "true")
_HAS_LANDLOCK = _works(sys.executable, "-c", "import py_landlock, pyseccomp; assert py_landlock.get_abi_version() >= 4")
NAMESPACES = [
    pytest.param(level, marks=pytest.mark.skipif(not _HAS_NAMESPACES, reason="this system refuses namespaces"))
    for level in ("namespaces", "namespaces as a user")
]
LANDLOCK = pytest.param("landlock", marks=pytest.mark.skipif(not _HAS_LANDLOCK, reason="this system has no Landlock"))
KERNELS = [*NAMESPACES, LANDLOCK]
LEVELS = [*KERNELS, "python"]


def command(folder, code, level, limit=0, network="downloads", before="", others=()):
    """`before` runs in the worker ahead of the isolation, and `others` are the levels to fall back on."""
    script = folder.parent / "script.py"
    script.write_text(dedent(code))
    keeper = [sys.executable, "-B", "-P", "-c", _KEEPER, script, before + _WORKER, str(limit), network]
    return [*_AS_A_USER * level.endswith("user"), *keeper, level.split()[0], *others]


def run(folder, code, level, **options):
    """The lines that it prints. It must end well, at that level, and leave the folder as it was."""
    before = snapshot(folder)
    done = subprocess.run(command(folder, code, level, **options), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert snapshot(folder) == before
    assert not scratches()
    first, *lines = done.stdout.splitlines()
    assert first == level.split()[0]
    return lines


def scratches():
    return list(Path(os.environ["TMPDIR"]).iterdir())


def snapshot(folder):
    def facts(path):
        status = path.lstat()
        is_small = path.is_file() and not path.is_symlink() and status.st_size < 2**26
        content = path.read_bytes() if is_small else status.st_blocks
        return status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns, content

    return {path: facts(path) for path in (folder, *folder.rglob("*"))}
