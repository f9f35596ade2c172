"""XLA's last resort: over its memory limit, it computes tensors twice rather than keep them.

After hlo_rematerialization.cc, with blocks of one instruction, as the GPU compiler sets it.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import replace

from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.runtimes.xla.kernels import Kernel, Program

SHARE_OF_THE_CARD = 0.8
_SLOP = 0.95


def limit_for(program: Program, memory: int) -> int:
    """For the temporaries (GetSchedulerMemoryLimit). The pass then takes off the results a second time."""
    results = sum(root.nbytes for root in program.roots)
    lasting = sum(x.nbytes for x in program.parameters) + results - sum(x.nbytes for x in program.donated.values())
    return max(int((memory - lasting) * _SLOP) - results, 0)


class Recomputation:
    """Walks the schedule once. Its count of bytes knows of no sharing, so it may act though the step would fit."""

    def __init__(self, program: Program, order: list[Kernel], homes: dict[Instruction, Instruction]) -> None:
        """`homes` has each value that must take another's buffer, with that other."""
        self._program, self._homes = program, homes
        self._pending = order[::-1]
        self._ordered = {kernel for later in order if later.after for kernel in (later, *later.after)}
        self._placed: dict[Kernel, None] = {}
        self._moved: set[Kernel] = set()
        self._live: dict[Instruction, None] = {}
        self._bytes = 0
        self.clones: list[Kernel] = []

    def schedule(self, limit: int, inner_peaks: Mapping[Kernel, int]) -> list[Kernel]:
        """The new order. `inner_peaks` has what each loop's body adds while it runs."""
        while self._pending:
            kernel = self._pending.pop()
            self._placed[kernel] = None
            for value in kernel.results:
                self._enter(value)
            while self._bytes + inner_peaks.get(kernel, 0) > limit and (best := self._best(kernel)):
                self._put_off(best)
            for value in (*kernel.reads, *kernel.results):
                if not self._waiting(value):
                    self._leave(value)
        needed = set(self._program.kernels())
        for kernel in self._placed.keys() - needed:
            self._program.remove(kernel)
        self.clones = [clone for clone in self.clones if clone in needed]
        return [kernel for kernel in self._placed if kernel in needed]

    def _size(self, value: Instruction) -> int:
        return value.nbytes if value in self._program.producer and value not in self._program.returned else 0

    def _enter(self, value: Instruction) -> None:
        if value not in self._live:
            self._live[value] = None
            self._bytes += self._size(value)

    def _leave(self, value: Instruction) -> None:
        if value in self._live:
            del self._live[value]
            self._bytes -= self._size(value)

    def _waiting(self, value: Instruction) -> list[Kernel]:
        return [reader for reader in self._program.readers.get(value, ()) if reader not in self._placed]

    def _is_read_so_far(self, kernel: Kernel) -> bool:
        return any(user in self._placed for user in self._program.users(kernel))

    def _best(self, running: Kernel) -> Kernel | None:
        """One that can simply run later, or else the one that frees most."""
        best, score = None, (False, 0)
        for kernel in self._program.makers(self._live):
            freed = sum(self._size(value) for value in kernel.results if value in self._live)
            freed -= sum(self._size(value) for value in kernel.reads if value not in self._live)
            if freed > 0 and self._may_clone(kernel, running):
                own = not self._is_read_so_far(kernel), freed
                best, score = (kernel, own) if own > score else (best, score)
        return best

    def _may_clone(self, kernel: Kernel, running: Kernel) -> bool:
        program = self._program
        if kernel is running or kernel in self._ordered or kernel.emitter == "in_place":
            return False
        if program.calls_library(kernel) or kernel.hero.opcode in ("loop", "opaque", "copy"):
            return False
        if kernel in self._moved and not self._is_read_so_far(kernel):
            return False  # or two kernels could put each other off for ever
        if any(x in running.reads or x in program.returned or x in self._homes for x in kernel.results):
            return False
        if any(user.hero.opcode == "loop" for user in program.users(kernel)):
            return False  # a loop takes its operands through a tuple, and XLA clones nothing that is used that way
        return not any(x in user.overwritten().values() for x in kernel.reads for user in program.readers.get(x, ()))

    def _put_off(self, kernel: Kernel) -> None:
        """The clone goes before the first waiting reader of its results or of its operands."""
        program, twins = self._program, {value: copy(value) for value in kernel.results}
        clone = replace(kernel, results=list(twins.values()), reads=dict(kernel.reads))
        if self._is_read_so_far(kernel):
            self.clones.append(clone)
        else:
            self._moved.add(clone)
            self.clones += [clone] * (kernel in self.clones)
        followers = {reader for value in (*kernel.results, *kernel.reads) for reader in self._waiting(value)}
        for value, twin in twins.items():
            self._leave(value)
            for reader in self._waiting(value):
                if value in reader.overwritten().values():  # such as the zeros that a scatter writes into
                    reader.hero.operands[0] = self._homes[reader.results[0]] = twin
                reader.reads[twin] = reader.reads.pop(value)
                del program.readers[value][reader]
                program.readers.setdefault(twin, {})[reader] = None
        program.insert(clone)
        for value in clone.reads:
            self._enter(value)
        first = next(place for place in reversed(range(len(self._pending))) if self._pending[place] in followers)
        self._pending.insert(first + 1, clone)
