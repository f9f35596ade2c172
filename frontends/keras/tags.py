"""Ties ops to layers, by the name scopes that survive differentiation and Grappler.

The scopes are only watched, never added to: Grappler breaks ties by name, so other names would give another order.
"""

import copy
import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from floodmark.analyzer.graph import Op, OpRole, Phase
from floodmark.analyzer.step import Layer
from floodmark.analyzer.units import byte_size
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.compiling import optimizers_of, stored

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_PLAIN = (str, int, float, bool, type(None))


class Tags:
    """The layers of one or more models, and where each op of a trace of them came from."""

    def __init__(self) -> None:
        self.members: list[Any] = []
        self.layers: list[Layer] = []
        self._records: dict[int, Layer] = {}  # by the id of a member
        self._owners: dict[int, str] = {}  # by the id of a TensorFlow variable
        self._scopes: dict[str, str] = {}  # to a layer's name; to "" for a scope on the way to one
        self._roles: dict[str, OpRole] = {}  # from the first word of an op's name

    def add(self, model: Any) -> None:
        found = [(path, member) for path, member in _named_layers(model) if id(member) not in self._records]
        uses = Counter([*(member.name for _, member in found), *(layer.name for layer in self.layers)])
        for path, member in found:
            self._records[id(member)] = _record(member.name if uses[member.name] == 1 else path, member)
            self.members.append(member)
            self.layers.append(self._records[id(member)])
        for _, member in found:
            self._link(member)
        self.find_owners()

    def find_owners(self) -> None:
        for member, layer in zip(self.members, self.layers, strict=True):  # outer ones first, so the innermost stays
            self._owners.update((id(stored(variable)), layer.name) for variable in _variables(member))

    def watch(self, model: Any) -> None:
        """Adds a model, and changes it to note its scopes, results and roles as it is traced."""
        self.add(model)
        for member, layer in zip(self.members, self.layers, strict=True):
            self._watch_layer(member, layer)
        self._watch_role(model, internals.loss_method(model), "loss")
        self._watch_role(model, "compute_metrics", "metrics")
        for optimizer in optimizers_of(model):
            self._watch_role(optimizer, "apply" if hasattr(optimizer, "apply") else "apply_gradients", "optimizer")

    def detached(self, root: str) -> "Tags":
        """What was noted, without the layers themselves. With none, `root` names one to own the ops."""
        tags = copy.copy(self)
        tags.members, tags.layers = [], self.layers or [Layer(root, "Function")]
        return tags

    def record_of(self, member: Any) -> Layer | None:
        return self._records.get(id(member))

    def note_scope(self, path: str, layer: str) -> None:
        self._scopes[path] = layer
        while (path := path.rpartition("/")[0]) and path not in self._scopes:
            self._scopes[path] = ""

    def note_role(self, node: str, role: OpRole) -> None:
        if (word := node.partition("/")[0]) not in self._scopes:
            self._roles[word] = role

    def owner(self, variable: Any) -> str:
        return self._owners.get(id(variable), "")

    def forget_trace(self) -> None:
        self._scopes.clear()
        self._roles.clear()
        for layer in self.layers:
            layer.output_bytes, layer.output_shape = 0, None

    def read(self, op: Op, phase: Phase) -> None:
        """Set the op's layer, phase and role. `phase` is that of the loop or branch around it."""
        op.layer, op.role = self.layer_of(op.name), self.role_of(op.name)
        op.phase = "update" if op.role == "optimizer" else "backward" if _GRADIENT_SCOPE.search(op.name) else phase

    def layer_of(self, node: str) -> str:
        """The innermost layer in the name, whatever gradients, loops and Grappler have put in front."""
        layer = scope = ""
        for word in node.split("/")[:-1]:
            scope = f"{scope}/{word}" if f"{scope}/{word}" in self._scopes else word
            layer = self._scopes.get(scope) or layer
        return layer

    def role_of(self, node: str) -> OpRole | None:
        return self._roles.get(node.removeprefix("ConstantFolding/").removeprefix("gradient_tape/").partition("/")[0])

    def _watch_layer(self, member: Any, layer: Layer) -> None:
        call, is_model = member.call, _is_model(member)

        @functools.wraps(call)
        def watched_call(*args: Any, **kwargs: Any) -> Any:
            self.note_scope(tf.get_current_name_scope(), layer.name)
            outputs = call(*args, **kwargs)
            if not is_model:
                note_outputs(layer, outputs)
            return outputs

        vars(member)["call"] = watched_call
        if not internals.is_keras_2(member):
            internals.set_scope_name(member, re.sub(r"[^A-Za-z0-9_.>-]|^[_>-]", "x", member.name))

    def _watch_role(self, owner: Any, method: str, role: OpRole) -> None:
        original = getattr(owner, method)

        def watched(*args: Any, **kwargs: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            before = len(graph.get_operations())
            result = original(*args, **kwargs)
            for op in graph.get_operations()[before:]:
                self.note_role(op.name, role)
            return result

        vars(owner)[method] = watched

    def _link(self, member: Any) -> None:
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


def note_outputs(layer: Layer, outputs: Any) -> None:
    for y in tree.flatten(outputs):
        if tf.is_tensor(y) and y.shape.is_fully_defined():
            layer.output_bytes += byte_size(tuple(y.shape), y.dtype.name)
            layer.output_shape = layer.output_shape or tuple(y.shape)


def _is_layer(item: object) -> bool:
    return isinstance(item, internals.keras_of(item).layers.Layer)


def _is_model(item: object) -> bool:
    return isinstance(item, internals.keras_of(item).Model)


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith(("keras.", "tf_keras."))


def _variables(layer: Any) -> list[Any]:
    """Keras 2 refuses to list those of a model that is not built yet."""
    return list(layer.variables) if layer.built or not internals.is_keras_2(layer) else []


def _named_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """The model, then each layer that its author wrote down. Keras's own layers are not opened."""
    seen: set[int] = set()
    pending = [(model.name, model)]
    while pending:
        path, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            if _is_model(layer) or not _is_stock(layer):
                parts = _parts(layer)
                pending += [(f"{path}/{part.name}", part) for part in reversed(parts) if _is_layer(part)]


def _parts(layer: Any) -> list[Any]:
    listed = isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential)
    return list(layer.layers if listed else internals.own_layers(layer))


def _record(name: str, layer: Any) -> Layer:
    record = Layer(name, type(layer).__name__, config=_config(layer))
    record.wraps = type(layer.layer).__name__ if type(layer) is internals.keras_of(layer).layers.TimeDistributed else ""
    record.unrolled = bool(type(layer) is keras.layers.TimeDistributed or record.config.get("unroll"))
    return record


def _config(layer: Any) -> dict[str, object]:
    """The plain arguments of one of Keras's layers; those of the layer inside a wrapper are under "inner"."""
    facts: dict[str, object] = {"trainable": layer.trainable, "dtype": layer.dtype_policy.name}
    if _is_stock(layer) and not _is_model(layer) and type(layer).__name__ != "Lambda":
        facts |= {key: value for key, value in _arguments(layer).items() if isinstance(value, _PLAIN)}
    if _is_layer(inner := getattr(layer, "layer", None) or getattr(layer, "forward_layer", None)):
        facts["inner"] = {"type": type(inner).__name__, **_config(inner)}
    return facts


def _arguments(layer: Any) -> dict[str, Any]:
    try:
        return dict(layer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # Keras cannot serialise one, which does not hinder tracing
        return {}
