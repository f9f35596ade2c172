"""Writes a file whole or not at all."""

import os
import re
import tempfile
from pathlib import Path

from floodmark.analyzer.errors import FloodmarkError

# How the files of every release begin or end.
_OURS = {
    "--html": re.compile(rb"<!doctype html>.*default-src 'none'.*<title>[^<]* - floodmark</title>", re.DOTALL),
    "--trace": re.compile(rb'\{"traceEvents".*"axis":"One microsecond is one op', re.DOTALL),
}
_END_BYTES = 2048


def check_destination(path: Path | None, *inputs: str | None, flag: str = "--html") -> None:
    """Refuse to replace anything but an earlier file of that option's."""
    if path is None:
        return
    given = (Path(name) for text in inputs if text for name in (text, text.rpartition(":")[0]) if name)
    try:
        if path.exists():
            if any(other.exists() and path.samefile(other) for other in given):
                raise FloodmarkError(f"{path} is an input of this command. Give {flag} another name.")
            if path.is_dir() or (path.stat().st_size and not _is_ours(path, flag)):
                kind = "page" if flag == "--html" else "trace"
                raise FloodmarkError(f"{path} exists and is not a {kind} of floodmark's. Give {flag} another name.")
        elif not path.parent.is_dir():
            raise FloodmarkError(f"The folder {path.parent} does not exist. Make it, or give {flag} another place.")
    except OSError as error:
        raise _unwritable(path, error, flag) from None


def _is_ours(path: Path, flag: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        file.seek(max(path.stat().st_size - _END_BYTES, len(head)))
        return bool(_OURS[flag].match(head + file.read()))


def write_whole(path: Path, text: str, flag: str = "--html") -> None:
    data = text.encode("utf-8", "backslashreplace")
    try:
        if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            path.write_bytes(data)
            return
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".floodmark-") as folder:
            draft = Path(folder, "page")
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path.resolve())
    except OSError as error:
        raise _unwritable(path, error, flag) from None


def _unwritable(path: Path, error: OSError, flag: str) -> FloodmarkError:
    return FloodmarkError(f"Cannot write {path}: {error.strerror}. Give {flag} another place.")
