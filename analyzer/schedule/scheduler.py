"""Runs a graph on paper: each op allocates, runs, and releases what nothing else holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from floodmark.analyzer.graph.ops import Category, Graph, Op, Phase, Tensor
from floodmark.analyzer.graph.verify import verify_order
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline

Order = Callable[[Graph], Sequence[Op]]
# Told of each op of the outermost graph: the steps that it took, and what each of its outputs keeps alive.
Observer = Callable[[Op, range, list[list[Lifetime]]], None]

CATEGORY_OF: dict[Phase, Category] = {"forward": "activations", "backward": "gradients", "update": "scratch"}
_OPEN = -1


class Interleaving(list[Op]):
    """An order for ops that run at the same time. It names each op twice: as it starts and as it ends."""


def simulate(graph: Graph, order: Order = lambda graph: graph.ops, observer: Observer | None = None) -> Timeline:
    """The timeline of one run. `order` is asked once for the graph and once for each body, and must be valid."""
    edge = max((_trips_to_settle(op, op.body) for op in graph.walk() if op.body), default=0)
    return _Run(order, edge).of(graph, observer)


def in_order(graph: Graph, positions: Sequence[int] | None) -> Graph:
    """The same ops and tensors, with the ops at these positions first to last."""
    return graph if positions is None else Graph([graph.ops[at] for at in positions], graph.inputs, graph.outputs)


@dataclass(slots=True, eq=False)
class _Buffer:
    """Storage, counted by reference. A handle has no lifetime, and holds its `parts`."""

    life: Lifetime | None
    holders: int = 0
    parts: tuple[_Buffer, ...] = ()
    packed: bool = False


@dataclass(slots=True, eq=False)
class _Fold:
    """A running loop of which only a few trips on each side of one middle trip are simulated.

    What the middle trip leaves on a list, each skipped trip leaves too. Memory is linear in between, so the peak
    is in a simulated trip. The skipped trips take and release their share all at once, at the step `marker`.
    """

    trips: int
    trip: int = 0
    marker: int = _OPEN
    released: list[Lifetime] = field(default_factory=list)


class _Run:
    def __init__(self, order: Order, edge: int) -> None:
        self.order = order
        self.edge = edge  # one for all loops: a list must be popped as often as it was pushed
        self.orders: dict[Graph, tuple[Sequence[Op], dict[Tensor, int]]] = {}
        self.steps: list[Op] = []
        self.lifetimes: list[Lifetime] = []
        self.numbers = count()
        self.readings: dict[_Buffer, list[_Buffer]] = {}  # of each variable, since its last update
        self.folds: list[_Fold] = []
        self.born: list[tuple[_Buffer, Lifetime]] = []  # within folded loops
        # a middle trip's lifetime -> (loop depth, trips, the lifetime of the skipped trips' like tensors)
        self.skipped: dict[Lifetime, list[tuple[int, int, Lifetime]]] = {}

    def of(self, graph: Graph, observer: Observer | None) -> Timeline:
        residents = []
        for tensor in graph.inputs:
            device, category = tensor.device or HOST, tensor.category or "inputs"
            life = Lifetime(tensor, None, next(self.numbers), 0, _OPEN, tensor.nbytes, tensor.count, device, category)
            self.lifetimes.append(life)
            residents.append(_Buffer(life, holders=2))  # the caller holds it too
        self.run(graph, residents, observer)
        if not self.steps:
            self.steps.append(Op("nothing", "NoOp", [], []))
        for life in self.lifetimes:
            if life.end == _OPEN:
                life.end = len(self.steps)
        lifetimes = [life for life in self.lifetimes if life.size and life.count and life.start < life.end]
        return Timeline(self.steps, lifetimes, {part: ops for part, (ops, _) in self.orders.items()})

    def run(self, graph: Graph, arguments: list[_Buffer], observer: Observer | None = None) -> list[_Buffer]:
        """Takes over one hold on each argument, and gives the caller one on each result."""
        ops, counted = self.order_of(graph)
        uses = dict(counted)
        buffers: dict[Tensor, _Buffer] = {}
        self.bind(graph.inputs, arguments, buffers, uses)
        overlapping = isinstance(ops, Interleaving)
        running: dict[Op, list[_Buffer]] = {}
        for op in ops:
            plan, first_step = op.plan, len(self.steps)
            if op in running:
                results = running.pop(op)
            else:
                if op.body is None:
                    results = self.call(op, buffers, uses)
                else:
                    results = self.loop(op, op.body, self.hand_over(op.inputs, buffers, uses))
                if overlapping:
                    running[op] = results
                    continue
            if plan.scratch and op.body is None:
                self.release(results.pop())
            if observer:
                observer(op, range(first_step, len(self.steps)), [self.kept_alive_by(buffer) for buffer in results])
            self.bind(op.outputs, results, buffers, uses)
            if op.body is None:
                self.spend(op.inputs, buffers, uses)
            if plan.holds or plan.reuses:
                self.spend((*plan.holds, *plan.reuses.values()), buffers, uses)
        return self.hand_over(graph.outputs, buffers, uses)

    def order_of(self, graph: Graph) -> tuple[Sequence[Op], dict[Tensor, int]]:
        if graph not in self.orders:
            ops = self.order(graph)
            verify_order(graph, list(dict.fromkeys(ops)) if isinstance(ops, Interleaving) else ops)
            uses = Counter([tensor for op in graph.ops for tensor in op.inputs])
            plans = [op.plan for op in graph.ops if op.plan.holds or op.plan.reuses]
            uses.update([tensor for plan in plans for tensor in (*plan.holds, *plan.reuses.values())])
            uses.update(graph.outputs)
            self.orders[graph] = ops, uses
        return self.orders[graph]

    def kept_alive_by(self, buffer: _Buffer) -> list[Lifetime]:
        """The buffer's own tensor, all that it packs, and the skipped trips' share of those."""
        reached, pending = {buffer}, [buffer]
        for each in pending:
            pending += [part for part in dict.fromkeys(each.parts) if part not in reached]
            reached.update(each.parts)
        lifetimes = [each.life for each in pending if each.life]
        for life in lifetimes:
            lifetimes += [others for *_, others in self.skipped.get(life, ())]
        return lifetimes

    def call(self, op: Op, buffers: dict[Tensor, _Buffer], uses: dict[Tensor, int]) -> list[_Buffer]:
        """The outputs' buffers, and then that of the scratch if there is any."""
        plan, step = op.plan, len(self.steps)
        self.steps.append(op)
        inputs = [buffers[tensor] for tensor in op.inputs]
        if not plan.packs:
            for buffer in inputs:
                if buffer.life is not None:
                    buffer.life.last_reader = op
        results = []
        for index, tensor in enumerate(op.outputs):
            if plan.access == "read":
                buffer = _Buffer(None)
                self.readings.setdefault(inputs[0], []).append(buffer)
            elif index in plan.views:
                buffer = inputs[plan.views[index]]
            elif plan.packs and index == 0:
                buffer = _Buffer(None, parts=tuple(inputs[part] for part in plan.packs))
                for part in buffer.parts:
                    part.holders += 1
                    part.packed = True
            elif plan.unpacks:
                buffer = inputs[0].parts[index] if index < len(inputs[0].parts) else inputs[0]
            elif index in plan.reuses:
                buffer = self.occupy(buffers[plan.reuses[index]], tensor, op, step)
            else:
                spare = _spare(op, index, inputs, uses) if plan.forwards else None
                buffer = self.occupy(spare or _Buffer(None), tensor, op, step)
            buffer.holders += 1
            results.append(buffer)
        if plan.scratch:
            scratch = Tensor(f"{op.name}:scratch", (plan.scratch,), "uint8", "scratch", role="scratch")
            results.append(self.occupy(_Buffer(None, holders=1), scratch, op, step))
        if plan.access == "update":
            self.keep_old_value(inputs[0], op, step)
        return results

    def keep_old_value(self, variable: _Buffer, op: Op, step: int) -> None:
        readings = [reading for reading in self.readings.pop(variable, ()) if reading.holders]
        if readings and variable.life:
            tensor = variable.life.tensor
            old = replace(tensor, name=f"{tensor.name} (before its update)", category="scratch", role="old_value")
            copy = self.occupy(_Buffer(None, holders=len(readings)), old, op, step)
            for reading in readings:
                reading.parts = (copy,)

    def occupy(self, buffer: _Buffer, tensor: Tensor, op: Op, step: int) -> _Buffer:
        if buffer.life is None:
            number, size = next(self.numbers), tensor.nbytes
        elif buffer.life.op is None:
            return buffer  # overwriting an input of the graph costs nothing
        else:
            number, size = buffer.life.buffer, max(buffer.life.size, tensor.nbytes)
            self.close(buffer.life, step)
        device, category = tensor.device or op.plan.device, tensor.category or CATEGORY_OF[op.phase]
        buffer.life = Lifetime(tensor, op, number, step, _OPEN, size, tensor.count, device, category)
        buffer.packed = False
        self.lifetimes.append(buffer.life)
        if self.folds:
            self.born.append((buffer, buffer.life))
        return buffer

    def bind(
        self, tensors: list[Tensor], held: list[_Buffer], buffers: dict[Tensor, _Buffer], uses: dict[Tensor, int]
    ) -> None:
        for tensor, buffer in zip(tensors, held, strict=True):
            if tensor in uses:
                buffers[tensor] = buffer
            else:
                self.release(buffer)

    def spend(self, tensors: Sequence[Tensor], buffers: dict[Tensor, _Buffer], uses: dict[Tensor, int]) -> None:
        for tensor in tensors:
            uses[tensor] -= 1
            if not uses[tensor]:
                self.release(buffers.pop(tensor))

    def hand_over(
        self, tensors: list[Tensor], buffers: dict[Tensor, _Buffer], uses: dict[Tensor, int]
    ) -> list[_Buffer]:
        held = _held([buffers[tensor] for tensor in tensors])
        self.spend(tensors, buffers, uses)
        return held

    def release(self, buffer: _Buffer) -> None:
        pending = [buffer]  # a list of 20,000 timesteps is a chain as deep
        while pending:
            buffer = pending.pop()
            buffer.holders -= 1
            if not buffer.holders:
                pending += buffer.parts
                if buffer.life is not None:
                    self.close(buffer.life, len(self.steps))

    def close(self, life: Lifetime, step: int) -> None:
        life.end = step
        for depth, trips, others in self.skipped.pop(life, ()):
            others.last_reader = life.last_reader
            self.close(others, step)
            fold = self.folds[depth] if depth < len(self.folds) else None
            if fold and fold.trips == trips and 0 < fold.trip < 2 * self.edge:
                fold.released.append(others)  # this loop takes them off the list trip by trip

    def loop(self, op: Op, body: Graph, arguments: list[_Buffer]) -> list[_Buffer]:
        state, constants = arguments[: op.carried], arguments[op.carried :]
        fold = _Fold(op.trips)
        # Nesting multiplies the trips. An inner loop with no list leaves nothing behind, so it ends once it settles.
        trips = min(op.trips, self.edge + 1) if self.folds and not _uses_lists(body) else op.trips
        folded = trips > 2 * self.edge + 1
        middle: list[tuple[_Buffer, Lifetime]] = []
        if folded:
            self.folds.append(fold)
        for fold.trip in range(2 * self.edge + 1 if folded else trips):
            for leftover in state[op.carried :]:
                self.release(leftover)
            first = len(self.born)
            state = self.run(body, state[: op.carried] + _held(constants))
            if folded and fold.trip == self.edge:
                middle, fold.marker = self.born[first:], len(self.steps)
                self.steps.append(op)
        if folded:
            self.unfold(self.folds.pop(), middle)
        for buffer in constants:
            self.release(buffer)
        return state + [_Buffer(None, holders=1) for _ in op.outputs[len(state) :]]

    def unfold(self, fold: _Fold, middle: list[tuple[_Buffer, Lifetime]]) -> None:
        """Account for the trips that were skipped."""
        for life in fold.released:
            life.end = fold.marker
        copies = fold.trips - 2 * self.edge - 1
        for buffer, life in middle:
            if life.end == _OPEN and buffer.packed:
                others = replace(life, buffer=next(self.numbers), start=fold.marker, count=life.count * copies)
                self.lifetimes.append(others)
                self.skipped.setdefault(life, []).append((len(self.folds), fold.trips, others))
                self.born.append((buffer, others))


def _held(buffers: list[_Buffer]) -> list[_Buffer]:
    for buffer in buffers:
        buffer.holders += 1
    return buffers


def _spare(op: Op, output: int, inputs: list[_Buffer], uses: dict[Tensor, int]) -> _Buffer | None:
    """An input's buffer that the output may overwrite."""
    wanted = op.outputs[output]
    for index in op.plan.forwards.get(output, ()):
        buffer, life = inputs[index], inputs[index].life
        alone = buffer.holders == 1 and uses[op.inputs[index]] == 1
        if alone and life and life.size == wanted.nbytes and life.device == (wanted.device or op.plan.device):
            return buffer
    return None


def _uses_lists(body: Graph) -> bool:
    return any(op.plan.packs or op.plan.unpacks for op in body.walk())


def _trips_to_settle(op: Op, body: Graph) -> int:
    """Trips until each is like the last. A state that moves on to another slot delays that by one."""
    origin = {tensor: slot for slot, tensor in enumerate(body.inputs)}
    for inner in body.ops:
        for output, source in inner.plan.views.items():
            if inner.inputs[source] in origin:
                origin[inner.outputs[output]] = origin[inner.inputs[source]]
    return 2 + sum(origin.get(tensor, slot) != slot for slot, tensor in enumerate(body.outputs[: op.carried]))
