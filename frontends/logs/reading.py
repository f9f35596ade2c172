"""Reads an out-of-memory log as pasted: what was asked for, by whom, and of which memory."""

import os
import re
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.files import text
from floodmark.frontends.logs.circumstances import with_circumstances
from floodmark.frontends.logs.failure import Failure
from floodmark.frontends.logs.lines import flattenings
from floodmark.frontends.logs.wordings import cards, onnxruntime, system, tensorflow, torch, xla

# The most telling first: errors with figures, then those without, then what is no error of memory for certain.
_FINDERS: tuple[Callable[[str], Failure | None], ...] = (
    *(tensorflow.tensor, system.array, torch.allocator, cards.request, xla.on_tpu, xla.request, onnxruntime.request),
    *(torch.vllm, tensorflow.copy, tensorflow.allocator),
    *(torch.without_figures, tensorflow.without_shape, cards.refusal, system.setting, system.process),
    *(cards.driver, cards.start, cards.algorithm, cards.any_error, xla.warning, tensorflow.warning),
)


def text_of_log(log: object) -> str:
    """`log` is a path, "-" for standard input, the log's text, or the exception itself."""
    if isinstance(log, BaseException):
        return f"{type(log).__name__}: {log}"
    if not isinstance(log, str | os.PathLike):
        raise FloodmarkError("The log must be a file, the error's text, or the exception.")
    given = os.fsdecode(log)
    if isinstance(log, str) and ("\n" in log or (" " in log and not os.path.exists(log))):  # noqa: PTH110 (never raises)
        is_like_a_path = "\n" not in log and re.search(r"\.\w{1,4}$", log)
        if not is_like_a_path or any(map(_read, flattenings(log))):
            return log
    return text.decode(text.read_bytes(given if log == "-" else Path(given)))


def parse_log(log: str) -> Failure:
    """The most telling error counts; of several alike, the first, since the rest follow from it."""
    if not (found := [reading for flat in flattenings(log) if (reading := _read(flat))]):
        raise FloodmarkError(
            "The log shows no failed allocation. Paste the lines with 'out of memory', OOM, ResourceExhausted, "
            "MemoryError, Killed or 'Failed to allocate'."
        )
    return min(found, key=lambda reading: (reading[0], -_facts(reading[1])))[1]


def _facts(failure: Failure) -> int:
    request, buffers = failure.request, failure.program.buffers if failure.program else ()
    exact = request.size is not None and not request.slack
    told = request.size, exact, request.dtype, failure.device, failure.compiled, failure.platform, failure.vendor
    return sum(map(bool, told)) + sum(size is not None for size in astuple(failure.usage)) + len(buffers)


def _read(flat: str) -> tuple[int, Failure] | None:
    """With the rank of the wording that was found."""
    for rank, finder in enumerate(_FINDERS):
        if failure := finder(flat):
            return rank, with_circumstances(failure, flat)
    return None
