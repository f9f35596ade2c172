"""How the ops that stand for an ONNX Loop or Scan use memory."""

from floodmark.analyzer.graph import Graph


def plan_control_flow(graph: Graph) -> None:
    """A Scan's body reads slices of its inputs in place. A Loop keeps each trip's scan outputs until it ends."""
    for op in graph.walk():
        if op.type == "ScanSlices":
            op.plan.views = {slot: slot for slot in range(len(op.inputs))}
        elif op.type == "LoopKeep":
            op.plan.packs = tuple(range(len(op.inputs)))
