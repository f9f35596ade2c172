"""What is analysed of a program: its stages, or a model, function or layers that it defines."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import keras

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.host import total_bytes
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Step
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.keras.function import function_builder, is_model, plain_framework, refuse_dims, require_model
from floodmark.frontends.keras.steps import make_step
from floodmark.frontends.keras.twin import twin_of
from floodmark.frontends.programs.messages import Stage
from floodmark.frontends.programs.program import Program
from floodmark.frontends.programs.resident import GRAIN
from floodmark.frontends.programs.stages import Recorded
from floodmark.frontends.saved.load import load
from floodmark.frontends.versions import process_bytes

_ABSENT = object()
_LISTED = 8
_ISOLATED_BY = {
    "landlock": ["The program ran without namespaces: Python's writes were redirected, and all others denied."],
    "python": ["The program ran without the kernel's isolation: only Python's and the usual writes were redirected."],
}
_TRAINS = re.compile(r"\.(fit|train_on_batch)\(|GradientTape|\.backward\(|\bgrad\(|value_and_grad")


class Target:
    def __init__(self, program: Program) -> None:
        self._program, self._job = program, program.job
        self._recorded: list[Recorded] = []
        self._builder: Builder | None = None
        self._warnings: list[str] = []
        if self._job.saved:
            self._find_layers()
        elif self._job.name:
            self._find_name(self._job.name)
        else:
            self._find_stages()
        self._numbers = copy.copy(internals.thread_state().get(internals.LAYER_NUMBERS))

    @property
    def stages(self) -> list[Stage]:
        return [recorded.stage for recorded in self._recorded]

    def step(self, settings: Settings) -> Step:
        if settings.precision == self._job.settings.precision and self._recorded and self._is_by_hand(settings):
            settings = replace(settings, precision=None)  # the program ran under it
        if settings.stage:
            step = self._stage(self._recorded[settings.stage - 1], settings)
        elif traced := [recorded for recorded in self._recorded if recorded.model]:  # in a mode that it never runs
            step = traced[-1].step(settings)
        else:
            step = make_step(self._build, settings)
        step.warnings[:0] = self._warnings
        return step

    def _is_by_hand(self, settings: Settings) -> bool:
        return bool(settings.stage and not self._recorded[settings.stage - 1].model)

    def _stage(self, recorded: Recorded, settings: Settings) -> Step:
        step = recorded.step(settings)
        step.graph.inputs += map(replace, recorded.held)
        step.kept_arrays = tuple(recorded.arrays)
        stages = self._program.stages
        others = max(recorded.own_bytes - total_bytes(step.dataset), 0) // GRAIN * GRAIN
        step.process_bytes = process_bytes() + others
        step.loading_bytes = max((stages.resident.loading or 0) - others, 0)
        step.assumptions += [*stages.assumptions, *_ISOLATED_BY.get(self._program.scratch.level, ())]
        if others:
            step.assumptions.append(f"The program's other data and imports took {format_bytes(others)} of RAM here.")
        return step

    def _build(self, settings: Settings) -> Built:
        if self._numbers:
            internals.thread_state()[internals.LAYER_NUMBERS] = copy.copy(self._numbers)
        built = (self._builder or self._model_builder(self._only_model()))(settings)
        self._program.dry_run.begin()  # tracing runs the model's own code on no data
        return built

    def _find_stages(self) -> None:
        program = self._program
        program.run(as_main=True)
        self._recorded = program.stages.all()
        trains = any(stage.kind == "training" for stage in self.stages)
        source = "\n".join(cell.code for cell in self._job.cells if not cell.is_history)
        if not self._recorded and (in_children := program.scratch.notes("child")):
            raise FloodmarkError(
                f"{self._job.path} runs no step itself. {in_children[0]} "
                "Give floodmark the script that the child runs, or have this one call the child's function directly."
            )
        if not self._recorded or (not trains and _TRAINS.search(source)):
            self._raise_failure()
        self._warnings = list(program.warnings())
        if not self._recorded:
            self._builder = self._model_builder(self._only_model())
            self._warnings.append(f"{self._job.path.name} runs no step, so its model is analysed as it would be run.")

    def _find_name(self, name: str) -> None:
        """It may be defined only under `if __name__ == "__main__"`."""
        program, (first, *attributes) = self._program, name.split(".")
        has_guard = any("__main__" in cell.code for cell in self._job.cells)
        for as_main in (False, True) if has_guard and not self._is_guarded(first) else (has_guard,):
            program.run(as_main=as_main)
            found = program.namespace.get(first, _ABSENT)
            found = reduce(lambda owner, key: getattr(owner, key, _ABSENT), attributes, found)
            if found is not _ABSENT or program.stages.steps or program.failure:
                break
        self._recorded = [recorded for recorded in program.stages.all() if recorded.model == id(found)]
        if found is _ABSENT or not program.stages.steps:
            self._raise_failure()
        if found is _ABSENT:
            raise FloodmarkError(f"{self._job.path} does not define {name!r}. {self._offer()}")
        program.compiler.unreached.clear()
        self._warnings = list(program.warnings())
        is_module = any(cls.__name__ in ("Module", "Layer") for cls in type(found).__mro__)
        if callable(found) and not (is_module or plain_framework(found)):
            self._builder = function_builder(found)
        else:
            self._builder = self._model_builder(require_model(found, f"{name} in {self._job.path} is"))

    def _is_guarded(self, name: str) -> bool:
        """Whether only indented lines define it, so that one run as the main program will do."""
        unindented = re.compile(rf"^(?!\s|#).*\b{re.escape(name)}\b|^from .* import \*", re.MULTILINE)
        return not any(unindented.search(cell.code) for cell in self._job.cells)

    def _find_layers(self) -> None:
        program, saved = self._program, self._job.saved
        assert saved
        program.run(as_main=False)
        if not program.stages.steps:
            self._raise_failure()

        def build(settings: Settings) -> Built:
            refuse_dims(settings, "A saved model")
            return load(saved, keras.saving.get_custom_objects() | program.namespace, self._job.trust)

        self._builder = build

    def _raise_failure(self) -> None:
        if self._program.failure:
            notes = [*dict.fromkeys(self._program.scratch.notes("child", "held back"))][-2:]
            raise FloodmarkError(
                " ".join([f"{self._job.path} failed{self._program.failure}", *(f"({x})" for x in notes)])
            )

    def _model_builder(self, model: Any) -> Callable[[Settings], Built]:
        def build(settings: Settings) -> Built:
            refuse_dims(settings, f"The model in {self._job.path}")
            return Built(model if plain_framework(model) else twin_of(model))

        return build

    def _only_model(self) -> Any:
        """The one that is no part of another."""
        models = {id(value): value for value in self._program.namespace.values() if is_model(value)}
        parts = {id(layer) for model in models.values() for layer in internals.all_layers(model)[1:]}
        whole = [model for key, model in models.items() if key not in parts]
        if not whole:
            plain = {id(x): x for x in self._program.namespace.values() if plain_framework(x) == "torch"}
            whole = [module for module in plain.values() if any(True for _ in module.parameters())]
        if len(whole) != 1:
            left = "several models" if whole else "no Keras model"
            raise FloodmarkError(f"{self._job.path} runs no such step, and leaves {left}. {self._offer()}")
        return whole[0]

    def _offer(self) -> str:
        namespace = self._program.namespace
        own = (name for name, x in namespace.items() if is_model(x) or getattr(x, "__globals__", None) is namespace)
        names = [name for name in own if name[0] != "_"]
        listed = f" It has: {', '.join(names[:_LISTED])}{', ...' if len(names) > _LISTED else ''}" if names else ""
        return f"Name a function or variable, as in {self._job.path.name}:NAME.{listed}"
