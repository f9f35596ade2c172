"""The choice of an order as a problem on numbers: tasks that raise and lower one level of live bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

Saving = tuple[int, tuple[int, ...]]  # bytes, and the blocks of which the task must free one to save them


@dataclass(slots=True, eq=False)
class Block:
    """Bytes that are freed by whichever of its holders runs last."""

    size: int
    holders: set[int]


@dataclass(slots=True, eq=False)
class Task:
    """An op, or several that run back to back.

    An op that makes 8 bytes from 3 that it alone reads, with 2 of scratch, has a rise of 10 and a net of 5.
    """

    rise: int  # above the level before it, while it runs
    net: int  # the change in level that it leaves, before any block is freed
    follows: set[int]
    holds: set[int] = field(default_factory=set)  # blocks
    savings: list[Saving] = field(default_factory=list)  # off the rise, by working in place

    @property
    def least_rise(self) -> int:
        return max(self.rise - sum(size for size, _ in self.savings), 0)


@dataclass
class Problem:
    """The tasks are listed in a valid order."""

    base: int  # the level before the first task
    tasks: list[Task]
    blocks: list[Block]

    @property
    def predecessors(self) -> list[list[int]]:
        return [sorted(task.follows) for task in self.tasks]

    def least_net(self, task: Task) -> int:
        return task.net - sum(self.blocks[block].size for block in task.holds)

    def profile(self, order: Sequence[int]) -> tuple[list[int], list[int]]:
        """The level while each task runs; and that before each task, and after the last."""
        waiting = [len(block.holders) for block in self.blocks]
        tops, levels = [], [self.base]
        for at in order:
            task = self.tasks[at]
            rise, net = task.rise, task.net
            for block in task.holds:
                waiting[block] -= 1
                net -= 0 if waiting[block] else self.blocks[block].size
            for size, blocks in task.savings:
                rise -= 0 if all(waiting[block] for block in blocks) else size
            tops.append(levels[-1] + max(rise, 0))
            levels.append(levels[-1] + net)
        return tops, levels

    def peak(self, order: Sequence[int]) -> int:
        return max(self.profile(order)[0], default=self.base)

    def part(self, order: Sequence[int], start: int, stop: int, level: int) -> "Problem":
        """The tasks order[start:stop], renumbered, with all earlier ones done and `level` reached."""
        inside, later = {at: new for new, at in enumerate(order[start:stop])}, set(order[stop:])
        held = sorted({block for at in inside for block in self.tasks[at].holds})
        freed = {old: new for new, old in enumerate(b for b in held if later.isdisjoint(self.blocks[b].holders))}
        blocks = [Block(self.blocks[old].size, renumbered(self.blocks[old].holders, inside)) for old in freed]
        return Problem(level, [renumbered_task(self.tasks[at], inside, freed) for at in inside], blocks)


def renumbered(old: set[int], numbers: dict[int, int]) -> set[int]:
    return {numbers[each] for each in old if each in numbers}


def renumbered_task(task: Task, tasks: dict[int, int], blocks: dict[int, int]) -> Task:
    """Without the tasks and blocks that have no new number."""
    savings = [(size, tuple(blocks[block] for block in among if block in blocks)) for size, among in task.savings]
    usable = [saving for saving in savings if saving[1]]
    return Task(task.rise, task.net, renumbered(task.follows, tasks), renumbered(task.holds, blocks), usable)
