"""From a builder to a Step: build without weights, compile, feed, trace."""

import re
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph import Tensor
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Step
from floodmark.frontends.keras import compiling, feed, gpu, internals, versions
from floodmark.frontends.keras.batches import DEFAULT_BATCH
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.keras.editing import edited
from floodmark.frontends.keras.folding import fold_long_wrappers
from floodmark.frontends.keras.tags import Tags
from floodmark.frontends.keras.trace import batch_tensors, to_graph, trace, variables_of
from floodmark.frontends.keras.vectorization import skip_tokenizing
from floodmark.frontends.keras.weightless import RUNNABLE_BYTES, TooLargeToRun, read_absent_weight, weightless


def make_step(builder: Builder, settings: Settings) -> Step:
    announce("Building the model")
    if settings.precision:
        keras.config.set_dtype_policy(compiling.policy_named(settings.precision))
    with gpu.jit_left_open():
        built = _build(builder, settings)
    try:
        with weightless(), gpu.jit_left_open():
            return _trace_step(built, settings)
    except FloodmarkError:
        raise
    except Exception as error:
        suspects = "".join(f" {warning}" for warning in versions.newer_versions())
        raise FloodmarkError(f"Tracing {built.model.name} failed: {_gist(error)}{suspects}") from error


def _build(builder: Builder, settings: Settings) -> Built:
    """A builder that reads its weights gets a second try, with real weights."""
    for allowance in (0, RUNNABLE_BYTES):
        internals.thread_state().pop(internals.LAYER_NUMBERS, None)
        with weightless(allowance) as absent:
            try:
                return builder(settings)
            except Exception as error:
                if not (absent and read_absent_weight(error)):
                    raise
    raise TooLargeToRun


def _trace_step(built: Built, settings: Settings) -> Step:
    mode = settings.mode or "training"
    if settings.precision:
        compiling.apply_precision(built.model, settings.precision)
    has_loss, unedited = mode == "training" or built.evaluates, built.model
    if has_loss:
        compiling.ensure_compiled(built, settings)
    for edit in settings.edits:
        built.model = edited(built.model, edit)
    model = built.model
    if has_loss and not internals.is_compiled(model):
        model.compile(**internals.compile_options(unedited))
    batch = settings.batch or built.batch or feed.fixed_batch(model) or DEFAULT_BATCH
    inputs = feed.input_specs(built, settings, batch)
    fold_long_wrappers(model)
    skip_tokenizing(built)
    outputs = feed.output_specs(model, inputs) if has_loss or not model.built else None
    if mode == "training" and type(model).train_step is keras.Model.train_step and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    tags = Tags()
    tags.watch(model)
    choice = gpu.choose(model, tags, settings, built.is_distributed)

    announce("Tracing the step")
    with gpu.as_on(choice.card, choice.cudnn):
        if has_loss:
            function = model.train_step if mode == "training" else model.test_step
            traced, data = _first_that_traces(function, feed.batches(built, inputs, outputs, batch), tags)
        else:
            traced, data = _first_that_traces(model.predict_step, [(inputs,)], tags)
    variables = variables_of([model], compiling.optimizers_of(model) if mode == "training" else [], tags)
    fed = batch_tensors(data, {layer.name for layer in tags.layers})
    graph, warnings = to_graph(traced, variables, fed, tags, choice)
    graph.inputs += _batches_ahead(model, fed, predicts=not has_loss)

    optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None)
    return Step(
        graph,
        mode,
        batch,
        choice.runtime,
        versions.runtime_version(model),
        parameters=sum(prod(weight.shape) for weight in model.weights),
        layers=tags.layers,
        framework="keras",
        dims=built.dims,
        input_shapes={spec.name: tuple(spec.shape) for spec in tree.flatten(inputs)},
        optimizer=type(getattr(optimizer, "inner_optimizer", optimizer)).__name__ if optimizer else None,
        loss=compiling.loss_name(loss) if loss else None,
        compile_arguments=compiling.plain_arguments(model),
        editable=not internals.is_keras_2(model),
        dataset=built.dataset,
        process_bytes=versions.process_bytes(),
        assumptions=[*built.assumptions, *choice.reasons],
        warnings=[*built.warnings, *warnings, *_unmodelled(model, settings), *versions.newer_versions()],
    )


def _batches_ahead(model: Any, fed: list[Tensor], predicts: bool) -> list[Tensor]:
    """With steps_per_execution, a step fetches the next batch as it starts, and a prediction all of them first."""
    steps = int(getattr(model, "steps_per_execution", None) or 1)
    count = steps - 1 if predicts and not internals.is_keras_2(model) else min(steps - 1, 1)
    return [replace(x, name=f"{x.name} (fetched ahead)", category="scratch", count=count) for x in fed if count]


def _unmodelled(model: Any, settings: Settings) -> list[str]:
    asked = {
        "run_eagerly=True": getattr(model, "run_eagerly", False),
        "jit_compile=True on a CPU": settings.card is None and internals.jit_setting(model) is True,
    }
    return [f"{what} is not modelled: this is the step without it." for what, is_asked in asked.items() if is_asked]


def _first_that_traces(function: Any, candidates: Iterable[Any], tags: Tags) -> tuple[Any, Any]:
    errors = []
    for data in candidates:
        tags.forget_trace()
        try:
            return trace(function, data)[0], data
        except (ValueError, TypeError, IndexError, KeyError, tf.errors.OperatorNotAllowedInGraphError) as error:
            errors.append(error)
    raise errors[0]


def _gist(error: Exception) -> str:
    """Keras wraps the cause in colour codes, and follows it with every argument of the call."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split("Arguments received by")[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"
