"""The process that stays outside the isolation, between the caller and the worker.

It finds the strongest level that proves itself, serves downloads, and bounds the scratch space. However the caller
ends, it ends every process of the program and deletes the scratch.
"""

import contextlib
import glob
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

import psutil

from floodmark.analyzer.units import GIB, format_bytes
from floodmark.frontends.programs.isolation import downloads, linux, proof
from floodmark.frontends.programs.isolation.gateway import Gateway
from floodmark.frontends.programs.isolation.processes import end_descendants, of_descendants
from floodmark.frontends.programs.isolation.scratch import Level, Scratch

_PREFIX = "floodmark-scratch-"
_MOST_BY_DEFAULT = 16 * GIB
_TICK, _SECONDS_TO_END = 0.05, 1
_REST_AFTER_COUNTING = 20  # times as long as counting the scratch's files took


class Keeper:
    def __init__(self, command: list[str], limit: int, is_network_open: bool) -> None:
        """The worker's `command` is given its scratch, and the descriptor on which it sends the gateway's socket."""
        self._command, self._is_network_open = command, is_network_open
        self._caller, self._temporary = os.getppid(), os.path.realpath(tempfile.gettempdir())
        self._limit = limit or min(_MOST_BY_DEFAULT, shutil.disk_usage(self._temporary).free // 2)
        self._stop = threading.Event()

    def run(self, levels: list[Level]) -> int | str:
        """The worker's exit status, or a sentence for the user."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop.set())
        if sys.platform == "linux":
            linux.adopt_orphans()
        _delete_abandoned(self._temporary)
        for level in levels:
            with self._scratch(level) as (scratch, listener):
                try:
                    if worker := self._start(scratch, listener):
                        return self._watch(worker, scratch)
                finally:
                    end_descendants()
                    downloads.keep(scratch)
            if self._is_dismissed(0):
                return 0
        return (
            "floodmark cannot keep a program from your files on this system, so it runs none. It needs to make "
            f"symbolic links in {self._temporary}: set TMPDIR to another folder, or on Windows turn on Developer Mode."
        )

    @contextlib.contextmanager
    def _scratch(self, level: Level) -> Iterator[tuple[Scratch, socket.socket]]:
        tempfile.tempdir = root = tempfile.mkdtemp(prefix=_PREFIX, dir=self._temporary)
        try:
            with socket.create_server(("127.0.0.1", 0)) as listener, open(f"{root}/lock", "w") as lock:
                if os.name == "posix":
                    _lock(lock.fileno())
                    os.rename(lock.name, f"{root}/locked")
                scratch = Scratch(
                    root, self._limit, level, None if self._is_network_open else listener.getsockname()[1]
                )
                for name in ("tmp", "downloads", "started"):
                    os.makedirs(scratch.own(name))
                yield scratch, listener
        finally:
            _delete(root)

    def _start(self, scratch: Scratch, listener: socket.socket) -> "subprocess.Popen[bytes] | None":
        """None if the level does not prove itself."""
        before, (ours, theirs) = proof.lay_out(scratch), socket.socketpair()
        passed = [theirs.fileno()] if scratch.level == "namespaces" else []
        with ours, theirs:
            command = [*self._command, scratch.to_json(), str(theirs.fileno())]
            worker = subprocess.Popen(command, stderr=subprocess.DEVNULL, pass_fds=passed, start_new_session=True)
            theirs.close()
            if scratch.gateway and passed:  # the program has a network of its own, and the gateway listens in there
                if not (received := socket.recv_fds(ours, 16, 1)[1]):
                    return None
                listener = socket.socket(fileno=received[0])
        if scratch.gateway:
            Gateway(scratch).serve(listener)
        while not os.path.exists(scratch.own("tampered")):
            if worker.poll() is not None or self._is_dismissed(_TICK / 10):
                return None
        if proof.facts(scratch) != before:
            return None
        os.mkdir(scratch.own("proved"))
        return worker

    def _watch(self, worker: "subprocess.Popen[bytes]", scratch: Scratch) -> int | str:
        free, due = shutil.disk_usage(scratch.root).free, 0.0
        while worker.poll() is None and not self._is_dismissed(_TICK):
            downloads.keep(scratch)
            # The disk's own count is quick, and has what is being copied, but others write there too.
            has_grown = free - shutil.disk_usage(scratch.root).free > scratch.limit
            is_full = os.path.exists(scratch.own("full")) or (has_grown and _written() > scratch.limit)
            if not is_full and (start := time.monotonic()) > due:
                is_full = scratch.used() > scratch.limit
                due = start + (time.monotonic() - start) * _REST_AFTER_COUNTING + 4 * _TICK
            if is_full:
                return (
                    f"The program wrote more than the {format_bytes(scratch.limit)} of scratch space that takes its "
                    "changes; your files are as they were. Let it write less, or allow more, as in "
                    f"FLOODMARK_SCRATCH=100GiB. The space is in {self._temporary}, and TMPDIR moves it."
                )
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(_SECONDS_TO_END)  # it does so by itself once the caller has gone, and its cost is then counted
        status = worker.returncode or 0
        return status if status >= 0 else 128 - status

    def _is_dismissed(self, seconds: float) -> bool:
        return self._stop.wait(seconds) or os.getppid() != self._caller


def _written() -> int:
    """The bytes that the program's processes have written to disks, where the system tells."""
    return 0 if psutil.MACOS else sum(of_descendants(lambda process: process.io_counters().write_bytes))


def _lock(descriptor: int) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _delete_abandoned(folder: str) -> None:
    """The scratch of a keeper that was killed itself."""
    for lock in glob.glob(os.path.join(glob.escape(folder), f"{_PREFIX}*", "locked")):
        with contextlib.suppress(OSError), open(lock) as file:
            if os.fstat(file.fileno()).st_uid == os.getuid() and not os.path.islink(os.path.dirname(lock)):
                _lock(file.fileno())
                _delete(os.path.dirname(lock))


def _delete(root: str) -> None:
    """An overlay, or the program, may have closed folders to their owner."""
    for folder, inner, _ in os.walk(root):
        for path in (os.path.join(folder, name) for name in inner):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)
