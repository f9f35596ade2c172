"""A KerasHub preset, by its folder or its name. Only its configs are read. This module loads without Keras."""

from __future__ import annotations

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.files import text
from floodmark.frontends.keras.built import Built
from floodmark.frontends.saved.files import MAX_CONFIG_BYTES
from floodmark.frontends.tracing.hubs import fetch_file
from floodmark.frontends.tracing.specs import Spec
from floodmark.frontends.tracing.user_code import gist

LENGTH = "sequence_length"
_NAME = re.compile(r"(hf|kaggle)://[\w./-]+|(?!.*\.[a-z][a-z0-9]*$)[a-z][a-z0-9.]*(_[a-z0-9.]+)+")
_HOW_TO_INSTALL = "It works with: pip install keras-hub==0.26.0 keras==3.13.2"


def is_preset_name(given: str) -> bool:
    return bool(_NAME.fullmatch(given) and ("://" in given or find_spec("keras_hub")))


def config_in(folder: Path) -> dict[str, Any]:
    return _config(folder / "config.json")


def is_preset_folder(folder: Path) -> bool:
    """KerasHub's own, or one of Transformers that it converts."""
    config = config_in(folder)
    return "model_type" in config or str(config.get("registered_name")).startswith(("keras_hub>", "keras_nlp>"))


def build_preset(preset: str, trust: bool, settings: Settings) -> Built:
    import keras

    from floodmark.frontends.keras import internals
    from floodmark.frontends.saved.screen import screen

    try:
        import keras_hub
    except Exception as error:
        raise FloodmarkError(
            f"A preset needs KerasHub, which does not load: {gist(error)}. {_HOW_TO_INSTALL}. "
            "For a model of Transformers, install that, and give its folder or OWNER/NAME with no --backend."
        ) from None
    if unknown := [name for name in settings.sizes.dims if name != LENGTH]:
        raise FloodmarkError(f"A preset has no dimension {unknown[0]!r}, only {LENGTH}.")
    try:
        configs = {name: _fetched(getattr(*internals.preset_files()), preset, name) for name in ("config", "task")}
        known = {name: x for name, x in keras.saving.get_custom_objects().items() if name.startswith("keras_hub>")}
        known |= {name.replace("keras_hub", "keras_nlp"): x for name, x in known.items()}
        screen(configs, known, trust)
        model = _task(keras_hub, preset, configs["task"])
    except FloodmarkError:
        raise
    except ModuleNotFoundError as error:  # KerasHub does not require what its converters import
        raise FloodmarkError(f"KerasHub needs {error.name} for {preset}: pip install {error.name}") from error
    except Exception as error:
        way_out = "If it is to be downloaded, check the network and your login, or give its folder."
        raise FloodmarkError(f"{preset} is no file, and KerasHub cannot build it: {gist(error)} {way_out}") from error
    built = Built(model)
    inputs = internals.symbolic_inputs(model)
    if isinstance(inputs, dict) and settings.mode != "generation" and not settings.sizes.input_shapes:
        length = built.dims[LENGTH] = settings.sizes.dims.get(LENGTH) or _usual_length(model, configs["task"])
        shapes = {name: (None, length) if x.shape == (None, None) else x.shape for name, x in inputs.items()}
        built.data = ({name: Spec(shapes[name], x.dtype, name) for name, x in inputs.items()},)
        if LENGTH not in settings.sizes.dims:
            built.assumptions.append(f"Sequences have {length:,} tokens, KerasHub's default: see --dim {LENGTH}=N.")
    if isinstance(model, keras_hub.models.Backbone):
        built.assumptions.append("The preset names no task, so this is its backbone alone, with no head.")
    return built


def _task(hub: Any, preset: str, saved: dict[str, Any]) -> Any:
    """The task that it was saved as; or else a language model, if it can be one."""
    import keras

    named = keras.saving.get_registered_object(str(saved.get("registered_name")).replace("keras_nlp", "keras_hub"))
    if hub.models.Task in getattr(named, "__mro__", ()):
        return named.from_preset(preset, load_weights=False, preprocessor=None)
    backbone = hub.models.Backbone.from_preset(preset, load_weights=False)
    kinds = (kind for kind in vars(hub.models).values() if hub.models.CausalLM in getattr(kind, "__mro__", ()))
    language_model = next((kind for kind in kinds if kind.backbone_cls is type(backbone)), None)
    return language_model(backbone, preprocessor=None) if language_model else backbone


def _usual_length(model: object, task: dict[str, Any]) -> int:
    import inspect

    from floodmark.frontends.keras.generation import positions_of

    saved = ((task.get("config") or {}).get("preprocessor") or {}).get("config", {}).get(LENGTH)
    kind = getattr(model, "preprocessor_cls", None)
    parameter = inspect.signature(kind.__init__).parameters.get(LENGTH) if kind else None
    length = saved or (parameter and parameter.default) or 512
    return int(min(length, positions_of(model) or length))


def _fetched(get_file: Any, preset: str, name: str) -> dict[str, Any]:
    try:
        return _config(Path(fetch_file(get_file, preset, f"{name}.json")))
    except FileNotFoundError:
        return {}


def _config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(text.decode(text.read_bytes(path, MAX_CONFIG_BYTES)))
    except (ValueError, RecursionError):
        return {}  # reported by whoever reads it as a model
    return config if isinstance(config, dict) else {}
