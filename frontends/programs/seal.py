"""Keeps what a program computes inside its process, from the moment at which that stops being real."""

import contextlib
import ctypes
import gc
import io
import mmap
import os
import re
import stat
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from floodmark.frontends.patching import skip, wrap
from floodmark.frontends.programs.files import Files
from floodmark.frontends.programs.seccomp import forbid_changes

_REACHES_OUT = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.bind", "socket.getaddrinfo"), "use the network"),
    **dict.fromkeys(("subprocess.Popen", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile"), "start a process"),
    **dict.fromkeys(("os.kill", "os.killpg"), "signal a process"),
}
_MAP_FIXED = 0x10
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE


class Ended(BaseException):
    """The program cannot be followed further. It is no Exception, so that the program's own handlers let it pass."""


class Seal:
    def __init__(self, channel: int) -> None:
        """`channel` is the descriptor that leads to the caller, and stays open."""
        self.is_set = self.by_the_kernel = False
        self.started_python = False  # before the seal: it may have run models that were not seen
        self._channel, self._lock, self._files = channel, threading.RLock(), Files()
        sys.addaudithook(self._audit)

    def set(self) -> None:
        with self._lock:
            if self.is_set:
                return
            _flush_everything()
            self._files.seal()
            if os.name == "posix":
                self._cut_descriptors()
                _unshare_mapped_files()
                _limit_memory()
            self.by_the_kernel = forbid_changes()
            skip((os, "system"), 0)
            wrap((time, "sleep"), lambda sleep, seconds: sleep(min(seconds, 0.001)))
            self.is_set = True

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.is_set and event in _REACHES_OUT:
            raise PermissionError(f"floodmark lets no program {_REACHES_OUT[event]} once its results are stand-ins")
        if event in ("subprocess.Popen", "os.system") and re.search(r"python.*\.py\b", str(arguments[:2])):
            self.started_python = True

    def _cut_descriptors(self) -> None:
        """A log goes on into nothing. A write to a database, a pipe or a socket fails."""
        import fcntl

        for descriptor in (int(entry.name) for entry in list(Path("/dev/fd").iterdir())):
            with contextlib.suppress(OSError):  # that of the listing is closed by now
                kind, access = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                if descriptor == self._channel or access == os.O_RDONLY or not stat.S_IFMT(kind):
                    continue
                if stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind):
                    harmless = self._files.really_open(os.devnull, os.O_RDONLY)
                elif access == os.O_RDWR and stat.S_ISREG(kind) and sys.platform == "linux":
                    harmless = self._files.really_open(f"/dev/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(harmless, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                else:
                    harmless = self._files.really_open(os.devnull, os.O_RDWR)
                os.dup2(harmless, descriptor)
                os.close(harmless)


def _flush_everything() -> None:
    """What was written so far is real."""
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                item.flush()


def _unshare_mapped_files() -> None:
    """A write to a np.memmap needs no system call. Each such mapping becomes a private one, in the same place."""
    maps, remap = Path("/proc/self/maps"), ctypes.CDLL(None).mmap
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        span, access, offset, _, _, *name = line.split(maxsplit=5)
        if (
            access.startswith(b"rw")
            and access.endswith(b"s")
            and name
            and (path := Path(os.fsdecode(name[0]))).is_file()
        ):
            start, end = (int(address, 16) for address in span.split(b"-"))
            with path.open("rb") as file:
                how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | NO_RESERVE, file.fileno()
                remap(ctypes.c_void_p(start), ctypes.c_size_t(end - start), *how, ctypes.c_long(int(offset, 16)))


def _limit_memory() -> None:
    """Working on stand-ins must not exhaust the machine: the program may take half of what is free."""
    import resource

    limit = getattr(psutil.Process().memory_info(), "data", 0) + psutil.virtual_memory().available // 2
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
