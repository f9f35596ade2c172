"""Removes what no result depends on, inside loops too.

TensorFlow prunes a loop after lowering it to plain nodes, so a list that the gradient never pops is never filled.
"""

from collections.abc import Callable

from floodmark.analyzer.graph.ops import Graph, Op, Tensor

HasEffect = Callable[[Op], bool]


def prune(graph: Graph, has_effect: HasEffect) -> None:
    needed = _needed(graph, set(graph.outputs), has_effect)
    _keep(graph, needed)


def _needed(graph: Graph, results: set[Tensor], has_effect: HasEffect) -> set[Op | Tensor]:
    needed: set[Op | Tensor] = set(results)
    for op in reversed(graph.ops):
        if op.body is not None:
            _visit_body(op, op.body, needed, has_effect)
        elif op in needed or not needed.isdisjoint(op.outputs) or has_effect(op):
            needed.update((op, *op.inputs))
        if op in needed:
            needed.update(op.after)
    return needed


def _visit_body(op: Op, body: Graph, needed: set[Op | Tensor], has_effect: HasEffect) -> None:
    slots = {slot for slot, tensor in enumerate(op.outputs) if tensor in needed}
    while True:
        inner = _needed(body, {body.outputs[slot] for slot in slots}, has_effect)
        fed_back = {slot for slot in range(op.carried) if body.inputs[slot] in inner}
        if fed_back <= slots:
            break
        slots |= fed_back
    if inner or op in needed:
        needed.update(inner, [op], (op.outputs[slot] for slot in slots))
        needed.update(body.inputs[slot] for slot in slots if slot < op.carried)
        needed.update(body.inputs[:1] if op.type.endswith(("If", "Case")) else ())  # its condition
        needed.update(outer for outer, formal in zip(op.inputs, body.inputs, strict=True) if formal in needed)


def _keep(graph: Graph, needed: set[Op | Tensor]) -> None:
    graph.ops = [op for op in graph.ops if op in needed]
    for op in graph.ops:
        if (body := op.body) is not None:
            inputs = [slot for slot, tensor in enumerate(body.inputs) if tensor in needed]
            outputs = [slot for slot, tensor in enumerate(op.outputs) if tensor in needed]
            op.carried = sum(slot < op.carried for slot in outputs)
            op.inputs, body.inputs = ([tensors[slot] for slot in inputs] for tensors in (op.inputs, body.inputs))
            op.outputs, body.outputs = ([tensors[slot] for slot in outputs] for tensors in (op.outputs, body.outputs))
            _keep(body, needed)
