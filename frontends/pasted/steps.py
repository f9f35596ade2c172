"""The steps that a pasted text would run: its calls of `fit` and their kind, or else its models as they stand."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
from keras import tree

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Tensor
from floodmark.frontends.absent.absences import Absences
from floodmark.frontends.absent.values import Absent, has_absent
from floodmark.frontends.keras import absent_data, feed, internals
from floodmark.frontends.keras.batches import DEFAULT_BATCH, Batches, Specs, batch_of
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.copying import copy_of
from floodmark.frontends.pasted.expressions import LimitError
from floodmark.frontends.source import Place, Stage, StageKind
from floodmark.frontends.tracing.specs import shapes_in

_MOST_STAGES = 12


class Found(NamedTuple):
    stage: Stage
    built: Built


class Steps:
    def __init__(self, absences: Absences) -> None:
        self._absences = absences
        self.found: dict[Hashable, Found] = {}
        self.gaps: list[Gap] = []
        self.models: list[tuple[Place, Any]] = []
        self.has_run = False  # the text calls fit or its kind
        self.output: Any = None  # of the last layer that was applied
        self.is_in_callback = False  # Keras has called one of the text's functions

    def note_model(self, model: Any) -> Any:
        self.models.append((self._absences.place(), model))
        return model

    def note_output(self, output: Any) -> Any:
        self.output = output if isinstance(output, keras.KerasTensor) and not self.is_in_callback else self.output
        return output

    def lose(self, why: str, call: str) -> None:
        place = self._absences.place()
        reason = f"The call of {call} at {place} was not seen: {why}. Give the whole script, as a .py file."
        self.gaps.append(Gap("absent", reason, *place))

    def compile(self, model: Any, arguments: Any, options: Any) -> None:
        given, reasons = absent_data.compile_options(model, arguments, options)
        self.gaps += (Gap("absent", f"At {self._absences.place()}: {x}", *self._absences.place()) for x in reasons)
        model.compile(**given)

    def run(self, model: Any, method: str, given: dict[str, Any]) -> Any:
        given, self.has_run = absent_data.present_options(given), True
        data = [self._as_absent(given.get(name), name) for name in ("x", "y")]
        batch = given.get("batch_size")
        if on_batch := method.endswith("on_batch"):
            rows = next(x for x in tree.flatten(data) if x is not None).about.axis(0)
            batch = self._absences.size(rows) if isinstance(rows, Absent) else rows
        kind: StageKind = (
            "prediction" if "predict" in method else "training" if method in ("fit", "train_on_batch") else "evaluation"
        )
        found = self._batches(model, data, batch, given.get("steps") or given.get("steps_per_epoch"), kind)
        if on_batch:
            found = replace(found, arrays=(), unsized=(), samples=batch)
        if (held_out := given.get("validation_data")) is not None:
            parts = [*held_out, None][:2] if isinstance(held_out, tuple | list) else [held_out, None]
            parts = [self._as_absent(x, "validation_data") for x in parts]
            tested = self._batches(
                model, parts, given.get("validation_batch_size") or batch, given.get("validation_steps"), "validation"
            )
            found = replace(found, arrays=found.arrays + tested.arrays, unsized=found.unsized + tested.unsized)
            self._add(model, kind, method, found)
            if batch_of(tested.largest[0]) > batch_of(found.largest[0]):
                self._add(model, "validation", method, replace(tested, arrays=found.arrays, unsized=found.unsized))
        self._add(model, kind, method, found)
        return self._absences.unlisted(f"the result of {method}", method, package="numpy")

    def _as_absent(self, data: Any, name: str) -> Any:
        """A literal, or the `...` of a post, tells nothing."""
        return data if data is None or has_absent(data) else self._absences.unlisted("data", name)

    def _batches(self, model: Any, data: list[Any], batch: Any, steps: Any, kind: StageKind) -> Batches:
        takes = None if kind == "prediction" else partial(_takes, model)
        return absent_data.absent_batches(model, data, batch, steps, takes, validates=kind == "validation")

    def _add(self, model: Any, kind: StageKind, method: str, found: Batches, place: Place | None = None) -> None:
        place, specs = place or self._absences.place(), found.largest[0]
        key = place, kind, shapes_in(specs), shapes_in(model.weights), len(model.trainable_weights)
        if key in self.found or self._absences.asked:
            return
        built = Built(copy_of(model), batch=batch_of(specs), data=specs, dataset=found.arrays, unsized=found.unsized)
        built.evaluates, built.batch_gaps = kind in ("validation", "evaluation"), absent_data.batch_gaps(found, place)
        if kind == "prediction":
            built.results = _results(model, specs, found)
            if found.samples is None and not found.unsized:
                problem = f"The length of the data at {place} is unknown, so what predict piles up is not counted."
                built.gaps.append(Gap("data", f"{problem} Give predict its `steps`.", *place))
        self._keep(key, Found(Stage(kind, place, batch_of(specs), method), built))

    def _keep(self, key: Hashable, found: Found) -> None:
        if len(self.found) == _MOST_STAGES:
            raise LimitError(
                f"The code has over {_MOST_STAGES} distinct steps, which is the limit. Save it as a .py file."
            )
        self.found[key] = found

    def add_models(self, batch: int | None) -> None:
        """For a text that runs no step: each model that is no part of another."""
        inner = {id(x) for _, model in self.models for x in internals.all_layers(model)[1:]}
        whole = [(place, x) for place, x in self.models if id(x) not in inner and x.layers]
        compiled = [(place, x) for place, x in whole if internals.is_compiled(x)]
        weights = [{id(w) for w in x.weights} for _, x in whole]
        for place, model in compiled or whole:
            own = {id(w) for w in model.weights}
            if compiled or not any(own < others for others in weights) or not own:
                size = batch or feed.fixed_batch(model) or DEFAULT_BATCH
                built = Built(model, batch=size, data=self._open_inputs(model, size))
                self._keep(id(model), Found(Stage("training", place, size, "fit"), built))

    def _open_inputs(self, model: Any, batch: int) -> Specs | None:
        """Where other sizes are asked for, an input's are asked for with them."""
        if not (self._absences.asked or self._absences.axes_given("input.shape", 1)):
            return None
        return (absent_data.input_specs(model, self._absences.unlisted("the name input", "input"), batch),)


def _takes(model: Any, specs: Specs) -> None:
    """A pasted model has Keras's own step, which takes labels if it has a loss."""
    if len(specs) == 1 and getattr(model, "loss", None) is not None:
        raise ValueError("The step needs labels")


def _results(model: Any, specs: Specs, found: Batches) -> tuple[Tensor, ...]:
    outputs = tree.flatten(feed.output_specs(model, specs[0]))
    rows = found.samples or (1 if found.unsized else batch_of(specs))
    return tuple(
        Tensor("the results of predict", (rows, *(x or 1 for x in y.shape[1:])), y.dtype, "dataset") for y in outputs
    )
