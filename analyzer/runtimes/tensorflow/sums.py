"""Grappler's rewrite of large sums (SchedulingPass in grappler/optimizers/memory_optimizer.cc).

AddN holds all its terms at once. Where the graph looks too large for the device, Grappler adds them one by one
to a running total instead. That total starts only when one particular term is ready, so the others still pile up
until then.
"""

from dataclasses import replace

from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.units import HANDLE

_CROWDED = 0.8


def accumulate_large_sums(graph: Graph, device: Device, device_bytes: int) -> None:
    sums = [op for op in graph.ops if op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype != HANDLE]
    if not sums:
        return
    timeline = simulate(graph)
    alive = {life.tensor: life.nbytes for life in timeline.live_at(timeline.peak_step(device), device) if life.op}
    if sum(alive.values()) <= _CROWDED * device_bytes:
        return
    chosen = {op for op in sums if op.plan.device == device and any(term in alive for term in op.inputs)}
    producers = graph.producers()
    graph.ops = [new for op in graph.ops for new in (_running_total(op, producers) if op in chosen else [op])]


def _running_total(total: Op, producers: dict[Tensor, Op]) -> list[Op]:
    def part(name: str, op_type: str, inputs: list[Tensor]) -> Op:
        result = replace(total.outputs[0], name=f"{total.name}/{name}:0", count=1)
        views = {0: 0} if inputs else {}
        name = f"{total.name}/{name}"
        return Op(name, op_type, inputs, [result], total.layer, total.phase, plan=Plan(total.plan.device, views=views))

    zeros, start = part("zeros", "Const", []), part("total", "TemporaryVariable", [])
    start.after = (*total.after, *[producers[term] for term in total.inputs if term in producers][:1])
    additions = [part(f"add_{index}", "AssignAdd", [start.outputs[0], term]) for index, term in enumerate(total.inputs)]
    for addition, term in zip(additions, total.inputs, strict=True):
        addition.node = producers[term].node if term in producers else None  # in a caller's order, it follows its term
    total.type, total.inputs, total.after = "DestroyTemporaryVariable", start.outputs[:], tuple(additions)
    total.plan.views, total.plan.forwards = {0: 0}, {}
    return [zeros, start, *additions, total]


def running_totals(graph: Graph) -> dict[Op, tuple[Op, ...]]:
    """The op that starts each running total, with the ops that make its terms."""
    producers = graph.producers()
    terms: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if op.type == "AssignAdd" and op.inputs[1] in producers:
            terms.setdefault(producers[op.inputs[0]], []).append(producers[op.inputs[1]])
    return {start: tuple(makers) for start, makers in terms.items()}
