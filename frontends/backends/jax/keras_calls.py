"""Keras's calls in a program on JAX. Outside a jitted function, each is traced as one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import keras

from floodmark.frontends.backends.jax import results
from floodmark.frontends.backends.jax.absent import Absent
from floodmark.frontends.keras.compiling import only_prepares_data
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.keras_calls.watching import call_layer
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.specs import is_symbolic


def watch(follower: Follower, call_eagerly: Callable[[Original, Any, Any], Any]) -> None:
    def on_layer(original: Original, layer: keras.Layer, /, *given: object, **named: object) -> object:
        if not follower.is_between_steps or is_symbolic((given, named)) or only_prepares_data(layer):
            return original(layer, *given, **named)
        has_state = original.__name__ == "__call__"
        if has_state and not layer.built:  # its weights must not be made inside a trace
            symbolic = jax.tree.map(_symbolic, (given, named))
            layer(*symbolic[0], **symbolic[1])
        variables = layer.variables if has_state else []

        def call(values: list[object], /, *given: object, **named: object) -> object:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return original(layer, *given, **named)

        if not layer.weights and not _has_absent((given, named)):
            return original(layer, *given, **named)
        return call_eagerly(call, (variables, *given), named)

    def on_role(original: Original, owner: Any, /, *given: object, **named: object) -> object:
        if not (follower.is_between_steps and _has_absent((given, named))):
            return original(owner, *given, **named)
        if original.__name__ != "apply":
            return results.dry(partial(original, owner), *given, **named)
        return None if owner.built else owner.build(given[1] if given[1:] else named["trainable_variables"])

    update_metric, update_weights = (keras.Metric, "stateless_update_state"), (keras.Optimizer, "stateless_apply")
    wrap((keras.Layer, "stateless_call"), partial(call_layer, follower))
    wrap(update_metric, partial(follower.in_role, "metrics"))
    wrap(update_weights, partial(follower.in_role, "optimizer"))
    for method in ("__call__", "stateless_call"):
        wrap((keras.Layer, method), on_layer)
    for hook in ((keras.Loss, "__call__"), (keras.Optimizer, "apply"), update_metric, update_weights):
        wrap(hook, on_role)
    wrap((keras.Variable, "assign"), lambda assign, x, y: y if isinstance(y, Absent) else assign(x, y))


def _has_absent(nest: object) -> bool:
    return any(isinstance(x, Absent) for x in jax.tree.leaves(nest))


def _symbolic(x: Any) -> object:
    return keras.KerasTensor(x.shape, jax.dtypes.canonicalize_dtype(x.dtype).name) if results.is_array(x) else x
