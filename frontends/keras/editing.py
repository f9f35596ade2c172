"""Applies an edit to a model. Tests hold each case to the code that the advice prints for it."""

from importlib import import_module
from typing import Any

import keras

from floodmark.analyzer.settings import Edit
from floodmark.frontends.frameworks.choice import keras_backend
from floodmark.frontends.keras import edits, internals
from floodmark.frontends.keras.recipes import for_backend
from floodmark.frontends.keras.recipes.pool import pool
from floodmark.frontends.keras.recipes.prefill_in_chunks import prefill_in_chunks
from floodmark.frontends.keras.recipes.recompute import recompute
from floodmark.frontends.keras.recipes.reconfigure import reconfigure
from floodmark.frontends.keras.recipes.unwrap import unwrap
from floodmark.frontends.tracing.generation import PrefillInChunks


def edited(model: keras.Model, edit: Edit) -> Any:
    """The changed model, which may be `model` itself."""
    match edit:
        case edits.ForTheBuilder():
            return model
        case edits.UseOptimizer(name, arguments):
            return _compiled(model, model, arguments, optimizer=getattr(keras.optimizers, name)())
        case edits.AccumulateGradients(steps, arguments):
            inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
            optimizer = type(inner).from_config({**inner.get_config(), "gradient_accumulation_steps": steps})
            return _compiled(model, model, arguments, optimizer=optimizer)
        case edits.TurnXlaOff(arguments):
            model.jit_compile = False
            return _compiled(model, model, arguments, jit_compile=False)
        case edits.UseSparseLoss(softmax_layer, arguments):
            if softmax_layer is not None:
                model.get_layer(softmax_layer).activation = keras.activations.linear
            from_logits = softmax_layer is not None or getattr(model.loss, "from_logits", False)
            return _compiled(model, model, arguments, loss=keras.losses.SparseCategoricalCrossentropy(from_logits))
        case edits.Unwrap(names, arguments):
            return _compiled(unwrap(model, list(names)), model, arguments)
        case edits.Pool(names, axes, arguments):
            pooling = getattr(keras.layers, f"GlobalAveragePooling{axes}D")
            return _compiled(pool(model, list(names), pooling), model, arguments)
        case edits.Reconfigure(names, wanted, batch_shape, arguments):
            return _compiled(reconfigure(model, list(names), dict(wanted), batch_shape), model, arguments)
        case edits.Recompute(stretches, arguments):
            return _compiled(recompute(model, list(stretches), _own("recomputed").Recomputed), model, arguments)
        case PrefillInChunks(tokens):
            return prefill_in_chunks(model, tokens)
        case edits.ChunkHead(name, chunks):
            return _own("chunk_head").chunk_head(model, name, chunks)
    raise TypeError(f"{edit!r} is no change to a Keras model")


def _own(recipe: str) -> Any:
    return import_module(f"floodmark.frontends.keras.recipes.{for_backend(recipe, keras_backend().name)}")


def _compiled(model: keras.Model, like: Any, arguments: edits.CompileArguments, **changed: object) -> Any:
    if arguments is not None:
        optimizer = changed.pop("optimizer", None) or type(like.optimizer).from_config(like.optimizer.get_config())
        kept = {
            name: internals.compile_options(like).get(name) for name, x in arguments.items() if x == edits.AS_BEFORE
        }
        given = {"loss": like.loss, "jit_compile": like.jit_compile, **arguments, **kept, **changed}
        model.compile(optimizer, **given)
    return model
