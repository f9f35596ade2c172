"""Text as people save and paste it: summaries, logs and configs, decoded and rid of what terminals add."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB, format_bytes

MAX_TEXT_BYTES = 16 * MIB
MAX_LINES = 200_000

# What editors and shells save. A wider choice would make a guess of each short text with one accent in it.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BINARY = re.compile("[\x00-\x06\x0e-\x19]")
# Colour codes, also where a browser or a JSON writer has replaced the escape character, or a paste has dropped it.
_ESCAPES = re.compile(
    r"(?:\x1b|\u241b|\ufffd|\u2190|\^\[|\\x1b|\\u001b|\\033)\[[0-9;?]{0,40}[A-Za-z]"
    r"|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
    r"|\[[0-9][0-9;]{0,20}m"
)
_PLAIN = str.maketrans(
    dict.fromkeys("\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000", " ")
    | dict.fromkeys("\r\x0b\x0c\x85\u2028\u2029", "\n")
    | dict.fromkeys("\x00\x07\x08\x1a\x1b\xad\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u2060\ufeff", "")
)


def read_bytes(path: str | Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """All of a text file, or of standard input for "-"."""
    try:
        if path != "-":
            with Path(path).open("rb") as file:
                return read_limited(file, str(path), limit)
        if sys.stdin is None:
            raise FloodmarkError("Standard input is closed. Give a file instead.")
        if not hasattr(sys.stdin, "buffer"):  # a notebook's, or a test's
            return sys.stdin.read(limit + 1).encode()
        return read_limited(sys.stdin.buffer, "Standard input", limit)
    except (OSError, ValueError) as error:
        raise FloodmarkError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def read_limited(file: IO[bytes], label: str, limit: int) -> bytes:
    data = file.read(limit + 1)
    check_length(data, label, limit)
    return data


def check_length(content: str | bytes, label: str, limit: int) -> None:
    if len(content) > limit:
        raise FloodmarkError(f"{label} is longer than {format_bytes(limit)}, the limit. Keep the part that matters.")


def is_text(head: bytes) -> bool:
    """Judged by the start of a file. A stray control character does not make it binary."""
    text = decode(head)
    return len(_BINARY.findall(text)) * 100 <= len(text)


def decode(data: bytes) -> str:
    import chardet  # slow to import, and an ONNX file needs none of it

    found = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return data.decode(found["encoding"] or "utf-8", errors="replace")


def normalise(text: str) -> str:
    """Plain spaces and newlines, and no colour. Columns stay where they were."""
    check_length(text, "The text", MAX_TEXT_BYTES)
    return _ESCAPES.sub("", text).replace("\r\r\n", "\n").replace("\r\n", "\n").translate(_PLAIN)


def lines(text: str) -> Iterator[str]:
    """The text's lines, without the empty ones."""
    for number, line in enumerate(re.finditer(".+", text)):
        if number == MAX_LINES:
            raise FloodmarkError(
                f"The text has over {MAX_LINES:,} lines, which is the limit. Keep the part that matters."
            )
        yield line[0]
