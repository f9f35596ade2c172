"""One thing to try."""

from collections.abc import Callable
from dataclasses import dataclass

from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.settings import Edit, Settings
from floodmark.frontends.source import Place


@dataclass(frozen=True)
class Change:
    """A framework's module has a function `changes`, which gives those that may apply.

    Each is analysed under `apply(settings)`, and offered only if that saves memory. Changes of different kinds are
    combined by applying one after the other. Those of one kind are variants, and come in a row, mildest first.
    """

    kind: str
    title: str
    cost: str  # in words: time, transfers, or "changes the model"
    burden: int  # the cost as a rank: 0 free, 1 slower, 2 trains differently, 3 another model
    code: str  # to paste
    apply: Callable[[Settings], Settings]
    layers: tuple[str, ...] = ()
    may_help: Callable[[], bool] | None = None  # a test on the present graph, which can save a trace
    slowdown: float = 1.0  # for what costs time that the graph does not show
    place: Place | None = None  # of the line to edit, where that is not the step's own

    @property
    def alters_results(self) -> bool:
        return self.burden > 1


def with_edit(edit: Edit) -> Callable[[Settings], Settings]:
    return lambda settings: settings.having(edits=(*settings.changes.edits, edit))


def half_type(card: Card | None) -> str:
    """Cards have bfloat16 from Ampere on."""
    return "float16" if card and card.compute_capability < (8, 0) else "bfloat16"


def chunk_lengths(prompt: int) -> list[int]:
    """For a prefill in chunks, the longest first."""
    return [tokens for tokens in (2048, 512, 128, 32) if 2 * tokens <= prompt][:3]
