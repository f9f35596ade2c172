"""Traces one step of a built model into a Graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import tree

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.graph.ops import Graph, Phase, Tensor
from floodmark.analyzer.graph.pruning import prune
from floodmark.analyzer.progress import announce
from floodmark.frontends.backends.tensorflow import grappler
from floodmark.frontends.backends.tensorflow import internals as tf_internals
from floodmark.frontends.backends.tensorflow.convert import Converter, Value, value_of
from floodmark.frontends.backends.tensorflow.folding import count_grouped_gradients
from floodmark.frontends.backends.tensorflow.gpu import Choice
from floodmark.frontends.backends.tensorflow.shapes import Fact
from floodmark.frontends.backends.tensorflow.tags import Tags
from floodmark.frontends.keras.residents import Residents, resident
from floodmark.frontends.tracing.attribution import inherit


def trace(function: Callable[[Any], Any], data: object) -> Any:
    """The FuncGraph of `function` on a nest of Specs."""
    specs = tree.flatten(data)

    def step(*tensors: object) -> Any:
        fed = iter(tensors)
        results = function(tree.pack_sequence_as(data, [spec and next(fed) for spec in specs]))
        return [y for y in tree.flatten(results) if tf.is_tensor(y)]

    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs if spec is not None]
    traced = tf_internals.traced(step, signature)
    _forget_custom_gradients(traced)
    return traced


def _forget_custom_gradients(traced: tf.Graph) -> None:
    """TensorFlow registers each for the life of the process, and with it whatever it refers to."""
    for op in traced.get_operations():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            name = op.node_def.attr["_gradient_op_type"].s.decode()
            if name.startswith("CustomGradient-"):
                tf_internals.forget_gradient(name)


@collector_paused()
def to_graph(
    traced: tf.Graph, residents: Residents, fed: list[Tensor], tags: Tags, choice: Choice
) -> tuple[Graph, list[str]]:
    """The graph and its warnings. `fed` has a tensor for each argument that is no capture."""
    residents = dict(residents)
    variables = {id(variable.handle): variable for variable in (*traced.variables, *(v for v, _ in residents.values()))}
    captured = {inner.op.name: outer for outer, inner in traced.captures}
    behind = {name: variables[id(outer)] for name, outer in captured.items() if id(outer) in variables}

    arguments: dict[str, Value] = {}
    specs = iter(fed)
    for x in traced.inputs:
        if (variable := behind.get(x.op.name)) is not None:
            _, tensor = residents.pop(id(variable), resident(variable, variable.name, "scratch", ""))
            arguments[x.op.name] = Value(tensor, Fact((), tf.resource, items=(Fact(tensor.shape, variable.dtype),)))
        elif x.op.name in captured:
            arguments[x.op.name] = value_of("constant", Fact(tuple(x.shape), x.dtype))
            arguments[x.op.name].tensor.category = "scratch"
        else:
            tensor = next(specs)
            arguments[x.op.name] = Value(tensor, Fact(tensor.shape, x.dtype))

    definition = grappler.as_function_graph(traced, behind)
    if choice.runtime != "xla":
        announce("Optimising the graph")
        kept = [op.name for op in traced.control_outputs]
        definition = grappler.optimize(definition, kept, choice.card, lambda name: tags.layer_of(name) in choice.moved)
    announce("Sizing the tensors")
    converter = Converter(definition, traced, lambda name: tags.role_of(name) == "optimizer", choice.runtime == "xla")
    graph = converter.convert(arguments)
    graph.inputs += [tensor for _, tensor in residents.values()]

    prune(graph, lambda op: op.type != "ReadVariableOp" and converter.shapes.definition(op.type).is_stateful)
    count_grouped_gradients(graph)
    _read_tags(graph, tags, "forward")
    inherit(graph, tags.layers[0].name)
    warnings = converter.warnings
    if bounded := [name for name in dict.fromkeys(converter.shapes.bounded) if tags.role_of(name) != "optimizer"]:
        warnings.append(f"These sizes depend on values, and count at their largest: {', '.join(bounded)}.")
    return graph, list(dict.fromkeys(warnings))


def _read_tags(graph: Graph, tags: Tags, phase: Phase) -> None:
    for op in graph.ops:
        tags.read(op, phase)
        if op.body is not None:
            _read_tags(op.body, tags, op.phase)
