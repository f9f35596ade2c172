"""The session options that change how much memory ONNX Runtime takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import get_args

from floodmark.analyzer.settings import Edit, Level, Settings

VERSION = "1.32"

LEVELS: tuple[Level, ...] = get_args(Level)


@dataclass(frozen=True)
class Session:
    level: Level
    on_gpu: bool
    arena: bool = True  # enable_cpu_mem_arena
    pattern: bool = True  # enable_mem_pattern
    reuse: bool = True  # enable_mem_reuse
    concurrency: int = 1  # requests at once, in one session
    workers: int = 1  # such processes
    file_order: bool = False  # ExecutionOrder.PRIORITY_BASED
    node_order: tuple[int, ...] = ()  # the file's nodes, Constants aside, by their positions and in a new order
    external_data: bool = False  # the model is saved again, with its weights in a file beside it
    tuned_malloc: bool = False  # glibc's M_MMAP_THRESHOLD is set, so that it gives large blocks back


@dataclass(frozen=True)
class SessionEdit(Edit):
    """Sets the fields of the Session that are not None."""

    level: Level | None = None
    arena: bool | None = None
    pattern: bool | None = None
    reuse: bool | None = None
    file_order: bool | None = None
    node_order: tuple[int, ...] | None = None
    external_data: bool | None = None
    tuned_malloc: bool | None = None


def session_for(settings: Settings) -> Session:
    given = settings.session
    switches = given.ort_arena is not False, given.ort_memory_pattern is not False, given.ort_memory_reuse is not False
    session = Session(
        given.ort_optimization or "all",
        settings.card is not None,
        *switches,
        given.concurrency or 1,
        given.workers or 1,
    )
    for edit in settings.changes.edits:
        if isinstance(edit, SessionEdit):
            session = replace(session, **{name: value for name, value in vars(edit).items() if value is not None})
    return session
