"""Opens a large file for writing without copying it, as an overlay or the shadow tree would."""

import builtins
import contextlib
import io
import mmap
import os
import stat
import threading
from functools import partial
from typing import Any
from urllib.parse import quote

import psutil

from floodmark.analyzer.units import MIB
from floodmark.frontends.programs.isolation.patches import Patch, PatchedFile
from floodmark.frontends.programs.isolation.redirection import database_file, thread
from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.tracing.patching import Original, when_imported, wrap

LARGEST_COPIED = 256 * MIB
_ACCESS = os.O_WRONLY | os.O_RDWR
_SHARE_FOR_A_DATABASE = 4  # one is copied up to this part of the scratch space: SQLite cannot work on a patch


class LargeFiles:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._patches = scratch, dict[str, Patch]()
        self._smallest = min(LARGEST_COPIED, scratch.limit // _SHARE_FOR_A_DATABASE)
        self._stat, self._fstat, self._os_open = os.stat, os.fstat, os.open
        self._start = scratch.started()

    def install(self) -> None:
        wrap((io, "open"), self._open_file)
        builtins.open = io.open
        wrap((os, "open"), self._open)
        when_imported("h5py", "File.__init__", self._open_hdf5)
        for name in ("connect", "dbapi2.connect"):
            when_imported("sqlite3", name, self._open_database)

    def _install_for_patches(self) -> None:
        """These would slow every program, so they wait for the first patch."""
        for name in ("read", "write", "pread", "pwrite", "ftruncate"):
            when_imported("os", name, partial(self._on_descriptor, name))
        for name in ("stat", "fstat"):
            wrap((os, name), self._with_size)
        when_imported("numpy", "fromfile", self._read_array)
        patch_of, real = self._patch_of, mmap.mmap

        class Mmap(real):  # type: ignore[valid-type,misc]
            def __new__(cls, fileno: int, length: int, *arguments: Any, **options: Any) -> Any:
                if fileno < 0 or options.get("access") == mmap.ACCESS_COPY or not (patch := patch_of(fileno)):
                    return super().__new__(cls, fileno, length, *arguments, **options)
                return patch.map(options.get("offset", 0), length)

        vars(mmap)["mmap"] = Mmap
        threading.Thread(target=self._count_mapped_changes, daemon=True).start()

    def _folder_for(self, facts: os.stat_result) -> str | None:
        """None for a file that is small, or that the program has written itself, and so is in scratch already."""
        if not stat.S_ISREG(facts.st_mode) or facts.st_size <= self._smallest or facts.st_mtime_ns > self._start:
            return None
        return self._scratch.own("patches", f"{facts.st_ino}-{facts.st_size}-{facts.st_mtime_ns}")

    def _needs_patch(self, path: Any, writes: bool) -> bool:
        try:
            folder = None if thread.is_raw else self._folder_for(self._stat(path))
        except (OSError, ValueError, TypeError):  # opening it will tell
            return False
        return bool(folder and (os.path.isdir(folder) or (writes and _may_write(path))))

    def _patch_of(self, descriptor: int, makes: bool = False) -> Patch | None:
        if not (folder := self._folder_for(facts := self._fstat(descriptor))):
            return None
        if folder not in self._patches and (makes or os.path.isdir(folder)):
            os.makedirs(folder, exist_ok=True)
            self._patches[folder] = Patch(folder, descriptor, facts.st_size)
            if len(self._patches) == 1:
                self._install_for_patches()
        return self._patches.get(folder)

    def _open(self, original: Original, path: object, flags: int, *arguments: object, **options: object) -> object:
        keeps_content = not flags & (os.O_TRUNC | os.O_EXCL) and options.get("dir_fd") is None
        if not (keeps_content and self._needs_patch(path, bool(flags & _ACCESS))):
            return original(path, flags, *arguments, **options)
        descriptor = original(path, flags & ~(_ACCESS | os.O_CREAT))
        patch = self._patch_of(descriptor, makes=True)
        if patch and flags & os.O_APPEND:
            os.lseek(descriptor, patch.sizes()[0], os.SEEK_SET)
        return descriptor

    def _open_file(
        self, original: Original, file: Any, mode: str = "r", buffering: int = -1, *more: Any, **options: Any
    ) -> Any:
        if (
            "w" in mode
            or "x" in mode
            or options.get("opener")
            or not self._needs_patch(file, "+" in mode or "a" in mode)
        ):
            return original(file, mode, buffering, *more, **options)
        closes = options.pop("closefd", True)
        descriptor = os.dup(file) if not closes else file if isinstance(file, int) else self._os_open(file, _READ)
        patch = self._patch_of(descriptor, makes=True)
        assert patch
        raw = PatchedFile(patch, descriptor, file if isinstance(file, int) else os.fspath(file), mode)
        if buffering == 0:
            return raw
        kind = io.BufferedRandom if "+" in mode else io.BufferedWriter if "a" in mode else io.BufferedReader
        buffered: Any = kind(raw)
        options["line_buffering"] = buffering == 1
        return buffered if "b" in mode else io.TextIOWrapper(buffered, *more, **options)

    def _open_hdf5(
        self, original: Original, file: object, name: object, mode: str = "r", *more: object, **options: object
    ) -> None:
        if mode in ("r", "r+", "a") and isinstance(name, str | os.PathLike) and self._needs_patch(name, mode != "r"):
            name, mode = open(name, "rb" if mode == "r" else "r+b"), "r" if mode == "r" else "r+"  # noqa: SIM115
            options = {key: value for key, value in options.items() if key not in ("driver", "swmr", "locking")}
        original(file, name, mode, *more, **options)

    def _open_database(self, original: Original, database: object, *arguments: object, **options: object) -> object:
        path, _ = database_file(database, options)
        if os.path.isfile(path) and os.path.getsize(path) > self._scratch.limit // _SHARE_FOR_A_DATABASE:
            self._scratch.note("held back", f"The database {path} is too large to copy, and was opened only to read.")
            database, options = f"file:{quote(path)}?mode=ro&immutable=1", options | {"uri": True}
        return original(database, *arguments, **options)

    def _on_descriptor(self, name: str, original: Original, descriptor: int, *arguments: object) -> object:
        if not (patch := self._patch_of(descriptor)):
            return original(descriptor, *arguments)
        if name in ("pread", "pwrite"):
            return getattr(patch, name[1:])(*reversed(arguments))
        with PatchedFile(patch, os.dup(descriptor), descriptor, "r+") as file:
            return getattr(file, name.removeprefix("f"))(*arguments)

    def _with_size(self, original: Original, /, *arguments: object, **options: object) -> object:
        facts = original(*arguments, **options)
        if not (patch := self._patches.get(self._folder_for(facts) or "")):
            return facts
        fields, named = facts.__reduce__()[1]
        return os.stat_result((*fields[: stat.ST_SIZE], patch.sizes()[0], *fields[stat.ST_SIZE + 1 :]), named)

    def _read_array(
        self, original: Original, file: Any, dtype: Any = float, count: int = -1, sep: str = "", offset: int = 0
    ) -> object:
        """NumPy's own reads through the C library, and would miss the patch."""
        import numpy as np

        is_path = isinstance(file, str | bytes | os.PathLike)
        if sep or not self._needs_patch(file if is_path else file.fileno(), writes=False):
            return original(file, dtype, count, sep, offset)
        with open(file, "rb") if is_path else contextlib.nullcontext(file) as opened:
            opened.seek(offset, os.SEEK_CUR)
            return np.frombuffer(bytearray(opened.read(max(count * np.dtype(dtype).itemsize, -1))), dtype)

    def _count_mapped_changes(self) -> None:
        """What is written to a mapping stays in RAM, where the keeper does not see it."""
        wait = threading.Event().wait  # time.sleep is cut short
        while not wait(0.5):
            if any(patch.mapping for patch in list(self._patches.values())) and psutil.LINUX:
                files = (each for each in psutil.Process().memory_maps() if each.path.startswith("/"))
                if sum(each.anonymous for each in files) > min(self._scratch.limit, psutil.virtual_memory().available):
                    io.FileIO(self._scratch.own("full"), "w").close()


_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def _may_write(path: Any) -> bool:
    return isinstance(path, int) or bool(os.stat(path).st_mode & 0o222)
