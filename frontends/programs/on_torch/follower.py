"""The Follower for PyTorch. A step begins where the program calls a model, and its ops are recorded from there."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from types import FrameType
from typing import Any

import keras
import torch

from floodmark.analyzer.graph import Graph, OpRole, Tensor
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Layer, Step
from floodmark.frontends import versions
from floodmark.frontends.keras import internals as keras_internals
from floodmark.frontends.keras import on_torch
from floodmark.frontends.keras.batches import shapes_in
from floodmark.frontends.keras.compiling import only_prepares_data
from floodmark.frontends.keras.layers import Layers, is_model, note_outputs
from floodmark.frontends.patching import wrap
from floodmark.frontends.programs.dry_run import DryRun
from floodmark.frontends.programs.follower import ROOT, Follower, kind_of, refuse_changes
from floodmark.frontends.programs.messages import Place, Stage
from floodmark.frontends.programs.on_torch import card
from floodmark.frontends.programs.resizing import resize
from floodmark.frontends.programs.stages import Recorded, Stages, current_place
from floodmark.frontends.specs import dtype_name
from floodmark.frontends.torch import faking, internals
from floodmark.frontends.torch.module import call_as, residents_of
from floodmark.frontends.torch.recorder import Recorder, Recording, recorder
from floodmark.frontends.torch.step import graph_of, warnings_of


@dataclass(eq=False)
class _HandStep:
    batch: int
    has_grad: bool
    place: Place = field(default_factory=current_place)
    tags: Layers = field(default_factory=Layers)
    modules: dict[int, Layer] = field(default_factory=dict)  # those that are not Keras's, by id
    roots: list[Any] = field(default_factory=list)
    fed: list[tuple[int, ...]] = field(default_factory=list)
    trains: bool = False
    has_loss: bool = False


class Steps(Follower):
    def __init__(self, dry_run: DryRun, stages: Stages, settings: Settings) -> None:
        super().__init__(dry_run, stages, settings)
        self._moves = card.Moves(settings.card)
        self._watch = Recorder(lambda: False)
        self._step: _HandStep | None = None
        self._inside = 0  # calls of models, losses and optimizers
        wrap((torch.nn.Module, "__call__"), self._call_module)
        for name in ("to", "cuda", "cpu", "half", "bfloat16", "float", "double"):
            wrap((torch.nn.Module, name), partial(self._convert, named_type=getattr(torch, name, None)))
        for name in ("backward", "grad"):
            wrap((torch.autograd, name), self._backward)
        wrap((torch.optim.Optimizer, "__init__"), self._watch_optimizer)
        wrap((torch.utils.data.DataLoader, "__iter__"), self._load_here)
        wrap((torch, "save"), self._save)
        wrap((torch, "load"), self._load)
        faking.pickle_as_shapes()
        for hook in ((torch, "compile"), (torch.nn.Module, "compile")):
            wrap(hook, self._compile)
        if settings.card:
            card.show(settings.card, settings.gpus or 1)

    def watch(self, module: Any) -> None:
        wrap((keras.layers.Layer, "__call__"), self._call_layer)
        wrap((keras.losses.Loss, "__call__"), partial(self._in_role, "loss"))
        wrap((keras.Optimizer, "apply"), partial(self._in_role, "optimizer"))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            on_torch.building(),
            on_torch.as_on(self.settings.card),
            recorder(self._is_dry) as self._watch,
            super().running(),
            self._moves,
        ):
            yield

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        recording, self._watch.recording = self._watch.recording, None
        try:
            with super().unrecorded():
                yield
        finally:
            self._watch.recording = recording

    def _is_dry(self) -> bool:
        return bool(self._inside) or keras_internals.is_tracing() or _builds_a_module(sys._getframe())

    def leftovers(self) -> list[Tensor]:
        held = (storage.first for storage in self._watch.held())
        return [replace(x, category=x.category or "activations", role="earlier") for x in held]

    @contextlib.contextmanager
    def _within(self, **marks: Any) -> Iterator[None]:
        self._inside += 1
        try:
            with self.stages.resident.paused(), self._watch(**marks):
                yield
        finally:
            self._inside -= 1

    def _call_layer(self, original: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((arguments, keywords)))
        if not self.is_between_steps or keras_internals.is_tracing():
            return original(layer, *arguments, **keywords)
        if is_symbolic or (not self._inside and only_prepares_data(layer)):
            with self.unrecorded():
                return original(layer, *arguments, **keywords)
        step = self._step if self._inside and self._step else self._enter(layer, (arguments, keywords))
        if step.tags.record_of(layer) is None and not self._watch.context.layer:
            step.tags.add(layer)
        record = step.tags.record_of(layer)
        with self._within(layer=record.name if record else self._watch.context.layer):
            outputs = original(layer, *arguments, **keywords)
        if record and not is_model(layer):
            note_outputs(record, outputs)
        return outputs

    def _call_module(self, original: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_between_steps or isinstance(module, keras.Layer) or keras_internals.is_tracing():
            return original(module, *arguments, **keywords)
        if type(module).__name__.endswith("Loss") and next(module.parameters(), None) is None:
            return self._in_role("loss", original, module, *arguments, **keywords)
        if not self._inside and next(module.parameters(), None) is None:
            return original(module, *arguments, **keywords)
        step = self._step if self._inside and self._step else self._enter(module, (arguments, keywords))
        if id(module) not in step.modules and not self._inside:
            prefix = f"{type(module).__name__}_{len(step.roots)}" if step.modules else ""
            for name, part in module.named_modules(prefix=prefix):
                step.modules.setdefault(id(part), Layer(name or type(module).__name__, type(part).__name__))
        with self._within():
            if (record := step.modules.get(id(module))) is None:
                return original(module, *arguments, **keywords)
            is_leaf = next(module.children(), None) is None
            return call_as(record, self._watch, original, is_leaf, module, *arguments, **keywords)

    def _enter(self, model: Any, given: Any) -> _HandStep:
        """The step goes on while calls feed each other, or add to what one backward pass will go through."""
        shapes, step, has_grad = shapes_in(given), self._step, torch.is_grad_enabled()
        batch = next((shape[0] for shape in shapes if shape), 1)
        stored = (self._watch.storage_of(x) for x in internals.leaves(given) if torch.is_tensor(x))
        follows = any(storage and not storage.is_foreign for storage in stored)
        if (
            step is None
            or step.trains
            or step.has_grad != has_grad
            or not (follows or (has_grad and batch == step.batch))
        ):
            self.finish_step()
            self.stages.begin()
            self._watch.begin()
            self._step = step = _HandStep(batch, has_grad)
        step.fed += shapes
        step.roots += [model] * all(model is not root for root in step.roots)
        return step

    def _in_role(self, role: OpRole, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_between_steps:
            return original(*arguments, **keywords)
        if self._step:
            self._step.has_loss = True
        with self._within(role=role):
            return original(*arguments, **keywords)

    def _backward(self, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self._step and self.is_between_steps:
            self._step.trains = True
            self.pretend()  # its loop will be cut short
        elif self.is_between_steps:
            self.stages.warn(f"The gradient at {current_place()} follows no call of a module, and is not analysed.")
        with self._within():
            return original(*arguments, **keywords)

    def _watch_optimizer(self, original: Any, optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(optimizer, *arguments, **keywords)
        kind = type(optimizer)
        if not getattr(kind.step, "is_watched", False):
            wrap((kind, "step"), partial(self._in_role, "optimizer"))
            kind.step.is_watched = True

    def _convert(self, original: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """PyTorch's own way refuses a fake tensor that is watched."""
        dtype = next((x for x in (*arguments, *keywords.values()) if isinstance(x, torch.dtype)), None)
        for x in (*module.parameters(), *module.buffers()) if dtype else ():
            x.data = x.data.to(dtype) if x.is_floating_point() else x.data
        return module

    def _load_here(self, original: Any, loader: Any) -> Any:
        """Only a few batches are needed, and each worker would load several ahead."""
        if loader.num_workers:
            self.stages.warn(f"The RAM of the DataLoader's {loader.num_workers} workers is not counted.")
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0)
        return original(loader)

    def _save(self, original: Any, obj: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
        """Given a path, PyTorch would write natively, which the weaker levels of isolation do not redirect."""
        is_path = isinstance(f, str | os.PathLike)
        with self.unrecorded(), open(f, "wb") if is_path else contextlib.nullcontext(f) as file:  # noqa: PTH123
            original(obj, file, *arguments, **keywords)

    def _load(self, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self.unrecorded():
            return original(*arguments, **keywords)

    def _compile(self, original: Any, model: Any = None, **options: Any) -> Any:
        self.stages.warn(f"torch.compile at {current_place()} is not modelled: these are the steps without it.")
        return (lambda function: function) if model is None else model

    def finish_step(self) -> None:
        if (step := self._step) is None or self._inside:
            return
        self._step = None
        recording, graph = self._watch.end()
        self.stages.work += len(graph.ops)
        kind = kind_of(step.trains, step.has_loss or any("loss" in op.type for op in graph.ops))

        def record() -> Recorded:
            stage = Stage(kind, step.place, step.batch, "eager")
            return Recorded(stage, self._tracer(step, recording, graph), arrays=self.holdings.results())

        key = step.place, kind, shapes_in([list(root.parameters()) for root in step.roots])
        self.stages.offer(
            key, tuple(step.fed), (recording.peak + len(recording.earlier) + self.holdings.count(),), record
        )

    def _tracer(self, step: _HandStep, recording: Recording, recorded: Graph) -> Callable[[Settings], Step]:
        layers = [*step.tags.layers, *step.modules.values()] or [Layer(ROOT, "Function")]
        kept = graph_of(self._watch, recording, recorded, self._residents(step), layers[0].name)
        for x in kept.inputs:
            x.category = "inputs" if x.category == "scratch" and x.shape[:1] == (step.batch,) else x.category
            x.layer = x.layer if any(x.layer == layer.name for layer in layers) else layers[0].name
        batch, mode, warnings = step.batch, "training" if step.trains else "inference", warnings_of(recording)

        def make(settings: Settings) -> Step:
            refuse_changes(settings)
            made = Step(kept.copy(), mode, batch, "torch_eager", versions.runtime_version(), framework="torch")  # type: ignore[arg-type]
            made.layers, made.backend = list(map(replace, layers)), "torch"
            made.parameters = sum(prod(x.shape) for x in kept.inputs if x.category == "weights")
            made.warnings += [*warnings, *versions.newer_versions()]
            resize(made, settings.batch or batch)
            made.input_shapes = {x.name: x.shape for x in made.graph.inputs if x.category == "inputs"}
            return made

        return make

    def _residents(self, step: _HandStep) -> list[tuple[Any, Tensor]]:
        """Of all models that are alive, and the data that the program has sent to the card."""
        found = on_torch.values_of(self.holdings.variables(step.tags))
        alive = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module | torch.optim.Optimizer)]
        plain = (x for x in (*step.roots, *alive) if isinstance(x, torch.nn.Module))
        modules = [x for x in plain if not isinstance(x, keras.Layer | torch.nn.ParameterDict)]
        found += residents_of(modules, [x for x in alive if isinstance(x, torch.optim.Optimizer)])
        for x in self._moves.sent.values():
            if (storage := self._watch.storage_of(x)) is None or storage.is_foreign:
                found.append((x, Tensor(f"data {len(found)}", tuple(x.shape), dtype_name(x.dtype), "inputs")))
        return list({id(x.untyped_storage()): (x, tensor) for x, tensor in reversed(found)}.values())[::-1]


def _builds_a_module(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return not isinstance(frame.f_locals["self"], keras.Layer)
        frame = frame.f_back
    return False
