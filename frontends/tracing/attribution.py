"""Gives a layer and a phase to the ops and inputs that a frontend could not name."""

from floodmark.analyzer.graph.ops import Graph, Op, Tensor


def inherit(graph: Graph, fallback: str, owners: dict[Tensor, str] | None = None) -> None:
    """An op belongs to the layer of its largest input, or else to that of a reader.

    What reads a gradient is part of the backward pass. `owners` are the layers of a body's inputs.
    """
    owners = owners or {tensor: tensor.layer for tensor in graph.inputs if tensor.layer}
    producers = graph.producers()
    for op in graph.ops:
        # A layer's own op stays forward, though Grappler gave it a constant or a read that bears a gradient's name.
        if op.phase == "forward" and not op.layer and not op.role:
            phases = {maker.phase for maker in map(producers.get, op.inputs) if maker and maker.inputs}
            op.phase = "update" if "update" in phases else "backward" if "backward" in phases else "forward"
        if not op.layer and _densifies(op):  # its result belongs to the table, not to where the rows came from
            tables = {x.layer for x in graph.inputs if x.category == "weights" and x.shape == op.outputs[0].shape}
            op.layer = tables.pop() if len(tables) == 1 else ""
        elif not op.layer:
            known = (tensor for tensor in sorted(op.inputs, key=_size, reverse=True) if tensor in owners)
            op.layer = next((owners[tensor] for tensor in known), "")
        if op.layer and op.inputs:  # Grappler shares equal constants between layers
            owners.update(dict.fromkeys(op.outputs, op.layer))
    readers = graph.readers()
    for op in reversed(graph.ops):
        op.layer = op.layer or _first_layer([r for tensor in op.outputs for r in readers.get(tensor, ())]) or fallback
        if op.body is not None:
            passed = zip(op.inputs, op.body.inputs, strict=True)
            inherit(op.body, op.layer, {formal: owners[outer] for outer, formal in passed if outer in owners})
    for tensor in graph.inputs:
        if tensor.category and not tensor.layer:
            tensor.layer = _first_layer(readers.get(tensor, [])) or fallback


def _densifies(op: Op) -> bool:
    return op.phase == "update" and op.type == "UnsortedSegmentSum"


def _first_layer(ops: list[Op]) -> str:
    return next((op.layer for op in ops if op.layer), "")


def _size(tensor: Tensor) -> int:
    return tensor.nbytes
