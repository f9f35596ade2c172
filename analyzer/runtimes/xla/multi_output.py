"""Merges kernels that sweep the same data, so that one kernel writes several results (multi_output_fusion.cc)."""

from __future__ import annotations

from dataclasses import replace

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.runtimes.xla.ancestry import Ancestry
from floodmark.analyzer.runtimes.xla.fusion import MAX_OPERANDS
from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.runtimes.xla.kernels import Kernel, Program, reduction_pattern


def fuse_outputs(program: Program) -> None:
    ancestry = Ancestry(program)
    _merge_empty_lists(program, ancestry)
    for value in reversed([*program.parameters, *(value for kernel in program.kernels() for value in kernel.results)]):
        if value.elements > 1:
            _merge_readers(program, ancestry, value)
            if value in program.producer:
                _merge_into_reader(program, ancestry, program.producer[value])


def _merge_empty_lists(program: Program, ancestry: Ancestry) -> None:
    """To XLA, lists of one shape are copies of the same zeros, and one kernel writes them all (CopyFusion)."""
    writers: dict[tuple[Shape, str], Kernel] = {}
    for kernel in program.kernels():
        if kernel.hero.stacked and kernel.hero.opcode == "broadcast":
            key = kernel.hero.shape, kernel.hero.dtype
            writers[key] = _merge(program, ancestry, kernel, writers[key]) if key in writers else kernel


def _merge_readers(program: Program, ancestry: Ancestry, value: Instruction) -> None:
    def reads_all(kernel: Kernel) -> bool:
        """Or may, for all that XLA can tell: it only sees a slice that comes first in a kernel."""
        amount = sum(read.elements for read in kernel.reads[value].values())
        return amount >= value.elements or kernel.hero.opcode == "slice"

    merged: list[Kernel] = []
    for kernel in _preferred([each for each in program.readers.get(value, ()) if _eligible(each) and reads_all(each)]):
        for index, other in enumerate(merged):
            apart = not ancestry.precedes(kernel, other) and not ancestry.precedes(other, kernel)
            if apart and other.instructions > 1 and _compatible(kernel, other):
                merged[index] = _merge(program, ancestry, kernel, other)
                break
        else:
            merged.append(kernel)


def _merge_into_reader(program: Program, ancestry: Ancestry, producer: Kernel) -> None:
    if producer.emitter != "loop" or len(producer.results) > 1 or producer.hero.opcode == "argwindow":
        return
    value, users = producer.results[0], program.users(producer)
    if len(users) == 1 and len(users[0].results) == 1 and value not in program.returned:
        return  # this fusion has been turned down already
    for user in _preferred(users):
        if _eligible(user) and user.reads_in_step(value) and _compatible(producer, user):
            others = (source for source in program.sources(user) if source is not producer)
            if not any(ancestry.precedes(producer, other) for other in others):
                _merge(program, ancestry, producer, user)
                return


def _preferred(kernels: list[Kernel]) -> list[Kernel]:
    return sorted(kernels, key=lambda kernel: (len(kernel.results) == 1, kernel.instructions == 1))


def _eligible(kernel: Kernel) -> bool:
    if kernel.emitter != "loop":
        return kernel.emitter == "reduction"
    if kernel.hero.opcode == "concatenate":
        return False
    return kernel.instructions > 1 or kernel.hero.opcode == "map"


def _compatible(one: Kernel, other: Kernel) -> bool:
    operands = len(one.reads.keys() | other.reads.keys()) + len(one.results) + len(other.results)
    if one.threads != other.threads or operands > MAX_OPERANDS:
        return False
    reductions = [kernel for kernel in (one, other) if kernel.emitter == "reduction"]
    if len(reductions) == 2:
        return reduction_pattern(one.hero) == reduction_pattern(other.hero)
    return not reductions or not (_transposes(one) or _transposes(other))


def _transposes(kernel: Kernel) -> bool:
    return any(read.staged for paths in kernel.reads.values() for read in paths.values())


def _merge(program: Program, ancestry: Ancestry, first: Kernel, second: Kernel) -> Kernel:
    """`second` may read the results of `first`."""
    reads = {value: paths for value, paths in second.reads.items() if value not in first.results}
    for value, paths in first.reads.items():
        reads[value] = reads.get(value, {}) | paths
    program.remove(first)
    program.remove(second)
    needed = [value for value in first.results if program.readers.get(value) or value in program.returned]
    leader = first if first.emitter == "reduction" else second
    size = first.instructions + second.instructions
    kernel = replace(leader, results=second.results + needed, reads=reads, instructions=size, after=[])
    program.insert(kernel)
    ancestry.add(kernel, first, second)
    return kernel
