"""Errors that bad input causes. Code tells them apart by type and fields, never by their text."""

from collections.abc import Hashable, Iterable
from typing import Any


class FloodmarkError(Exception):
    """Bad input. The message is a line or two that name the cause and the way out."""

    def __reduce__(self) -> tuple[Any, ...]:
        """For the way from a program's process. The default would call __init__ with the message alone."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class InvalidGraphError(FloodmarkError):
    """A graph, an order or a memory plan breaks a rule at `node`."""

    def __init__(self, message: str, node: Hashable = None) -> None:
        super().__init__(message)
        self.node = node


class UnboundDimensionError(FloodmarkError):
    """The model cannot be sized until these dimensions or builder arguments have values."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)


class MissingObjectError(FloodmarkError):
    """A saved model names something that neither Keras nor the user's module defines."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The model uses {name[:80]!r}, which is not part of Keras. "
            "Name the file or module that defines it: --custom-objects FILE.py"
        )
        self.name = name
