"""The order in which ONNX Runtime runs nodes: depth first from the leaves, the highest node index first."""

from math import inf

from floodmark.analyzer.graph.ops import Graph, Op
from floodmark.analyzer.orders.topological import by_priority, depth_first

_BODY_OPS = ("LoopTrip", "LoopKeep", "ScanSlices")  # a loop's own work, which is no node of the file


def runtime_order(graph: Graph, file_order: bool = False) -> list[Op]:
    """With `file_order`, as under ExecutionOrder.PRIORITY_BASED. A node with no index comes last in the file."""
    ops = sorted(graph.ops, key=lambda op: op.attrs.get("index", 0 if op.type in _BODY_OPS else inf))
    made_by = {tensor: position for position, op in enumerate(ops) for tensor in op.outputs}
    sources = [[made_by[tensor] for tensor in op.inputs if tensor in made_by] for op in ops]
    if any(op.after for op in ops):
        sources = Graph(ops, [], []).predecessors()
    if file_order:
        return [ops[at] for at in by_priority(sources, [op.type not in ("Shape", "Size") for op in ops])]
    return [ops[at] for at in depth_first(sources)]
