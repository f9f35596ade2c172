"""Finds and ends the processes that descend from this one."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import psutil

T = TypeVar("T")
_SECONDS_FOR_THE_TRACKER = 2


def of_descendants(read: Callable[[psutil.Process], T]) -> Iterator[T]:
    """What `read` gives for each. One that has just ended is left out."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            yield read(process)


def kill_descendants(spare_tracker: bool = True) -> list[psutil.Process]:
    """They get no chance to clean up, for that is where programs save. Returns those that there were.

    Python's resource tracker ends by itself after the others, once it has deleted their semaphores.
    """

    def kill(process: psutil.Process) -> psutil.Process:
        with contextlib.suppress(psutil.ZombieProcess):  # it must still be returned, to be waited for
            if spare_tracker and "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                return process
        process.kill()
        return process

    return list(of_descendants(kill))


def end_descendants() -> None:
    """Returns when none is left."""
    deadline = time.monotonic() + _SECONDS_FOR_THE_TRACKER
    while processes := kill_descendants(spare_tracker=time.monotonic() < deadline):
        psutil.wait_procs(processes, timeout=0.05)
