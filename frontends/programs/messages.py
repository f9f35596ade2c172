"""What the caller's process and a program's process tell each other. Each message is one pickle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.step import BackendName, Framework
from floodmark.analyzer.settings import Host, Settings
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.source import Stage
from floodmark.frontends.syntax.branches import BranchId


class Cell(NamedTuple):
    """A script, or one cell of a notebook, as Python."""

    filename: str
    code: str
    is_history: bool = False  # it ran earlier in a live notebook, and only sets the scene


class Turn(NamedTuple):
    """The side that a test of an unknown value is to take."""

    side: bool
    after: int  # this many visits
    is_costly: bool  # or else it only leaves out what the other side does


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
    gaps: tuple[Gap, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # for its constants, options and literals
    batch: int | None = None  # that some of those are meant to give its steps
    turns: Mapping[BranchId, Turn] = field(default_factory=dict)
    shows_card: bool = False  # to a program that insists on one, though it is sized for the CPU
    for_children: Settings = field(default_factory=Settings)  # a child process traces its steps before it ends

    @property
    def names_keras(self) -> bool:
        """A program that does not may still import it, through another module."""
        return bool(self.load_saved or self.builder) or any("keras" in cell.code.lower() for cell in self.cells)


class Seen(NamedTuple):
    stage: Stage
    identity: str
    sizes: tuple[int, ...]
    is_in_child: bool = False


@dataclass
class Outline:
    """The first answer."""

    seen: list[Seen] = field(default_factory=list)  # empty where the program only defines a model
    framework: Framework = "keras"
    has_builder: bool = False  # a function makes the model, and so it takes --dim
    gaps: list[Gap] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)  # the calls of steps that the run never came to
    has_failed: bool = False
    has_absences: bool = False
    turns: dict[BranchId, Turn] = field(default_factory=dict)  # that other runs must take
    constants: dict[str, int] = field(default_factory=dict)
    knobs: dict[int, list[tuple[str, ...]]] = field(default_factory=dict)  # that may set each batch of a step by hand
    card_facts: frozenset[str] = frozenset()  # the fields of the card that the run has read
    options_read: frozenset[str] = frozenset()  # and those of its settings


class Progress(NamedTuple):
    text: str


def for_any_stage(settings: Settings) -> Settings:
    """Without what does not decide a stage's graph, or does so by the run itself."""
    return settings.having(stage=None, is_guess=False, order="runtime", host=Host(), dims={})
