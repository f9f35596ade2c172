"""What the results of all calls have in common."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from floodmark.analyzer.collector import collector_paused

if TYPE_CHECKING:
    from rich.console import RenderableType


class Result(ABC):
    """`to_dict()` is what the command prints with --json, and `str()` what it prints without."""

    _verbose = False

    def to_dict(self) -> dict[str, Any]:
        return copied(self._document())

    @abstractmethod
    def _document(self) -> dict[str, Any]:
        """What the JSON is written from. It shares its parts with the result, so it must not be changed."""

    @abstractmethod
    def _view(self) -> RenderableType:
        """Imports the terminal code itself: most library calls never need it."""

    def __str__(self) -> str:
        from floodmark.report.terminal import as_text

        return as_text(self._view())


@collector_paused()
def copied(data: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dict(data))))
