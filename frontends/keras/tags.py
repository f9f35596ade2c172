"""Ties ops to layers, by the name scopes that survive differentiation and Grappler.

The scopes are only watched, never added to: Grappler breaks ties by name, so other names would give another order.
"""

import contextlib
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
from floodmark.frontends.keras.compiling import optimizers_of

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_PLAIN = (str, int, float, bool, type(None))


class Tags:
    """Watches a model while it is traced, and then tells where each op came from."""

    def __init__(self, model: Any) -> None:
        found = list(_named_layers(model))
        uses = Counter(layer.name for _, layer in found)
        self.members = [layer for _, layer in found]
        self.layers = [_record(layer.name if uses[layer.name] == 1 else path, layer) for path, layer in found]
        self._owners: dict[int, str] = {}  # by the id of a TensorFlow variable
        self._scopes: dict[str, str] = {}  # to a layer's name; to "" for a scope on the way to one
        self._roles: dict[str, OpRole] = {}  # from the first word of an op's name
        self._link()
        for member, layer in zip(self.members, self.layers, strict=True):  # outer ones first, so the innermost stays
            self._owners.update((id(variable.value), layer.name) for variable in member.variables)
            self._watch_layer(member, layer)
        self._watch_role(model, "_compute_loss", "loss")
        self._watch_role(model, "compute_metrics", "metrics")
        for optimizer in optimizers_of(model):
            self._watch_role(optimizer, "apply", "optimizer")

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
        open_scope, call = member._open_name_scope, member.call

        @contextlib.contextmanager
        def watched_scope() -> Iterator[None]:
            scope = open_scope()
            scope._tf_name_scope = tf.name_scope(re.sub(r"[^A-Za-z0-9_.>-]|^[_>-]", "x", member.name))
            with scope:
                path = tf.get_current_name_scope()
                self._scopes[path] = layer.name
                while path := path.rpartition("/")[0]:
                    self._scopes.setdefault(path, "")
                yield

        def watched_call(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            for y in tree.flatten(outputs):
                if tf.is_tensor(y) and y.shape.is_fully_defined():
                    layer.output_bytes += byte_size(tuple(y.shape), y.dtype.name)
                    layer.output_shape = layer.output_shape or tuple(y.shape)
            return outputs

        vars(member)["_open_name_scope"] = watched_scope
        if not isinstance(member, keras.Model):
            vars(member)["call"] = watched_call

    def _watch_role(self, owner: Any, method: str, role: OpRole) -> None:
        original = getattr(owner, method)

        def watched(*args: Any, **kwargs: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            before = len(graph.get_operations())
            result = original(*args, **kwargs)
            words = (op.name.partition("/")[0] for op in graph.get_operations()[before:])
            self._roles.update((word, role) for word in words if word not in self._scopes)
            return result

        vars(owner)[method] = watched

    def _link(self) -> None:
        names = {id(member): layer.name for member, layer in zip(self.members, self.layers, strict=True)}
        for member, layer in zip(self.members, self.layers, strict=True):
            sources: dict[str, None] = {}
            pending, seen = [x for node in member._inbound_nodes for x in node.input_tensors], set()
            for x in pending:  # through bare operations, such as the + of a residual connection
                source, node = x._keras_history.operation, x._keras_history.node_index
                if id(source) in names:
                    sources[names[id(source)]] = None
                elif source is not None and not isinstance(source, keras.Layer) and id(x) not in seen:
                    seen.add(id(x))
                    pending += source._inbound_nodes[node].input_tensors
            layer.fed_by = tuple(sources)


def _named_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """The model, then each layer that its author wrote down. Keras's own layers are not opened."""
    seen: set[int] = set()
    pending = [(model.name, model)]
    while pending:
        path, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            if isinstance(layer, keras.Model) or not type(layer).__module__.startswith("keras."):
                parts = _parts(layer)
                pending += [(f"{path}/{part.name}", part) for part in reversed(parts) if isinstance(part, keras.Layer)]


def _parts(layer: Any) -> list[Any]:
    """Sequential.layers hides the input layer."""
    listed = isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential)
    return list(layer.layers if listed else layer._layers)


def _record(name: str, layer: Any) -> Layer:
    record = Layer(name, type(layer).__name__, config=_config(layer))
    record.wraps = type(layer.layer).__name__ if type(layer) is keras.layers.TimeDistributed else ""
    record.unrolled = bool(record.wraps or record.config.get("unroll"))
    return record


def _config(layer: Any) -> dict[str, object]:
    """The plain arguments of one of Keras's layers; those of the layer inside a wrapper are under "inner"."""
    facts: dict[str, object] = {"trainable": layer.trainable, "dtype": layer.dtype_policy.name}
    if type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model | keras.layers.Lambda):
        facts |= {key: value for key, value in _arguments(layer).items() if isinstance(value, _PLAIN)}
    if isinstance(inner := getattr(layer, "layer", None) or getattr(layer, "forward_layer", None), keras.Layer):
        facts["inner"] = {"type": type(inner).__name__, **_config(inner)}
    return facts


def _arguments(layer: Any) -> dict[str, Any]:
    try:
        return dict(layer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # Keras cannot serialise one, which does not hinder tracing
        return {}
