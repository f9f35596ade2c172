"""Matrix products, in the form [batch, rows, columns] that XLA's DotDecomposer gives them."""

from __future__ import annotations

from math import prod
from string import ascii_uppercase
from typing import TYPE_CHECKING

from floodmark.analyzer.graph.ops import Op
from floodmark.analyzer.runtimes.xla.builder import Builder
from floodmark.analyzer.runtimes.xla.hlo import Instruction

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule

Labelled = tuple[Instruction, str]  # with a letter for each dimension


def _matmul(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    left = "km" if op.attrs.get("transpose_a") or op.attrs.get("adj_x") else "mk"
    right = "nk" if op.attrs.get("transpose_b") or op.attrs.get("adj_y") else "kn"
    return contract(b, op, xs, f"...{left},...{right}->...mn")


def contract(b: Builder, op: Op, xs: list[Instruction], equation: str) -> Instruction:
    result = op.outputs[0]
    formulas, _, wanted = equation.replace(" ", "").partition("->")
    spare = [letter for letter in ascii_uppercase if letter not in equation]

    def spelled(formula: str, rank: int) -> str:
        return formula.replace("...", "".join(spare[len(spare) - rank + len(formula) - 3 :]))

    letters = [spelled(formula, len(x.shape)) for formula, x in zip(formulas.split(","), xs, strict=True)]
    if any(len(set(each)) < len(each) for each in letters):
        return b.add("opaque", xs, result.shape, result.dtype, equation)  # a diagonal
    wanted = spelled(wanted, len(result.shape))
    terms = [_without_ones(b, x, each) for x, each in zip(xs, letters, strict=True)]
    terms = [_sum_out(b, term, wanted + "".join(other[1] for other in terms if other is not term)) for term in terms]
    y, order = terms[0] if len(terms) == 1 else _product(b, terms[0], terms[1], wanted, result.dtype)
    return b.transpose(y, [order.index(letter) for letter in wanted if letter in order])


def _without_ones(b: Builder, x: Instruction, letters: str) -> Labelled:
    sizes = {letter: size for letter, size in zip(letters, x.shape, strict=True) if size != 1}
    return b.reshape(x, tuple(sizes.values())), "".join(sizes)


def _sum_out(b: Builder, term: Labelled, needed: str) -> Labelled:
    x, letters = term
    unneeded = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return _without_ones(b, b.reduce("Sum", x, unneeded), letters)


def _product(b: Builder, left: Labelled, right: Labelled, wanted: str, dtype: str) -> Labelled:
    sizes = {letter: size for x, letters in (left, right) for letter, size in zip(letters, x.shape, strict=True)}
    shared = [letter for letter in left[1] if letter in right[1]]
    batch = "".join(letter for letter in shared if letter in wanted)
    summed = "".join(letter for letter in shared if letter not in wanted)
    rows, columns = ("".join(letter for letter in letters if letter not in shared) for _, letters in (left, right))
    order = batch + rows + columns
    shape = tuple(sizes[letter] for letter in order)
    if not summed:  # an outer product is elementwise
        factors = [_arranged(b, term, [letter for letter in order if letter in term[1]]) for term in (left, right)]
        return b.map("multiply", *(b.broadcast(x, shape, map(order.index, letters)) for x, letters in factors)), order

    def matrices(term: Labelled, free: str) -> Instruction:
        groups = [batch, summed, free] if term[1] == batch + summed + free else [batch, free, summed]
        x, _ = _arranged(b, term, list("".join(groups)))
        return b.reshape(x, tuple(prod(sizes[letter] for letter in group) for group in groups if group))

    flat = tuple(prod(sizes[letter] for letter in group) for group in (batch, rows, columns) if group)
    roles = tuple(term[1].endswith(summed) for term in (left, right))
    return b.reshape(b.add("dot", [matrices(left, rows), matrices(right, columns)], flat, dtype, roles), shape), order


def _arranged(b: Builder, term: Labelled, letters: list[str]) -> Labelled:
    return b.transpose(term[0], [term[1].index(letter) for letter in letters]), "".join(letters)


RULES: dict[str, Rule] = {
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": _matmul,
    "Einsum": lambda b, op, xs: contract(b, op, xs, op.attrs["equation"]),
}
