"""A saved model's description: read from text, bounded, and searched. This module loads without TensorFlow."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB
from floodmark.frontends.files.formats import refuse_too_many_layers

MAX_DEPTH = 200
MAX_VALUES = 2_000_000  # strings, lists and objects
_MAX_PYTHON_LITERAL = 2 * MIB  # its syntax tree takes a hundred times its text

Config = dict[str, Any]


@dataclass(frozen=True)
class Saved:
    label: str  # what errors call it
    model: Config  # with "class_name" and "config"
    training: Config = field(default_factory=dict)  # what it was compiled with
    version: str = ""  # of Keras, where the file tells

    @property
    def is_keras_2(self) -> bool:
        if self.version:
            return self.version.startswith("2")
        return any("batch_input_shape" in item for item in objects(self.model))


def looks_like_config(text: str) -> bool:
    return re.search(r"""class_name\\?["']\s*:""", text) is not None


def read_config(text: str, label: str, training: str = "", version: str = "") -> Saved:
    """Takes what to_json() or get_config() gave."""
    model = _parse(text, label)
    if "layers" in model and "class_name" not in model:
        model = {"class_name": "Functional" if "input_layers" in model else "Sequential", "config": model}
    if not isinstance(model.get("class_name"), str) or not isinstance(model.get("config", {}), dict | list):
        raise FloodmarkError(f"{label} is not the config of a Keras model. Write one with model.to_json().")
    compiled = [model.pop(key, None) for key in ("compile_config", "training_config")]
    compiled.append(_parse(training, label) if training else None)
    version = version or str(model.get("keras_version", ""))
    if version.startswith(("0.", "1.")):
        raise FloodmarkError(f"{label} is from Keras {version}, and only 2 and 3 are read. Paste its model.summary().")
    layers = [layer for item in objects(model) if isinstance(own := item.get("layers"), list) for layer in own]
    refuse_too_many_layers(label, (str(layer.get("class_name")) for layer in layers if isinstance(layer, dict)))
    return Saved(label, model, next((item for item in compiled if isinstance(item, dict) and item), {}), version)


def objects(root: object) -> Iterator[Config]:
    """Every dictionary within."""
    pending = [(root, 0)]
    while pending:
        item, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise FloodmarkError(f"The config is nested over {MAX_DEPTH} deep, which is the limit.")
        if isinstance(item, dict):
            yield item
        children = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
        pending += [(child, depth + 1) for child in children if isinstance(child, dict | list | tuple)]


def _parse(text: str, label: str) -> Config:
    if text.count("[") + text.count("{") + text.count('"') // 2 > MAX_VALUES:
        raise FloodmarkError(f"{label} has over {MAX_VALUES:,} strings, lists and objects, which is the limit.")
    start = re.search(r'"?\{\s*(\\[nrt ]\s*)*\\?["\']', text)  # prose or a code fence may come first
    text = text[start.start() if start else 0 :]
    try:
        if re.match(r"\{\s*'", text) and len(text) <= _MAX_PYTHON_LITERAL:
            text = json.dumps(ast.literal_eval(text[: text.rindex("}") + 1]))
        value = json.JSONDecoder(strict=False).raw_decode(text)[0]
        value = json.loads(value) if isinstance(value, str) else value  # json.dump(model.to_json(), file)
    except (RecursionError, MemoryError):
        raise FloodmarkError(f"{label} is nested over {MAX_DEPTH} deep, which is the limit.") from None
    except (ValueError, SyntaxError, TypeError) as error:
        raise FloodmarkError(f"The config in {label} is damaged or cut short ({error}). Save it again.") from None
    if not isinstance(value, dict):
        raise FloodmarkError(f"{label} is not the config of a Keras model. Write one with model.to_json().")
    return value
