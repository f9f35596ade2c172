"""Rewrites a traced step as TensorFlow does before it runs one."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from floodmark.analyzer.hardware.devices import Card
from floodmark.frontends.backends.tensorflow import internals as tf_internals

_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
_LOWER = "_lower_using_switch_merge"


def as_function_graph(traced: tf.Graph, variables: dict[str, Any]) -> Any:
    """The GraphDef of a FuncGraph, with _Arg and _Retval nodes. `variables` are those behind its placeholders."""
    graph = traced.as_graph_def()
    arguments = {x.op.name: (index, x) for index, x in enumerate(traced.inputs)}
    for node in graph.node:
        if node.name in arguments:
            index, x = arguments[node.name]
            node.op = "_Arg"
            node.ClearField("attr")
            node.attr["T"].type, node.attr["index"].i = x.dtype.as_datatype_enum, index
            node.attr["_output_shapes"].list.shape.append(x.shape.as_proto())
            if (variable := variables.get(node.name)) is not None:
                node.attr["_handle_dtypes"].list.type.append(variable.dtype.as_datatype_enum)
                node.attr["_handle_shapes"].list.shape.append(variable.shape.as_proto())
    for index, y in enumerate(traced.outputs):
        node = graph.node.add(name=f"result_{index}", op="_Retval", input=[y.name])
        node.attr["T"].type, node.attr["index"].i = y.dtype.as_datatype_enum, index
    return graph


def optimize(graph: Any, kept: list[str], card: Card | None, on_host: Callable[[str], bool]) -> Any:
    """`kept` names the ops that run for their effect. For a card it picks the layout; for a CPU, fused kernels."""
    for node in graph.node:
        node.device = _GPU if card and not on_host(node.name) else _CPU  # nothing is fused without one
    nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
    control_flow = [node for node in nodes if _LOWER in node.attr]
    lowered = _run(graph, kept, card) if any("While" in node.op for node in control_flow) else None
    for node in control_flow:
        node.attr[_LOWER].b = False  # loops must stay whole, to be folded
    optimized = _run(graph, kept, card)
    if lowered is not None:  # the executor's order follows from that of the graph with its loops lowered
        places = {node.name: place for place, node in enumerate(lowered.node)}
        optimized.node.sort(key=lambda node: places.get(node.name, -1))
    return optimized


def _run(graph: Any, kept: list[str], card: Card | None) -> Any:
    item = tf.compat.v1.MetaGraphDef(graph_def=graph)
    item.collection_def["train_op"].node_list.value.extend([n.name for n in graph.node if n.op == "_Retval"] + kept)

    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    rewriter = type(options)
    options.min_graph_nodes = -1
    options.remapping = rewriter.OFF if card else rewriter.ON
    # It depends on the device's memory and on hash order, so the runtime profile models it instead.
    options.memory_optimization = rewriter.NO_MEM_OPT
    options.auto_mixed_precision_onednn_bfloat16 = rewriter.OFF
    devices: dict[str, dict[str, Any]] = {_CPU: {"type": "CPU"}}
    if card:
        devices[_GPU] = {"type": "GPU", "environment": {"architecture": _architecture(graph, card)}}
    with tf.device("/CPU:0"):
        return tf_internals.grappler(config, item, devices)


def _architecture(graph: Any, card: Card) -> str:
    """It decides only the layout of convolutions (generic_layout_optimizer.cc), so other graphs serve every card."""
    nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
    convolves = any(node.op in ("Conv2D", "Conv3D") for node in nodes)
    return "{}.{}".format(*card.compute_capability) if convolves else "8.0"
