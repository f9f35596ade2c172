"""Contracts chains: joins two tasks wherever some best order runs them back to back.

What remains of a chain is one task for each of its valleys at which it can pay to turn to another chain.
"""

from collections import deque

from floodmark.analyzer.orders.problem import Block, Problem, Task, renumbered, renumbered_task
from floodmark.analyzer.orders.topological import reversed_edges

_WIDEST = 64  # a task with more edges and blocks than this is not moved, which keeps the work linear


def contract(problem: Problem) -> tuple[Problem, list[deque[int]]]:
    """A problem with the same optimum, and for each of its tasks those of `problem` that it runs."""
    return _Contraction(problem).run()


class _Contraction:
    def __init__(self, problem: Problem) -> None:
        tasks = [Task(t.rise, t.net, set(t.follows), set(t.holds), list(t.savings)) for t in problem.tasks]
        self.problem = Problem(problem.base, tasks, [Block(b.size, set(b.holders)) for b in problem.blocks])
        self.tasks, self.blocks = tasks, self.problem.blocks
        self.leads = [set(later) for later in reversed_edges(problem.predecessors)]
        self.members = {at: deque([at]) for at in range(len(tasks))}
        for at, task in enumerate(tasks):
            self.settle(at, set(task.holds))

    def run(self) -> tuple[Problem, list[deque[int]]]:
        pending = list(self.members)[::-1]
        while pending:
            if (at := pending.pop()) in self.members and (joined := self.delay(at) or self.hoist(at)):
                neighbours = self.tasks[joined[0]].follows, self.leads[joined[0]]
                pending += [other for group in neighbours if len(group) <= _WIDEST for other in sorted(group)]
                pending += joined
        numbers = {old: new for new, old in enumerate(self.members)}
        blocks = {old: new for new, old in enumerate(at for at, block in enumerate(self.blocks) if block.holders)}
        tasks = [renumbered_task(self.tasks[old], numbers, blocks) for old in numbers]
        shared = [Block(self.blocks[old].size, renumbered(self.blocks[old].holders, numbers)) for old in blocks]
        return Problem(self.problem.base, tasks, shared), list(self.members.values())

    def delay(self, at: int) -> list[int]:
        """A task that never lowers the level waits for its only successor, if that one peaks at least as high."""
        first = self.tasks[at]
        if len(self.leads[at]) != 1 or len(first.follows) + len(first.holds) > _WIDEST:
            return []
        (following,) = self.leads[at]
        second, least = self.tasks[following], self.problem.least_net(first)
        if least < 0 or first.rise > least + second.least_rise:
            return []
        second.rise += first.net
        second.savings += [(self.blocks[block].size, (block,)) for block in first.holds - second.holds]
        return self.join(at, following, kept=following)

    def hoist(self, at: int) -> list[int]:
        """A task that never raises the level follows its only predecessor, if that one peaks at least as high."""
        second = self.tasks[at]
        if len(second.follows) != 1 or len(self.leads[at]) + len(second.holds) > _WIDEST or second.net > 0:
            return []
        (previous,) = second.follows
        first = self.tasks[previous]
        if first.net + second.rise > first.rise:
            return []
        first.savings = [(size, tuple(set(among) - second.holds)) for size, among in first.savings]
        return self.join(previous, at, kept=previous)

    def join(self, first: int, second: int, kept: int) -> list[int]:
        gone = first + second - kept
        task, other = self.tasks[kept], self.tasks[gone]
        task.net += other.net
        for earlier in other.follows:
            self.leads[earlier].remove(gone)
            if earlier != kept:
                self.leads[earlier].add(kept)
                task.follows.add(earlier)
        for later in self.leads[gone]:
            self.tasks[later].follows.remove(gone)
            if later != kept:
                self.tasks[later].follows.add(kept)
                self.leads[kept].add(later)
        for block in other.holds:
            self.blocks[block].holders.remove(gone)
            self.blocks[block].holders.add(kept)
        task.holds |= other.holds
        self.settle(kept, other.holds)
        head, tail = self.members[first], self.members[second]
        if len(head) < len(tail):
            tail.extendleft(reversed(head))
        else:
            head.extend(tail)
        self.members[kept] = max(head, tail, key=len)
        del self.members[gone]
        return [kept]

    def settle(self, at: int, blocks: set[int]) -> None:
        """A block with one holder is freed by it in every order."""
        task = self.tasks[at]
        if sole := {block for block in blocks if len(self.blocks[block].holders) == 1}:
            task.holds -= sole
            task.rise -= sum(size for size, among in task.savings if not sole.isdisjoint(among))
            task.rise = max(task.rise, 0)
            task.savings = [saving for saving in task.savings if sole.isdisjoint(saving[1])]
            for block in sole:
                task.net -= self.blocks[block].size
                self.blocks[block].holders.clear()
