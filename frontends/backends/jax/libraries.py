"""Flax and optax. Weights and an optimizer's state are worked out as shapes, and never made."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from floodmark.frontends.backends.jax import internals, results
from floodmark.frontends.backends.jax.absent import Absent, is_tracing
from floodmark.frontends.backends.jax.follower import Steps
from floodmark.frontends.programs.helper import Helper
from floodmark.frontends.tracing.absence import LARGE_ELEMENTS
from floodmark.frontends.tracing.patching import Original, when_imported, wrap
from floodmark.frontends.tracing.user_code import caller, is_users

_DRAWS = "normal", "uniform", "truncated_normal", "orthogonal"


def watch(follower: Steps, helper: Helper) -> None:
    when_imported("flax.linen.module", "Module.init_with_output", partial(_initialise, follower))
    when_imported("flax.linen.module", "Module.apply", partial(_apply, follower))
    when_imported("flax.nnx", "Module.__init_subclass__", partial(_new_module, follower))
    when_imported("flax.nnx", "Optimizer.__init__", partial(_new_optimizer, follower))
    setattr(*internals.DRAWS, draws := SimpleNamespace(**vars(getattr(*internals.DRAWS))))  # NNX makes weights at once
    for name in _DRAWS:
        wrap((draws, name), partial(_draw, follower))
    for name in ("zeros_like", "ones_like", "full_like", "array"):  # with which optax makes its state
        wrap((jnp, name), _like)


def _initialise(follower: Steps, original: Original, /, *arguments: object, **keywords: object) -> Any:
    if follower.is_between_steps:
        made = results.dry(original, *arguments, **keywords)
        return made[0], follower.as_state(made[1], "weights")
    if step := follower.current_step():
        step.makes_weights = True
    return original(*arguments, **keywords)


def _new_optimizer(follower: Steps, original: Original, optimizer: Any, /, *others: object, **options: object) -> None:
    """NNX hands a jitted function bare arrays, which no longer tell what they are."""
    original(optimizer, *others, **options)
    if follower.is_between_steps:
        follower.as_state(optimizer.opt_state, "optimizer_state")


def _apply(follower: Steps, original: Original, /, *arguments: object, **keywords: object) -> Any:
    return follower.call_eagerly(original, arguments, keywords)


def _new_module(follower: Steps, original: Original, kind: type, **options: object) -> None:
    """A call of one of the program's own modules outside `jit` is a step too."""

    def call(forward: Original, module: Any, /, *arguments: object, **keywords: object) -> object:
        if not follower.is_between_steps:
            return forward(module, *arguments, **keywords)
        nnx = import_module("flax.nnx")
        structure, state = nnx.split(module)

        def on_state(state: object, /, *given: object, **named: object) -> object:
            return forward(nnx.merge(structure, state, copy=True), *given, **named)

        return follower.call_eagerly(on_state, (follower.as_state(state, "weights"), *arguments), keywords)

    original(kind, **options)
    if "__call__" in vars(kind) and is_users(caller("abc", "flax").f_code.co_filename):
        wrap((kind, "__call__"), call)


def _draw(follower: Steps, original: Original, /, *arguments: object, **keywords: object) -> object:
    if follower.is_between_steps:
        shape_only = jax.eval_shape(lambda: original(*arguments, **keywords))
        if shape_only.size >= LARGE_ELEMENTS:
            follower.begin_dry_run()
            return results.result(shape_only)
    return original(*arguments, **keywords)


def _like(original: Original, /, *arguments: Any, **options: object) -> Any:
    is_absent = arguments and isinstance(arguments[0], Absent) and not is_tracing()
    return results.dry(original, *arguments, **options) if is_absent else original(*arguments, **options)
