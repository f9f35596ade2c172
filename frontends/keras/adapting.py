"""Keras's `quantize` and `enable_lora`, on models whose large weights have no values."""

import contextlib
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import keras

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.keras import internals
from floodmark.frontends.tracing.absence import LARGE_ELEMENTS
from floodmark.frontends.tracing.patching import Hook, Original, Wrapper, wrapped_here


def _quantize(original: Original, model: keras.Model, /, *arguments: object, **options: object) -> object:
    """Keras works out the values from miniatures, and builds the new weights at their true size."""
    with contextlib.ExitStack() as undo:
        for layer in internals.all_layers(model):
            stored = internals.quantizable_weights(layer)
            if stored and prod(stored[0].shape) >= LARGE_ELEMENTS:
                shape = tuple(stored[0].shape)
                vars(layer)["quantized_build"] = partial(_build_at, layer.quantized_build, shape)
                undo.callback(vars(layer).pop, "quantized_build")
                for variable in stored:
                    undo.enter_context(internals.in_miniature(variable))
        undo.enter_context(wrapped_here((keras.Variable, "assign"), _assign_if_alike))
        return original(model, *arguments, **options)


def _build_at(build: Any, shape: tuple[int, ...], _: object, *arguments: object, **options: object) -> Any:
    return build(shape, *arguments, **options)


def _assign_if_alike(original: Original, variable: keras.Variable, value: Any) -> object:
    return original(variable, value) if tuple(value.shape) == tuple(variable.shape) else value


def _enable_lora(original: Original, layer: keras.Layer, /, *arguments: object, **options: object) -> object:
    """It unpacks a four-bit kernel, only to read its shape."""
    if layer.quantization_mode != "int4":
        return original(layer, *arguments, **options)
    kind, name = type(layer), "embeddings" if isinstance(layer, keras.layers.Embedding) else "kernel"
    outline = internals.output_spec(lambda _: getattr(layer, name), keras.KerasTensor(()))
    object.__setattr__(layer, "__class__", type(kind.__name__, (kind,), {name: property(lambda _: outline)}))
    try:
        return original(layer, *arguments, **options)
    finally:
        object.__setattr__(layer, "__class__", kind)


def hooks() -> list[tuple[Hook, Wrapper]]:
    """To be in place while a model is built, since Keras binds `quantize` to each new layer."""
    layers = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding
    return [((keras.Model, "quantize"), _quantize), *(((kind, "enable_lora"), _enable_lora) for kind in layers)]


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for hook, wrapper in hooks():
            undo.enter_context(wrapped_here(hook, wrapper))
        yield


@contextlib.contextmanager
def adapted(model: keras.Model, settings: Settings) -> Iterator[None]:
    """As --quantize and --lora ask. A copy shares its values with the original, and they record what is frozen."""
    trained = [(variable, variable.trainable) for variable in model.weights] if settings.changes.lora else []
    if (settings.changes.lora or settings.changes.quantize) and (internals.is_keras_2(model) or not model.built):
        raise FloodmarkError("--lora and --quantize need a Keras 3 model that is built. Start it with keras.Input.")
    try:
        if settings.changes.quantize:
            _quantize_as_asked(model, settings.changes.quantize)
        if settings.changes.lora:
            _adapt(model, settings.changes.lora)
        yield
    finally:
        for variable, was_trained in trained:
            variable.trainable = was_trained


def _quantize_as_asked(model: keras.Model, mode: str) -> None:
    if any(layer.quantization_mode for layer in internals.all_layers(model)):
        raise FloodmarkError(f"{model.name} is quantized already. Leave out --quantize.")
    keras.Model.quantize(model, mode)
    if not any(layer.quantization_mode for layer in internals.all_layers(model)):
        raise FloodmarkError(f"Keras can quantize no layer of {model.name} to {mode}. Leave out --quantize.")


def _adapt(model: keras.Model, rank: int) -> None:
    """A KerasHub backbone chooses its layers. In another model, every layer that can take adapters does."""
    layers = internals.all_layers(model)
    if any(getattr(layer, "lora_enabled", False) for layer in layers):
        raise FloodmarkError(f"{model.name} has LoRA adapters already. Leave out --lora.")
    if backbones := [layer for layer in layers if isinstance(layer, keras.Model) and hasattr(layer, "enable_lora")]:
        backbones[0].enable_lora(rank)
    else:
        for variable in model.weights:
            variable.trainable = False
        for layer in layers:
            if hasattr(layer, "enable_lora") and layer.built:
                layer.trainable = True
                layer.enable_lora(rank)
                for variable in layer.weights:
                    variable.trainable = "lora" in variable.name
    if not any(getattr(layer, "lora_enabled", False) for layer in layers):
        raise FloodmarkError(f"No layer of {model.name} takes LoRA adapters. Leave out --lora.")
