"""Collects a program's stages. Of the steps that one line runs with one model, it keeps the largest."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.settings import Settings
from floodmark.frontends.programs.resident import Resident
from floodmark.frontends.source import Place, Stage
from floodmark.frontends.tracing.user_code import is_users

MAX_STAGES = 40
METHODS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")  # of a Keras model


@dataclass(eq=False)
class Recorded:
    stage: Stage
    step: Callable[[Settings], Step]
    model: int | None = None  # the id of the one whose method was called
    held: list[Tensor] = field(default_factory=list)  # by the rest of the program, on the device
    arrays: list[Tensor] = field(default_factory=list)  # and in RAM
    own_bytes: int = 0  # resident, of all that its own code has loaded


class Stages:
    def __init__(self, resident: Resident) -> None:
        self.steps = 0  # how many have begun
        self.work = 0  # what following them has cost, in ops
        self.latest: list[Recorded] = []  # what stands for the last step
        self.is_history = False
        self.gpus_by_hand: int | None = None  # once the program has called a strategy's `run`
        self.resident = resident
        self.before_step: Callable[[], None] = lambda: None
        self.warnings: dict[str, None] = {}
        self.assumptions: dict[str, None] = {}
        self._best: dict[Hashable, list[tuple[int, Recorded]]] = {}
        self._seen: set[Hashable] = set()

    @property
    def distinct(self) -> int:
        return len(self._seen)

    def begin(self, work: int = 0) -> None:
        self.before_step()
        self.resident.begin_step()
        self.steps += 1
        self.work += work

    def offer(self, key: Hashable, shapes: Hashable, sizes: tuple[int, ...], record: Callable[[], Recorded]) -> None:
        """`record` is called only if the step is the largest under `key` by one of the `sizes`."""
        self._seen.add((key, shapes))
        if self.is_history:
            return
        best = self._best.get(key)
        if best is None and len(self._best) == MAX_STAGES:
            self.warn(f"Only the first {MAX_STAGES} distinct steps are analysed; another is at {current_place()}.")
            return
        if best is None or any(size > most for size, (most, _) in zip(sizes, best, strict=True)):
            with self.resident.paused():
                new = record()
            new.own_bytes = self.resident.own
            rivals = zip(sizes, best or [(-1, new)] * len(sizes), strict=True)
            best = self._best[key] = [(size, new) if size >= most else (most, old) for size, (most, old) in rivals]
        self.latest = list(dict.fromkeys(recorded for _, recorded in best))

    def warn(self, sentence: str) -> None:
        if not self.is_history:
            self.warnings[sentence] = None

    def all(self) -> list[Recorded]:
        return list(dict.fromkeys(recorded for best in self._best.values() for _, recorded in best))


def users_frame() -> Any:
    """The innermost frame of the program's own code, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def current_place() -> Place:
    frame = users_frame()
    return Place(Path(frame.f_code.co_filename).name, frame.f_lineno) if frame else Place("a library", 0)
