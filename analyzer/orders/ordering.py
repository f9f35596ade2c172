"""Runs a step in the order that was asked for: the runtime's own, a caller's, or that with the lowest peak."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal

from floodmark.analyzer.errors import InvalidGraphError
from floodmark.analyzer.graph.ops import Graph, Op
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.graph.verify import verify_buffers, verify_order
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.orders.blocks import problem_of
from floodmark.analyzer.orders.minimal import minimal_order
from floodmark.analyzer.orders.problem import Problem
from floodmark.analyzer.orders.topological import by_priority, reversed_edges
from floodmark.analyzer.progress import announce
from floodmark.analyzer.schedule.execution import Execution, Runtime
from floodmark.analyzer.settings import Settings

# Where a plan depends on the order, orders are tried one by one, for this many simulated ops in all.
_TRIED_OPS, _MOST_OPS_TO_TRY = 60_000, 200
_NOT_THE_RUNTIMES = "The runtime picks its own order, so a real run has this peak only if you enforce this one."


@dataclass(frozen=True)
class Ordering:
    """An order other than the runtime's own."""

    kind: Literal["minimal", "given"]
    nodes: Sequence[Hashable]
    runtime_peak: int
    lower_bound: int | None = None  # on the peak of any order
    exact: bool | None = None


def execute_in_order(
    step: Step, settings: Settings, runtime_for: Callable[[Step, Settings], Runtime]
) -> tuple[Execution, Ordering | None]:
    given = _given_ops(step.graph, settings.order) if isinstance(settings.order, tuple) else None
    for body in step.graph.nested()[1:]:
        verify_buffers(body)
    verify_buffers(step.graph if given is None else Graph(given, step.graph.inputs, step.graph.outputs))
    if settings.order == "runtime":
        return runtime_for(step, settings).execute(), None
    if given is not None and any(op.plan.reuses for op in given):  # the graph's own order may break its plan
        step.graph.ops = list(given)
    nodes, needs = [op.node for op in step.graph.ops], step.graph.predecessors()
    runtime = runtime_for(step, settings)
    usual, planned = runtime.execute(), runtime.planned()
    device = usual.compute_device
    if given is None:
        announce("Looking for the order with the lowest peak")
        execution, order, bound = _minimal(runtime, planned, device)
        ran = [planned.ops[at].node for at in order]
        listed, exact = [nodes[at] for at in _following(ran, nodes, needs)], bound == execution.timeline.peak(device)
        ordering = Ordering("minimal", listed, usual.timeline.peak(device), bound, exact)
    else:
        ordering = Ordering("given", [op.node for op in given], usual.timeline.peak(device))
        own = [op.node for op in planned.ops]
        execution = runtime.execute(_following(ordering.nodes, own, planned.predecessors()))
    if step.runtime != "plain":
        execution.warnings.append(_NOT_THE_RUNTIMES)
    return execution, ordering


def _given_ops(graph: Graph, nodes: Sequence[Hashable]) -> list[Op]:
    """Inputs may be listed too, as a topological sort of the whole graph lists them."""
    op_of, ops = {op.node: op for op in graph.ops}, []
    for node in nodes:
        if isinstance(node, Hashable) and node in op_of:
            ops.append(op_of[node])
        elif not isinstance(node, Hashable) or node not in graph.input_nodes:
            raise InvalidGraphError(f"The order names {node!r}, which is no node of the graph. Leave it out.", node)
    verify_order(graph, ops)
    return ops


def _following(wanted: Sequence[Hashable], nodes: Sequence[Hashable], predecessors: list[list[int]]) -> list[int]:
    """An order of `nodes` like `wanted`. One that is not named there, such as a copy, runs just before it is needed."""
    place = {node: rank for rank, node in enumerate(wanted) if node is not None}
    successors, ranks = reversed_edges(predecessors), [inf] * len(nodes)
    for at in reversed(range(len(nodes))):
        ranks[at] = place[nodes[at]] if nodes[at] in place else min((ranks[x] for x in successors[at]), default=inf)
    return by_priority(predecessors, ranks)


def _minimal(runtime: Runtime, planned: Graph, device: Device) -> tuple[Execution, list[int], int]:
    """The best run found, its order, and a lower bound."""
    problem, spare, count = problem_of(planned, device), runtime.spare_bytes(), len(planned.ops)
    found = minimal_order(problem)
    bound = max(found.lower_bound - spare, problem.base)
    runs = [(runtime.execute(order), order) for order in (list(range(count)), found.order)]
    best, order = min(runs, key=lambda run: run[0].timeline.peak(device))

    def peak() -> int:
        return best.timeline.peak(device)

    if peak() > bound and count <= _MOST_OPS_TO_TRY and problem.peak(found.order) == found.lower_bound:
        left = _TRIED_OPS
        for other in _orders_under(problem, lambda: peak() + spare):
            left -= 1 if other is None else len(best.timeline.steps)
            if other is not None and (run := runtime.execute(other)).timeline.peak(device) < peak():
                best, order = run, other
            if left <= 0 or peak() == bound:
                break
        else:
            bound = peak()
    return best, order, bound


def _orders_under(problem: Problem, limit: Callable[[], int]) -> Iterator[list[int] | None]:
    """Every order whose peak in the problem is below the limit of the moment. None marks a dead end."""
    stack: list[list[int]] = [[]]
    while stack:
        start = stack.pop()
        if problem.peak(start) >= limit():
            yield None
        elif len(start) == len(problem.tasks):
            yield start
        else:
            done = set(start)
            ready = [at for at, task in enumerate(problem.tasks) if at not in done and task.follows <= done]
            stack += [[*start, at] for at in reversed(ready)]
