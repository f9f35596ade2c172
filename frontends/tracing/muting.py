"""Keeps what a model's code and native libraries print out of the output."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STDOUT, STDERR = 1, 2


@contextlib.contextmanager
def muted(descriptor: int) -> Iterator[io.TextIOWrapper]:
    """Drops what is written to the descriptor, and yields a file that still reaches its real destination."""
    _flush(descriptor)
    with os.fdopen(os.dup(descriptor), "w") as original, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            yield original
        finally:
            _flush(descriptor)
            os.dup2(original.fileno(), descriptor)


@contextlib.contextmanager
def thread_muted() -> Iterator[None]:
    """Drops what this thread prints from Python. Other threads print as before."""
    streams = {name: _OthersOnly(getattr(sys, name)) for name in ("stdout", "stderr")}
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, stream in streams.items():
            stream.thread = None  # someone may have kept it
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.real)


class _OthersOnly:
    def __init__(self, real: object) -> None:
        self.real, self.sink = real, io.TextIOWrapper(io.BytesIO(), encoding="utf-8", errors="replace")
        self.thread: int | None = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sink if threading.get_ident() == self.thread else self.real, name)


def _flush(descriptor: int) -> None:
    """Python's buffer must be empty whenever its descriptor is pointed elsewhere."""
    stream = sys.__stdout__ if descriptor == STDOUT else sys.__stderr__
    if stream and not stream.closed:
        stream.flush()
