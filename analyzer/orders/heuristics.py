"""Quick orders for a problem of any size."""

from collections.abc import Sequence
from math import inf

from floodmark.analyzer.orders.problem import Problem
from floodmark.analyzer.orders.topological import by_priority, reversed_edges


def good_order(problem: Problem) -> list[int]:
    """The best of the problem's own order, a greedy one and a depth-first one, each tidied."""
    greedy = by_priority(problem.predecessors, [problem.least_net(task) for task in problem.tasks])
    starts = list(range(len(problem.tasks))), greedy, _hungriest_first(problem)
    return min((tidied(problem, order) for order in starts), key=problem.peak)


def tidied(problem: Problem, order: list[int]) -> list[int]:
    """Frees early and allocates late, for as long as that helps."""
    peak = problem.peak(order)
    while True:
        early = _hoisted(problem, order)
        best = min(_delayed(problem, early), early, _delayed(problem, order), key=problem.peak)
        if (lower := problem.peak(best)) >= peak:
            return best if lower == peak else order
        order, peak = best, lower


def _hoisted(problem: Problem, order: Sequence[int]) -> list[int]:
    levels = problem.profile(order)[1]
    ranks = [0] * len(order)
    for place, at in enumerate(order):
        ranks[at] = -1 if levels[place + 1] <= levels[place] else place
    return by_priority(problem.predecessors, ranks)


def _delayed(problem: Problem, order: Sequence[int]) -> list[int]:
    levels = problem.profile(order)[1]
    ranks = [0.0] * len(order)
    for place, at in enumerate(order):
        ranks[at] = -inf if levels[place + 1] > levels[place] else -place
    backwards = [(rank, -place) for rank, place in zip(ranks, _places(order), strict=True)]
    return by_priority(reversed_edges(problem.predecessors), backwards)[::-1]


def _places(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _hungriest_first(problem: Problem) -> list[int]:
    """Depth first; of two branches, the one that peaks further above its result goes first (Sethi and Ullman)."""
    predecessors = problem.predecessors
    peaks: list[float] = []
    results: list[float] = []
    fan_out = [len(later) for later in reversed_edges(predecessors)]
    for task, branches in zip(problem.tasks, predecessors, strict=True):
        branches.sort(key=lambda at: results[at] - peaks[at])
        level = peak = 0.0
        for at in branches:
            peak, level = max(peak, level + peaks[at]), level + results[at] / fan_out[at]
        peaks.append(max(peak, level + task.rise))
        results.append(max(level + problem.least_net(task), 0.0))
    ends = sorted((at for at, count in enumerate(fan_out) if not count), key=lambda at: peaks[at] - results[at])
    order, seen, stack = [], set(), ends
    while stack:
        if (at := stack.pop()) < 0:
            order.append(~at)
        elif at not in seen:
            seen.add(at)
            stack += [~at, *reversed(predecessors[at])]
    return order
