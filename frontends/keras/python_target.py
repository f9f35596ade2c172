"""Models from a Python file: FILE.py:FUNCTION, FILE.py:VARIABLE, or a training script. It loads without TensorFlow."""

import copy
import os
import re
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.formats import PYTORCH_EXPORT
from floodmark.frontends.keras.built import Builder, Built
from floodmark.frontends.keras.function import function_builder, refuse_dims, require_model
from floodmark.frontends.keras.twin import twin_builder
from floodmark.frontends.keras.user_code import UserFile, blamed_on

_ABSENT = object()
_LISTED = 8


@dataclass
class _Run:
    """What running the file left behind."""

    target: Any  # a function, or a Built whose model is copied for each trace
    policy: Any
    floatx: str
    layout: str
    name_counters: Any
    backend: str


def python_builder(path: Path, name: str | None) -> Builder:
    """The file runs once, or once for each --precision, since it may take long to load its data."""
    file = UserFile(path)
    _refuse_other_frameworks(file)
    runs: dict[str | None, _Run] = {}

    def build(settings: Settings) -> Built:
        with file.active():
            if settings.precision not in runs:
                runs[settings.precision] = _with_settings(_find_target(file, name))
            run = runs[settings.precision]
            _restore_settings(run)
            if isinstance(run.target, Built):
                refuse_dims(settings, f"The model in {path}")
                twin = twin_builder(run.target.model)(settings).model
                built = replace(run.target, model=twin, assumptions=run.target.assumptions[:], warnings=[])
            else:
                built = function_builder(run.target)(settings)
        if run.backend != "tensorflow":
            built.warnings.append(
                f"{path.name} asks for Keras's {run.backend} backend. These figures are TensorFlow's."
            )
        return built

    return build


def _refuse_other_frameworks(file: UserFile) -> None:
    """Their training cannot be stopped at its first step."""
    imported = set(re.findall(r"^(?:import|from) (\w+)", file.source, re.MULTILINE))
    if "torch" in imported and "keras" not in file.source:
        raise FloodmarkError(f"{file.path} is PyTorch code. {PYTORCH_EXPORT}")
    if "tf_keras" in imported or re.search(r"""TF_USE_LEGACY_KERAS['"]\] *= *['"](1|[Tt]rue)""", file.source):
        raise FloodmarkError(
            f"{file.path} uses Keras 2. Save its model with model.save('model.h5'), and give that file."
        )


def _find_target(file: UserFile, name: str | None) -> Any:
    import keras

    from floodmark.frontends.keras.fit import read_fit, stopped_at_fit

    # A named target may be defined only under `if __name__ == "__main__"`.
    for as_main in (False, True) if name else (True,):
        with blamed_on(str(file.path)), stopped_at_fit() as calls:
            file.run(as_main=as_main)
        target = _named(file, name) if name else calls[0].model if calls else _only_model(file)
        if target is not _ABSENT or calls or "__main__" not in file.source:
            break
    if target is _ABSENT:
        when = " before its first fit" if calls else ""
        raise FloodmarkError(f"{file.path} does not define {name!r}{when}. {_offer(file)}")
    if calls and calls[0].model is target:
        with blamed_on(f"Reading the data that {file.path} gives to {calls[0].method}"):
            return read_fit(calls[0])
    is_module = any(cls.__name__ in ("Module", "Layer") for cls in type(target).__mro__)
    if callable(target) and not isinstance(target, keras.Model) and not is_module:
        return target
    return Built(require_model(target, f"{name} in {file.path} is"))


def _named(file: UserFile, name: str) -> Any:
    first, *attributes = name.split(".")
    return reduce(lambda owner, key: getattr(owner, key, _ABSENT), attributes, file.namespace.get(first, _ABSENT))


def _only_model(file: UserFile) -> Any:
    """Of a script without a call of fit: the one model that is no part of another."""
    import keras

    models = {id(value): value for value in file.namespace.values() if isinstance(value, keras.Model)}
    parts = {id(layer) for model in models.values() for layer in model._flatten_layers(include_self=False)}
    whole = [model for key, model in models.items() if key not in parts]
    if len(whole) != 1:
        left = "several models" if whole else "no Keras model"
        raise FloodmarkError(f"{file.path} never calls fit, and leaves {left}. {_offer(file)}")
    return whole[0]


def _offer(file: UserFile) -> str:
    import keras

    def is_target(value: Any) -> bool:
        return isinstance(value, keras.Model) or getattr(value, "__globals__", None) is file.namespace

    names = [name for name, value in file.namespace.items() if name[0] != "_" and is_target(value)]
    listed = f" It has: {', '.join(names[:_LISTED])}{', ...' if len(names) > _LISTED else ''}" if names else ""
    return f"Name a function or variable, as in {file.path.name}:NAME.{listed}"


def _with_settings(target: Any) -> _Run:
    import keras

    counters = keras.src.backend.common.global_state.get_global_attribute("object_name_uids")
    config, backend = keras.config, os.environ.get("KERAS_BACKEND") or "tensorflow"
    return _Run(
        target, config.dtype_policy(), config.floatx(), config.image_data_format(), copy.copy(counters), backend
    )


def _restore_settings(run: _Run) -> None:
    import keras

    keras.src.backend.common.global_state.set_global_attribute("object_name_uids", copy.copy(run.name_counters))
    keras.config.set_dtype_policy(run.policy)
    keras.config.set_floatx(run.floatx)
    keras.config.set_image_data_format(run.layout)
