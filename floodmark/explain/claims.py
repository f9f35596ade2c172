"""What the explanation says of a peak, each statement with the tensors that show it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.units import format_bytes
from floodmark.explain.axes import Axes
from floodmark.explain.live import Held, called

CULPRIT = 0.25  # the share of the peak from which something is called a cause
Kind = Literal[
    "memory", "moment", "results", "earlier", "pipeline", "cache", "logits", "wrapper", "attention", "softmax",
    "innocent", "labels", "weights", "cudnn", "stacked_weights", "timesteps", "sequence", "category", "layer", "growth",
    "any_batch",
]  # fmt: skip


@dataclass
class Claim:
    kind: Kind
    text: str
    evidence: Sequence[Held] = ()
    figures: Mapping[str, int] = field(default_factory=dict)  # the text's other sizes, in bytes


@dataclass
class LiveSet:
    held: list[Held]
    axes: Axes

    @cached_property
    def peak(self) -> int:
        return total(self.held)

    def where(self, test: Callable[[Held], bool]) -> list[Held]:
        return [item for item in self.held if test(item)]

    def of(self, layer: str) -> list[Held]:
        return self.by_layer.get(layer, [])

    @cached_property
    def by_layer(self) -> dict[str, list[Held]]:
        found: dict[str, list[Held]] = {}
        for item in self.held:
            found.setdefault(item.layer, []).append(item)
        return found

    def share(self, items: Iterable[Held]) -> float:
        return total(items) / max(self.peak, 1)

    def amount(self, items: Iterable[Held]) -> str:
        return self.portion(total(items))

    def portion(self, size: int) -> str:
        share = size / self.peak
        return f"{format_bytes(size)}, {f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the peak"

    def layer(self, name: str) -> Layer:
        return self.axes.layers.get(name) or Layer(name, "")


def total(items: Iterable[Held]) -> int:
    return sum(item.nbytes for item in items)


def names(layers: Iterable[str]) -> str:
    found = list(dict.fromkeys(map(called, filter(None, layers))))
    return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "") or "the model"
