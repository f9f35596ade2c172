"""Finds the tensors whose values decide a size."""

from floodmark.analyzer.onnx_ir.net import Net
from floodmark.analyzer.onnx_ir.operators import SIZE_INPUTS


def value_sources(net: Net) -> tuple[dict[str, list[str]], set[str]]:
    """The tensors that each tensor's value is computed from, and those whose values some size needs."""
    sources: dict[str, list[str]] = {}
    pending: list[str] = []
    for node in net.walk():
        if node.op in SIZE_INPUTS:
            pending += [node.input(slot) for slot in SIZE_INPUTS[node.op]]
        if node.op == "Loop" and (body := node.bodies.get("body")):
            pending += body.outputs[:1]
            carried = zip(body.inputs[1:], node.inputs[1:], body.outputs, strict=False)
            sources |= {name: [first, later] for name, first, later in carried}
            sources |= {name: [last] for name, last in zip(node.outputs, body.outputs[1:], strict=False)}
        elif node.op == "If":
            for slot, name in enumerate(node.outputs):
                sources[name] = [result for body in node.bodies.values() for result in body.outputs[slot : slot + 1]]
        elif node.op not in ("Shape", "Size"):
            for name in node.outputs:
                sources[name] = node.inputs
    wanted = {""}
    while pending:
        if (name := pending.pop()) not in wanted:
            wanted.add(name)
            pending += sources.get(name, ())
    return sources, wanted - {""}
