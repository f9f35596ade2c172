"""Turns a planned graph into a Problem, by watching one simulation of it.

Wherever the problem cannot say what the scheduler does, it counts less. Its optimum is thus a lower bound.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.orders.problem import Block, Problem, Task
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.schedule.timeline import Lifetime


def problem_of(graph: Graph, device: Device) -> Problem:
    """Task i is op i, and the level is the live bytes on `device`."""
    return _Builder(graph, device).problem()


class _Builder:
    def __init__(self, planned: Graph, device: Device) -> None:
        self.device, self.plans = device, [op.plan for op in planned.ops]
        self.graph = graph = planned.copy()
        for op in graph.ops:  # what depends on the order is left out of the simulation, and added below
            op.plan.forwards = {}
            op.plan.views, op.plan.access = ({} if op.plan.access == "read" else op.plan.views), None
        self.kept: dict[Tensor, list[Lifetime]] = {}
        self.steps: list[range] = []
        self.timeline = simulate(graph, observer=self.observe)
        residents = [life for life in self.timeline.lifetimes if life.op is None]
        self.kept.update((life.tensor, [life]) for life in residents)
        self.base = sum(life.nbytes for life in residents if life.device == device)
        self.tasks = [Task(0, 0, set(earlier)) for earlier in graph.predecessors()]
        self.blocks: list[Block] = []
        self.block_of: dict[Lifetime, int] = {}  # those that some op frees

    def observe(self, op: Op, steps: range, kept: list[list[Lifetime]]) -> None:
        self.steps.append(steps)
        self.kept.update(zip(op.outputs, kept, strict=True))

    def lives(self, tensors: Iterable[Tensor]) -> list[Lifetime]:
        return [life for tensor in tensors for life in self.kept.get(tensor, ())]

    def problem(self) -> Problem:
        born: list[list[Lifetime]] = [[] for _ in self.timeline.steps]
        for life in self.timeline.lifetimes:
            if life.op is not None and life.device == self.device:
                born[life.start].append(life)
        lasting, readings = set(self.lives(self.graph.outputs)), set()
        for at, op in enumerate(self.graph.ops):
            task, made = self.tasks[at], [life for step in self.steps[at] for life in born[step]]
            results = set(self.lives(op.outputs))
            for life in made:
                is_reading = self.plans[at].access == "read" and life in results  # it shows the variable's own bytes
                if is_reading:
                    readings.add(life)
                elif life in results:
                    task.net += life.nbytes
                if life in results and life not in lasting:
                    self.block_of[life] = len(self.blocks)
                    self.blocks.append(Block(0 if is_reading else life.nbytes, {at}))
            held = Counter(self.lives((*op.inputs, *op.plan.holds, *op.plan.reuses.values())))
            for life in held.keys() & self.block_of.keys():
                self.blocks[self.block_of[life]].holders.add(at)
            own = [life for life in held if life in self.block_of and life not in readings and life not in results]
            if op.body is None:
                task.rise = sum(life.nbytes for life in made if life not in readings)
                self.add_in_place(at, op, [life for life in own if held[life] == 1], own)
            else:
                self.add_loop(at, op, made, own)
        self.keep_last_holders()
        return Problem(self.base, self.tasks, self.blocks)

    def add_in_place(self, at: int, op: Op, read_once: list[Lifetime], own: list[Lifetime]) -> None:
        task = self.tasks[at]
        for life in self.lives(op.plan.reuses.values()):
            if life in own:  # the plan demands this buffer, so its other readers must have run
                block = self.block_of[life]
                task.follows |= self.blocks[block].holders - {at}
                task.savings.append((life.nbytes, (block,)))
        for output, slots in self.plans[at].forwards.items():
            wanted = op.outputs[output]
            if output in op.plan.views or output in op.plan.reuses or (wanted.device or op.plan.device) != self.device:
                continue
            offered = self.lives(op.inputs[slot] for slot in slots)
            spare = [life for life in offered if life in read_once and life.size == wanted.nbytes]
            if spare:
                task.savings.append((max(life.nbytes for life in spare), tuple(self.block_of[x] for x in spare)))
            if len(spare) == 1:
                read_once.remove(spare[0])

    def add_loop(self, at: int, op: Op, made: list[Lifetime], own: list[Lifetime]) -> None:
        """A loop frees the state that it is given as it goes, if it is the last to hold that."""
        task, steps, constants = self.tasks[at], self.steps[at], set(self.lives(op.inputs[op.carried :]))
        changes = [0] * (len(steps) + 1)
        for life in made:
            changes[life.start - steps.start] += life.nbytes
            changes[min(life.end, steps.stop) - steps.start] -= life.nbytes
        for life in own:
            if life.end < steps.stop:
                changes[max(life.end - steps.start, 0)] -= life.nbytes
            elif life.end > steps.stop and life not in constants:
                task.savings.append((life.nbytes, (self.block_of[life],)))
        task.rise = max(accumulate(changes[:-1], initial=0))

    def keep_last_holders(self) -> None:
        """A holder that another one must follow never frees the block."""
        for number, block in enumerate(self.blocks):
            for holder in block.holders:
                self.tasks[holder].holds.add(number)
        reads: dict[Lifetime, list[int]] = {}  # of each variable, since its last update
        copies = []
        for at, ancestors in enumerate(_ancestors(self.tasks)):
            for number in self.tasks[at].holds:
                holders = self.blocks[number].holders
                # With many holders this would be quadratic, and a needless one does no harm.
                suspects = holders if len(holders) <= 64 else self.tasks[at].follows & holders
                for earlier in [holder for holder in suspects if ancestors >> holder & 1]:
                    holders.remove(earlier)
                    self.tasks[earlier].holds.remove(number)
            for variable in self.lives(self.graph.ops[at].inputs[:1]) if self.plans[at].access else ():
                if self.plans[at].access == "read":
                    reads.setdefault(variable, []).append(at)
                elif variable.device == self.device:
                    copies.append((at, variable, [read for read in reads.pop(variable, ()) if ancestors >> read & 1]))
        for at, variable, earlier_reads in copies:
            self.add_copy(at, variable.nbytes, self.lives(y for r in earlier_reads for y in self.graph.ops[r].outputs))
        for task in self.tasks:
            task.savings = [(size, tuple(b for b in among if b in task.holds)) for size, among in task.savings]
            task.savings = [saving for saving in task.savings if saving[1]]

    def add_copy(self, update: int, size: int, readings: list[Lifetime]) -> None:
        """An update copies its variable for the ops that have yet to use a value read before it."""
        users = {at for life in readings if life in self.block_of for at in self.blocks[self.block_of[life]].holders}
        if users - {update}:
            task = self.tasks[update]
            task.rise, task.net = task.rise + size, task.net + size
            task.savings.append((size, (len(self.blocks),)))
            for holder in users | {update}:
                self.tasks[holder].holds.add(len(self.blocks))
            self.blocks.append(Block(size, users | {update}))


def _ancestors(tasks: list[Task]) -> Iterator[int]:
    """For each task, a bit for every task that it must follow."""
    last_successor = {earlier: at for at, task in enumerate(tasks) for earlier in task.follows}
    masks: dict[int, int] = {}
    for at, task in enumerate(tasks):
        mask = 0
        for earlier in task.follows:
            mask |= masks.pop(earlier) if last_successor[earlier] == at else masks[earlier]
        yield mask
        if at in last_successor:
            masks[at] = mask | 1 << at
