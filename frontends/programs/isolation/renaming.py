"""Renames what the kernel will not: a folder of an overlay's lower layer, or a file between two overlays."""

import contextlib
import errno
import os
import shutil
from typing import Any

from floodmark.frontends.tracing.patching import Original, wrap


def install() -> None:
    for name in ("rename", "replace"):
        wrap((os, name), _rename)


def _rename(original: Original, src: Any, dst: Any, **folders: int | None) -> None:
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()):
            raise
        _move(os.fsdecode(src), os.fsdecode(dst))


def _move(source: str, target: str) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(target)  # which fails as the rename would, unless it is an empty folder
        os.mkdir(target)
        for name in os.listdir(source):
            os.rename(os.path.join(source, name), os.path.join(target, name))
        shutil.copystat(source, target)
        os.rmdir(source)
    else:
        os.lstat(source)  # the target stays if there is no source
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        shutil.copy2(source, target, follow_symlinks=False)
        os.unlink(source)
