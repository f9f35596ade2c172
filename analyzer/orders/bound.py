"""The least that must be alive while one task runs, over all orders. It is a minimum cut."""

from floodmark.analyzer.orders.problem import Problem
from floodmark.analyzer.orders.topological import Edges, reversed_edges

_SOURCE, _SINK = "source", "sink"


def cheapest_moment(problem: Problem, at: int) -> tuple[int, set[int]]:
    """That level, and the tasks that have run by then."""
    import networkx as nx

    predecessors = problem.predecessors
    before, after = _reached(predecessors, at) - {at}, _reached(reversed_edges(predecessors), at)
    level = problem.base + problem.tasks[at].least_rise + sum(problem.tasks[earlier].net for earlier in before)
    # What else has run is a closure of least weight: a task needs its predecessors, and a freed block its holders.
    free = [(n, task.net, task.follows) for n, task in enumerate(problem.tasks) if n not in before and n not in after]
    free += [(~n, -block.size, block.holders) for n, block in enumerate(problem.blocks) if not block.holders & after]
    network: nx.DiGraph[int | str] = nx.DiGraph()
    network.add_nodes_from((_SOURCE, _SINK))
    for node, weight, needs in free:
        network.add_edges_from((node, needed) for needed in needs if needed not in before)
        if weight < 0:
            network.add_edge(_SOURCE, node, capacity=-weight)
            level += weight
        else:
            network.add_edge(node, _SINK, capacity=weight)
    cut, (chosen, _) = nx.minimum_cut(network, _SOURCE, _SINK)
    return level + int(cut), before | {node for node in chosen if isinstance(node, int) and node >= 0}


def _reached(edges: Edges, start: int) -> set[int]:
    reached, pending = {start}, [start]
    while pending:
        new = [other for other in edges[pending.pop()] if other not in reached]
        reached.update(new)
        pending += new
    return reached
