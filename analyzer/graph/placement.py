"""Gives each op and tensor a device, and makes the copies between devices ops of the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from floodmark.analyzer.errors import FloodmarkError, InvalidGraphError
from floodmark.analyzer.graph.ops import UNTYPED, Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.verify import label
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.analyzer.units import HANDLE

COPY_TO_GPU, COPY_TO_HOST = COPIES = "CopyToGpu", "CopyToHost"


@dataclass(frozen=True)
class Kernel:
    """The arguments that a GPU kernel keeps in the host's memory, such as shapes and axes."""

    host_inputs: frozenset[int] = frozenset()
    host_outputs: frozenset[int] = frozenset()
    variable: int | None = None  # an input that it uses in place: the op runs wherever that lies


KernelLookup = Callable[[Op], Kernel | None]  # None: the op has no GPU kernel
_Copies = dict[tuple[Tensor, Device], Tensor]
_ORDINARY = Kernel()


def layer_devices(layers: Iterable[str], patterns: Sequence[tuple[str, Device]]) -> dict[str, Device]:
    """The layers that the glob patterns move. A later pattern wins, and a nested layer follows the one around it."""
    names = list(dict.fromkeys(layers)) if patterns else []
    devices: dict[str, Device] = {}
    for pattern, device in patterns:
        matched = [name for name in names if _matches(name, pattern)]
        if not matched:
            nearest = ", ".join(get_close_matches(pattern, names, cutoff=0))
            hint = f"The nearest names are {nearest}." if nearest else "This model has no named layers."
            raise FloodmarkError(f"No layer matches {pattern!r}, so it cannot be placed. {hint}")
        devices.update(dict.fromkeys(matched, device))
    return devices


def request_devices(graph: Graph, moved: Mapping[str, Device], default: Device | None) -> None:
    """Asks for a device for every op and weight: its layer's if that is moved, else the one it has, else `default`."""
    for op in graph.walk():
        op.requested = moved.get(op.layer) or op.requested or default
    for tensor in graph.inputs:
        if not is_fed(tensor):
            tensor.device = moved.get(tensor.layer) or tensor.device or default


def refuse_gpu(graph: Graph) -> None:
    """For a machine with no card."""
    asking = [tensor.name for tensor in graph.inputs if tensor.device and tensor.device.is_gpu]
    for node in (*asking, *(label(op) for op in graph.walk() if op.requested and op.requested.is_gpu)):
        raise InvalidGraphError(f"The node {node!r} asks for a GPU, but there is none. Name one: device='T4'.", node)


def uses_host(graph: Graph) -> bool:
    """Whether an op or a weight is asked to be on the host."""
    weights = (tensor.device for tensor in graph.inputs if not is_fed(tensor))
    return HOST in weights or any(op.requested == HOST for op in graph.walk())


def is_fed(tensor: Tensor) -> bool:
    """Whether this input of a step comes from the caller for each step, as the batch does."""
    return tensor.category in (None, "inputs", "dataset")


def place(graph: Graph, default: Device, kernel_of: KernelLookup, holds_batch: bool = True) -> Graph:
    """A copy of the graph, placed as a framework does it on a machine with a GPU.

    The batch starts on the host. Weights and slots lie where they are asked to, or on the host if only it reads them.
    With `holds_batch`, the caller keeps the batch's copy on the GPU until the step returns.
    """
    graph = graph.copy()
    placer, readers = _Placer(default, kernel_of), graph.readers()
    for tensor in graph.inputs:
        tensor.device = tensor.device or (HOST if is_fed(tensor) else default)
    for tensor in graph.inputs:
        if tensor in readers and all(placer.side_of(op, tensor) == HOST for op in readers[tensor]):
            tensor.device = HOST
    copies = placer.place_ops(graph)
    if holds_batch:
        graph.outputs += [copies[t, default] for t in graph.inputs if (t, default) in copies and is_fed(t)]
    return graph


def place_ops(graph: Graph, default: Device, kernel_of: KernelLookup) -> None:
    """Places a graph whose inputs have their devices. An op runs where it is asked to, if it has a kernel there."""
    _Placer(default, kernel_of).place_ops(graph)


def copy_op(source: Tensor, copy: Tensor, layer: str) -> Op:
    device = copy.device or HOST
    kind = COPY_TO_GPU if device.is_gpu else COPY_TO_HOST
    return Op(copy.name, kind, [source], [copy], layer, plan=Plan(device))


def transfer_bytes(graph: Graph) -> int:
    """The bytes that the copies of a placed graph move in one step."""
    total = 0
    for op in graph.ops:
        if op.body is not None:
            total += op.trips * transfer_bytes(op.body)
        elif op.type in COPIES:
            total += op.outputs[0].nbytes * op.outputs[0].count
    return total


def _matches(name: str, pattern: str) -> bool:
    parts = name.split("/")
    candidates = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)] + parts
    return any(candidate == pattern or fnmatchcase(candidate, pattern) for candidate in candidates if candidate)


@dataclass
class _Placer:
    default: Device
    lookup: KernelLookup

    def kernel_of(self, op: Op) -> Kernel | None:
        return _ORDINARY if op.body is not None or op.type == UNTYPED else self.lookup(op)

    def device_of(self, op: Op) -> Device:
        if (kernel := self.kernel_of(op)) is None:
            return HOST
        beside = None if kernel.variable is None else op.inputs[kernel.variable].device
        return beside or op.requested or self.default

    def place_ops(self, graph: Graph) -> _Copies:
        ops, graph.ops = graph.ops, []
        copies: _Copies = {}
        for op in ops:
            op.plan.device = self.device_of(op)
            if op.body is not None:
                self.place_loop(op, op.body, graph, copies)
            else:
                self.place_kernel(op, graph, copies)
            graph.ops.append(op)
        return copies

    def place_kernel(self, op: Op, graph: Graph, copies: _Copies) -> None:
        plan = op.plan
        kernel = (plan.device.is_gpu and self.kernel_of(op)) or _ORDINARY
        reused = {output: op.inputs.index(tensor) for output, tensor in plan.reuses.items()}
        for index, tensor in enumerate(op.inputs):
            op.inputs[index] = _fetch(tensor, HOST if index in kernel.host_inputs else plan.device, op, graph, copies)
        if reused:
            plan.reuses = {output: op.inputs[index] for output, index in reused.items()}
        for index, tensor in enumerate(op.outputs):
            shares = index in plan.views and tensor.dtype != HANDLE
            own = HOST if index in kernel.host_outputs else plan.device
            tensor.device = op.inputs[plan.views[index]].device if shares else own

    def place_loop(self, op: Op, body: Graph, graph: Graph, copies: _Copies) -> None:
        """What a loop reads is copied once, ahead of it, to where the body wants it; its state returns there."""
        readers = body.readers()
        for outer, inner in zip(op.inputs, body.inputs, strict=True):
            inner.device = outer.device
        for index, inner in enumerate(body.inputs):
            wanted = {self.side_of(reader, inner) for reader in readers.get(inner, ())}
            if len(wanted) == 1:
                op.inputs[index] = _fetch(op.inputs[index], wanted.pop(), op, graph, copies)
            inner.device = op.inputs[index].device
        inner_copies = self.place_ops(body)
        for index, inner in enumerate(body.inputs[: op.carried]):
            body.outputs[index] = _fetch(body.outputs[index], inner.device or op.plan.device, op, body, inner_copies)
        for outer, inner in zip(op.outputs, body.outputs, strict=False):
            outer.device = inner.device

    def side_of(self, op: Op, tensor: Tensor) -> Device:
        kernel = self.kernel_of(op)
        return HOST if kernel and op.inputs.index(tensor) in kernel.host_inputs else self.device_of(op)


def _fetch(tensor: Tensor, device: Device, reader: Op, graph: Graph, copies: _Copies) -> Tensor:
    """The tensor on `device`. One copy serves all its readers there."""
    if tensor.device == device or tensor.dtype == HANDLE:
        return tensor
    if (tensor, device) not in copies:
        # A weight's copy lasts only for its readers, so it is not counted among the weights.
        category = None if tensor.category in ("weights", "optimizer_state") else tensor.category
        copies[tensor, device] = replace(tensor, name=f"{tensor.name}@{device.name}", device=device, category=category)
        op = copy_op(tensor, copies[tensor, device], reader.layer)
        op.phase, op.role = reader.phase, reader.role
        graph.ops.append(op)
    return copies[tensor, device]
