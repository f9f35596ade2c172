"""What every frontend offers: the options that it takes, its stages, and its graphs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.dataflow.read import read_step
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import Framework, Mode, Step
from floodmark.analyzer.onnx_ir.passes import Passes
from floodmark.analyzer.settings import Settings

if TYPE_CHECKING:
    import networkx as nx

# Gives the chosen runtime's rewrites of an ONNX model. It is passed in, since a frontend imports no runtime.
PassesFor = Callable[[Settings], Passes]
StageKind = Literal["training", "validation", "evaluation", "prediction", "prefill", "decode"]
_FLAGS = {"dims": "--dim", "input_shapes": "--input-shape", "edits": "an edit", "args": "arguments"}


class Place(NamedTuple):
    file: str  # its name alone; for a notebook, with the cell
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Stage:
    """A distinct step that a program runs."""

    kind: StageKind
    place: Place
    batch: int
    call: str  # a method of the model, such as "fit"; or "eager", "tf.function" or "jax.jit"
    gpus: int | None = None  # of the strategy that it runs under
    uses_keras: bool = True  # so Keras's policy sets its precision
    is_retraced: bool = False
    ranks: int = 1  # the processes of a distributed program. `batch` is that of one.
    knob: str = ""  # the argument of a library's that sets its batch

    @property
    def is_by_hand(self) -> bool:
        return self.call in ("eager", "tf.function", "jax.jit")

    @property
    def is_followed(self) -> bool:
        """Whether only another run gives it at another batch. A JAX function is traced again, as a Keras model is."""
        return self.is_by_hand and not self.is_retraced

    @property
    def mode(self) -> Mode:
        if self.kind in ("prefill", "decode"):
            return "generation"
        return "training" if self.kind == "training" else "inference"

    def __str__(self) -> str:
        return f"{self.kind} at {self.place}" if self.place.file else self.kind


@dataclass(frozen=True)
class Offer:
    """The options that a source takes, by their fields in Settings. All take those of the card, host and order."""

    subject: str  # as in "An ONNX model"
    free: Collection[str]  # with any value
    limited: Mapping[str, Collection[object]] = field(default_factory=dict)  # with one of these
    ways_out: Mapping[str, str] = field(default_factory=dict)  # by option, or under "" for any

    def check(self, settings: Settings, **others: object) -> None:
        """The one place that refuses an option, so that a new one is refused until a source declares it."""
        for name, value in _given(settings, others):
            if name not in self.free and value not in (values := list(self.limited.get(name, ()))):
                flag = _FLAGS.get(name) or f"--{name.replace('_', '-')}"
                way_out = self.ways_out.get(name) or self.ways_out.get("", "Leave it out.")
                shown = f" {value}" if isinstance(value, str) and values else ""
                raise FloodmarkError(f"{self.subject} does not take {flag}{shown}. {way_out}")


def _given(settings: Settings, others: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    given: dict[str, object] = {"mode": settings.mode, "backend": settings.backend, "runtime": settings.runtime}
    given |= {"gpus": settings.spread.gpus if settings.spread.gpus != 1 else None, "place": settings.spread.place}
    given |= {**vars(settings.sizes), **vars(settings.changes), **vars(settings.session), **others}
    return ((name, value) for name, value in given.items() if value or value is False)


class Source(ABC):
    """A model that has been read, and can give the dataflow graph of its step at any size."""

    framework: Framework | None  # None for a graph, which cannot be built again at another size or with a change
    derives_graphs = False  # from those at other sizes, where the settings are a guess

    @abstractmethod
    def offer(self, settings: Settings) -> Offer:
        """The options that it takes in this mode, on this backend and at this stage."""

    @abstractmethod
    def graph(self, settings: Settings) -> nx.DiGraph[Any]:
        """For settings that its offer allows. The graph may be cached and shared, so it must not be changed."""

    def step(self, settings: Settings) -> Step:
        """What its graph holds, for the simulation to change."""
        graph = self.graph(settings)
        with collector_paused():
            return read_step(graph)

    def stages(self, settings: Settings) -> Sequence[Stage]:
        """Those of a program."""
        return ()

    def size_of(self, name: str, settings: Settings) -> int | None:
        """The value of a program's constant or option."""
        return None

    def following(self, target: str, settings: Settings) -> list[str]:
        """The given dimensions that cannot stay as they are while `target` changes."""
        return []

    def asked(self, settings: Settings, names_device: bool) -> tuple[Source, Settings]:
        """The source that answers this question, and the question with what the source knows of its machine."""
        return self, settings

    def settle(self, step: Step, settings: Settings) -> None:  # noqa: B027
        """Fits a step that was read from its graph to the question, where the graph was not made for that."""
