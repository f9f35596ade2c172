"""Models from a function that builds one."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.choice import would_load
from floodmark.frontends.frameworks.models import backend_owning, is_keras_model
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.keras.copying import copy_builder
from floodmark.frontends.keras.environment import tracer
from floodmark.frontends.tracing.user_code import blamed_on


def function_builder(function: Callable[..., Any]) -> Builder:
    label = f"{getattr(function, '__name__', 'The builder')}()"

    def build(settings: Settings) -> Built:
        arguments = _bind(function, label, settings.sizes.dims)
        if "keras" in sys.modules:
            built = with_keras(arguments, settings)
        else:
            with blamed_on(label):
                built = Built(require_model(function(*arguments.args, **arguments.kwargs), f"{label} returned"))
        arguments.apply_defaults()
        integers = {name: value for name, value in arguments.arguments.items() if type(value) is int}
        built.dims = {**integers, **settings.sizes.dims}
        return built

    def with_keras(arguments: inspect.BoundArguments, settings: Settings) -> Built:
        from floodmark.frontends.keras.compiling import stored
        from floodmark.frontends.keras.fit import read_fit, stopped_at_fit

        result = None
        with blamed_on(label):
            with tracer().variables_made() as made, stopped_at_fit() as calls:
                result = function(*arguments.args, **arguments.kwargs)
            built = read_fit(calls[0]) if calls else Built(require_model(result, f"{label} returned"))
        # It may hand out a model, or a part of one, that was there before and that tracing must not change.
        if is_keras_model(built.model) and not {id(stored(weight)) for weight in built.model.weights or [None]} <= made:
            built.model = copy_builder(built.model)(settings).model
        return built

    return build


def require_model(value: object, subject: str) -> Any:
    """`value` if it is a Keras model, or the only model in a tuple such as (model, history)."""
    models = [item for item in (value if isinstance(value, tuple) else [value]) if is_keras_model(item)]
    if len(models) == 1:
        return models[0]
    if models:
        raise FloodmarkError(f"{subject} {len(models)} models. Write a function that returns the one to analyse.")
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    if owner := backend_owning(value):
        if not would_load(owner):
            raise FloodmarkError(f"{subject} a model of {owner.title}. Give it as a file, with --backend {owner.name}.")
        return value
    if "onnx" in packages:
        raise FloodmarkError(f"{subject} an ONNX model. Save it with onnx.save, and give that file.")
    found = "None" if value is None else f"a {type(value).__name__}"
    raise FloodmarkError(f"{subject} {found}, where a keras.Model is needed.")


def _bind(function: Callable[..., Any], label: str, dims: Mapping[str, int]) -> inspect.BoundArguments:
    with blamed_on(label):
        signature = inspect.signature(function)
    every = signature.parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named]
    unknown = [name for name in dims if name not in names]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in every):
        offer = f"Its arguments are {', '.join(names)}." if names else "It takes none."
        raise FloodmarkError(f"{label} has no argument {unknown[0]!r}. {offer}")
    if missing := [p.name for p in named if p.default is p.empty and p.name not in dims]:
        flags = " ".join(f"--dim {name}=N" for name in missing)
        message = f"{label} needs {', '.join(missing)}. Pass {flags}, or give the function defaults."
        raise UnboundDimensionError(message, missing)
    positional = {p.name: dims.get(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY}
    return signature.bind(*positional.values(), **{name: dims[name] for name in dims if name not in positional})
