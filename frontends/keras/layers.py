"""The layers of a Keras model, as its author named and wired them."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import keras
from keras import tree

from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.units import byte_size
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.compiling import optimizers_of, stored
from floodmark.frontends.tracing.specs import dtype_name

_PLAIN = (str, int, float, bool, type(None))
Scope = Callable[..., AbstractContextManager[Any]]  # given a `layer` or a `role`, it marks the ops made inside


class Layers:
    def __init__(self) -> None:
        self.members: list[Any] = []
        self.layers: list[Layer] = []
        self._records: dict[int, Layer] = {}  # by the id of a member
        self._owners: dict[int, str] = {}  # by the id of a variable

    def add(self, model: keras.Model) -> None:
        found = [(path, member) for path, member in _named_layers(model) if id(member) not in self._records]
        uses = Counter([*(member.name for _, member in found), *(layer.name for layer in self.layers)])
        for path, member in found:
            self._records[id(member)] = _record(member.name if uses[member.name] == 1 else path, member)
            self._records[id(member)].depth = path.count("/")
            self.members.append(member)
            self.layers.append(self._records[id(member)])
        for _, member in found:
            self._link(member)
        self.find_owners()

    def find_owners(self) -> None:
        for member, layer in zip(self.members, self.layers, strict=False):  # outer ones first, so the innermost stays
            self._owners.update((id(stored(variable)), layer.name) for variable in _variables(member))

    def detached(self, layers: list[Layer]) -> Self:
        """What was noted, with these records and without the layers themselves."""
        noted = copy.copy(self)
        noted.members, noted.layers = [], layers
        return noted

    def record_of(self, member: object) -> Layer | None:
        return self._records.get(id(member))

    def owner(self, variable: object) -> str:
        return self._owners.get(id(variable), "")

    def forget_outputs(self) -> None:
        for layer in self.layers:
            layer.output_bytes, layer.output_shape = 0, None

    def mark_calls(self, model: keras.Model, scope: Scope) -> None:
        """Adds a model, and changes it to run its layers, loss, metrics and optimizers each in a scope."""
        self.add(model)
        for member, layer in zip(self.members, self.layers, strict=True):
            _scoped(member, "call", functools.partial(scope, layer=layer.name), None if is_model(member) else layer)
        _scoped(model, internals.loss_method(model), functools.partial(scope, role="loss"))
        _scoped(model, "compute_metrics", functools.partial(scope, role="metrics"))
        if sampler := traced_sampler(model):
            _scoped(sampler, "run_loop", functools.partial(scope, role="decode"))
        for optimizer in optimizers_of(model):
            _scoped(optimizer, "apply", functools.partial(scope, role="optimizer"))

    def _link(self, member: object) -> None:
        sources: dict[str, None] = {}
        pending, seen = internals.inputs_of_calls(member), set()
        for x in pending:  # through bare operations, such as the + of a residual connection
            source, call = internals.origin(x) or (None, 0)
            if record := self.record_of(source):
                sources[record.name] = None
            elif source and internals.is_keras_2(source):  # a copy's symbolic tensors lead to the original
                sources.update((layer.name, None) for layer in self.layers if layer.name == source.name)
            elif source is not None and not _is_layer(source) and id(x) not in seen:
                seen.add(id(x))
                pending += internals.inputs_of_calls(source, call)
        self._records[id(member)].fed_by = tuple(sources)


def traced_sampler(model: keras.Model) -> Any:
    """The one that was made for tracing a generation, and that may therefore be changed."""
    sampler = vars(model).get("sampler")
    return sampler if "run_loop" in getattr(sampler, "__dict__", ()) else None


def _scoped(owner: object, method: str, scope: Scope, layer: Layer | None = None) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def scoped(*arguments: object, **keywords: object) -> Any:
        with scope():
            outputs = original(*arguments, **keywords)
        if layer:
            note_outputs(layer, outputs)
        return outputs

    vars(owner)[method] = scoped


def note_outputs(layer: Layer, outputs: object) -> None:
    for y in tree.flatten(outputs):
        if hasattr(y, "dtype") and _is_sized(y.shape):
            layer.output_bytes += byte_size(tuple(y.shape), dtype_name(y.dtype))
            layer.output_shape = layer.output_shape or tuple(y.shape)


def _is_sized(shape: Any) -> bool:
    return bool(all(type(size) is int for size in shape) if isinstance(shape, tuple) else shape.is_fully_defined())


def _is_layer(item: object) -> bool:
    return isinstance(item, internals.keras_of(item).layers.Layer)


def is_model(item: object) -> bool:
    return isinstance(item, internals.keras_of(item).Model)


def _is_stock(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith(("keras.", "tf_keras."))


def _variables(layer: keras.Layer) -> list[Any]:
    """Keras 2 refuses to list those of a model that is not built yet."""
    return list(layer.variables) if layer.built or not internals.is_keras_2(layer) else []


def _named_layers(model: keras.Model) -> Iterator[tuple[str, Any]]:
    """The model, then each layer that its author wrote down. Keras's own layers are not opened."""
    seen: set[int] = set()
    pending = [(model.name, model)]
    while pending:
        path, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            if is_model(layer) or not _is_stock(layer):
                parts = _parts(layer)
                pending += [(f"{path}/{part.name}", part) for part in reversed(parts) if _is_layer(part)]


def _parts(layer: keras.Layer) -> list[Any]:
    listed = isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential)
    return list(layer.layers if listed else internals.own_layers(layer))


def _record(name: str, layer: keras.Layer) -> Layer:
    record = Layer(name, type(layer).__name__, config=_config(layer))
    record.wraps = type(layer.layer).__name__ if type(layer) is internals.keras_of(layer).layers.TimeDistributed else ""
    record.unrolled = bool(type(layer) is keras.layers.TimeDistributed or record.config.get("unroll"))
    return record


def _config(layer: keras.Layer) -> dict[str, object]:
    """The plain arguments of one of Keras's layers; those of the layer inside a wrapper are under "inner"."""
    facts: dict[str, object] = {"trainable": layer.trainable, "dtype": layer.dtype_policy.name}
    if _is_stock(layer) and not is_model(layer) and type(layer).__name__ != "Lambda":
        facts |= {key: value for key, value in _arguments(layer).items() if isinstance(value, _PLAIN)}
    if _is_layer(inner := getattr(layer, "layer", None) or getattr(layer, "forward_layer", None)):
        facts["inner"] = {"type": type(inner).__name__, **_config(inner)}
    return facts


def _arguments(layer: keras.Layer) -> dict[str, Any]:
    try:
        return dict(layer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # Keras cannot serialise one, which does not hinder tracing
        return {}
