"""The shapes that ONNX Runtime knows when it loads a model. They decide its rewrites and its reuse of buffers.

It infers node by node with dimensions unbound, sees the values of initializers only, and merges in the types that
the file states.
"""

from __future__ import annotations

from floodmark.analyzer.onnx_ir.net import UNKNOWN, Dim, Fact, Model, Net, Node
from floodmark.analyzer.onnx_ir.passes import MISMATCH, Inference


def annotate(model: Model, inference: Inference) -> None:
    """Fill in `model.static`."""
    model.static = dict(model.declared)
    for name, fact in model.constants.items():
        model.static[name] = Fact(fact.dtype, fact.shape) if name in model.overridable else fact
    annotate_net(model.net, model.static, inference)


def annotate_net(net: Net, static: dict[str, Fact], inference: Inference) -> None:
    for name in net.inputs:
        static.setdefault(name, UNKNOWN)
    for node in net.nodes:
        annotate_node(node, static, inference)


def annotate_node(node: Node, static: dict[str, Fact], inference: Inference) -> None:
    """What is known of its outputs already is kept, as the runtime keeps it through its rewrites."""
    if node.bodies:
        facts = _control_flow(node, static, inference)
    else:
        try:
            facts = inference.outputs(node, [static[name] for name in node.inputs])
        except MISMATCH:  # the concrete pass reports it, unless the node is in a branch that is not taken
            facts = [UNKNOWN] * len(node.outputs)
    for name, fact in zip(node.outputs, facts, strict=False):
        known = static.get(name, fact)
        if name:
            static[name] = fact if known is fact else inference.pool.share(_merged(fact, known))


def _merged(inferred: Fact, known: Fact) -> Fact:
    dtype = inferred.dtype or known.dtype
    if inferred.shape is None or known.shape is None or inferred.rank != known.rank:
        return Fact(dtype, known.shape if inferred.shape is None else inferred.shape, items=inferred.items)
    return Fact(dtype, tuple(map(_more_exact, inferred.shape, known.shape)))


def _more_exact(inferred: Dim, known: Dim) -> Dim:
    return inferred if known is None or isinstance(inferred, int) else known


def _control_flow(node: Node, static: dict[str, Fact], inference: Inference) -> list[Fact]:
    for body in node.bodies.values():
        for name, outer in zip(reversed(body.inputs[node.op == "Loop" :]), reversed(node.inputs), strict=False):
            if outer and not static.get(name, UNKNOWN).dtype:
                static[name] = Fact(static[outer].dtype, items=static[outer].items)
        annotate_net(body, static, inference)
    results = [[static[name] for name in body.outputs[node.op == "Loop" :]] for body in node.bodies.values()]
    facts = [
        _either(first, last) if node.op == "If" else Fact(first.dtype, items=first.items)
        for first, last in zip(results[0], results[-1], strict=False)
    ]
    return facts + [UNKNOWN] * (len(node.outputs) - len(facts))


def _either(first: Fact, second: Fact) -> Fact:
    if first.shape is None or second.shape is None or first.rank != second.rank:
        return Fact(first.dtype, items=first.items)
    return Fact(first.dtype, tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)))
