"""Keeps what native code and child processes print out of the output."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path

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


def _flush(descriptor: int) -> None:
    """Python's buffer must be empty whenever its descriptor is pointed elsewhere."""
    stream = sys.__stdout__ if descriptor == STDOUT else sys.__stderr__
    if stream and not stream.closed:
        stream.flush()
