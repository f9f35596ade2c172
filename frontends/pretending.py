"""What is left out in place of being made, and who is told before it is."""

from collections.abc import Callable
from contextvars import ContextVar

# Smaller variables stay real: Normalization and others read theirs while they build.
LARGE_ELEMENTS = 65_536
# Called before a weight is left out or a call is skipped. A program's dry run begins then.
before_pretending: ContextVar[Callable[[], None]] = ContextVar("before_pretending", default=lambda: None)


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
            before_pretending.get()()
        return self._left < 0
