"""What is analysed of a program: its stages, or a model, function or layers that it defines."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import Framework, Step
from floodmark.analyzer.memory.host import total_bytes
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.frameworks.models import backend_owning, is_keras_model, own_model_step
from floodmark.frontends.frameworks.versions import process_bytes
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.keras.copying import copy_of
from floodmark.frontends.keras.function import function_builder, require_model
from floodmark.frontends.keras.source import built_step
from floodmark.frontends.programs.messages import Outline
from floodmark.frontends.programs.program import Program
from floodmark.frontends.programs.resident import GRAIN
from floodmark.frontends.programs.stages import Recorded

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
        self._has_builder = False
        self._warnings: list[str] = []
        if self._job.load_saved:
            self._find_layers()
        elif self._job.name:
            self._find_name(self._job.name)
        else:
            self._find_stages()
        self._numbers = _keras().layer_numbers() if "keras" in sys.modules else None

    @property
    def outline(self) -> Outline:
        framework: Framework = "keras" if "keras" in sys.modules else self._program.follower.backend.name
        return Outline([recorded.stage for recorded in self._recorded], framework, self._has_builder)

    def step(self, settings: Settings) -> Step:
        if settings.stage:
            step = self._stage(self._recorded[settings.stage - 1], settings)
        elif traced := [recorded for recorded in self._recorded if recorded.model]:  # in a mode that it never runs
            step = traced[-1].step(settings)
        else:
            step = self._model_step(settings)
        step.warnings[:0] = self._warnings
        return step

    def _model_step(self, settings: Settings) -> Step:
        if "keras" not in sys.modules:
            with self._program.follower.running(), self._program.follower.unrecorded():
                built = self._build(settings)
            if owner := backend_owning(built.model):
                return replace(own_model_step(owner, built.model, (), settings), dims=built.dims)
        return built_step(self._build, settings)

    def _stage(self, recorded: Recorded, settings: Settings) -> Step:
        step = recorded.step(settings)
        step.graph.inputs += map(replace, recorded.held)
        step.host.kept_arrays = tuple(recorded.arrays)
        stages = self._program.stages
        others = max(recorded.own_bytes - total_bytes(step.host.dataset), 0) // GRAIN * GRAIN
        step.host.process_bytes = process_bytes(self._program.follower.backend) + others
        step.host.loading_bytes = max((stages.resident.loading or 0) - others, 0)
        step.assumptions += [*stages.assumptions, *_ISOLATED_BY.get(self._program.scratch.level, ())]
        if others:
            step.assumptions.append(f"The program's other data and imports took {format_bytes(others)} of RAM here.")
        return step

    def _build(self, settings: Settings) -> Built:
        if self._numbers:
            _keras().set_layer_numbers(self._numbers)
        built = (self._builder or self._model_builder(self._only_model()))(settings)
        self._program.dry_run.begin()  # tracing runs the model's own code on no data
        return built

    def _find_stages(self) -> None:
        program = self._program
        program.run(as_main=True)
        self._recorded = program.stages.all()
        trains = any(recorded.stage.kind == "training" for recorded in self._recorded)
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
        if callable(found) and not (is_module or backend_owning(found)):
            self._builder, self._has_builder = function_builder(found), True
        else:
            self._builder = self._model_builder(require_model(found, f"{name} in {self._job.path} is"))

    def _is_guarded(self, name: str) -> bool:
        """Whether only indented lines define it, so that one run as the main program will do."""
        unindented = re.compile(rf"^(?!\s|#).*\b{re.escape(name)}\b|^from .* import \*", re.MULTILINE)
        return not any(unindented.search(cell.code) for cell in self._job.cells)

    def _find_layers(self) -> None:
        program, load = self._program, self._job.load_saved
        assert load
        program.run(as_main=False)
        if not program.stages.steps:
            self._raise_failure()
        self._builder = lambda _: load(sys.modules["keras"].saving.get_custom_objects() | program.namespace)

    def _raise_failure(self) -> None:
        if self._program.failure:
            notes = [*dict.fromkeys(self._program.scratch.notes("child", "held back"))][-2:]
            raise FloodmarkError(
                " ".join([f"{self._job.path} failed{self._program.failure}", *(f"({x})" for x in notes)])
            )

    def _model_builder(self, model: object) -> Callable[[Settings], Built]:
        return lambda _: Built(model if backend_owning(model) else copy_of(model))

    def _only_model(self) -> Any:
        """The one that is no part of another."""
        models = {id(value): value for value in self._program.namespace.values() if is_keras_model(value)}
        parts = {id(layer) for model in models.values() for layer in _keras().all_layers(model)[1:]}
        whole = [model for key, model in models.items() if key not in parts]
        if not whole:
            plain = {
                id(x): x for x in self._program.namespace.values() if backend_owning(x) and hasattr(x, "parameters")
            }
            whole = [module for module in plain.values() if any(True for _ in module.parameters())]
        if len(whole) != 1:
            left = "several models" if whole else "no Keras model"
            raise FloodmarkError(f"{self._job.path} runs no such step, and leaves {left}. {self._offer()}")
        return whole[0]

    def _offer(self) -> str:
        namespace = self._program.namespace
        own = (
            name for name, x in namespace.items() if is_keras_model(x) or getattr(x, "__globals__", None) is namespace
        )
        names = [name for name in own if name[0] != "_"]
        listed = f" It has: {', '.join(names[:_LISTED])}{', ...' if len(names) > _LISTED else ''}" if names else ""
        return f"Name a function or variable, as in {self._job.path.name}:NAME.{listed}"


def _keras() -> ModuleType:
    """Only for a program that has imported Keras."""
    return import_module("floodmark.frontends.keras.internals")
