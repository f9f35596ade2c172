"""The bookkeeping of the steps that a program writes by hand. Each backend's subclass adds its hooks."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TypeVar

from floodmark.analyzer.graph.ops import OpRole, Phase, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.backend import Backend
from floodmark.frontends.programs.dry_run import DryRun
from floodmark.frontends.programs.hand_steps import HandStep
from floodmark.frontends.programs.holdings import Holdings
from floodmark.frontends.programs.stages import Recorded, Stages
from floodmark.frontends.source import Stage

T = TypeVar("T")
KerasHooks = Callable[[Card | None], AbstractContextManager[object]]


class _Inside(threading.local):
    """What the running code is a part of."""

    depth = 0  # of the calls of models, tapes, gradients and optimizers
    is_unrecorded = False
    layer = ""
    role: OpRole | None = None
    phase: Phase = "forward"


class Follower(ABC):
    def __init__(self, backend: Backend, dry_run: DryRun, stages: Stages, settings: Settings) -> None:
        self.backend, self.stages, self.settings, self.begin_dry_run = backend, stages, settings, dry_run.begin
        self.holdings, self.inside, self.is_on = Holdings(), _Inside(), False
        self.keras_is_tracing: Callable[[], bool] = lambda: False  # whether a call now only works out shapes
        self.keras_hooks: KerasHooks = lambda card: contextlib.nullcontext()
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
    def leftovers(self) -> list[Tensor]:
        """The results of earlier steps that the program still holds."""

    def watch(self, keras: ModuleType) -> None:  # noqa: B027
        """Called with keras, and with tf_keras, if the program imports them."""

    def begin_call(self, model: object, given: object) -> None:  # noqa: B027
        """The program calls a model between steps."""

    def finish_step(self) -> None:  # noqa: B027
        """Offers the step that is under way as a stage."""

    def gpus_of(self, model: object) -> int | None:
        """None for a model that is not spread over cards."""
        return None

    # The bookkeeping.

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
        finally:
            vars(self.inside).update(before)

    def unrecorded(self) -> AbstractContextManager[None]:
        """Around what is no step of the program's own."""
        return self.within(is_unrecorded=True)

    def in_role(self, role: OpRole, original: Callable[..., T], /, *arguments: object, **keywords: object) -> T:
        """Stands in for a loss, a metric or an optimizer's update."""
        if not self.sees_calls:
            return original(*arguments, **keywords)
        if step := self.current_step():
            step.has_loss = True
        with self.marked(role=role):
            return original(*arguments, **keywords)

    def recorded(
        self, step: HandStep, call: str, make: Callable[[Settings], Step], held: Iterable[Tensor] = ()
    ) -> Recorded:
        gpus, uses_keras = self.stages.gpus_by_hand, bool(step.keras_version)
        stage = Stage(step.kind, step.place, step.batch or 1, call, gpus, uses_keras)
        return Recorded(stage, make, held=list(held), arrays=self.holdings.results())
