"""Finds the order of a Problem with the lowest peak, or a good one and a bound on what is left to win."""

from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from floodmark.analyzer.orders.bound import cheapest_moment
from floodmark.analyzer.orders.chains import contract
from floodmark.analyzer.orders.exact import Budget, Search
from floodmark.analyzer.orders.heuristics import good_order, tidied
from floodmark.analyzer.orders.problem import Problem
from floodmark.analyzer.orders.topological import reversed_edges

EXACT_TASKS = 30  # a stretch of this many, after contraction, is searched to the end whatever that takes
_BUDGET = 30_000_000  # for the longer ones together: some ten seconds
_SEARCHED_TASKS = 300  # beyond this, only windows of a stretch are searched
_WINDOWS = (24, 80)
_WINDOW_BUDGET = 300_000
_CUT_COST = 400  # of a minimum cut, for each task, in the budget's unit


class Found(NamedTuple):
    order: list[int]
    lower_bound: int  # equal to the order's peak where that is proven to be the lowest


def minimal_order(problem: Problem) -> Found:
    small, members = contract(problem)
    order = list(range(len(small.tasks)))
    tops, levels = small.profile(order)
    bound = reached = max(small.base, levels[-1])
    budget, result = Budget(_BUDGET), list(order)
    for start, stop in sorted(_stretches(small), key=lambda span: -max(tops[span[0] : span[1]])):
        if max(tops[start:stop]) <= reached:
            break
        part = small.part(order, start, stop, levels[start])
        found = _solve(part, bound, reached, budget)
        result[start:stop] = [start + at for at in found.order]
        bound, reached = max(bound, found.lower_bound), max(reached, part.peak(found.order))
    return Found([member for at in result for member in members[at]], bound)


def _stretches(problem: Problem) -> list[tuple[int, int]]:
    """Cuts at each task that follows all before it and precedes all after it. The stretches are independent."""
    count, predecessors = len(problem.tasks), problem.predecessors
    reach = list(accumulate((min(later, default=count) for later in reversed_edges(predecessors)), max))
    back = list(accumulate((max(earlier, default=-1) for earlier in reversed(predecessors)), min))[::-1]
    alone = [at for at in range(count) if (at == 0 or reach[at - 1] <= at) and (at == count - 1 or back[at + 1] >= at)]
    return list(pairwise(sorted({0, count, *alone, *(at + 1 for at in alone)})))


def _solve(problem: Problem, bound: int, enough: int, budget: Budget) -> Found:
    """Stops at a peak of `enough`, which another stretch has anyway. `bound` is what is proven so far."""
    order, count = good_order(problem), len(problem.tasks)
    if count > EXACT_TASKS:
        order, bound = _lower_summits(problem, order, bound, enough, budget)
    if count <= _SEARCHED_TASKS:
        enough = max(enough, bound)
        order, finished = Search(problem).lowest(order, enough, Budget(inf) if count <= EXACT_TASKS else budget)
        if finished and problem.peak(order) > enough:
            bound = problem.peak(order)
    return Found(order, bound)


def _lower_summits(problem: Problem, order: list[int], bound: int, enough: int, budget: Budget) -> Found:
    """Works on the highest point of the order, until that will not move."""
    while True:
        tops, levels = problem.profile(order)
        summit = tops.index(max(tops))
        least, done = cheapest_moment(problem, order[summit])
        bound = max(bound, least)
        budget.left -= _CUT_COST * len(order)
        if tops[summit] <= max(enough, bound) or budget.left <= 0:
            return Found(order, bound)
        tries = [
            tidied(problem, sorted(order, key=lambda at: (at not in done, at not in done and at != order[summit])))
        ]
        for width in _WINDOWS:
            start, stop = max(summit - width // 2, 0), min(summit + width // 2, len(order))
            share, window = Budget(_WINDOW_BUDGET), problem.part(order, start, stop, levels[start])
            inner, _ = Search(window).lowest(list(range(stop - start)), max(enough, bound), share)
            budget.left -= _WINDOW_BUDGET - share.left
            tries.append([*order[:start], *(order[start + at] for at in inner), *order[stop:]])
        best = min(order, *tries, key=lambda each: sorted(problem.profile(each)[0], reverse=True))
        if best is order:
            return Found(order, bound)
        order = best
