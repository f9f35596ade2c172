"""Adds a backward pass to a forward graph. What it reads is thereby kept alive: there is no other retention."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.onnx_ir.operators import SIZE_INPUTS
from floodmark.analyzer.runtimes.torch_eager.gradients import GRADIENTS, UNLISTED, Gradient, is_view
from floodmark.analyzer.units import byte_size

_STRUCTURAL = ("LoopStart", "LoopOutputs", "LoopKeep", "LoopTrip", "ScanSlices", "ScanOutputs")
_LOOP = Gradient(None)


def is_real(tensor: Tensor) -> bool:
    return "float" in tensor.dtype


def mark_views(graph: Graph) -> None:
    strided: set[Tensor] = set()
    for op in graph.walk():
        if is_view(op, strided):
            op.plan.views = dict.fromkeys(range(len(op.outputs)), 0)
            if op.inputs[0] in strided or _scatters(op):
                strided.update(op.outputs)


def _scatters(op: Op) -> bool:
    before, after = ([size for size in tensor.shape if size != 1] for tensor in (op.inputs[0], op.outputs[0]))
    if op.type == "Transpose":
        moved = [axis for axis in op.attrs.get("perm", (1, 0)) if op.inputs[0].shape[axis] != 1]
        return moved != sorted(moved)
    return op.type in ("Expand", "Slice", "Split") and before != after


def trainable_weights(graph: Graph) -> list[Tensor]:
    """The stored arrays of real numbers that reach an input with a gradient: not scalars, nor running statistics."""
    learned = {op.inputs[slot] for op in graph.ops for slot in _differentiable(op)}
    return [t for t in graph.inputs if t in learned and t.category == "weights" and t.shape and prod(t.shape) > 1]


def _rule(op: Op) -> Gradient:
    return _LOOP if op.body or op.type in _STRUCTURAL else GRADIENTS.get(op.type, UNLISTED)


def _differentiable(op: Op) -> list[int]:
    if op.type == "LoopStart" or not any(map(is_real, op.outputs)):
        return []
    slots = _rule(op).inputs or range(len(op.inputs))
    sizes = SIZE_INPUTS.get(op.type, ()) if op.body is None else ()
    return [slot for slot in slots if slot < len(op.inputs) and is_real(op.inputs[slot]) and slot not in sizes]


class Backward:
    def __init__(self, graph: Graph, weights: Iterable[Tensor]) -> None:
        self.graph = graph
        self.ops: list[Op] = []
        self.gradients: dict[Tensor, Tensor] = {}
        self.keepers: dict[Op, Op] = {}
        self.unlisted: dict[str, None] = {}
        self.varying = _reached_from(graph, set(weights))

    def run(self, loss: Tensor) -> None:
        self.gradients[loss] = seed = Tensor("loss:gradient", (), loss.dtype)
        layer = self.graph.ops[-1].layer
        self.ops.append(Op(seed.name, "Ones", [loss], [seed], layer, "backward"))
        for op in reversed(self.graph.ops):
            incoming = [self.gradients.pop(tensor) for tensor in op.outputs if tensor in self.gradients]
            slots = [slot for slot in _differentiable(op) if op.inputs[slot] in self.varying]
            if incoming and slots:
                self.differentiate(op, incoming, slots)
        forward = [step for op in self.graph.ops for step in (op, self.keepers.get(op)) if step]
        self.graph.ops = forward + self.ops

    def differentiate(self, op: Op, incoming: list[Tensor], slots: list[int]) -> None:
        rule = _rule(op)
        if rule is UNLISTED:
            self.unlisted[op.type] = None
        saved = [_left_by_trips(op, op.body)] if op.body else list(rule.saves(op))
        results = [_gradient_of(op.inputs[slot]) for slot in slots]
        reads = [*incoming, *_read_by_gradient(op, slots), *saved]
        backward = Op(f"{op.name}/gradient", f"{op.type}Grad", reads, results, op.layer, "backward", role=op.role)
        size = prod(incoming[0].shape)
        for place, result in enumerate(results):
            summed = op.type != "Concat" and prod(result.shape) < size
            if (
                (rule.passes or (op.type == "Dropout" and not saved))
                and not summed
                and result.dtype == incoming[0].dtype
            ):
                backward.plan.views = {**backward.plan.views, place: 0}
        backward.plan.scratch = rule.temporaries * incoming[0].nbytes + _before_summing(op, slots)
        if op.body:  # a loop's own outputs are its body's
            self.keepers[op] = Op(f"{op.name}/saved", op.type, op.outputs[:], saved, op.layer)
        else:
            op.outputs += saved
        self.ops.append(backward)
        for slot, result in zip(slots, results, strict=True):
            self.accumulate(op.inputs[slot], result, op.layer)

    def accumulate(self, tensor: Tensor, gradient: Tensor, layer: str) -> None:
        if earlier := self.gradients.get(tensor):
            total = _gradient_of(tensor)
            self.ops.append(
                Op(total.name, "AddN", [earlier, gradient], [total], layer, "backward", plan=Plan(forwards={0: (0, 1)}))
            )
            gradient = total
        self.gradients[tensor] = gradient


def _reached_from(graph: Graph, varying: set[Tensor]) -> set[Tensor]:
    for op in graph.ops:
        if any(op.inputs[slot] in varying for slot in _differentiable(op)):
            varying.update(op.outputs)
    return varying


def _gradient_of(tensor: Tensor) -> Tensor:
    return Tensor(f"{tensor.name}:gradient", tensor.shape, tensor.dtype, layer=tensor.layer)


def _read_by_gradient(op: Op, slots: list[int]) -> list[Tensor]:
    rule = _rule(op)
    read = {other: None for slot in slots for other in rule.reads.get(slot, ()) if other < len(op.inputs)}
    return [*(op.inputs[slot] for slot in read), *op.outputs[: rule.reads_output]]


def _before_summing(op: Op, slots: list[int]) -> int:
    """The gradient of a broadcast factor is made at full size, and then summed."""
    output = op.outputs[0]
    broadcast = op.type in ("Mul", "Div") and any(op.inputs[slot].nbytes < output.nbytes for slot in slots)
    return output.nbytes if broadcast else 0


def _left_by_trips(op: Op, body: Graph) -> Tensor:
    """One tensor for all that a trip of a loop, or a branch, keeps for its gradients."""
    varying = _reached_from(body, set(filter(is_real, body.inputs)))
    constant = set(body.inputs[op.carried :])
    storage: dict[Tensor, Tensor] = {}
    kept: set[Tensor] = set()
    for inner in body.ops:
        for output, source in inner.plan.views.items():
            storage[inner.outputs[output]] = storage.get(inner.inputs[source], inner.inputs[source])
        if slots := [slot for slot in _differentiable(inner) if inner.inputs[slot] in varying]:
            kept.update(storage.get(tensor, tensor) for tensor in _read_by_gradient(inner, slots))
            kept.update([_left_by_trips(inner, inner.body)] if inner.body else _rule(inner).saves(inner))
    size = sum(tensor.nbytes * tensor.count for tensor in kept - constant)
    return Tensor(f"{op.name}:timestep", (-(-size // byte_size((), "float32")),), "float32", count=op.trips)
