"""Builds the model that a saved config describes."""

import copy
import re
from typing import Any

import keras

from floodmark.analyzer.errors import FloodmarkError, MissingObjectError
from floodmark.frontends.keras.built import Built
from floodmark.frontends.saved.config import Saved
from floodmark.frontends.saved.legacy_models import LegacyLoader
from floodmark.frontends.saved.screen import screen
from floodmark.frontends.saved.training import compile_as_saved
from floodmark.frontends.tracing.user_code import describe

_NOT_FOUND = re.compile(r"Could not (?:locate \w+ '|interpret activation function identifier: )([\w>.]+)")


def load(saved: Saved, custom: dict[str, Any], trust: bool) -> Built:
    # Under --precision, the parts of a custom layer would take the global policy and clash with the saved ones.
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(keras.config.floatx())
    try:
        config = copy.deepcopy(saved.model)
        needed = screen(config, custom, trust)
        with keras.saving.custom_object_scope(needed):
            if saved.is_keras_2 or "module" not in config:
                model = LegacyLoader(needed).model(config)
            else:
                model = keras.saving.deserialize_keras_object(config, custom_objects=needed, safe_mode=True)
        if not isinstance(model, keras.Model):
            raise FloodmarkError(f"{saved.label} describes a {type(model).__name__}, where a model is needed.")
        if isinstance(model, keras.Sequential) and not model.built:  # Keras 3.16 waits for a build_config
            for first in config["config"]["layers"][:1]:
                if shape := first["config"].get("batch_shape"):
                    model.build(tuple(shape))
        built = Built(model)
        compile_as_saved(built, saved, custom)
    except FloodmarkError:
        raise
    except Exception as error:
        if missing := _NOT_FOUND.search(str(error)):
            raise MissingObjectError(missing[1]) from error
        raise FloodmarkError(
            f"{saved.label} does not load ({describe(error)}). Give the code that builds the model, or its summary."
        ) from error
    finally:
        keras.config.set_dtype_policy(policy)
    if saved.is_keras_2:
        built.assumptions.append("The model was saved by Keras 2, and is analysed as Keras 3 would run it.")
    return built
