"""What follows the steps that a program writes by hand. Each backend has a subclass."""

import contextlib
from collections.abc import Iterator
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph import Tensor
from floodmark.analyzer.settings import Settings
from floodmark.frontends.programs.dry_run import DryRun
from floodmark.frontends.programs.holdings import Holdings
from floodmark.frontends.programs.messages import StageKind
from floodmark.frontends.programs.stages import Stages

ROOT = "step"  # the layer that owns what no other does


class Follower:
    def __init__(self, dry_run: DryRun, stages: Stages, settings: Settings) -> None:
        self.stages, self.holdings, self.pretend, self.settings = stages, Holdings(), dry_run.begin, settings
        self.is_on, self.depth = False, 0

    def watch(self, keras: Any) -> None:
        """Called with keras, and with tf_keras if the program imports that."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the program's code."""
        self.is_on = True
        try:
            yield
        finally:
            self.depth = 0
            self.finish_step()
            self.is_on = False

    @property
    def is_between_steps(self) -> bool:
        return self.is_on and not self.depth

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Around what is no step of the program's own."""
        self.depth += 1
        try:
            with self.stages.resident.paused():
                yield
        finally:
            self.depth -= 1

    def finish_step(self) -> None:
        """Offers the step that is under way as a stage."""

    def leftovers(self) -> list[Tensor]:
        """The results of earlier steps that the program still holds."""
        return []

    def gpus_of(self, model: Any) -> int | None:
        """None for a model that is not spread over cards."""
        return None


def kind_of(trains: bool, has_loss: bool) -> StageKind:
    return "training" if trains else "evaluation" if has_loss else "prediction"


def refuse_changes(settings: Settings) -> None:
    asked: dict[str, object] = {"--dim": settings.dims, "--input-shape": settings.input_shapes}
    asked |= {"An edit": settings.edits, "--optimizer": settings.optimizer, "--loss": settings.loss}
    asked |= {"--lora": settings.lora, "--quantize": settings.quantize}
    for flag, given in {**asked, "--precision": settings.precision}.items():
        if given:
            raise FloodmarkError(f"{flag} cannot change a step that the program writes by hand. Change it in the code.")
