"""Ties ops to layers, by the name scopes that survive differentiation and Grappler.

The scopes are only watched, never added to: Grappler breaks ties by name, so other names would give another order.
"""

import functools
import re
from typing import Any

import tensorflow as tf

from floodmark.analyzer.graph.ops import Op, OpRole, Phase
from floodmark.analyzer.graph.step import Layer
from floodmark.frontends.backends.tensorflow import internals as tf_internals
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.compiling import optimizers_of
from floodmark.frontends.keras.layers import Layers, is_model, note_outputs, traced_sampler

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")


class Tags(Layers):
    """The layers of one or more models, and where each op of a trace of them came from."""

    def __init__(self) -> None:
        super().__init__()
        self._scopes: dict[str, str] = {}  # to a layer's name; to "" for a scope on the way to one
        self._roles: dict[str, OpRole] = {}  # from the first word of an op's name

    def watch(self, model: object) -> None:
        """Adds a model, and changes it to note its scopes, results and roles as it is traced."""
        self.add(model)
        for member, layer in zip(self.members, self.layers, strict=True):
            self._watch_layer(member, layer)
        self._watch_role(model, internals.loss_method(model), "loss")
        self._watch_role(model, "compute_metrics", "metrics")
        if sampler := traced_sampler(model):
            self._watch_role(sampler, "run_loop", "decode")
        for optimizer in optimizers_of(model):
            self._watch_role(optimizer, "apply" if hasattr(optimizer, "apply") else "apply_gradients", "optimizer")

    def note_scope(self, path: str, layer: str) -> None:
        self._scopes[path] = layer
        while (path := path.rpartition("/")[0]) and path not in self._scopes:
            self._scopes[path] = ""

    def note_role(self, node: str, role: OpRole) -> None:
        if (word := node.partition("/")[0]) not in self._scopes or role == "decode":  # whose loop calls the layers
            self._roles[word] = role

    def forget_trace(self) -> None:
        self._scopes.clear()
        self._roles.clear()
        self.forget_outputs()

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
        call, has_outputs = member.call, not is_model(member)

        @functools.wraps(call)
        def watched_call(*args: object, **kwargs: object) -> Any:
            self.note_scope(tf.get_current_name_scope(), layer.name)
            outputs = call(*args, **kwargs)
            if has_outputs:
                note_outputs(layer, outputs)
            return outputs

        vars(member)["call"] = watched_call
        if not internals.is_keras_2(member):
            tf_internals.set_scope_name(member, re.sub(r"[^A-Za-z0-9_.>-]|^[_>-]", "x", member.name))

    def _watch_role(self, owner: object, method: str, role: OpRole) -> None:
        original = getattr(owner, method)

        def watched(*args: object, **kwargs: object) -> Any:
            graph = tf.compat.v1.get_default_graph()
            before = len(graph.get_operations())
            result = original(*args, **kwargs)
            for op in graph.get_operations()[before:]:
                self.note_role(op.name, role)
            return result

        vars(owner)[method] = watched
