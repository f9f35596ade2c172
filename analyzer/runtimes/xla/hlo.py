"""XLA's intermediate form (HLO), cut down to what decides memory: shapes, and who reads what in which pattern."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Literal, TypeVar

from floodmark.analyzer.graph.ops import Op, Shape, Tensor
from floodmark.analyzer.units import byte_size

Opcode = Literal[
    "parameter",
    "constant",
    "iota",
    "map",  # any elementwise function; `detail` names it
    "broadcast",  # `axes` are where the operand's dimensions go
    "reshape",  # free, once layouts are assigned
    "transpose",  # `axes` is the permutation
    "slice",  # also a dynamic slice, or a reversal
    "pad",
    "concatenate",
    "gather",
    "reduce",  # over `axes`
    "window",  # pooling; `detail` starts with the number of elements in a window
    "argwindow",  # the largest element of each window, with its coordinates
    "dot",
    "convolution",  # `axes` is the layout that cuDNN wants of images
    "update",  # writes operand 1 into a slice of operand 0, in place
    "scatter",  # adds operand 1 to some rows of operand 0, in place
    "copy",
    "opaque",  # a kernel that nothing fuses with
    "loop",
    "part",  # result number `detail` of a loop
]
Node = TypeVar("Node")


@dataclass(slots=True, eq=False, repr=False)
class Instruction:
    opcode: Opcode
    operands: list[Instruction]
    shape: Shape
    dtype: str
    origin: Op  # the framework's op, which gives the name, layer and phase
    detail: Hashable = None
    axes: tuple[int, ...] = ()
    body: Computation | None = None
    layout: tuple[int, ...] | None = None  # dimensions from major to minor; None is their own order
    argument: Tensor | None = None  # the step's input that it is, or is a rearranged copy of
    stacked: bool = False  # a list, with a timestep in each row
    sealed: bool = False  # it crosses the edge of a conditional or a barrier, so no reader fuses with it
    elements: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.resize(self.shape, self.dtype)

    def resize(self, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype, self.elements, self.nbytes = shape, dtype, prod(shape), byte_size(shape, dtype)

    def is_map(self, function: str) -> bool:
        return self.opcode == "map" and self.detail == function

    def is_filled_with(self, value: float) -> bool:
        source = self.operands[0] if self.opcode == "broadcast" else self
        return source.opcode == "constant" and source.detail == value

    def __repr__(self) -> str:
        return f"Instruction({self.origin.name!r}, {self.opcode}, {self.shape})"


@dataclass(slots=True, eq=False)
class Computation:
    """A step, or a loop's body. A body's roots are its parameters on the next trip."""

    parameters: list[Instruction]
    roots: list[Instruction]
    donated: dict[int, Instruction] = field(default_factory=dict)  # root -> the variable that it overwrites

    def instructions(self) -> list[Instruction]:
        """Those that the roots need, operands first."""
        return post_order(self.roots, lambda instruction: instruction.operands)

    def users(self) -> dict[Instruction, list[Instruction]]:
        found: dict[Instruction, list[Instruction]] = {}
        for instruction in self.instructions():
            found[instruction] = []
            for operand in dict.fromkeys(instruction.operands):
                found[operand].append(instruction)
        return found

    def rewrite(self, rule: Callable[[Instruction], Instruction]) -> None:
        """Replace each instruction, operands first, by what `rule` gives for it."""
        replaced: dict[Instruction, Instruction] = {}
        for instruction in self.instructions():
            instruction.operands = [replaced[operand] for operand in instruction.operands]
            replaced[instruction] = rule(instruction)
        self.roots = [replaced[root] for root in self.roots]

    def nested(self) -> list[Computation]:
        """Itself and the bodies of its loops, outermost first."""
        return post_order([self], lambda outer: [each.body for each in outer.instructions() if each.body])[::-1]


def storage(instruction: Instruction) -> Instruction:
    """The instruction whose bytes a chain of reshapes shows."""
    while instruction.opcode == "reshape":
        instruction = instruction.operands[0]
    return instruction


def post_order(roots: Iterable[Node], sources: Callable[[Node], Iterable[Node]]) -> list[Node]:
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(sources(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
