"""A step that a program writes by hand: what is noted while it runs, and the Step that is made of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any

from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.graph.step import Layer, Library, Mode, Origin, RuntimeName, Step, Tokens
from floodmark.analyzer.units import MIB
from floodmark.frontends.frameworks import versions
from floodmark.frontends.frameworks.backend import Backend
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.source import Place, StageKind

if TYPE_CHECKING:
    from floodmark.frontends.keras.layers import Layers

ROOT = "step"  # the layer that owns what no other does


@dataclass(eq=False)
class HandStep:
    place: Place = field(default_factory=current_place)
    batch: int | None = None  # that the first of its models was given
    trains: bool = False
    has_loss: bool = False
    is_sequel: bool = False  # it only has what follows a loop of steps, such as their loss or their update
    roots: list[Any] = field(default_factory=list)  # the models and layers that the program itself calls
    tags: Layers | None = None  # of its Keras layers
    keras_version: str = ""  # empty until it calls a layer of Keras's
    library: Library = field(default_factory=Library)
    ranks: int = 0  # of its process group, if it has one
    tokens: Tokens | None = None  # of a generation

    @property
    def kind(self) -> StageKind:
        if self.tokens:
            return "prefill"
        return "training" if self.trains else "evaluation" if self.has_loss else "prediction"

    def is_negligible(self, made: int) -> bool:
        return not self.trains and made < MIB

    def add_root(self, model: object) -> None:
        if all(model is not root for root in self.roots):
            self.roots.append(model)

    def outline(self, backend: Backend, *more: Layer) -> StepOutline:
        """`more` are its layers that are not Keras's."""
        newer = [
            *versions.newer_versions(backend),
            *versions.newer_versions(*[versions.KERAS] * bool(self.keras_version)),
        ]
        version = ", ".join(filter(None, (versions.installed(backend), self.keras_version)))
        origin = Origin(backend.name if backend.own_model else "keras", backend.name, version)
        layers = [*(self.tags.layers if self.tags else ()), *more] or [Layer(ROOT, "Function")]
        mode: Mode = "generation" if self.tokens else "training" if self.trains else "inference"
        return StepOutline(mode, self.batch or 1, layers, origin, newer)


@dataclass(frozen=True)
class StepOutline:
    """All of a step but its graph. It keeps none of the program's models alive."""

    mode: Mode
    batch: int
    layers: list[Layer]
    origin: Origin
    warnings: list[str]

    def step(self, graph: Graph, runtime: RuntimeName) -> Step:
        parameters = sum(prod(x.shape) for x in graph.inputs if x.category == "weights")
        step = Step(graph, self.mode, self.batch, runtime, parameters, list(map(replace, self.layers)))
        step.origin, step.warnings = self.origin, list(self.warnings)
        step.input_shapes = {x.name: x.shape for x in graph.inputs if x.category == "inputs"}
        return step
