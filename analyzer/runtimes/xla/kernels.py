"""Kernels: instructions that run as one, and keep what passes between them out of memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from math import prod
from typing import Literal, NamedTuple, cast

from floodmark.analyzer.runtimes.xla.hlo import Computation, Instruction, post_order, storage
from floodmark.analyzer.runtimes.xla.layouts import changes_minor_dimension, layout_of
from floodmark.analyzer.runtimes.xla.loops import name_all_results

# How the code is generated: a thread for each element, a parallel reduction, a tile of rows for each block (Triton),
# a write into an operand, or not at all (a library call or a loop).
Emitter = Literal["loop", "reduction", "rows", "in_place", "call"]
SAME_INDEX = 0  # the path by which each element of the result reads the same element of an operand

WARP = 32
_LONG_REDUCTION = 16
# Cycles for an element, from XLA's op profile for sm_80, or three for each instruction that a function expands to.
_PLAIN_CYCLES = 3
# The figures for erfc and for random numbers only say what compiled steps show: too costly to compute twice.
_CYCLES = {"log": 259, "tanh": 504, "power": 1221, "logistic": 12, "erf": 60, "erfc": 300, "random": 300}
_UNTILEABLE = ("pad", "concatenate", "gather", "window", "argwindow", "update", "scatter")


class Read(NamedTuple):
    elements: float
    transposed: bool = False  # neighbouring threads read far apart
    staged: bool = False  # but through shared memory, which makes up for that


_new_read = partial(tuple.__new__, Read)  # a large step makes millions, and Read(...) takes three times as long


@dataclass(slots=True, eq=False, repr=False)
class Kernel:
    results: list[Instruction]
    reads: dict[Instruction, dict[int, Read]]  # by operand, then by the path of index changes that leads to it
    emitter: Emitter
    hero: Instruction  # the instruction that decides how it runs
    cycles: float = 0
    instructions: int = 1
    reduces: bool = False
    tileable: bool = True
    after: list[Kernel] = field(default_factory=list)

    @property
    def threads(self) -> int:
        if self.emitter == "in_place":
            return self.hero.operands[1].elements
        return (self.hero.operands[0] if self.emitter == "reduction" else self.results[0]).elements

    def reads_in_step(self, value: Instruction) -> bool:
        return self.reads[value].keys() == {SAME_INDEX}

    def overwritten(self) -> dict[Instruction, Instruction]:
        """Result -> the operand whose buffer it must take."""
        if self.emitter == "in_place":
            return {self.results[0]: storage(self.hero.operands[0])}
        if self.hero.opcode == "loop":
            return {part: storage(self.hero.operands[cast(int, part.detail)]) for part in self.results}
        return {}

    def __repr__(self) -> str:
        return f"Kernel({self.results}, {self.emitter})"


class Program:
    """A computation as a graph of kernels. It starts with one for each instruction."""

    def __init__(self, computation: Computation, cublas: bool) -> None:
        self.cublas = cublas  # or else Triton runs the matrix products
        self.parameters = computation.parameters
        self.roots = [storage(root) for root in computation.roots]
        self.donated = computation.donated
        self.returned = set(self.roots)
        self.producer: dict[Instruction, Kernel] = {}
        self.readers: dict[Instruction, dict[Kernel, None]] = {}
        parts = name_all_results(computation)
        for index, each in enumerate(computation.instructions(), start=1):
            if each.opcode == "loop":
                reads = {storage(x): {index: Read(x.elements)} for x in each.operands}
                self.insert(Kernel(parts[each], reads, "call", each))
            elif each.opcode not in ("parameter", "constant", "reshape", "part"):
                self.insert(kernel_of(each, index))

    def insert(self, kernel: Kernel) -> None:
        self.producer.update(dict.fromkeys(kernel.results, kernel))
        for value in kernel.reads:
            self.readers.setdefault(value, {})[kernel] = None

    def remove(self, kernel: Kernel) -> None:
        for value in kernel.results:
            del self.producer[value]
        for value in kernel.reads:
            del self.readers[value][kernel]

    def __contains__(self, kernel: Kernel) -> bool:
        return self.producer.get(kernel.results[0]) is kernel

    def users(self, kernel: Kernel) -> list[Kernel]:
        if len(kernel.results) == 1:
            return list(self.readers.get(kernel.results[0], ()))
        return list({user: None for value in kernel.results for user in self.readers.get(value, ())})

    def makers(self, values: Iterable[Instruction]) -> list[Kernel]:
        return list({self.producer[value]: None for value in values if value in self.producer})

    def sources(self, kernel: Kernel) -> list[Kernel]:
        return [*self.makers(kernel.reads), *kernel.after]

    def kernels(self) -> list[Kernel]:
        return post_order(self.makers(self.roots), self.sources)

    def calls_library(self, kernel: Kernel) -> bool:
        return kernel.hero.opcode == "convolution" or (kernel.hero.opcode == "dot" and self.cublas)

    def only_reader(self, value: Instruction) -> Kernel | None:
        readers = self.readers.get(value, {})
        return next(iter(readers)) if len(readers) == 1 and value not in self.returned and not value.sealed else None

    def fuse(self, producer: Kernel, consumer: Kernel) -> Kernel:
        """The consumer computes for itself what it read from the producer, which goes once nothing else reads it."""
        kernel = fused(producer, consumer)
        self.remove(consumer)
        self.insert(kernel)
        if not any(map(self.readers.get, producer.results)) and self.returned.isdisjoint(producer.results):
            self.remove(producer)
        return kernel


def kernel_of(each: Instruction, path: int) -> Kernel:
    """`path` is a number that no other instruction of the computation has."""
    kernel = Kernel([each], {}, "loop", each, tileable=each.opcode not in _UNTILEABLE)
    amounts: list[float] = [each.elements] * len(each.operands)
    match each.opcode:
        case "map":
            path, kernel.cycles = SAME_INDEX, each.elements * _CYCLES.get(str(each.detail), _PLAIN_CYCLES)
        case "reduce":
            amounts = [each.operands[0].elements]
            kernel.cycles, kernel.reduces = amounts[0] * _PLAIN_CYCLES, amounts[0] >= _LONG_REDUCTION * each.elements
            kernel.tileable = reduces_rows(each)
            if _reduces_in_parallel(each):
                path, kernel.emitter = SAME_INDEX, "reduction"
        case "window" | "argwindow":
            amounts = [each.elements * cast(tuple[int, Hashable], each.detail)[0]]
            kernel.cycles = amounts[0] * _PLAIN_CYCLES
        case "update" | "scatter":
            kernel.emitter, amounts = "in_place", [0, *(x.elements for x in each.operands[1:])]
        case "pad" | "concatenate":
            amounts = [x.elements for x in each.operands]
        case "slice" | "gather":
            amounts = [each.elements, *(x.elements for x in each.operands[1:])]
        case "dot" | "convolution" | "opaque":
            kernel.emitter = "call"
    transposed = each.opcode == "transpose" and changes_minor_dimension(each)
    for position, (x, amount) in enumerate(zip(each.operands, amounts, strict=True)):
        if storage(x).opcode != "constant":
            key = path and hash((path, position))
            kernel.reads.setdefault(storage(x), {})[key] = Read(amount, transposed, transposed)
    return kernel


def fused(producer: Kernel, consumer: Kernel) -> Kernel:
    """Counts reads as XLA's cost analysis does: once for each path by which an operand is reached."""
    value = producer.results[0]
    reads = consumer.reads.copy()
    uses = reads.pop(value)
    shares = {path: use.elements / max(value.elements, 1) for path, use in uses.items()}
    can_stage = consumer.emitter in ("loop", "rows")
    ways = [(outer, shares[outer], flips, stages) for outer, (_, flips, stages) in uses.items()]
    for operand, paths in producer.reads.items():
        reads[operand] = joined = dict(reads.get(operand, ()))
        for outer, share, flips, stages in ways:
            for inner, (elements, transposed, staged) in paths.items():
                staged = (staged and outer == SAME_INDEX and can_stage) or (stages and inner == SAME_INDEX)
                path = hash((outer, inner)) if outer and inner else outer or inner
                joined[path] = _new_read((elements * share, transposed != flips, staged))
    leads = producer.emitter != "loop" and consumer.emitter != "rows" and consumer.emitter != "call"
    leader = producer if leads else consumer
    return Kernel(
        consumer.results,
        reads,
        leader.emitter,
        leader.hero,
        cycles=consumer.cycles + producer.cycles * sum(shares.values()),
        instructions=consumer.instructions + producer.instructions * len(uses),
        reduces=consumer.reduces or producer.reduces,
        tileable=consumer.tileable and producer.tileable,
    )


def reduction_pattern(reduce: Instruction) -> tuple[tuple[bool, int], ...]:
    """Runs of the operand's dimensions in memory: whether each is reduced, and its size."""
    x = reduce.operands[0]
    runs = groupby(layout_of(x), key=lambda axis: axis in reduce.axes)
    return tuple((reduced, prod(x.shape[axis] for axis in axes)) for reduced, axes in runs)


def reduces_rows(reduce: Instruction) -> bool:
    return reduce.axes == layout_of(reduce.operands[0])[-1:]


def _reduces_in_parallel(reduce: Instruction) -> bool:
    """IsReductionFromOrToContiguousDimensions in reduction_utils.cc."""
    runs = reduction_pattern(reduce)
    if len(runs) > 3:
        return False
    reduced, minor = runs[-1]
    if reduced:
        return minor >= WARP or (minor > 0 and WARP % minor == 0)
    return runs[-2][1] >= WARP * (1 if minor >= WARP else 2 if minor >= 8 else 4 if minor >= 3 else 8)
