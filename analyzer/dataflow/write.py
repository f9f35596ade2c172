"""Writes a step as a networkx graph that holds plain data only."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.dataflow.fields import STEP_FIELDS, write_tensor
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.devices import Device

if TYPE_CHECKING:
    import networkx as nx

INPUT = "Input"
Facts = dict[str, Any]


@collector_paused()
def write_step(step: Step) -> nx.MultiDiGraph[str]:
    """The ops' `attrs` and the tensors' values are shared with the step, not copied."""
    graph = write_graph(step.graph)
    for part, fields in STEP_FIELDS.items():
        record = getattr(step, part) if part else step
        graph.graph.update((key, field.write(getattr(record, key))) for key, field in fields.items())
    graph.graph["alternatives"] = list(map(write_step, step.alternatives))
    return graph


def write_graph(graph: Graph, inherited: Device | None = None) -> nx.MultiDiGraph[str]:
    """Ops as nodes, by name, with a tensor on each edge. A body's ops state no device that equals `inherited`."""
    import networkx as nx  # slow to import, and `import floodmark` should be quick

    nodes: dict[str, Facts] = {}
    makers: dict[Op | Tensor, str] = {}
    edges: list[tuple[str, str, Facts]] = []
    for tensor in graph.inputs:
        makers[tensor] = node = tensor.name if tensor.name not in nodes else f"{tensor.name}#{len(nodes)}"
        nodes[node] = {"layer": tensor.layer, "type": INPUT, "category": tensor.category, **write_tensor(tensor)}
        if tensor.device:
            nodes[node]["device"] = tensor.device.name
    for op in graph.ops:
        makers[op] = node = op.name if op.name not in nodes else f"{op.name}#{len(nodes)}"
        nodes[node] = _op_facts(op, node, inherited)
        for tensor in op.outputs:
            makers[tensor] = node
        for slot, x in enumerate(op.inputs):
            facts = {"tensor": x.name, "shape": x.shape, "dtype": x.dtype, "bytes": x.nbytes * x.count, "slot": slot}
            edges.append((makers[x], node, facts))
        for earlier in op.after:
            edges.append((makers[earlier], node, {"tensor": None, "shape": None, "dtype": None, "bytes": 0}))
    namesakes = Counter([item.name for item in makers if isinstance(item, Tensor)])
    outputs = [y.name if namesakes[y.name] == 1 else (makers[y], y.name) for y in graph.outputs]
    written: nx.MultiDiGraph[str] = nx.MultiDiGraph(outputs=outputs)
    written.add_nodes_from(nodes.items())
    for source, reader, facts in edges:
        written.add_edge(source, reader, **facts)
    return written


def _op_facts(op: Op, node: str, inherited: Device | None) -> Facts:
    outputs = [write_tensor(tensor) for tensor in op.outputs]
    facts: Facts = {"layer": op.layer, "type": op.type, "phase": op.phase, "outputs": outputs, "attrs": op.attrs}
    if node != op.name:
        facts["name"] = op.name
    if op.role:
        facts["role"] = op.role
    if op.requested and op.requested != inherited:
        facts["device"] = op.requested.name
    if op.body:
        body = write_graph(op.body, op.requested)
        body.graph["inputs"] = list(body)[: len(op.body.inputs)]
        facts.update(trips=op.trips, carried=op.carried, body=body)
    plan = op.plan
    if plan.scratch or plan.views or plan.forwards or plan.reuses:
        reuses = {output: op.inputs.index(tensor) for output, tensor in plan.reuses.items()}
        stated = {"scratch": plan.scratch, "views": dict(plan.views), "forwards": dict(plan.forwards), "reuses": reuses}
        facts.update((key, value) for key, value in stated.items() if value)
    return facts
