"""Keeps a config from running code or reaching files: it may name only parts of models, and the user's own objects."""

import re
import sys
from typing import Any

import keras
import numpy as np

from floodmark.analyzer.errors import FloodmarkError, MissingObjectError
from floodmark.frontends.keras import internals
from floodmark.frontends.saved.config import Config, objects
from floodmark.frontends.saved.custom import find
from floodmark.frontends.tracing.user_code import describe

# Keras's own safe mode lets a config call more than these, its downloaders for one.
_MODEL_PARTS = re.compile(
    r"builtins|(tf_)?keras(\.src)?(\.(layers|models|engine|ops|activations|initializers|regularizers|constraints"
    r"|dtype_policies|mixed_precision|quantizers|losses|metrics|optimizers)(\.\w+)*)?"
)
_LOAD_OTHER_CODE = ("TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_MODEL_FILE_FUNCTIONS = ("load_model", "save_model", "model_from_json", "deserialize")


def screen(model: Config, custom: dict[str, Any], trust: bool) -> dict[str, Any]:
    """Changes `model` to name its pickled functions, and gives those and the user's objects that it needs, by name."""
    needed: dict[str, Any] = {}
    for item in objects(model):
        kind, config = item.get("class_name"), item.get("config")
        if not isinstance(kind, str):
            continue
        if isinstance(config, dict):
            _unpickle_functions(config, custom, needed, trust)
            if not trust and (kind in _LOAD_OTHER_CODE or isinstance(config.get("vocabulary"), str)):
                raise FloodmarkError(
                    f"The layer {config.get('name')} ({kind}) would load another file. Pass --trust to allow it."
                )
            if own := find(custom, config.get("activation")):
                needed[config["activation"]] = own
        name = config if kind == "function" else kind
        registered = item.get("registered_name") if kind != "function" else None
        module = item.get("module", "keras")
        if own := find(custom, registered, name):
            needed.update({key: own for key in (registered, name) if isinstance(key, str)})
        elif name not in [*needed] and (not _MODEL_PARTS.fullmatch(str(module)) or name in _MODEL_FILE_FUNCTIONS):
            raise MissingObjectError(str(name))
    return needed


def _unpickle_functions(config: Config, custom: dict[str, Any], needed: dict[str, Any], trust: bool) -> None:
    for key, value in config.items():
        pickled = _pickled(config, key, value)
        if pickled is None:
            continue
        if not trust:
            raise FloodmarkError(
                f"The layer {config.get('name')} holds pickled Python code, which would run. "
                "If you trust the model, pass --trust."
            )
        # The function's own globals were not saved.
        names = {"keras": keras, "ops": keras.ops, "np": np, "K": internals.KERAS_2_BACKEND}
        names |= {"tf": sys.modules.get("tensorflow"), **custom}
        name = f"pickled_{len(needed)}"
        try:
            needed[name] = internals.unpickled(pickled, names)
        except Exception as error:
            raise FloodmarkError(
                f"The code in the layer {config.get('name')} does not load ({describe(error)}). It loads only in the "
                "Python version that saved it. Give the code that builds the model, or its summary."
            ) from error
        config[key] = {"class_name": "function", "config": name, "module": None, "registered_name": name}


def _pickled(config: Config, key: str, value: Any) -> tuple[Any, ...] | None:
    """Code, defaults and closure."""
    if isinstance(value, dict) and value.get("class_name") == "__lambda__":
        inner = value["config"]
        return tuple(inner["value"]) if "value" in inner else (inner["code"], inner["defaults"], inner["closure"])
    if config.get(f"{key}_type") == "lambda" or (key == "function" and isinstance(value, list)):  # Keras 2
        return tuple(value["items" if "items" in value else "config"] if isinstance(value, dict) else value)
    return None
