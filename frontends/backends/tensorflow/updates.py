"""Traces an optimizer's update once for each kind of weight, and repeats its ops for the other weights.

The graph is the one that tracing each update would give, down to the ops' names, on which Grappler's order depends.
For XLA, which merges equal ops anyway, those that do not depend on the weight are not repeated.
"""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from floodmark.frontends.backends.tensorflow import internals as tf_internals
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.compiling import stored
from floodmark.frontends.tracing.patching import Original, wrapped_here

# Their update of a weight depends on nothing but its axes and type. That of Lamb or Muon depends on its name too.
_ALIKE = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax Nadam Lion".split()


@dataclass
class _Update:
    gradient: tf.Tensor
    handles: dict[int, int]  # by the id of its capture, the position of each variable among the weight and its slots
    names: list[tuple[str, str]]  # that were asked for in the optimizer's scope, each with the one that it got
    ops: list[tuple[str, Any, list[tf.Tensor], list[tf.Tensor]]]  # the name, NodeDef, inputs and outputs of each
    shared: int = 0  # other ops, whose results the repeats use


@dataclass
class Repeats:
    for_xla: bool
    known: dict[Hashable, _Update] = field(default_factory=dict)
    left_out: int = 0  # ops that TensorFlow itself would have traced


@contextlib.contextmanager
def repeated(optimizers: list[keras.Optimizer], for_xla: bool = False) -> Iterator[Repeats]:
    repeats, stock = Repeats(for_xla), [getattr(keras.optimizers, name) for name in _ALIKE]
    with contextlib.ExitStack() as undo:
        for optimizer in (getattr(each, "inner_optimizer", each) for each in optimizers):
            if type(optimizer) in stock:
                undo.enter_context(wrapped_here((optimizer, "update_step"), partial(_update, optimizer, repeats)))
        yield repeats


def _update(
    optimizer: keras.Optimizer,
    repeats: Repeats,
    original: Original,
    gradient: tf.Tensor,
    weight: tf.Variable,
    rate: object,
) -> None:
    graph = tf.compat.v1.get_default_graph()
    if not (tf.is_symbolic_tensor(gradient) and gradient.graph is graph and gradient.shape.is_fully_defined()):
        original(gradient, weight, rate)
        return
    variables = [weight, *map(stored, internals.slots_for(optimizer, weight))]
    # Some versions of Keras add by another op where all axes but one have size 1.
    kinds = ((*(size > 1 for size in x.shape), x.dtype) for x in (gradient, *variables))
    key = graph, graph.get_name_scope(), id(rate), *kinds
    if known := repeats.known.get(key):
        _repeat(known, graph, gradient, variables)
        repeats.left_out += known.shared
        return
    update = _Update(gradient, {}, [], [])
    scope, before = graph.get_name_scope(), graph.num_operations()

    def note_name(unique_name: Original, own: tf.Graph, name: str, mark_as_used: bool = True) -> str:
        made: str = unique_name(own, name, mark_as_used)
        if mark_as_used and own is graph and graph.get_name_scope() == scope:
            update.names.append((name, made))
        return made

    def note_capture(capture: Original, own: tf.Graph, tensor: tf.Tensor, *more: object, **options: object) -> object:
        inner = capture(own, tensor, *more, **options)
        if own is graph:
            update.handles.update((id(inner), at) for at, x in enumerate(variables) if x.handle is tensor)
        return inner

    with wrapped_here((tf.Graph, "unique_name"), note_name), wrapped_here((type(graph), "capture"), note_capture):
        original(gradient, weight, rate)
    ops, own = graph.get_operations()[before:], {id(gradient), *update.handles}
    for op in (op for op in ops if op.type != "Placeholder"):  # a capture is made again by the first op that reads it
        if repeats.for_xla and not any(id(x) in own for x in op.inputs):
            update.shared += 1
        else:
            own.update(map(id, op.outputs))
            (definition := op.node_def).ClearField("input")
            update.ops.append((op.name, definition, list(op.inputs), op.outputs))
    if not any(op.type == "Const" and op.outputs[0].shape.rank for op in ops):  # it would have this weight's shape
        repeats.known[key] = update


def _repeat(update: _Update, graph: tf.Graph, gradient: tf.Tensor, variables: list[tf.Variable]) -> None:
    names = {old: graph.unique_name(asked) for asked, old in update.names}
    depth = graph.get_name_scope().count("/") + 2 if graph.get_name_scope() else 1
    tensors = {id(update.gradient): gradient}
    handles = {capture: variables[at] for capture, at in update.handles.items()}
    for old_name, definition, inputs, outputs in update.ops:
        words = old_name.split("/")
        name = "/".join([names["/".join(words[:depth])], *words[depth:]])
        for x in inputs:
            if id(x) in handles and id(x) not in tensors:
                graph.watch_variable(handles[id(x)])
                with graph.name_scope(f"{name}/"):
                    tensors[id(x)] = graph.capture(handles[id(x)].handle, "resource")
        copy = tf_internals.copy_op(graph, definition, name, [tensors.get(id(x), x) for x in inputs])
        tensors.update(zip(map(id, outputs), copy.outputs, strict=True))
