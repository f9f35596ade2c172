"""Which outputs share storage, as ONNX Runtime decides it from static shapes (framework/allocation_planner.cc)."""

from __future__ import annotations

from collections import Counter, defaultdict

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.onnx_ir.operators import MS, NCHWC, words
from floodmark.analyzer.units import BITS

ALIASING = frozenset(["Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Optional", "OptionalGetElement"])
_SEQUENCE_EDITS = ("SequenceInsert", "SequenceErase")  # the two sequences share their tensors

# Kernels that may overwrite an input, and which.
_IN_PLACE = dict.fromkeys(
    words(
        "Relu LeakyRelu Clip Sigmoid Tanh HardSigmoid Elu Selu Celu Softplus Softsign ThresholdedRelu Shrink Cast "
        "Softmax LogSoftmax ScatterElements Scatter Trilu TensorScatter"
    ),
    0,
) | {f"{NCHWC}Conv": 3, f"{MS}FusedConv": 3}
_IN_PLACE_ON_CUDA = dict.fromkeys(
    words(
        "Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Elu Selu Softplus Softsign ThresholdedRelu Shrink Gelu "
        f"ScatterElements Scatter ScatterND Trilu TensorScatter {MS}Gelu {MS}QuickGelu"
    ),
    0,
)


def plan_buffers(graph: Graph, reuse: bool = True) -> None:
    """Set `views`, `reuses` and `holds` in a graph whose ops are in their order of running."""
    results = set(graph.outputs)
    uses = Counter([tensor for op in graph.ops for tensor in op.inputs])
    uses.update([*graph.inputs, *graph.outputs])  # the caller holds these
    unread = [tensor for op in graph.ops for tensor in op.outputs if tensor not in uses and tensor.nbytes]
    first: dict[Tensor, Tensor] = {}  # a tensor -> the first one in its buffer
    kinds: dict[Tensor, object] = {}
    spare: defaultdict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # with its last tenant
    for op in graph.ops:
        plan, shapes = op.plan, op.attrs.get("static_outputs", ()) if op.body is None else ()
        if plan.views or plan.reuses or plan.forwards:  # the node states its own sharing
            shapes = ()
            for slot, shown in plan.views.items():
                first[op.outputs[slot]] = buffer = first.get(op.inputs[shown], op.inputs[shown])
                uses[buffer] += uses.get(op.outputs[slot], 1)
        for slot, (tensor, shape) in enumerate(zip(op.outputs, shapes, strict=False)):
            kind = (
                (tensor.device, BITS[tensor.dtype], shape, tensor.nbytes)
                if shape and tensor.dtype != "string"
                else None
            )
            source = None if slot or tensor in results else _shareable_input(op)
            if source is not None and (
                op.type in ALIASING or uses[first.get(op.inputs[source], op.inputs[source])] == 1
            ):
                plan.views = {slot: source}
                buffer = first.get(op.inputs[source], op.inputs[source])
            elif reuse and kind and spare[kind] and tensor not in results and tensor in uses:
                buffer, tenant = spare[kind].pop()
                plan.reuses = {**plan.reuses, slot: tenant}
            else:
                kinds[tensor] = kind
                continue
            first[tensor] = buffer
            uses[buffer] += uses.get(tensor, 1)
        if op.type in _SEQUENCE_EDITS:
            plan.reuses = {0: op.inputs[0]}
        for tensor in op.inputs:
            buffer = first.get(tensor, tensor)
            uses[buffer] -= 1
            if not uses[buffer] and (freed := kinds.get(buffer)):
                spare[freed].append((buffer, tensor))
    if graph.ops:  # a buffer is freed after its last reader, so one with no reader lasts; so do a subgraph's inputs
        graph.ops[-1].plan.holds = (*unread, *graph.inputs)


def plan_for_any_order(graph: Graph) -> None:
    """Sets the sharing that does not depend on the order, and leaves out the reuse of dead buffers, which only adds."""
    results, readers = set(graph.outputs), graph.readers()
    for op in graph.ops:
        if op.type in _SEQUENCE_EDITS:
            op.plan.reuses = {0: op.inputs[0]}
        elif op.outputs and op.outputs[0] not in results and (source := _shareable_input(op)) is not None:
            if op.type in ALIASING:
                op.plan.views = {0: source}
            else:
                op.plan.forwards = {0: (source,)}
    graph.outputs += [tensor for op in graph.ops for tensor in op.outputs if tensor not in readers]


def _shareable_input(op: Op) -> int | None:
    """The input that the first output aliases, or overwrites if this op is its last reader."""
    slot = 0 if op.type in ALIASING else (_IN_PLACE_ON_CUDA if op.plan.device.is_gpu else _IN_PLACE).get(op.type)
    if slot is None or slot >= len(op.inputs) or not (shapes := op.attrs.get("static_outputs")):
        return None
    source, result = op.inputs[slot], op.outputs[0]
    if result.nbytes > source.nbytes:  # in a graph whose sizes were edited
        return None
    if op.type in ALIASING:
        return slot
    alike = shapes[0] is not None and op.attrs["static_inputs"][slot] == shapes[0]
    return slot if alike and BITS[source.dtype] == BITS[result.dtype] else None
