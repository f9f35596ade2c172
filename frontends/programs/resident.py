"""Measures the RAM that a program's own code takes: its imports and its data, apart from its models and from us."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from floodmark.analyzer.units import KIB, MIB

GRAIN = 32 * MIB  # less than this is noise, and a report should not change with it


class Resident:
    def __init__(self, process_bytes: int) -> None:
        """`process_bytes` is what the framework takes by itself."""
        self._process, self._depth = psutil.Process(), 0
        self._mark = self._now()
        self._own = max(self._mark - process_bytes, 0)  # where Keras imports more, as it does JAX or pandas
        self.loading: int | None = None  # the most that it held before its first step

    @property
    def own(self) -> int:
        return _rounded(self._own + (0 if self._depth else self._now() - self._mark))

    def begin_step(self) -> None:
        if self.loading is None:
            self.loading = self.own + _rounded(_high_water_mark() - self._now())

    def pause(self) -> None:
        self._own += 0 if self._depth else self._now() - self._mark
        self._depth += 1

    def resume(self) -> None:
        self._depth -= 1
        self._mark = self._mark if self._depth else self._now()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def _now(self) -> int:
        return int(self._process.memory_info().rss)


def _high_water_mark() -> int:
    """Of this process alone: getrusage would start from its parent's. 0 where the system does not tell."""
    if sys.platform != "linux":
        return 0
    return KIB * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])


def _rounded(size: int) -> int:
    return max(round(size / GRAIN), 0) * GRAIN
