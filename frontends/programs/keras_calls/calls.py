"""Stands in for `fit`, `evaluate`, `predict` and the `*_on_batch` methods. Each call becomes a stage."""

import contextlib
import inspect
import weakref
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import tree

from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.memory.host import total_bytes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.absent.absences import Absences
from floodmark.frontends.absent.values import Absent, first_absent, has_absent
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.absent_data import batch_gaps, present_options
from floodmark.frontends.keras.batches import Batches, Specs, arrays_in, batch_of
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.compiling import optimizers_of, slots_of, stored
from floodmark.frontends.keras.copying import copy_of
from floodmark.frontends.keras.environment import tracer
from floodmark.frontends.keras.steps import make_step
from floodmark.frontends.programs.code.compiling import Compiler
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.keras_calls import callbacks
from floodmark.frontends.programs.keras_calls.data import Data, SizesMissing
from floodmark.frontends.programs.keras_calls.saves import Saves
from floodmark.frontends.programs.stages import Recorded, current_place
from floodmark.frontends.programs.values.arrays import LEDGER, array
from floodmark.frontends.programs.values.numbers import FRACTION, Float, known
from floodmark.frontends.source import Stage, StageKind
from floodmark.frontends.syntax.effects import METHODS
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.specs import elements, shapes_in, spec_of
from floodmark.frontends.tracing.user_code import describe

_WORK_OF_A_CALL, _WORK_OF_A_BATCH = 500, 100
_MOST_EPOCHS_LISTED = 100_000


class Calls:
    def __init__(self, follower: Follower, saves: Saves, compiler: Compiler, absences: Absences) -> None:
        self._absences, self._data = absences, Data(follower, absences)
        self._follower, self._saves, self._callbacks = follower, saves, callbacks.Callbacks(compiler)
        self._stages, self._holdings = follower.stages, follower.holdings
        self._results: dict[object, tuple[weakref.ref[Any], Any]] = {}

    def watch(self, module: Any) -> None:
        for method in METHODS:
            wrap((module.Model, method), self._call)
        wrap((module.Model, "compile"), self._compile)

    def _compile(self, original: Original, model: keras.Model, /, *arguments: object, **keywords: object) -> None:
        original(model, *arguments, **keywords)
        self._follower.usage.compile(optimizers_of(model))

    def _call(self, original: Original, model: keras.Model, /, *arguments: object, **keywords: object) -> object:
        method = original.__name__
        bound = inspect.signature(original).bind(model, *arguments, **keywords).arguments
        bound = present_options(bound) if self._absences.causes else bound
        self._follower.begin_dry_run()
        self._follower.finish_step()
        self._stages.begin(_WORK_OF_A_CALL)
        try:
            if method == "fit":
                return self._fit(model, bound)
            with self._standing_in(model, method):
                result, found = self._other(model, method, bound)
        except (Ended, SizesMissing):
            if not self._absences.asked:
                raise
            return self._absences.pending()  # the program goes on, to find the others
        kind, steps = "predict" if "predict" in method else "test", _steps_in(found, bound.get("steps"))
        if hooks := callbacks.hooks_of(callbacks.listed(bound.get("callbacks")), model, {"steps": steps, "epochs": 1}):
            logs = {"outputs": result} if kind == "predict" else _unknowns(model.get_metrics_result())
            self._callbacks.loops["run_pass"](hooks, kind, steps, partial(self._stages.begin, _WORK_OF_A_BATCH), logs)
        return result

    @contextlib.contextmanager
    def _standing_in(self, model: keras.Model, method: str) -> Iterator[None]:
        try:
            if "predict" not in method and not internals.is_compiled(model):
                raise ValueError(f"You must call `compile()` before using {method}")
            with self._follower.unrecorded():
                yield
        except SizesMissing:
            raise
        except Exception as error:  # were the program to catch it, the stage would be lost in silence
            raise Ended(describe(error)) from error

    def _fit(self, model: keras.Model, given: dict[str, Any]) -> Any:
        data, epochs = [given.get(name) for name in ("x", "y", "sample_weight")], known(given.get("epochs", 1))
        held_out, split, test_steps = given.get("validation_data"), given.get("validation_split"), 0
        with self._standing_in(model, "fit"):
            arrays = arrays_in({"x": data[0], "y": data[1], "sample_weight": data[2], "validation_data": held_out})
            if is_split_absent := bool(split) and held_out is None and has_absent(data):
                held_out = data
            elif split and held_out is None:
                cut = int(batch_of(data[0]) * (1 - split))
                data, held_out = (_rows(data, rows) for rows in (slice(cut), slice(cut, None)))
            sizes, weights = (given.get("batch_size"), given.get("steps_per_epoch")), given.get("class_weight")
            found = self._batches(model, "train_step", data, *sizes, epochs=epochs, class_weight=weights)
            names, streams = list(self._result(model, "train_step", found.largest[0])), [(data[0], found)]
            if held_out is not None:
                parts = [*held_out, None, None][:3] if isinstance(held_out, tuple | list) else [held_out, None, None]
                batch = given.get("validation_batch_size") or given.get("batch_size")
                tested = self._batches(model, "test_step", parts, batch, given.get("validation_steps"), validates=True)
                arrays += tested.arrays * (not is_split_absent)
                found.unsized = tested.unsized = (*found.unsized, *tested.unsized * (not is_split_absent))
                streams.append((parts[0], tested))
            arrays += found.arrays
            self._data.begin(streams, epochs - given.get("initial_epoch", 0))
            self._record(model, "training", "fit", found, arrays)
            if held_out is not None:
                names += [f"val_{name}" for name in self._result(model, "test_step", tested.largest[0])]
                self._record(model, "validation", "fit", tested, arrays)
                test_steps = _steps_in(tested, given.get("validation_steps"))
        listed, form = callbacks.listed(given.get("callbacks")), _form(model)
        for filepath in filter(None, (getattr(callback, "filepath", None) for callback in listed)):
            self._saves.checkpoint(model, filepath, {**dict.fromkeys(names, FRACTION), "epoch": epochs, "batch": 1})
        history = vars(model)["history"] = internals.keras_of(model).callbacks.History()
        every, steps = range(given.get("initial_epoch", 0), epochs), _steps_in(found, given.get("steps_per_epoch"))
        history.epoch = list(every[:_MOST_EPOCHS_LISTED])
        history.history = {name: [Float(FRACTION)] * len(history.epoch) for name in names}
        history.set_model(model)
        history.set_params({"epochs": epochs, "steps": steps, "verbose": 0})

        def step() -> None:
            """A callback may thaw layers, or compile the model again."""
            nonlocal form
            self._follower.finish_step()
            self._stages.begin(_WORK_OF_A_BATCH)
            if form != (form := _form(model)):
                with self._standing_in(model, "fit"):
                    self._result(model, "train_step", found.largest[0])
                    self._record(model, "training", "fit", found, arrays)

        if hooks := callbacks.hooks_of(listed, model, history.params):
            self._callbacks.loops["run_epochs"](hooks, every, steps, test_steps, step, _unknowns(names))
        return history

    def _other(self, model: keras.Model, method: str, given: dict[str, Any]) -> tuple[Any, Batches]:
        parts = {name: given.get(name) for name in ("x", "y", "sample_weight")}
        on_batch = method.endswith("on_batch")
        batch = self._data.rows_of(parts["x"]) if on_batch else given.get("batch_size")
        function = "" if "predict" in method else "train_step" if method == "train_on_batch" else "test_step"
        found = self._batches(model, function, list(parts.values()), batch, given.get("steps"), counts=not function)
        found = replace(found, samples=batch, arrays=(), unsized=()) if on_batch else found
        arrays = () if on_batch else (*arrays_in(parts), *found.arrays)
        self._data.begin([(parts["x"], found)])
        if "predict" in method:
            found = replace(found, largest=[specs[:1] for specs in found.largest])
            return self._predict(model, method, found, arrays, first_absent(parts)), found
        trains = method == "train_on_batch"
        names = self._result(model, function, found.largest[0])
        self._record(model, "training" if trains else "evaluation", method, found, arrays)
        logs = _unknowns(names)
        return logs if given.get("return_dict") else list(logs.values()) if len(logs) > 1 else Float(FRACTION), found

    def _predict(
        self, model: keras.Model, method: str, found: Batches, arrays: tuple[Tensor, ...], absent: Absent | None
    ) -> Any:
        batch, place = batch_of(found.largest[0]), current_place()
        if found.samples is None and not found.unsized:
            problem = f"The length of the data at {place} is unknown, so what predict piles up is not counted."
            way_out = (
                "Give predict its `steps`." if absent is None else f"Pass its batches: --dim {absent.about.name}=N"
            )
            self._stages.gap("data", f"{problem} {way_out}")

        def whole(y: Any) -> Tensor:
            shape = [size or 1 for size in y.shape]
            rows = [shape[0] * (found.samples or (1 if found.unsized else batch)) // batch] if shape else []
            return Tensor(f"the results of {method} at {place}", (*rows, *shape[1:]), y.dtype, "dataset")

        specs = self._result(model, "predict_step", found.largest[0])
        results = [whole(y) for y in tree.flatten(specs) if y is not None]
        self._record(model, "prediction", method, found, arrays, results)
        filled = (array(y.shape, np.dtype(object if y.dtype == "string" else y.dtype), y.name) for y in results)
        if absent is not None and found.samples is None:
            filled = (absent.about.derived(shape=(None, *y.shape[1:]), dtype=y.dtype, package="numpy") for y in results)
        return tree.map_structure(lambda y: None if y is None else next(filled), specs)

    def generation(self, model: keras.Model, inputs: object, prompt: int, new_tokens: int) -> None:
        self._stages.begin(_WORK_OF_A_CALL)
        found = Batches([(tree.map_structure(spec_of, inputs),)], None)
        for kind in ("prefill", "decode"):
            self._record(model, kind, "generate", found, (), [], (prompt, new_tokens))

    def _batches(
        self, model: keras.Model, function: str, data: list[Any], batch: Any, steps: Any, **options: Any
    ) -> Batches:
        """`function` is the step that needs labels, if any."""
        takes = partial(self._result, model, function) if function else None
        return self._data.batches(model, data, takes, batch, steps, **options)

    def _result(self, model: keras.Model, function: str, specs: Specs) -> Any:
        """What the step returns, in outline. This builds the model, its metrics and its slots, as the call would."""
        key = id(model), id(getattr(model, "optimizer", None)), function, shapes_in(specs)
        if key not in self._results or self._results[key][0]() is not model:
            self._results[key] = weakref.ref(model), _outline(model, function, specs)
        return self._results[key][1]

    def _record(
        self,
        model: keras.Model,
        kind: StageKind,
        method: str,
        found: Batches,
        arrays: tuple[Tensor, ...],
        results: list[Tensor] | None = None,
        tokens: tuple[int | None, int | None] = (None, None),
    ) -> None:
        place, weights = current_place(), model.weights
        key, usage = (place, kind, _form(model), shapes_in(weights)), self._follower.usage
        usage.use(internals.all_layers(model))
        usage.step(optimizers_of(model) if kind == "training" else ())
        usage.most_used = max(usage.most_used, elements(weights))
        for specs in found.largest:

            def record(specs: Specs = specs) -> Recorded:
                own = [*weights, *(x for o in optimizers_of(model) if kind == "training" for x in slots_of(o))]
                built = Built(
                    copy_of(model), batch=batch_of(specs), data=specs, tokens=tokens, evaluates=results is None
                )
                gpus = self._follower.gpus_of(model)
                built.dataset, built.is_distributed = arrays, gpus is not None
                built.unsized, built.batch_gaps = found.unsized, batch_gaps(found, place)
                built.results = tuple(results or ())
                built.distribution = keras.distribution.distribution()
                stage = Stage(kind, place, batch_of(specs), method, gpus)
                recorded = Recorded(stage, _Tracer(built, stage), id(model))
                recorded.held = [*self._holdings.beside(map(stored, own)), *self._follower.leftovers()]
                recorded.arrays, recorded.feedings = list(map(copy, LEDGER.alive())), self._follower.pipelines.now()
                return recorded

            size, piled = elements(specs), sum(y.nbytes for y in results or ())
            sizes = (
                size + piled + self._holdings.count() + total_bytes([*self._follower.held(), *LEDGER.alive()]),
                size,
                size // max(batch_of(specs), 1),
            )
            self._stages.offer(key, shapes_in(specs), size, sizes, record)


class _Tracer:
    """Traces a copy of the model as it stood at the call."""

    def __init__(self, built: Built, stage: Stage) -> None:
        self._built, self._stage = built, stage

    def __call__(self, settings: Settings) -> Step:
        mode = settings.mode or self._stage.mode
        evaluates = self._built.evaluates and self._stage.kind != "training"
        built = replace(self._built, model=copy_of(self._built.model), evaluates=evaluates, assumptions=[], warnings=[])
        return make_step(lambda _: built, replace(settings, mode=mode))


def _form(model: keras.Model) -> object:
    layers = tuple((type(layer), layer.trainable, layer.compute_dtype) for layer in internals.all_layers(model))
    return layers, type(getattr(model, "optimizer", None))


def _unknowns(names: Iterable[str]) -> dict[str, Float]:
    return dict.fromkeys(names, Float(FRACTION))


def _steps_in(found: Batches, given: int | None) -> int:
    """Of one pass over the data."""
    return given or -(-(found.samples or 1) // batch_of(found.largest[0]))


def _outline(model: keras.Model, function: str, specs: Specs) -> Any:
    data = specs if len(specs) > 1 or isinstance(specs[0], list | tuple) else specs[0]
    is_stock = getattr(type(model), function) is getattr(internals.keras_of(model).Model, function)
    if is_stock and function != "predict_step" and not internals.is_keras_2(model):
        internals.build_for(model, data, with_slots=function == "train_step")
        return model.get_metrics_result()
    return tracer().outline(model, function, data)


def _rows(data: list[Any], rows: slice) -> list[Any]:
    return list(tree.map_structure(lambda array: None if array is None else array[rows], data))
