"""Decides which weights are too large to make, and tells a program's dry run before the first is left out."""

from collections.abc import Callable
from contextvars import ContextVar

# Smaller variables stay real: Normalization and others read theirs while they build.
LARGE_ELEMENTS = 65_536
# Called before a weight is left out or a call is skipped. A program's dry run begins then.
before_leaving_out: ContextVar[Callable[[], None]] = ContextVar("before_leaving_out", default=lambda: None)


class AbsentWeight(Exception):
    """A weight that has no storage was read."""


class Allowance:
    """The bytes of large weights that may still be real."""

    def __init__(self, size: int) -> None:
        self._left = size

    def leaves_out(self, elements: int, size: int) -> bool:
        if elements < LARGE_ELEMENTS:
            return False
        self._left -= size
        if self._left < 0:
            before_leaving_out.get()()
        return self._left < 0
