"""The edit that gives one of a library's calls other arguments than the program does."""

from collections.abc import Iterable
from dataclasses import dataclass

from floodmark.analyzer.settings import Edit

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"  # it is set as an argument is


@dataclass(frozen=True)
class SetArguments(Edit):
    values: tuple[tuple[str, object], ...]


def arguments_set_by(edits: Iterable[Edit]) -> dict[str, object]:
    return {name: value for edit in edits if isinstance(edit, SetArguments) for name, value in edit.values}
