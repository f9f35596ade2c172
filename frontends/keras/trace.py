"""Traces one step of a built model into a Graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import tree
from tensorflow.python.framework import ops
from tensorflow.python.framework.func_graph import func_graph_from_py_func

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.graph import Category, Graph, Phase, Tensor
from floodmark.analyzer.progress import announce
from floodmark.analyzer.pruning import prune
from floodmark.analyzer.settings import Mode
from floodmark.frontends.keras import grappler
from floodmark.frontends.keras.attribution import inherit
from floodmark.frontends.keras.compiling import optimizers_of
from floodmark.frontends.keras.convert import Converter, Value, value_of
from floodmark.frontends.keras.folding import count_grouped_gradients
from floodmark.frontends.keras.gpu import Choice
from floodmark.frontends.keras.shapes import Fact
from floodmark.frontends.keras.tags import Tags


def trace(function: Callable[[Any], Any], data: Any) -> Any:
    """The FuncGraph of `function` on a nest of TensorSpecs. As in `fit`, AutoGraph is off."""
    specs = tree.flatten(data)

    def step(*tensors: Any) -> Any:
        fed = iter(tensors)
        results = function(tree.pack_sequence_as(data, [spec and next(fed) for spec in specs]))
        return [y for y in tree.flatten(results) if tf.is_tensor(y)]

    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs if spec is not None]
    traced = func_graph_from_py_func("step", step, None, None, signature=signature)
    _forget_custom_gradients(traced)
    return traced


def _forget_custom_gradients(traced: Any) -> None:
    """TensorFlow registers each for the life of the process, and with it whatever it refers to."""
    for op in traced.get_operations():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            name = op.node_def.attr["_gradient_op_type"].s.decode()
            if name.startswith("CustomGradient-"):
                ops._gradient_registry._registry.pop(name, None)


@collector_paused()
def to_graph(traced: Any, model: Any, tags: Tags, data: Any, choice: Choice, mode: Mode) -> tuple[Graph, list[str]]:
    """The graph and its warnings."""
    residents = _variables(model, tags, mode)
    variables = {id(variable.handle): variable for variable in (*traced.variables, *(v for v, _ in residents.values()))}
    captured = {inner.op.name: outer for outer, inner in traced.captures}
    behind = {name: variables[id(outer)] for name, outer in captured.items() if id(outer) in variables}

    arguments: dict[str, Value] = {}
    specs = iter(_batch_tensors(data, {layer.name for layer in tags.layers}))
    for x in traced.inputs:
        if (variable := behind.get(x.op.name)) is not None:
            _, tensor = residents.pop(id(variable), _resident(variable, variable.name, "scratch", ""))
            arguments[x.op.name] = Value(tensor, Fact((), tf.resource, items=(Fact(tensor.shape, variable.dtype),)))
        elif x.op.name in captured:
            arguments[x.op.name] = value_of("constant", Fact(tuple(x.shape), x.dtype))
            arguments[x.op.name].tensor.category = "scratch"
        else:
            arguments[x.op.name] = Value(next(specs), Fact(tuple(x.shape), x.dtype))

    definition = grappler.as_function_graph(traced, behind)
    if choice.runtime != "xla":
        announce("Optimising the graph")
        kept = [op.name for op in traced.control_outputs]
        definition = grappler.optimize(definition, kept, choice.card, lambda name: tags.layer_of(name) in choice.moved)
    announce("Sizing the tensors")
    converter = Converter(definition, traced, lambda name: tags.role_of(name) == "optimizer")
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


def _variables(model: Any, tags: Tags, mode: Mode) -> dict[int, tuple[Any, Tensor]]:
    """The weights and slots, used by this step or not, by the id of their TensorFlow variable.

    Any other variable that the step uses, such as a metric's or a seed, counts as scratch.
    """
    found = [_resident(weight.value, weight.path, "weights", tags.owner(weight.value)) for weight in model.weights]
    # An optimizer names a slot after its variable.
    owners = {tensor.name.replace("/", "_"): tensor.layer for _, tensor in found}
    for optimizer in optimizers_of(model) if mode == "training" else ():
        for slot in optimizer.variables:
            stems = (slot.name.rsplit("_", cut)[0] for cut in (1, 2, 3))
            layer = next((owners[stem] for stem in stems if stem in owners), "")
            found.append(_resident(slot.value, slot.path, "optimizer_state", layer))
    return {id(variable): (variable, tensor) for variable, tensor in found}


def _resident(variable: Any, name: str, category: Category, layer: str) -> tuple[Any, Tensor]:
    return variable, Tensor(name, tuple(variable.shape), variable.dtype.name, category, layer)


def _batch_tensors(data: Any, layers: set[str]) -> list[Tensor]:
    parts = data if isinstance(data, tuple) else (data,)
    tensors = []
    for part_name, part in zip(("input", "labels", "sample_weights"), parts, strict=False):
        for spec in filter(None, tree.flatten(part)):
            layer = spec.name if spec.name in layers else ""
            tensors.append(Tensor(spec.name or part_name, tuple(spec.shape), spec.dtype.name, "inputs", layer))
            tensors[-1].role = "labels" if "labels" in (part_name, spec.name) else None
    return tensors
