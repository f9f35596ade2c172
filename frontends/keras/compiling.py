"""Gives a built model the optimizer, loss and precision that were asked for, or likely ones."""

import json
from typing import Any

import keras
from keras import tree

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.choice import keras_backend
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.built import Built
from floodmark.frontends.keras.edits import AS_BEFORE

PRECISIONS = ("float32", "float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16")
# Keras turns jit_compile="auto" into False on a machine with no GPU. This is as false, but can be told apart.
AUTO = 0
_LOSS_FOR_ACTIVATION = {"softmax": "sparse_categorical_crossentropy", "sigmoid": "binary_crossentropy"}


def policy_named(precision: str) -> Any:
    if precision not in PRECISIONS:
        raise FloodmarkError(f"The precision {precision!r} is unknown. Use one of: {', '.join(PRECISIONS)}.")
    return keras.DTypePolicy(precision)


def apply_precision(model: keras.Model, precision: str) -> None:
    """For a model that the global policy did not reach: one that was loaded, or built earlier."""
    policy = policy_named(precision)
    if internals.is_keras_2(model):
        raise FloodmarkError("--precision cannot change a Keras 2 model. Set its policy in the code that builds it.")
    if model.dtype_policy.name == precision and any(layer.dtype_policy.name == precision for layer in model.layers):
        return
    for layer in internals.all_layers(model):
        if isinstance(layer, keras.layers.InputLayer) or "float" not in layer.compute_dtype:
            continue
        internals.retype_variables(layer, policy.variable_dtype)
        quantization, is_quantized, _ = layer.dtype_policy.name.rpartition("_from_")
        layer.dtype_policy = f"{quantization}_from_{precision}" if is_quantized else policy


def reopen_jit(model: keras.Model) -> None:
    """For a model that was compiled elsewhere, where TensorFlow's False may have stood for "auto"."""
    if internals.jit_setting(model) is False and keras_backend().has_graph_mode and not internals.is_keras_2(model):
        internals.set_jit(model, AUTO)
        internals.compile_options(model)["jit_compile"] = AUTO


def ensure_compiled(built: Built, settings: Settings) -> None:
    model = built.model
    compiled, keras = internals.is_compiled(model), internals.keras_of(model)
    optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None)
    if compiled and not any(
        (
            settings.changes.optimizer,
            settings.changes.loss,
            settings.changes.precision,
            settings.changes.lora,
            settings.changes.quantize,
        )
    ):
        return
    if settings.changes.optimizer:
        optimizer = _named(keras.optimizers.get, settings.changes.optimizer, "optimizer", "adam, adamw, sgd or rmsprop")
    elif optimizer is None:
        optimizer = keras.optimizers.Adam()
        built.assumptions.append("The model is not compiled: the optimizer is taken to be Adam (see --optimizer).")
    else:
        optimizer = fresh(getattr(optimizer, "inner_optimizer", optimizer))
    if settings.changes.loss:
        loss = _named(keras.losses.get, settings.changes.loss, "loss", "mse or sparse_categorical_crossentropy")
    elif not compiled and type(model).train_step is keras.Model.train_step:
        loss = likely_loss(model)
        built.assumptions.append(f"The model is not compiled: the loss is taken to be {loss_name(loss)} (see --loss).")
    options = dict(internals.compile_options(model)) if compiled else {}
    if settings.changes.loss and options.get("metrics") != ["accuracy"]:
        options["metrics"] = None  # they may expect the other loss's labels
        internals.forget_metrics(model)
    keras.Model.compile(model, **options | {"optimizer": optimizer, "loss": loss})


def plain_arguments(model: keras.Model) -> dict[str, object]:
    """The metrics and loss weights, as literals where they can be written down."""
    given = internals.compile_options(model)
    values = {name: given.get(name) for name in ("loss_weights", "metrics", "weighted_metrics")}
    return {
        name: json.loads(json.dumps(value))
        if all(isinstance(x, str | int | float) for x in tree.flatten(value))
        else AS_BEFORE
        for name, value in values.items()
        if value
    }


def fresh(optimizer: keras.Optimizer) -> Any:
    return type(optimizer).from_config(optimizer.get_config())


def optimizers_of(model: keras.Model) -> list[Any]:
    """A custom `train_step` may use several, under any name."""
    found = {id(item): item for item in vars(model).values() if is_optimizer(item)}
    inner = [item.inner_optimizer for item in found.values() if hasattr(item, "inner_optimizer")]
    return [*found.values(), *inner]


def optimizer_classes(module: Any) -> list[Any]:
    """`module` is keras or tf_keras."""
    return [module.optimizers.Optimizer, *([] if module is keras else [module.optimizers.legacy.Optimizer])]


def only_prepares_data(layer: keras.Layer) -> bool:
    parts = (type(part) for part in internals.all_layers(layer) if not hasattr(part, "fit"))
    kinds = [kind for kind in parts if kind.__name__ != "InputLayer"]
    return bool(kinds) and all(".preprocessing." in kind.__module__ for kind in kinds)


def is_optimizer(item: object) -> bool:
    return not isinstance(item, type) and hasattr(type(item), "apply_gradients")


def slots_of(optimizer: keras.Optimizer) -> list[Any]:
    variables = optimizer.variables
    return list(variables if isinstance(variables, list) else variables())  # a method in Keras 2's legacy optimizers


def stored(variable: keras.Variable) -> Any:
    """The TensorFlow variable that holds it. On another backend, itself."""
    return variable.value if isinstance(variable, keras.Variable) and keras_backend().has_graph_mode else variable


def loss_name(loss: object) -> str:
    if tree.is_nested(loss):
        return ", ".join(loss_name(part) for part in tree.flatten(loss) if part is not None)
    return str(loss if isinstance(loss, str) else getattr(loss, "name", None) or getattr(loss, "__name__", "custom"))


def _named(lookup: Any, name: str, kind: str, examples: str) -> Any:
    try:
        return lookup(name)
    except (ValueError, TypeError):
        raise FloodmarkError(f"Keras has no {kind} named {name!r}. Use a name such as {examples}.") from None


def likely_loss(model: keras.Model) -> Any:
    outputs = internals.symbolic_outputs(model)
    last = [made[0] for y in tree.flatten(outputs) if (made := internals.origin(y))] or model.layers[-1:]
    losses = [_LOSS_FOR_ACTIVATION.get(_activation(layer), "mean_squared_error") for layer in last]
    if len(losses) > 1:
        return tree.pack_sequence_as(outputs, losses)
    return losses[0] if losses else "mean_squared_error"


def _activation(layer: keras.Layer) -> str:
    while isinstance(layer, keras.Model | keras.layers.TimeDistributed) and getattr(layer, "layers", True):
        layer = layer.layers[-1] if isinstance(layer, keras.Model) else layer.layer
    return str(getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__.lower()))
