"""Gives a built model the optimizer, loss and precision that were asked for, or likely ones."""

import json
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.feed import loss_name

PRECISIONS = ("float32", "float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16")
_LOSS_FOR_ACTIVATION = {"softmax": "sparse_categorical_crossentropy", "sigmoid": "binary_crossentropy"}


def policy_named(precision: str) -> Any:
    if precision not in PRECISIONS:
        raise FloodmarkError(f"The precision {precision!r} is unknown. Use one of: {', '.join(PRECISIONS)}.")
    return keras.DTypePolicy(precision)


def apply_precision(model: Any, precision: str) -> None:
    """For a model that the global policy did not reach: one that was loaded, or built earlier."""
    policy = policy_named(precision)
    if model.dtype_policy.name == precision and any(layer.dtype_policy.name == precision for layer in model.layers):
        return
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.InputLayer) or "float" not in layer.compute_dtype:
            continue
        # Normalisation layers keep float32 variables, which they do not cast, under a half-precision policy.
        for variable in layer._trainable_variables + layer._non_trainable_variables:
            if variable._autocast and variable.dtype == layer.variable_dtype != policy.variable_dtype:
                variable._dtype, variable._value = policy.variable_dtype, None
                variable._initialize_with_initializer(keras.initializers.Zeros())
        layer.dtype_policy = policy


def ensure_compiled(built: Built, settings: Settings) -> None:
    model = built.model
    compiled = getattr(model, "compiled", False)
    optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None)
    if compiled and not (settings.optimizer or settings.loss or settings.precision):
        return
    if settings.optimizer:
        optimizer = _named(keras.optimizers.get, settings.optimizer, "optimizer", "adam, adamw, sgd or rmsprop")
    elif optimizer is None:
        optimizer = keras.optimizers.Adam()
        built.assumptions.append("The model is not compiled: the optimizer is taken to be Adam (see --optimizer).")
    else:
        optimizer = fresh(getattr(optimizer, "inner_optimizer", optimizer))
    if settings.loss:
        loss = _named(keras.losses.get, settings.loss, "loss", "mse or sparse_categorical_crossentropy")
    elif not compiled and type(model).train_step is keras.Model.train_step:
        loss = _likely_loss(model)
        built.assumptions.append(f"The model is not compiled: the loss is taken to be {loss_name(loss)} (see --loss).")
    options = dict(model._compile_config.config) if compiled and hasattr(model, "_compile_config") else {}
    if settings.loss and options.get("metrics") != ["accuracy"]:
        options["metrics"] = model._compile_metrics = None  # they may expect the other loss's labels
    keras.Model.compile(model, **options | {"optimizer": optimizer, "loss": loss})


def plain_arguments(model: Any) -> dict[str, object]:
    """The metrics and loss weights, where they can be written down as literals."""
    given = model._compile_config.config if hasattr(model, "_compile_config") else {}
    values = {name: given.get(name) for name in ("loss_weights", "metrics", "weighted_metrics")}
    return {
        name: json.loads(json.dumps(value))
        for name, value in values.items()
        if value and all(isinstance(part, str | int | float) for part in tree.flatten(value))
    }


def fresh(optimizer: Any) -> Any:
    return type(optimizer).from_config(optimizer.get_config())


def optimizers_of(model: Any) -> list[Any]:
    """A custom `train_step` may use several, under any name."""
    found = {id(item): item for item in vars(model).values() if isinstance(item, keras.Optimizer)}
    inner = [item.inner_optimizer for item in found.values() if hasattr(item, "inner_optimizer")]
    return [*found.values(), *inner]


def _named(lookup: Any, name: str, kind: str, examples: str) -> Any:
    try:
        return lookup(name)
    except (ValueError, TypeError, tf.errors.OpError):
        raise FloodmarkError(f"Keras has no {kind} named {name!r}. Use a name such as {examples}.") from None


def _likely_loss(model: Any) -> Any:
    outputs = getattr(model, "_outputs", None)
    last = [y._keras_history.operation for y in outputs] if outputs else model.layers[-1:]
    losses = [_LOSS_FOR_ACTIVATION.get(_activation(layer), "mean_squared_error") for layer in last]
    if outputs and len(losses) > 1:
        return tree.pack_sequence_as(model._outputs_struct, losses)
    return losses[0] if losses else "mean_squared_error"


def _activation(layer: Any) -> str:
    while isinstance(layer, keras.Model | keras.layers.TimeDistributed) and getattr(layer, "layers", True):
        layer = layer.layers[-1] if isinstance(layer, keras.Model) else layer.layer
    return str(getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__.lower()))
