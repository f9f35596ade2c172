"""Python's file functions, as a program gets them.

Nothing that was there before the program is deleted. Once sealed, what it writes goes to files in memory, which it can
read back, and every other change is skipped.
"""

import builtins
import io
import os
import stat
import tempfile
import time
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from floodmark.analyzer.units import MIB
from floodmark.frontends.patching import skip, wrap

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LARGEST_KEPT = 256 * MIB
_OTHER_CHANGES = "chmod chown link symlink truncate utime mkfifo setxattr".split()


class Files:
    def __init__(self) -> None:
        self.really_open, self._open = os.open, io.open
        self._is_sealed, self._start = False, time.time()
        self._in_memory: dict[str, int] = {}  # a path -> a descriptor
        self._emptied: dict[str, tuple[bytes, Any]] = {}  # a path -> what it held, and the file that was opened on it
        self._spared = False
        wrap((io, "open"), self._open_file)
        builtins.open = io.open
        for name in ("remove", "unlink", "rmdir"):
            wrap((os, name), self._delete)
        wrap((os, "mkdir"), self._make_folder)

    def seal(self) -> None:
        for path, (content, file) in self._emptied.items():
            if _is_open(file()):  # it was to take the results, which will never come
                with self._open(path, "wb") as restored:
                    restored.write(content)
        self._emptied.clear()
        wrap((os, "open"), self._open_descriptor)
        # This has kept the real unlink.
        vars(tempfile)["NamedTemporaryFile"] = partial(tempfile.NamedTemporaryFile, delete=False)
        for name in ("rename", "replace"):
            wrap((os, name), self._move)
        for name in filter(vars(os).__contains__, _OTHER_CHANGES):
            skip((os, name))
        self._is_sealed = True

    def _open_file(self, original: Any, file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        if isinstance(file, int):
            return original(file, mode, *more, **options)
        if self._is_sealed:
            return original(file, mode, *more[:5], **{"opener": os.open, **options})
        path = _key(file)
        if "w" not in mode or not Path(path).is_file() or Path(path).stat().st_size > _LARGEST_KEPT:
            return original(file, mode, *more, **options)
        self._emptied = {name: entry for name, entry in self._emptied.items() if _is_open(entry[1]())}
        with original(path, "rb") as before:
            content = before.read()
        opened = original(file, mode, *more, **options)
        self._emptied.setdefault(path, (content, weakref.ref(opened)))
        return opened

    def _open_descriptor(self, original: Any, file: Any, flags: int, *more: Any, **options: Any) -> int:
        path = _key(file)
        if flags & _WRITES and (path not in self._in_memory or flags & os.O_TRUNC):
            if not hasattr(os, "memfd_create"):
                return int(original(os.devnull, os.O_RDWR))
            self._in_memory[path] = os.memfd_create("floodmark")
        if path not in self._in_memory:
            return int(original(file, flags, *more, **options))
        if flags & _WRITES:
            return os.dup(self._in_memory[path])
        return int(original(f"/proc/self/fd/{self._in_memory[path]}", flags))

    def _move(self, original: Any, source: Any, target: Any, **options: Any) -> None:
        if _key(source) in self._in_memory:
            self._in_memory[_key(target)] = self._in_memory.pop(_key(source))

    def _delete(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if self._is_sealed:
            return
        facts = os.lstat(path, dir_fd=dir_fd)
        is_new = facts.st_ctime >= self._start and not (stat.S_ISDIR(facts.st_mode) and self._spared)
        if is_new:
            original(path, dir_fd=dir_fd)
        self._spared |= not is_new

    def _make_folder(self, original: Any, path: Any, *more: Any, **options: Any) -> None:
        if not (self._is_sealed or (self._spared and Path(_key(path)).is_dir())):
            original(path, *more, **options)


def _is_open(file: Any) -> bool:
    return file is not None and not file.closed


def _key(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (resolve would follow /dev/stdout and its kind)
