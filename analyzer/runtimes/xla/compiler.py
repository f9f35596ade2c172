"""The passes in their order, and the way back from kernels to a Graph that the scheduler can run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from floodmark.analyzer.graph.ops import Category, Graph, Op, Plan, Tensor
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.runtimes.xla import libraries
from floodmark.analyzer.runtimes.xla.buffers import Assignment, may_overwrite
from floodmark.analyzer.runtimes.xla.copies import insert_copies
from floodmark.analyzer.runtimes.xla.dot_merging import merge_dots
from floodmark.analyzer.runtimes.xla.dot_splitting import split_dots
from floodmark.analyzer.runtimes.xla.fusion import fuse_by_priority
from floodmark.analyzer.runtimes.xla.hlo import Computation, Instruction, storage
from floodmark.analyzer.runtimes.xla.kernels import Kernel, Program
from floodmark.analyzer.runtimes.xla.layouts import assign_layouts
from floodmark.analyzer.runtimes.xla.multi_output import fuse_outputs
from floodmark.analyzer.runtimes.xla.recomputation import Recomputation, limit_for
from floodmark.analyzer.runtimes.xla.schedule import schedule
from floodmark.analyzer.runtimes.xla.widening import widen_bfloat16
from floodmark.analyzer.schedule.scheduler import CATEGORY_OF, simulate
from floodmark.analyzer.units import MIB

RESULTS = "AllocateResults"
_FIRST_WITH_TRITON = (8, 0)
_CUBLAS_WORKSPACE = 4 * MIB
_OWN_TYPES = {"copy": "Copy", "transpose": "Transpose"}  # kernels that XLA may add of its own accord


class Compiled:
    """A computation as fused kernels, in XLA's order. Buffers are assigned afterwards, for that order or another."""

    def __init__(self, computation: Computation, capability: tuple[int, int], in_loop: bool = False) -> None:
        merge_dots(computation)
        if capability >= _FIRST_WITH_TRITON:
            split_dots(computation)
        assign_layouts(computation, in_loop)
        self.program = program = Program(computation, cublas=capability < _FIRST_WITH_TRITON)
        libraries.fuse_epilogues(program)
        if not program.cublas:
            libraries.fuse_dots(program)
            widen_bfloat16(program, capability)
            libraries.fuse_normalisations(program)
        fuse_by_priority(program)
        fuse_outputs(program)
        self.in_loop, self.homes = in_loop, insert_copies(program, in_loop)
        self.kernels = schedule(program, lambda order: Assignment(program, order, self.homes).peak())
        self.bodies = {
            kernel: Compiled(body, capability, in_loop=True).graph()
            for kernel in self.kernels
            if (body := kernel.hero.body) is not None
        }

    def recompute(self, memory: int) -> int:
        """Fits the schedule to what the compiler takes to be the device's memory. Returns the bytes made twice."""
        inner = {
            kernel: simulate(body).peak(GPU) - sum(x.nbytes for x in body.inputs)
            for kernel, body in self.bodies.items()
        }
        walk = Recomputation(self.program, self.kernels, self.homes)
        self.kernels = walk.schedule(limit_for(self.program, memory), inner)
        return sum(value.nbytes for clone in walk.clones for value in clone.results)

    def graph(self, order: Sequence[int] | None = None) -> Graph:
        """`order` holds positions in XLA's own order."""
        kernels = self.kernels if order is None else [self.kernels[position] for position in order]
        assignment = Assignment(self.program, kernels, self.homes)
        if not self.in_loop:
            assignment.lend_idle_buffers()
        writer = _Writer(self, assignment)
        results = [] if self.in_loop else list(map(writer.allocation, assignment.results()))
        ops = [writer.op(kernel) for kernel in kernels]
        return writer.graph(results + ops)

    def for_any_order(self) -> Graph:
        """An op for each kernel. Nothing is lent, and a result may overwrite whichever operand dies at its kernel."""
        writer = _Writer(self, Assignment(self.program, self.kernels, self.homes))
        ops = {kernel: writer.op(kernel) for kernel in self.kernels}
        for kernel, op in ops.items():
            op.after = tuple(ops[earlier] for earlier in kernel.after)
            if op.body is None:
                hosted = {index for index, value in enumerate(kernel.results) if value in writer.assignment.hosts}
                op.plan.reuses = {index: tensor for index, tensor in op.plan.reuses.items() if index in hosted}
                op.plan.forwards = {
                    index: tuple(slot for slot, x in enumerate(kernel.reads) if may_overwrite(kernel, value, x))
                    for index, value in enumerate(kernel.results)
                }
        return writer.graph(list(ops.values()))

    def lendable_bytes(self) -> int:
        """The results' and the updated variables' buffers, which hold temporaries while they are idle."""
        assignment = Assignment(self.program, self.kernels, self.homes)
        return sum(value.nbytes for value in {*assignment.results(), *assignment.hosts.values()})


class _Writer:
    def __init__(self, compiled: Compiled, assignment: Assignment) -> None:
        self.assignment, self.program, self.bodies = assignment, compiled.program, compiled.bodies
        self.overwrites = assignment.overwrites()
        self.tensors = {x: _tensor(x) for x in self.program.parameters}
        self.buffers = dict(self.tensors)  # the first tensor in each buffer that is lent

    def graph(self, ops: list[Op]) -> Graph:
        inputs = [self.tensors[x] for x in self.program.parameters]
        return Graph(ops, inputs, [self.tensors[root] for root in self.program.roots])

    def allocation(self, result: Instruction) -> Op:
        self.buffers[result] = buffer = _tensor(result)
        return Op(result.origin.name, RESULTS, [], [buffer], result.origin.layer, plan=Plan(GPU))

    def op(self, kernel: Kernel) -> Op:
        origin = (kernel.hero if kernel.emitter in ("call", "in_place") else kernel.results[0]).origin
        kind = _OWN_TYPES.get(kernel.hero.opcode, origin.type) if kernel.instructions == 1 else origin.type
        op = Op(origin.name, kind, [], [], origin.layer, origin.phase, origin.attrs, origin.role, node=origin.node)
        op.plan = plan = Plan(GPU, origin.plan.scratch if kernel.hero.opcode == "opaque" else 0)
        if kernel.hero.body is not None:
            return self._loop(op, kernel, kernel.hero.body)
        op.inputs = [self.tensors[value] for value in kernel.reads]
        if kernel.hero.opcode == "dot" and self.program.cublas:
            plan.scratch = _CUBLAS_WORKSPACE
        for index, value in enumerate(kernel.results):
            host = self.assignment.hosts.get(value)
            shared = host or self.overwrites.get(value)
            self.tensors[value] = _tensor(value, by_timestep=shared is None)
            op.outputs.append(self.tensors[value])
            if kernel.emitter == "in_place":
                plan.views = {**plan.views, index: op.inputs.index(self.tensors[kernel.overwritten()[value]])}
            elif shared:
                plan.reuses = {**plan.reuses, index: self.buffers[host] if host else self.tensors[shared]}
        return op

    def _loop(self, op: Op, kernel: Kernel, body: Computation) -> Op:
        op.inputs = [self.tensors[storage(x)] for x in kernel.hero.operands]
        op.outputs = [_tensor(root) for root in body.roots]
        self.tensors.update((part, op.outputs[cast(int, part.detail)]) for part in kernel.results)
        op.body, op.trips, op.carried = self.bodies[kernel], kernel.hero.origin.trips, len(op.inputs)
        return op


def _tensor(x: Instruction, by_timestep: bool = False) -> Tensor:
    source = x.argument
    if source is not None and x.opcode == "parameter":
        return Tensor(source.name, x.shape, x.dtype, source.category, source.layer, GPU, role=source.role)
    shape, count = (x.shape[1:], x.shape[0]) if x.stacked and by_timestep else (x.shape, 1)
    if source is not None and source.category != "inputs":
        form: tuple[str, Category] = ("stacked", "activations") if x.stacked else ("transposed", "scratch")
        return Tensor(f"{source.name} ({form[0]})", shape, x.dtype, form[1], source.layer, GPU, count)
    zeros = not x.stacked and (x.operands[0] if x.opcode == "copy" else x).is_filled_with(0)
    name = x.origin.name + (" (zeros)" if zeros else ":0")
    return Tensor(name, shape, x.dtype, CATEGORY_OF[x.origin.phase], x.origin.layer, GPU, count)
