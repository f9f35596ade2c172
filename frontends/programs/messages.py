"""What the caller's process and a program's process tell each other. Each message is one pickle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from floodmark.analyzer.graph.step import BackendName, Framework
from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.source import Stage


class Cell(NamedTuple):
    """A script, or one cell of a notebook, as Python."""

    filename: str
    code: str
    is_history: bool = False  # it ran earlier in a live notebook, and only sets the scene


@dataclass(frozen=True)
class Job:
    """The first message. Each later one is the Settings of a graph that is wanted."""

    path: Path
    cells: tuple[Cell, ...]
    settings: Settings
    name: str | None = None  # of a function or variable
    arguments: tuple[str, ...] = ()
    load_saved: Callable[[dict[str, Any]], Built] | None = None  # a model, given the program's own layers
    builder: Builder | None = None  # of a model that needs no program, only a process with its backend
    backend: BackendName | None = None  # that its code names
    warnings: tuple[str, ...] = ()

    @property
    def names_keras(self) -> bool:
        """A program that does not may still import it, through another module."""
        return bool(self.load_saved or self.builder) or any("keras" in cell.code.lower() for cell in self.cells)


class Outline(NamedTuple):
    """The first answer."""

    stages: list[Stage]  # empty where the program only defines a model
    framework: Framework = "keras"
    has_builder: bool = False  # a function makes the model, and so it takes --dim


class Progress(NamedTuple):
    text: str
