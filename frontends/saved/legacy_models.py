"""Joins the layers of a Keras 2 or .h5 config into a model."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import keras

from floodmark.analyzer.errors import FloodmarkError, MissingObjectError
from floodmark.frontends.saved.config import Config
from floodmark.frontends.saved.legacy_layers import Reviver, untagged
from floodmark.frontends.saved.tf_ops import OpLayer

Resolve = Callable[[str, int, Any], Any]  # a layer's name, which of its calls, and which output

_CONSTANT = "_CONSTANT_VALUE"


class _NotYet(Exception):
    """A call's input is the result of a later one."""


class LegacyLoader:
    def __init__(self, custom: dict[str, Any]) -> None:
        self._custom = custom
        self._reviver = Reviver(custom, self._network)

    def model(self, item: Config) -> Any:
        if "config" not in item:  # a subclass without get_config
            if item["class_name"] not in self._custom:
                raise MissingObjectError(item["class_name"])
            return self._custom[item["class_name"]]()
        return self._reviver.layer(item)

    def _network(self, item: Config) -> Any:
        config = item["config"] if isinstance(item["config"], dict) else {"layers": item["config"]}  # before 2.2.3
        model = self._functional(config) if "input_layers" in config else self._sequential(config)
        if config.get("trainable") is False:
            model.trainable = False
        return model

    def _sequential(self, config: Config) -> Any:
        first: Config = next((item["config"] for item in config["layers"]), {})
        shape = _batch_shape(first) or untagged(config.get("build_input_shape"))
        layers = [self._reviver.layer(item) for item in config["layers"] if item["class_name"] != "InputLayer"]
        is_input = bool(first) and config["layers"][0]["class_name"] == "InputLayer"
        start = [_input(first) if is_input else keras.Input(batch_shape=shape)] if shape else []
        return keras.Sequential([*start, *layers], name=config.get("name"))

    def _functional(self, config: Config) -> Any:
        results: dict[str, list[Any]] = defaultdict(list)
        waiting = {}
        for item in config["layers"]:
            if item["class_name"] == "InputLayer":
                results[item["name"]].append(_input(item["config"]))
            else:
                waiting[item["name"]] = self._reviver.layer(item), untagged(item["inbound_nodes"])
        first_call = _first_calls(
            config, {name for name, (layer, _) in waiting.items() if isinstance(layer, keras.Model)}
        )

        def resolve(name: str, call: int, output: object) -> Any:
            if name == _CONSTANT:
                return output
            if call - first_call.get(name, 0) >= len(results[name]):
                raise _NotYet
            return keras.tree.flatten(results[name][call - first_call.get(name, 0)])[output]

        while waiting:
            calls = sum(map(len, results.values()))
            for name, (layer, nodes) in list(waiting.items()):
                with suppress(_NotYet):
                    for node in nodes[len(results[name]) :]:
                        results[name].append(_call(layer, node, resolve))
                    del waiting[name]
            if waiting and calls == sum(map(len, results.values())):
                raise FloodmarkError(f"The config is damaged: nothing makes the input of {next(iter(waiting))}.")
        inputs, outputs = (
            _unwrapped(_resolved(untagged(config[key]), resolve)) for key in ("input_layers", "output_layers")
        )
        return keras.Model(inputs, outputs, name=config.get("name"))


def _batch_shape(config: object) -> Any:
    return untagged(config.get("batch_input_shape") or config.get("batch_shape")) if isinstance(config, dict) else None


def _input(config: Config) -> Any:
    return keras.Input(
        batch_shape=_batch_shape(config), dtype=config.get("dtype"), name=config["name"].replace("/", "_")
    )


def _first_calls(config: Config, nested: set[str]) -> dict[str, int]:
    """Most nested models count their own definition as call 0."""
    first: dict[str, int] = {}

    def note(name: str, call: int, _: object) -> None:
        if name in nested:
            first[name] = min(call, first.get(name, 1))

    _resolved(untagged([config["output_layers"], [item["inbound_nodes"] for item in config["layers"]]]), note)
    return first


def _call(layer: keras.Layer, node: object, resolve: Resolve) -> Any:
    if isinstance(node, dict) and "args" in node:  # Keras 3
        return layer(*_resolved(node["args"], resolve), **_resolved(node["kwargs"], resolve))
    first = _unwrapped(_resolved(node, resolve))
    keywords = _keywords(node, resolve)
    if isinstance(layer, OpLayer):
        return layer.bind([first], keywords)
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and isinstance(first, list):
        return layer(first[0], **keywords | {"initial_state": first[1:]})
    return layer(first, **keywords)


def _keywords(node: Any, resolve: Resolve) -> Config:
    """Each reference of a call carries the call's keyword arguments."""
    while node and not _is_reference(node):
        node = next(iter(node.values() if isinstance(node, dict) else node))
    return dict(_resolved(node[3], resolve)) if len(node) > 3 else {}


def _is_reference(value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) not in (3, 4):
        return False
    return isinstance(value[0], str) and isinstance(value[1], int)


def _resolved(value: Any, resolve: Resolve) -> Any:
    """`value`, with what `resolve` gives for each reference to a tensor."""
    if _is_reference(value):
        if len(value) > 3:
            _resolved(value[3], resolve)
        return resolve(*value[:3])
    if isinstance(value, dict):
        if value.get("class_name") == "__keras_tensor__":
            return resolve(*value["config"]["keras_history"])
        return {key: _resolved(item, resolve) for key, item in value.items()}
    return type(value)(_resolved(item, resolve) for item in value) if isinstance(value, list | tuple) else value


def _unwrapped(value: object) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
