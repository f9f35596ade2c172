"""The Follower for PyTorch. A step begins where the program calls a model, and its ops are recorded from there."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from itertools import count
from types import FrameType
from typing import Any

import torch

from floodmark.analyzer.graph.ops import Graph, OpRole, Shape, Tensor
from floodmark.analyzer.graph.step import Layer, Library, Step, Tokens
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.torch import absent_data, faking, internals, reading, saving
from floodmark.frontends.backends.torch.card.shown import Shown
from floodmark.frontends.backends.torch.cuda import showing
from floodmark.frontends.backends.torch.journal import Recording, Storage
from floodmark.frontends.backends.torch.loaders import Loaders
from floodmark.frontends.backends.torch.own_models import note_outputs
from floodmark.frontends.backends.torch.recorder import Recorder, recorder, shared
from floodmark.frontends.backends.torch.residents import all_residents, weight_count_of
from floodmark.frontends.backends.torch.step import graph_of, warnings_of
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.hand_steps import HandStep
from floodmark.frontends.programs.pipelines import Reader
from floodmark.frontends.programs.stages import Recorded, current_place
from floodmark.frontends.source import Place
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.specs import dtype_name, shapes_in

_FOR_A_CARD = "The program moves its tensors to a card, and is sized here for the CPU. For a card, pass --device."
_AS_IF_MOVED = "The program keeps its model on the CPU, and is sized as if it had moved it and its batches to the card."


@dataclass(eq=False)
class _ModuleStep(HandStep):
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    modules: dict[int, Layer] = field(default_factory=dict)  # those that are not Keras's, by id
    fed: list[tuple[int, ...]] = field(default_factory=list)
    is_bare: bool = False  # it began with an op on weights, and no call of a module
    leading: tuple[int, ...] = ()  # axes of its first input. The batch is the second where time comes first.


class Steps(Follower):
    def install(self) -> None:
        card, gpus = self.settings.card, self.settings.spread.gpus or 1
        self._shown = Shown(card, gpus, self.shown_card, is_used=False, on_use=self._note_use)
        showing.show_to_program(self._shown)
        reading.watch(self)
        self._watch = Recorder(lambda: False)
        self._step: _ModuleStep | None = None
        self._last: _ModuleStep | None = None  # without its models
        wrap((torch.nn.Module, "__call__"), self._call_module)
        for name in ("backward", "grad"):
            wrap((torch.autograd, name), self._backward)
        wrap((torch.optim.Optimizer, "__init__"), self._watch_optimizer)
        self.loaders, self.ranks = Loaders(self), 0
        self._library, self._library_batch, self._is_joining = Library(), 0, False
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # that have weights
        self._turns = count()
        torch.nn.modules.module.register_module_parameter_registration_hook(self._note_weight)
        wrap((torch.nn.ModuleList, "__getitem__"), self._pick_module)
        torch.manual_seed(0)
        saving.install()
        for hook in ((torch, "save"), (torch, "load"), internals.APPLY):
            wrap(hook, self._aside)
        for hook in ((torch, "compile"), (torch.nn.Module, "compile")):
            wrap(hook, self._compile)

    def _note_use(self) -> None:
        if not self.settings.card:
            self.stages.assume(_FOR_A_CARD)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with showing.in_thread(), recorder(self._is_dry) as self._watch:
            self._watch.before_gradients, self._watch.before_heavy_op = self._begin_bare, self._begin_weightless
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
        is_bare = bool(self._step and self._step.is_bare)
        return is_bare or bool(self.inside.depth) or self.keras_is_tracing() or _builds_a_module(sys._getframe())

    @contextlib.contextmanager
    def in_thread(self) -> Iterator[None]:
        with showing.in_thread(), shared(self._watch):
            try:
                yield
            finally:
                if self.stages.thread is threading.current_thread():
                    self.finish_step()

    def watch_absences(self, absences: Any) -> None:
        absent_data.watch(absences)

    def reader_of(self, stream: Any) -> Reader | None:
        return self.loaders.reader_of(stream) if isinstance(stream, torch.utils.data.DataLoader) else None

    def held(self) -> list[Tensor]:
        return [storage.first for storage in self._watch.held()]

    def is_result(self, tensor: object) -> bool:
        with internals.without_function_modes():
            return self._watch.is_result(internals.shard_of(tensor))

    def tensor_like(self, tensor: Any, shape: Shape) -> Any:
        made, storage = faking.fake(shape, tensor.dtype, faking.device_of(tensor)), self._watch.storage_of(tensor)
        if faking.is_on_card(made):
            self._watch.ledger.note(made)
        if storage and not storage.is_foreign:
            grown = replace(storage.first, shape=shape, dtype=dtype_name(tensor.dtype))
            self._watch.track(made, Storage(grown, grown))
        return made

    def as_fed(self, tensor: Any) -> Any:
        with self.unrecorded():
            return tensor.to(faking.CARD) if self._shown.card and self._shown.is_used else tensor

    def mark_unknown(self, result: object) -> None:
        if not self.inside.depth and isinstance(result, torch.Tensor) and not result.is_meta:
            self._watch.mark(result)

    def _note_weight(self, module: torch.nn.Module, name: str, weight: object) -> None:
        if self.is_on and not (is_instance(module, "keras:Layer") or isinstance(module, torch.nn.ParameterDict)):
            self._modules[id(module)] = module
            self.usage.add(module)

    def weight_count(self) -> int:
        return super().weight_count() + len(self._modules)

    def unused_weights(self) -> list[tuple[Place | None, int]]:
        weights = ((x, w) for x in list(self._modules.values()) for w in x.parameters(recurse=False) if w.requires_grad)
        unused = (
            (x, w) for x, w in weights if self.usage.is_unused(x) and self._watch.key_of(w) not in self._watch.used
        )
        return [*super().unused_weights(), *((self.usage.place_of(x), w.numel()) for x, w in unused)]

    def _pick_module(self, original: Original, modules: torch.nn.ModuleList, index: object) -> object:
        """Where values pick an expert, each gets its turn."""
        return original(modules, next(self._turns) % len(modules) if self.is_unknown(index) else index)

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
        if is_outermost and self._shown.card and not self._shown.is_used:
            return self._call_as_if_moved(original, module, given, named)
        return self._follow(original, module, given, named)

    def _call_as_if_moved(self, original: Original, module: torch.nn.Module, given: Any, named: Any) -> object:
        self.stages.assume(_AS_IF_MOVED)
        if not all(map(faking.is_on_card, module.parameters())):
            with self.unrecorded():
                for model in (module, *self._modules.values()):
                    model.to(faking.CARD)
        given, named = internals.map_only(torch.Tensor, lambda x: x.to(faking.CARD), (given, named))
        casts = torch.is_autocast_enabled("cpu")
        with torch.autocast("cuda", torch.get_autocast_dtype("cpu")) if casts else contextlib.nullcontext():
            return self._follow(original, module, given, named)

    def _follow(self, original: Original, module: torch.nn.Module, given: Any, named: Any) -> object:
        is_outermost = not self.inside.depth
        if is_outermost or not self._step:
            self.begin_call(module, (given, named))
        step = self._step
        assert step
        if id(module) not in step.modules and is_outermost:
            prefix = f"{type(module).__name__}_{len(step.roots)}" if step.modules else ""
            for name, part in module.named_modules(prefix=prefix):
                step.modules.setdefault(id(part), Layer(name or type(module).__name__, type(part).__name__))
        self.usage.use([module])
        if getattr(module, "batch_first", True) is False and given and getattr(given[0], "ndim", 0) == 3:
            step.batch = rows if (rows := shapes_in(given[0])[0][1]) in step.leading else step.batch
        record = step.modules.get(id(module))
        with self.marked(layer=record.name if record else ""):
            outputs = original(module, *given, **named)
        if record:
            note_outputs(record, module, outputs)
        return outputs

    def begin_call(self, model: object, given: object) -> None:
        """The step goes on while calls feed each other, or add to what one backward pass will go through."""
        shapes, step, has_grad = shapes_in(given), self._step, torch.is_grad_enabled()
        leading = next((shape[:2] for shape in shapes if shape), (1,))
        stored = (self._watch.storage_of(x) for x in internals.leaves(given) if torch.is_tensor(x))
        follows = any(storage and not storage.is_foreign for storage in stored)
        is_open = step and not (step.trains or step.is_sequel) and step.has_grad == has_grad
        goes_on = step and is_open and (follows or (has_grad and leading[0] == step.leading[0]))
        if not (step and (goes_on or (self._is_joining and not step.is_sequel))):
            step = self._begin(_ModuleStep(batch=leading[0], leading=leading))
        step.fed += shapes
        step.is_bare = False
        step.add_root(model)

    def as_call(self, method: Any) -> Any:
        module = getattr(method, "__self__", None)
        is_outermost = self.is_between_steps and isinstance(module, torch.nn.Module)
        return (
            partial(self._call_module, lambda _, *given, **named: method(*given, **named), module)
            if is_outermost
            else method
        )

    def _begin_bare(self, xs: list[Any]) -> None:
        """Weights that meet data begin a step, in a program that has no modules or does not call them."""
        is_weight = [x.requires_grad and internals.base_of(x).is_leaf for x in xs]
        data = [tuple(x.shape) for x, weighs in zip(xs, is_weight, strict=True) if x.ndim and not weighs]
        if any(is_weight) and data and self.is_between_steps and not self._is_dry():
            self._begin(_ModuleStep(batch=data[0][0], leading=data[0][:2], fed=data, is_bare=True))

    def _begin_weightless(self, xs: list[Any]) -> None:
        """A program may compute on the card with no model at all, as a search for neighbours does."""
        data = [tuple(x.shape) for x in xs if x.ndim]
        if data and self.is_between_steps and not (self.weight_count() or self._is_dry()):
            self._begin(_ModuleStep(batch=data[0][0], leading=data[0][:2], fed=data, is_bare=True))

    def _begin(self, step: _ModuleStep) -> _ModuleStep:
        self.finish_step()
        self.stages.begin()
        self._watch.begin()
        step.library, step.ranks, step.batch = self._library, self.ranks, self._library_batch or step.batch
        self._step = step
        return step

    @contextlib.contextmanager
    def one_step(self, library: Library | None = None, batch: int = 0) -> Iterator[None]:
        """Around a library's step, however many models it calls. It knows its batch better than their inputs tell."""
        self.finish_step()
        before = self._library, self._library_batch, self._is_joining
        self._library, self._library_batch, self._is_joining = library or Library(), batch, True
        try:
            yield
        finally:
            self._library, self._library_batch, self._is_joining = before

    @property
    def recorder(self) -> Recorder:
        return self._watch

    def begin_sequel(self) -> None:
        if self._last and not self._step:
            self._step = replace(self._last, place=current_place(), is_sequel=True, trains=False, has_loss=False)
            self._watch.begin().is_sequel = True

    def _backward(self, original: Original, /, *arguments: object, **keywords: object) -> object:
        if self._step and self.sees_calls and (not self._step.is_sequel or self._watch.held()):
            self._step.trains = True
            self.begin_dry_run()  # its loop will be cut short
        elif self.sees_calls:
            problem = f"The gradient at {current_place()} is of something that was not followed."
            self.stages.gap("unmodelled", f"{problem} Put that computation in a torch.nn.Module.")
        with self.marked():
            return original(*arguments, **keywords)

    def _watch_optimizer(
        self, original: Original, optimizer: torch.optim.Optimizer, /, *arguments: object, **keywords: object
    ) -> None:
        original(optimizer, *arguments, **keywords)
        self.usage.add_optimizer(optimizer)
        kind = type(optimizer)
        if not getattr(kind.step, "is_watched", False):
            wrap((kind, "step"), partial(self.in_role, "optimizer"))
            kind.step.is_watched = True

    def _aside(self, original: Original, /, *arguments: object, **keywords: object) -> object:
        """Saving, loading and converting a model are no part of a step."""
        with self.unrecorded():
            return original(*arguments, **keywords)

    def mark_round(self) -> int:
        return len(self._watch.ledger.events)

    def repeat_round(self, mark: int, times: int) -> None:
        self._watch.ledger.repeat(mark, times)

    def _compile(self, original: Original, model: Any = None, **options: object) -> object:
        if model is None:
            return partial(self._compile, original)
        warning = f"torch.compile at {current_place()} is not modelled: these are the steps without it."
        if isinstance(model, torch.nn.Module):
            self.stages.warn(warning)
            return model

        @wraps(model)
        def compiled(*arguments: object, **keywords: object) -> object:
            self.stages.warn(warning)  # only now, since libraries compile functions that a program never calls
            return model(*arguments, **keywords)

        return compiled

    def finish_step(self) -> None:
        if (step := self._step) is None or self.inside.depth:
            return
        self._step = None
        recording, graph = self._watch.end()
        self.stages.work += len(graph.ops)
        if not step.is_sequel:
            self._last = _ModuleStep(batch=step.batch, leading=step.leading, ranks=step.ranks)
        if (step.is_sequel or step.is_bare) and step.is_negligible(recording.made):
            return
        step.has_loss |= any("loss" in op.type for op in graph.ops)
        key = step.place, step.kind, tuple(weight_count_of([root]) for root in step.roots)
        self._watch.ledger.end_step(key)
        size = recording.peak + recording.found_bytes + len(recording.earlier) + self.holdings.count()
        self.usage.most_used = max(self.usage.most_used, sum(key[2]))
        record = cache(partial(self._recorded, step, key, recording, graph))
        self.stages.offer(key, tuple(step.fed), recording.made, (size,), record)
        if step.tokens:
            self.stages.offer((key, "decode"), (), 0, (size,), lambda: _as_decoding(record()))

    def _recorded(self, step: _ModuleStep, key: Hashable, recording: Recording, graph: Graph) -> Recorded:
        outline = step.outline(self.backend, *step.modules.values())
        outline.warnings[:0] = warnings_of(recording)
        root, names = outline.layers[0].name, {layer.name for layer in outline.layers}
        variables = self.holdings.variables(step.tags)
        of_keras = self.backend.part("tracer").values_of(variables) if variables else []
        residents, parameters = all_residents(self._watch, step.roots, of_keras, step.leading[:1])
        kept = graph_of(self._watch, recording, graph, residents, root)
        for x in kept.inputs:
            x.category = "inputs" if x.category == "scratch" and x.shape[:1] == step.leading[:1] else x.category
            x.layer = x.layer if x.layer in names else root
        fed = {f"input_{at}": shape for at, shape in enumerate(step.fed[:1])}
        ledger, is_whole = self._watch.ledger, self._shown.is_used and not recording.folds
        library, ranks, tokens = step.library, step.ranks, step.tokens or Tokens()

        def make(_: Settings) -> Step:
            made = outline.step(kept.copy(), "torch_eager")
            made.input_shapes, made.parameters = made.input_shapes or fed, parameters
            made.cards, made.library, made.tokens = ledger.card_use(key, kept if is_whole else None), library, tokens
            if ranks > 1:
                made.cards.gpus, made.cards.total_batch = ranks, ranks * made.batch
            return made

        return self.recorded(step, "eager", make)


def _as_decoding(prefill: Recorded) -> Recorded:
    return replace(prefill, stage=replace(prefill.stage, kind="decode"))


def _builds_a_module(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return not is_instance(frame.f_locals["self"], "keras:Layer")
        frame = frame.f_back
    return False
