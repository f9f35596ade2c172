"""How the ops that stand for an ONNX Loop or Scan use memory."""

from floodmark.analyzer.graph.ops import Graph


def plan_control_flow(graph: Graph) -> None:
    """A Scan's body reads slices of its inputs in place. A Loop keeps each trip's scan outputs until it ends."""
    for op in graph.walk():
        keeps_nothing = op.type == "LoopKeep" and len(op.inputs) == 1
        if op.type == "ScanSlices" or keeps_nothing:
            op.plan.views = {slot: slot for slot in range(len(op.inputs))}
        elif op.type == "LoopKeep":
            op.plan.packs = tuple(range(len(op.inputs)))
