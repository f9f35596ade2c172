"""Topological orders of positions, given for each position those that it must follow."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import Any

Edges = Sequence[Sequence[int]]


def depth_first(predecessors: Edges) -> list[int]:
    """Depth first from the leaves, the highest position first. What only feeds a cycle is left out."""
    feeding = {source for group in predecessors for source in group}
    stack = [position for position in range(len(predecessors)) if position not in feeding]
    seen = [False] * len(predecessors)
    order = []
    while stack:
        position = stack.pop()
        if position < 0:
            order.append(~position)
        elif not seen[position]:
            seen[position] = True
            stack.append(~position)
            stack += sorted(predecessors[position])
    return order


def by_priority(predecessors: Edges, ranks: Sequence[Any]) -> list[int]:
    """Of the positions that are ready, the one of the lowest rank comes next; of equals, the lowest."""
    waiting, successors = [len(group) for group in predecessors], reversed_edges(predecessors)
    ready = [(ranks[position], position) for position, count in enumerate(waiting) if not count]
    heapify(ready)
    order = []
    while ready:
        order.append(heappop(ready)[1])
        for successor in successors[order[-1]]:
            waiting[successor] -= 1
            if not waiting[successor]:
                heappush(ready, (ranks[successor], successor))
    return order


def reversed_edges(edges: Edges) -> list[list[int]]:
    flipped: list[list[int]] = [[] for _ in edges]
    for position, group in enumerate(edges):
        for other in group:
            flipped[other].append(position)
    return flipped
