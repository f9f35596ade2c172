"""The Follower for PyTorch. A step begins where the program calls a model, and its ops are recorded from there."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any

import torch

from floodmark.analyzer.graph.ops import Graph, OpRole, Tensor
from floodmark.analyzer.graph.step import Layer
from floodmark.frontends.backends.torch import card, cuda, faking, internals
from floodmark.frontends.backends.torch.own_models import note_outputs, residents_of
from floodmark.frontends.backends.torch.recorder import Recorder, Recording, recorder
from floodmark.frontends.backends.torch.step import graph_of, warnings_of
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.hand_steps import HandStep
from floodmark.frontends.programs.stages import Recorded, current_place
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.specs import dtype_name, shapes_in


@dataclass(eq=False)
class _ModuleStep(HandStep):
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    modules: dict[int, Layer] = field(default_factory=dict)  # those that are not Keras's, by id
    fed: list[tuple[int, ...]] = field(default_factory=list)


class Steps(Follower):
    def install(self) -> None:
        self._moves = card.Moves(self.settings.card)
        self._watch = Recorder(lambda: False)
        self._step: _ModuleStep | None = None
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
        if self.settings.card:
            card.show(self.settings.card, self.settings.spread.gpus or 1)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with cuda.as_on(self.settings.card), recorder(self._is_dry) as self._watch, self._moves:
            yield

    @property
    def sees_calls(self) -> bool:
        return super().sees_calls and not self.keras_is_tracing()

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        recording, self._watch.recording = self._watch.recording, None
        try:
            with super().unrecorded():
                yield
        finally:
            self._watch.recording = recording

    def _is_dry(self) -> bool:
        return bool(self.inside.depth) or self.keras_is_tracing() or _builds_a_module(sys._getframe())

    def leftovers(self) -> list[Tensor]:
        held = (storage.first for storage in self._watch.held())
        return [replace(x, category=x.category or "activations", role="earlier") for x in held]

    def current_step(self) -> _ModuleStep | None:
        return self._step

    @contextlib.contextmanager
    def marked(self, layer: str = "", role: OpRole | None = None) -> Iterator[None]:
        marks = {name: mark for name, mark in (("layer", layer), ("role", role)) if mark}
        with self.within(depth=self.inside.depth + 1, **marks), self._watch(**marks):
            yield

    def _call_module(self, original: Original, module: torch.nn.Module, /, *given: object, **named: object) -> object:
        if not self.sees_calls or is_instance(module, "keras:Layer"):
            return original(module, *given, **named)
        is_outermost, is_loss = not self.inside.depth, type(module).__name__.endswith("Loss")
        if (is_loss or is_outermost) and next(module.parameters(), None) is None:
            return (partial(self.in_role, "loss", original) if is_loss else original)(module, *given, **named)
        if is_outermost or not self._step:
            self.begin_call(module, (given, named))
        step = self._step
        assert step
        if id(module) not in step.modules and is_outermost:
            prefix = f"{type(module).__name__}_{len(step.roots)}" if step.modules else ""
            for name, part in module.named_modules(prefix=prefix):
                step.modules.setdefault(id(part), Layer(name or type(module).__name__, type(part).__name__))
        record = step.modules.get(id(module))
        with self.marked(layer=record.name if record else ""):
            outputs = original(module, *given, **named)
        if record:
            note_outputs(record, module, outputs)
        return outputs

    def begin_call(self, model: object, given: object) -> None:
        """The step goes on while calls feed each other, or add to what one backward pass will go through."""
        shapes, step, has_grad = shapes_in(given), self._step, torch.is_grad_enabled()
        batch = next((shape[0] for shape in shapes if shape), 1)
        stored = (self._watch.storage_of(x) for x in internals.leaves(given) if torch.is_tensor(x))
        follows = any(storage and not storage.is_foreign for storage in stored)
        is_open = step and not step.trains and step.has_grad == has_grad
        if not (step and is_open and (follows or (has_grad and batch == step.batch))):
            self.finish_step()
            self.stages.begin()
            self._watch.begin()
            self._step = step = _ModuleStep(batch=batch)
        step.fed += shapes
        step.add_root(model)

    def _backward(self, original: Original, /, *arguments: object, **keywords: object) -> object:
        if self._step and self.sees_calls:
            self._step.trains = True
            self.begin_dry_run()  # its loop will be cut short
        elif self.sees_calls:
            self.stages.warn(f"The gradient at {current_place()} follows no call of a module, and is not analysed.")
        with self.marked():
            return original(*arguments, **keywords)

    def _watch_optimizer(
        self, original: Original, optimizer: torch.optim.Optimizer, /, *arguments: object, **keywords: object
    ) -> None:
        original(optimizer, *arguments, **keywords)
        kind = type(optimizer)
        if not getattr(kind.step, "is_watched", False):
            wrap((kind, "step"), partial(self.in_role, "optimizer"))
            kind.step.is_watched = True

    def _convert(
        self, original: Original, module: torch.nn.Module, /, *arguments: object, **keywords: object
    ) -> object:
        """PyTorch's own way refuses a fake tensor that is watched."""
        dtype = next((x for x in (*arguments, *keywords.values()) if isinstance(x, torch.dtype)), None)
        for x in (*module.parameters(), *module.buffers()) if dtype else ():
            x.data = x.data.to(dtype) if x.is_floating_point() else x.data
        return module

    def _load_here(self, original: Original, loader: torch.utils.data.DataLoader) -> object:
        """Only a few batches are needed, and each worker would load several ahead."""
        if loader.num_workers:
            self.stages.warn(f"The RAM of the DataLoader's {loader.num_workers} workers is not counted.")
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0)
        return original(loader)

    def _save(self, original: Original, obj: Any, f: Any, *arguments: object, **keywords: object) -> None:
        """Given a path, PyTorch would write natively, which the weaker levels of isolation do not redirect."""
        is_path = isinstance(f, str | os.PathLike)
        with self.unrecorded(), open(f, "wb") if is_path else contextlib.nullcontext(f) as file:  # noqa: PTH123
            original(obj, file, *arguments, **keywords)

    def _load(self, original: Original, /, *arguments: object, **keywords: object) -> object:
        with self.unrecorded():
            return original(*arguments, **keywords)

    def _compile(self, original: Original, model: object = None, **options: object) -> object:
        self.stages.warn(f"torch.compile at {current_place()} is not modelled: these are the steps without it.")
        return (lambda function: function) if model is None else model

    def finish_step(self) -> None:
        if (step := self._step) is None or self.inside.depth:
            return
        self._step = None
        recording, graph = self._watch.end()
        self.stages.work += len(graph.ops)
        step.has_loss |= any("loss" in op.type for op in graph.ops)
        key = step.place, step.kind, shapes_in([list(root.parameters()) for root in step.roots])
        size = recording.peak + len(recording.earlier) + self.holdings.count()
        self.stages.offer(key, tuple(step.fed), (size,), partial(self._recorded, step, recording, graph))

    def _recorded(self, step: _ModuleStep, recording: Recording, graph: Graph) -> Recorded:
        outline = step.outline(self.backend, *step.modules.values())
        outline.warnings[:0] = warnings_of(recording)
        root, names = outline.layers[0].name, {layer.name for layer in outline.layers}
        kept = graph_of(self._watch, recording, graph, self._residents(step), root)
        for x in kept.inputs:
            x.category = "inputs" if x.category == "scratch" and x.shape[:1] == (step.batch,) else x.category
            x.layer = x.layer if x.layer in names else root
        return self.recorded(step, "eager", lambda settings: outline.step(kept.copy(), "torch_eager", settings))

    def _residents(self, step: _ModuleStep) -> list[tuple[torch.Tensor, Tensor]]:
        """Of all models that are alive, and the data that the program has sent to the card."""
        variables = self.holdings.variables(step.tags)
        found: list[tuple[torch.Tensor, Tensor]] = self.backend.part("tracer").values_of(variables) if variables else []
        alive = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module | torch.optim.Optimizer)]
        plain = (x for x in (*step.roots, *alive) if isinstance(x, torch.nn.Module))
        modules = [x for x in plain if not (is_instance(x, "keras:Layer") or isinstance(x, torch.nn.ParameterDict))]
        found += residents_of(modules, [x for x in alive if isinstance(x, torch.optim.Optimizer)])
        for x in self._moves.sent.values():
            if (storage := self._watch.storage_of(x)) is None or storage.is_foreign:
                found.append((x, Tensor(f"data {len(found)}", tuple(x.shape), dtype_name(x.dtype), "inputs")))
        return list({id(x.untyped_storage()): (x, tensor) for x, tensor in reversed(found)}.values())[::-1]


def _builds_a_module(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return not is_instance(frame.f_locals["self"], "keras:Layer")
        frame = frame.f_back
    return False
