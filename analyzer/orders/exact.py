"""Exhaustive search for an order that stays under a limit.

A state is the set of tasks that are still open. Running a task never makes another one dearer, so a task that fits
and does not raise the level can be taken without trying the others. The same holds from the end of the order, for a
task that does not lower it. What is hard in one direction is mostly easy in the other, so the search takes turns.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from floodmark.analyzer.orders.problem import Problem
from floodmark.analyzer.orders.topological import reversed_edges

_FIRST_TURN = 20_000


@dataclass
class Budget:
    """Counts the tasks looked at, not the time, so that the result is the same on every machine."""

    left: float


class Search:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._all = problem, (1 << len(problem.tasks)) - 1
        earlier = problem.predecessors
        self._gates = {True: list(map(_mask, earlier)), False: list(map(_mask, reversed_edges(earlier)))}
        holders = [_mask(list(block.holders)) for block in problem.blocks]
        self._frees = [[(problem.blocks[b].size, holders[b]) for b in task.holds] for task in problem.tasks]
        self._savings = [[(size, [holders[b] for b in among]) for size, among in t.savings] for t in problem.tasks]
        self._final = problem.profile(range(len(problem.tasks)))[1][-1]
        # For each direction, the tasks taken in states from which there is no way on. Limits only fall.
        self._dead: dict[bool, set[int]] = {True: set(), False: set()}

    def lowest(self, order: list[int], enough: int, budget: Budget) -> tuple[list[int], bool]:
        """An order no worse than `order`, and whether it is the best or peaks at `enough` or less."""
        turn, forward = _FIRST_TURN, True
        while (peak := self._problem.peak(order)) > enough:
            if budget.left <= 0:
                return order, False
            allowed = min(turn, budget.left)
            share = Budget(allowed)
            found = self._under(peak - 1, forward, share)
            budget.left -= allowed - share.left
            if found is not None:
                order = found
            elif share.left > 0:
                break
            else:
                turn, forward = turn * 3 // 2, not forward
        return order, True

    def _under(self, limit: int, forward: bool, budget: Budget) -> list[int] | None:
        """None where there is no such order, or the budget is spent."""
        far, opened, level = [], self._all, self._final if forward else self._problem.base
        while (moves := self._moves(opened, self._all ^ opened, level, limit, not forward)) and moves[0][1] <= level:
            at, level = moves[0]
            far.append(at)
            opened ^= 1 << at
            budget.left -= opened.bit_count()
        dead, path, taken = self._dead[forward], [], 0
        level = self._problem.base if forward else self._final
        stack: list[Iterator[tuple[int, int]]] = [iter(self._moves(opened, taken, level, limit, forward))]
        while opened and stack and budget.left > 0:
            for at, level in stack[-1]:
                if taken | 1 << at not in dead:
                    path.append(at)
                    opened, taken = opened ^ 1 << at, taken | 1 << at
                    stack.append(iter(self._moves(opened, taken, level, limit, forward)))
                    budget.left -= opened.bit_count()
                    break
            else:
                dead.add(taken)
                stack.pop()
                if path:
                    opened, taken = opened | 1 << path[-1], taken ^ 1 << path.pop()
        return None if opened else path + far[::-1] if forward else far + path[::-1]

    def _moves(self, opened: int, taken: int, level: int, limit: int, forward: bool) -> list[tuple[int, int]]:
        """The tasks that can be taken next at this end of the order, each with the level beyond it."""
        moves, gates, tasks, rest = [], self._gates[forward], self._problem.tasks, opened
        while rest:
            bit = rest & -rest
            rest ^= bit
            at = bit.bit_length() - 1
            if gates[at] & opened:
                continue
            later = self._all ^ taken ^ bit if forward else taken
            rise, net = tasks[at].rise, tasks[at].net
            for size, holders in self._frees[at]:
                if not holders & later:
                    net -= size
            for size, groups in self._savings[at]:
                if not all(holders & later for holders in groups):
                    rise = max(rise - size, 0)
            beyond = level + net if forward else level - net
            if (level if forward else beyond) + rise <= limit:
                if beyond <= level:
                    return [(at, beyond)]
                moves.append((at, beyond))
        return moves if forward else moves[::-1]


def _mask(positions: list[int]) -> int:
    return sum(1 << at for at in positions)
