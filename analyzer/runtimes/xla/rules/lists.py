"""A TensorList is one array with a row for every timestep, whole from the start."""

from __future__ import annotations

from typing import TYPE_CHECKING

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.runtimes.xla.builder import Builder
from floodmark.analyzer.runtimes.xla.hlo import Instruction
from floodmark.analyzer.units import HANDLE

if TYPE_CHECKING:
    from floodmark.analyzer.runtimes.xla.rules import Rule


def empty_list(b: Builder, length: int) -> Instruction:
    """Zeros of type HANDLE, until the first use tells what a row is."""
    return Instruction("broadcast", [b.full(0, (), "float32")], (length,), HANDLE, b.op, stacked=True)


def _new(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    length = op.inputs[1].value
    return empty_list(b, 0 if length is None else max(int(length), 0))


def _zeros_like(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    return empty_list(b, xs[0].shape[0] if xs[0].shape else 0) if op.inputs[0].dtype == HANDLE else b.like(xs[0], 0)


def _shaped(b: Builder, rows: Instruction, shape: Shape, dtype: str, op: Op) -> Instruction:
    if rows.dtype == HANDLE:
        length = rows.shape[0] or op.attrs.get("list_length") or b.trips
        rows.resize((length, *shape), dtype)
        rows.origin = op
    return rows


def _write(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    row = xs[-1]
    rows = _shaped(b, xs[0], row.shape, row.dtype, op)
    if rows.opcode == "parameter" and op.type == "TensorListPushBack":
        rows.argument = row.argument
    if rows.elements == row.elements:
        return b.reshape(row, rows.shape)
    return b.add("update", [rows, b.reshape(row, (1, *row.shape)), *xs[1:-1]], rows.shape)


def _read(b: Builder, op: Op, xs: list[Instruction]) -> Instruction | list[Instruction]:
    rows = _shaped(b, xs[0], op.outputs[-1].shape, op.outputs[-1].dtype, op)
    row = b.reshape(b.move("slice", [rows, *xs[1:-1]], (1, *rows.shape[1:]), None), rows.shape[1:])
    return [rows, row] if op.type == "TensorListPopBack" else row


def _stack(b: Builder, op: Op, xs: list[Instruction]) -> Instruction:
    result = op.outputs[0]
    return b.move("slice", [_shaped(b, xs[0], result.shape[1:], result.dtype, op)], result.shape, None)


RULES: dict[str, Rule] = {
    "EmptyTensorList TensorListReserve": _new,
    "ZerosLike": _zeros_like,
    "TensorListFromTensor": lambda b, op, xs: xs[0],
    "TensorListPushBack TensorListSetItem": _write,
    "TensorListPopBack TensorListGetItem": _read,
    "TensorListStack": _stack,
}
