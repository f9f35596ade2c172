"""The bookkeeping of the steps that a program writes by hand. Each backend's subclass adds its hooks."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from math import prod
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from floodmark.analyzer.graph.ops import OpRole, Phase, Shape, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.cards import find_card
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.settings import Settings
from floodmark.frontends.absent.values import About
from floodmark.frontends.frameworks.backend import Backend
from floodmark.frontends.programs.dry_run import DryRun
from floodmark.frontends.programs.hand_steps import HandStep
from floodmark.frontends.programs.holdings import Holdings
from floodmark.frontends.programs.messages import Job
from floodmark.frontends.programs.pipelines import Pipelines, Reader
from floodmark.frontends.programs.stages import Recorded, Stages, current_place
from floodmark.frontends.programs.usage import Usage
from floodmark.frontends.programs.values import arrays
from floodmark.frontends.programs.values.numbers import Unknown
from floodmark.frontends.source import Place, Stage
from floodmark.frontends.tracing.user_code import describe

T = TypeVar("T")
_COMMON_CARD = "T4"
KerasHooks = Callable[[Card | None], AbstractContextManager[object]]


class _Inside(threading.local):
    """What the running code is a part of."""

    depth = 0  # of the calls of models, tapes, gradients and optimizers
    is_unrecorded = False
    layer = ""
    role: OpRole | None = None
    phase: Phase = "forward"


class Follower(ABC):
    def __init__(self, backend: Backend, dry_run: DryRun, stages: Stages, job: Job) -> None:
        self.backend, self.stages, self.settings, self.begin_dry_run = backend, stages, job.settings, dry_run.begin
        self.batch, self.usage, self.pipelines = job.batch, Usage(), Pipelines()
        self.shown_card = job.settings.card or (find_card(_COMMON_CARD) if job.shows_card else None)
        self.holdings, self.inside, self.is_on = Holdings(), _Inside(), False
        self.keras_is_tracing: Callable[[], bool] = lambda: False  # whether a call now only works out shapes
        self.keras_hooks: KerasHooks = lambda card: contextlib.nullcontext()
        self.unfinished: tuple[Place, str] | None = None  # the last step that an error cut off, and that error
        self.options_read: set[str] = set()
        self.code = "\n".join(cell.code for cell in job.cells)
        self._undo = contextlib.ExitStack()
        self.install()

    # The hooks.

    @abstractmethod
    def install(self) -> None:
        """Replaces the framework's functions, for the life of the process."""

    @abstractmethod
    def hooks(self) -> AbstractContextManager[object]:
        """What is in force while the program's code runs."""

    @abstractmethod
    def current_step(self) -> HandStep | None:
        """The one that an op made now would belong to."""

    @abstractmethod
    def marked(self, layer: str = "", role: OpRole | None = None) -> AbstractContextManager[object]:
        """Around the call of a layer, a loss or an optimizer, whose ops it marks."""

    @abstractmethod
    def held(self) -> list[Tensor]:
        """The results of earlier steps that the program still holds. Each is the same object for as long as that."""

    @abstractmethod
    def is_result(self, tensor: object) -> bool:
        """Whether it is one of the framework's tensors, with values that come from a model."""

    @abstractmethod
    def tensor_like(self, tensor: Any, shape: Shape) -> Any:
        """A stand-in that takes the place of this one."""

    @abstractmethod
    def mark_unknown(self, result: object) -> None:
        """If it is a tensor: a library has made it from unknown values."""

    def as_fed(self, tensor: Any) -> Any:
        """For what stands in for an absent batch, which the program would have sent to its card."""
        return tensor

    def in_thread(self) -> AbstractContextManager[object]:
        """Around a thread that the program starts."""
        return contextlib.nullcontext()

    def weight_count(self) -> int:
        """It grows with the models that are alive."""
        return self.holdings.count()

    def unused_weights(self) -> list[tuple[Place | None, int]]:
        """The trainable ones that are alive, each with its line and its number of elements."""
        plain = [x for x in self.holdings.layers() if not getattr(x, "layers", None)]
        # A model may be cut out of a pretrained one, whose other layers stay wired to it.
        cut = self.usage.pretrained & {self.usage.place_of(x) for x in plain if not self.usage.is_unused(x)}
        layers = (x for x in plain if self.usage.is_unused(x) and self.usage.place_of(x) not in cut)
        return [(self.usage.place_of(x), sum(prod(w.shape) for w in x.trainable_weights)) for x in layers]

    def watch(self, keras: ModuleType) -> None:  # noqa: B027
        """Called with keras, and with tf_keras, if the program imports them."""

    def watch_absences(self, absences: Any) -> None:  # noqa: B027
        """Adds the framework's own loaders, for data and weights that are absent."""

    def reader_of(self, stream: object) -> Reader | None:
        """For one of the framework's input pipelines."""
        return None

    def as_absent(self, stream: Any, origin: About) -> Any:
        """For one of the framework's input pipelines whose files are absent. None for any other stream."""
        return None

    def begin_call(self, model: object, given: object) -> None:  # noqa: B027
        """The program calls a model between steps."""

    def finish_step(self) -> None:  # noqa: B027
        """Offers the step that is under way as a stage."""

    def as_call(self, method: Any) -> Any:
        """For a `forward` that the program calls by that name."""
        return method

    def begin_sequel(self) -> None:  # noqa: B027
        """A loop has cut a step into rounds. What the program goes on to do with their results is a step too."""

    def mark_round(self) -> int:
        """A loop's round begins."""
        return 0

    def repeat_round(self, mark: int, times: int) -> None:  # noqa: B027
        """Rounds were skipped as being like the one that began at the mark."""

    def gpus_of(self, model: object) -> int | None:
        """None for a model that is not spread over cards."""
        return None

    # The bookkeeping.

    def asked(self, option: str) -> Any:
        """Its value. The program is then run again for any other."""
        self.options_read.add(option)
        return self.settings.value_of(option)

    def is_unknown(self, value: object) -> bool:
        return isinstance(value, Unknown) or self.is_result(value)

    def stand_in(self, like: Any, shape: Shape) -> Any:
        return arrays.array(shape, like.dtype) if isinstance(like, np.ndarray) else self.tensor_like(like, shape)

    def leftovers(self) -> list[Tensor]:
        return [replace(x, category=x.category or "activations", role="earlier", value=None) for x in self.held()]

    @property
    def sees_calls(self) -> bool:
        return self.is_on and not self.inside.is_unrecorded

    @property
    def is_between_steps(self) -> bool:
        return self.is_on and not (self.inside.is_unrecorded or self.inside.depth)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the program's code."""
        with self.hooks(), self.keras_hooks(self.settings.card), self._undo:
            self.is_on = True
            try:
                yield
            finally:
                self.inside.depth = 0
                self.finish_step()
                self.is_on = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a trace that cannot wait for the program's end."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def add_keras_hooks(self, hooks: KerasHooks) -> None:
        """A program may import Keras while it runs."""
        self.keras_hooks = hooks
        if self.is_on:
            self._undo.enter_context(hooks(self.settings.card))

    @contextlib.contextmanager
    def within(self, **changes: object) -> Iterator[None]:
        """Around code of a model's or of ours, whose RAM is not that of the program's own data."""
        before = {name: getattr(self.inside, name) for name in changes}
        vars(self.inside).update(changes)
        try:
            with self.stages.resident.paused():
                yield
        except Exception as error:
            if before.get("depth") == 0 and self.is_on:
                self.unfinished = current_place(), describe(error)
            raise
        finally:
            vars(self.inside).update(before)

    def unrecorded(self) -> AbstractContextManager[None]:
        """Around what is no step of the program's own."""
        return self.within(is_unrecorded=True)

    def in_role(self, role: OpRole, original: Callable[..., T], /, *arguments: object, **keywords: object) -> T:
        """Stands in for a loss, a metric or an optimizer's update."""
        if role == "optimizer":
            self.usage.step(arguments[:1])
        if not self.sees_calls:
            return original(*arguments, **keywords)
        if step := self.current_step():
            step.has_loss = True
            step.trains |= role == "optimizer" and step.is_sequel
        with self.marked(role=role):
            return original(*arguments, **keywords)

    def recorded(
        self,
        step: HandStep,
        call: str,
        make: Callable[[Settings], Step],
        held: Iterable[Tensor] = (),
        is_retraced: bool = False,
    ) -> Recorded:
        gpus, uses_keras = self.stages.gpus_by_hand, bool(step.keras_version)
        stage = Stage(step.kind, step.place, step.batch or 1, call, gpus, uses_keras, is_retraced)
        stage = replace(stage, ranks=step.ranks or 1, knob=step.library.batch_argument)
        in_ram = list(map(copy, arrays.LEDGER.alive()))
        return Recorded(stage, make, held=list(held), arrays=in_ram, feedings=self.pipelines.now())
