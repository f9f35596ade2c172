"""Decides which values share storage, for one order of the kernels (XLA's BufferAssignment)."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.runtimes.xla.kernels import Kernel, Program


@dataclass(slots=True, eq=False)
class _Stay:
    """A value, and those written over it in place: from the step that makes it to the last that reads one."""

    value: Instruction
    first: int
    last: int


class Assignment:
    def __init__(self, program: Program, order: list[Kernel], homes: dict[Instruction, Instruction]) -> None:
        self.program, self.order, self.homes = program, order, homes
        self.hosts: dict[Instruction, Instruction] = {}  # value -> the variable or result whose buffer it is in
        self.stays = {value: _Stay(value, -1, -1) for value in program.parameters}
        variables = set(program.donated.values())
        for step, kernel in enumerate(order):
            for value in kernel.reads:
                self.stays[value].last = step
            for value in kernel.results:
                home = homes.get(value)
                if home in variables and value not in kernel.overwritten():
                    self.hosts[value], home = home, None
                self.stays[value] = self.stays[home] if home else _Stay(value, step, step)
                self.stays[value].last = step
        for value in program.roots:
            self.stays[value].last = len(order)

    def results(self) -> list[Instruction]:
        """The values that begin the buffers which the step returns, other than variables."""
        returned = dict.fromkeys(self.stays[value].value for value in self.program.roots)
        return [value for value in returned if value.opcode != "parameter" and self.hosts.get(value, value) is value]

    def lend_idle_buffers(self) -> None:
        """A result's buffer before it is written, and a variable's between its old and new value, hold temporaries."""
        tenants = {home: [self.stays[home], self.stays[value]] for value, home in self.hosts.items()}
        for value in self.results():
            tenants[value], self.hosts[value] = [_Stay(value, -1, -1), self.stays[value]], value
        lenders = sorted((x for x, (old, new) in tenants.items() if old.last < new.first), key=lambda x: x.nbytes)
        sizes = [host.nbytes for host in lenders]
        for stay in sorted(self._temporaries(), key=lambda stay: -stay.value.nbytes):
            for host in lenders[bisect_left(sizes, stay.value.nbytes) :]:
                stays = tenants[host]
                place = bisect_left(stays, stay.first, key=lambda each: each.first)
                if place < len(stays) and self._follows(stay, stays[place - 1]) and self._follows(stays[place], stay):
                    stays.insert(place, stay)
                    self.hosts[stay.value] = host
                    break

    def overwrites(self) -> dict[Instruction, Instruction]:
        """Result -> the operand that it is written over."""
        temporaries = set(self._temporaries())
        found = {}
        for step, kernel in enumerate(self.order):
            dying = [x for x in kernel.reads if self.stays[x] in temporaries and self.stays[x].last == step]
            dying = [x for x in dying if not self._comes_in_a_tuple(x)]
            for result in kernel.results:
                spare = next((x for x in dying if may_overwrite(kernel, result, x)), None)
                if spare and self.stays[result] in temporaries and result not in self.homes:
                    found[result] = spare
                    dying.remove(spare)
        return found

    def _comes_in_a_tuple(self, value: Instruction) -> bool:
        """The heap simulator shares only with a kernel's sole result. A library call also returns its workspace."""
        kernel = self.program.producer[value]
        return len(kernel.results) > 1 or kernel.hero.opcode == "loop" or self.program.calls_library(kernel)

    def _follows(self, later: _Stay, earlier: _Stay) -> bool:
        if earlier.last != later.first:
            return earlier.last < later.first
        kernel = self.order[later.first]
        return any(self.stays[x] is earlier and may_overwrite(kernel, later.value, x) for x in kernel.reads)

    def peak(self) -> int:
        """Of the temporaries."""
        changes = [0] * (len(self.order) + 2)
        overwrites = self.overwrites()
        for stay in self._temporaries():
            changes[stay.first + (stay.value in overwrites)] += stay.value.nbytes
            changes[stay.last + 1] -= stay.value.nbytes
        return max(accumulate(changes))

    def _temporaries(self) -> list[_Stay]:
        return [stay for stay in dict.fromkeys(self.stays.values()) if stay.first >= 0 and stay.value not in self.hosts]


def may_overwrite(kernel: Kernel, result: Instruction, operand: Instruction) -> bool:
    """Only if each element is read just before its place is written (alias_info.cc)."""
    if kernel.emitter == "in_place" or kernel.hero.opcode == "convolution":
        return False
    return (operand.elements, operand.nbytes) == (result.elements, result.nbytes) and kernel.reads_in_step(operand)
