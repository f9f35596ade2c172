"""Tries the isolation on files of our own before a program starts, so that a means which fails is never trusted."""

import contextlib
import ctypes
import os
import shutil
from pathlib import Path

from floodmark.frontends.programs.isolation.scratch import Scratch

_FILES = "written", "deleted", "emptied", "moded", "cleared/file", "renamed/file"
_CONTENT = b"the user's"
_Facts = dict[Path, tuple[int, int, bytes | bool]]


def lay_out(scratch: Scratch) -> _Facts:
    """In the keeper: makes the files, and returns what must stay true of them."""
    for name in _FILES:
        (path := Path(scratch.probe, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_CONTENT)
    return facts(scratch)


def facts(scratch: Scratch) -> _Facts:
    paths = Path(scratch.probe).rglob("*")
    return {x: (x.stat().st_mode, x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in paths}


def tamper(scratch: Scratch) -> None:
    """In the worker: changes them as a program would, and raises unless it sees its changes."""
    folder = Path(scratch.probe)
    if scratch.level != "python":
        libc = ctypes.CDLL(None)
        libc.truncate(bytes(folder / "emptied"), ctypes.c_long(0))
        libc.chmod(bytes(folder / "moded"), 0o400)
        with contextlib.suppress(OSError):
            os.close(libc.creat(bytes(folder / "made"), 0o600))
    with (folder / "written").open("ab") as file:
        file.write(b" and ours")
    (folder / "deleted").unlink()
    shutil.rmtree(folder / "cleared")
    (folder / "cleared").mkdir()
    (folder / "renamed").rename(folder / "cleared" / "inside")
    seen = (
        (folder / "written").read_bytes(),
        os.listdir(folder / "cleared"),
        (folder / "cleared/inside/file").read_bytes(),
    )
    if seen != (_CONTENT + b" and ours", ["inside"], _CONTENT) or {"deleted", "renamed"} & set(os.listdir(folder)):
        raise OSError("the program would not see its own writes")
