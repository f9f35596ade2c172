"""Makes a Step of one that a program wrote by hand: an eager one, or a tf.function."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from floodmark.analyzer.graph import Graph, Tensor, rewired
from floodmark.analyzer.runtime_choice import choose_runtime
from floodmark.analyzer.settings import RuntimeName, Settings
from floodmark.analyzer.step import Layer, Step
from floodmark.frontends import versions
from floodmark.frontends.attribution import inherit
from floodmark.frontends.keras.on_tensorflow.gpu import Choice
from floodmark.frontends.keras.on_tensorflow.tags import Tags
from floodmark.frontends.keras.on_tensorflow.trace import to_graph
from floodmark.frontends.keras.residents import Residents
from floodmark.frontends.programs.follower import ROOT, kind_of, refuse_changes
from floodmark.frontends.programs.messages import StageKind
from floodmark.frontends.programs.resizing import resize


@dataclass(eq=False)
class HandStep:
    tags: Tags = field(default_factory=Tags)
    roots: list[Any] = field(default_factory=list)  # the models and layers that the program itself calls
    batch: int | None = None  # that the first of them was given
    trains: bool = False
    has_loss: bool = False

    @property
    def kind(self) -> StageKind:
        return kind_of(self.trains, self.has_loss)

    def add(self, layer: Any, shapes: tuple[tuple[int, ...], ...]) -> None:
        self.batch = self.batch or next((shape[0] for shape in shapes if shape), None)
        if self.tags.record_of(layer) is None:
            self.tags.add(layer)
            self.roots.append(layer)

    def settled(self) -> "HandStep":
        """It must not keep the program's models alive."""
        return HandStep(self.tags.detached(ROOT), [], self.batch, self.trains, self.has_loss)


def eager_step(step: HandStep, graph: Graph, residents: dict[Tensor, Tensor], batch: int) -> Callable[[Settings], Step]:
    """`residents` has the tensor to take the place of each of the graph's inputs."""
    version, step = versions.runtime_version(*step.roots[:1]), step.settled()
    tensors = {**{y: replace(y) for op in graph.ops for y in op.outputs}, **residents}
    ops = [rewired(replace(op, after=()), tensors, {}) for op in graph.ops]
    kept = Graph(ops, list(residents.values()), [tensors[y] for y in graph.outputs])

    def make(settings: Settings) -> Step:
        refuse_changes(settings)
        graph = kept.copy()
        inherit(graph, step.tags.layers[0].name)
        made = _step(step, graph, batch, "tensorflow_eager", version, settings)
        made.assumptions.append(
            "The step runs eagerly: each tensor lives for as long as the tape or the code holds it."
        )
        return made

    return make


def function_step(
    step: HandStep, traced: Any, variables: Residents, fed: list[Tensor], batch: int, is_compiled: bool
) -> Callable[[Settings], Step]:
    version, step = versions.runtime_version(*step.roots[:1]), step.settled()

    def make(settings: Settings) -> Step:
        refuse_changes(settings)
        runtime = choose_runtime(
            "keras", settings, compilable=is_compiled and not settings.place and (settings.gpus or 1) == 1
        )
        residents = {key: (variable, replace(tensor)) for key, (variable, tensor) in variables.items()}
        graph, warnings = to_graph(
            traced, residents, list(map(replace, fed)), step.tags, Choice(runtime, settings.card)
        )
        made = _step(step, graph, batch, runtime, version, settings)
        made.warnings += warnings
        if is_compiled and not settings.card:
            made.warnings.append("jit_compile=True on a CPU is not modelled: this is the step without it.")
        return made

    return make


def _step(step: HandStep, graph: Graph, batch: int, runtime: RuntimeName, version: str, settings: Settings) -> Step:
    layers: list[Layer] = [replace(layer) for layer in step.tags.layers]
    made = Step(graph, "training" if step.trains else "inference", batch, runtime, version, 0, layers, "keras")
    made.backend = "tensorflow"
    made.parameters = sum(prod(x.shape) for x in graph.inputs if x.category == "weights")
    made.warnings += versions.newer_versions()
    resize(made, settings.batch or batch)
    made.input_shapes = {x.name: x.shape for x in graph.inputs if x.category == "inputs"}
    return made
