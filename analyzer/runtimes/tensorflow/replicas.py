"""What MirroredStrategy adds to each card's step: the reduction of the gradients (cross_device_ops.py)."""

from dataclasses import replace

from floodmark.analyzer.graph.ops import UNTYPED, Graph, Op, Tensor
from floodmark.analyzer.orders.topological import by_priority


def reduce_gradients(graph: Graph, gpus: int) -> None:
    """Dense gradients are joined, summed over the cards and split again. Each card gets all cards' sparse rows."""
    made = {y for op in graph.ops if op.phase == "backward" for y in op.outputs if y.shape and "float" in y.dtype}
    updates = [op for op in graph.ops if op.phase == "update"]
    gradients = list(dict.fromkeys(x for op in updates for x in op.inputs if x in made))
    shapes = {x.shape for x in graph.inputs if x.category == "weights"}
    dense = [x for x in gradients if x.shape in shapes]
    layers = {y: y.layer or op.layer for op in graph.ops for y in op.outputs}
    reduced = {
        x: replace(x, name=f"{x.name} (of all cards)", layer=layers[x], count=x.count * (1 if x in dense else gpus))
        for x in gradients
    }

    def add(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        layer = layers[max(gradients, key=lambda x: x.nbytes)]
        graph.ops.append(Op(f"reduce_gradients/{name}", UNTYPED, inputs, outputs, layer, "backward"))

    if dense:
        packed = Tensor("the gradients, joined to be summed over the cards", (sum(x.nbytes for x in dense),), "uint8")
        add("sum", dense, [packed])
        add("split", [packed], [reduced[x] for x in dense])
    for number, x in enumerate(x for x in gradients if x not in dense):
        add(f"gather_{number}", [x], [reduced[x]])
    for op in updates:
        op.inputs = [reduced.get(x, x) for x in op.inputs]
    graph.ops = [graph.ops[place] for place in by_priority(graph.predecessors(), range(len(graph.ops)))]
