"""How ONNX Runtime splits a graph between its CUDA provider and the CPU."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cache
from importlib.resources import files
from math import prod
from typing import Any

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.placement import COPIES, COPY_TO_GPU, Kernel, copy_op, place
from floodmark.analyzer.hardware.cards import context_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Card, Device
from floodmark.analyzer.memory.host import CUDA_LIBRARIES, ONNXRUNTIME_PROCESS
from floodmark.analyzer.onnx_ir.operators import SIZE_INPUTS, words
from floodmark.analyzer.runtimes.onnxruntime.cuda_scratch import repacked_weights
from floodmark.analyzer.units import MIB

# The runtime writes these out by their definitions, whose ops all have kernels.
_DEFINED_BY_OTHERS = words(
    "Mish Swish Celu GroupNormalization SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss CastLike"
)
_OF_CONTROL_FLOW = ("Loop", "Scan")  # the ops that stand for a loop's parts
_READ_ON_THE_GPU = ("NonZero", "Compress")
_NEWEST = 21  # for a node that names no opset
_SMALL = 10  # elements of a constant that may count as being on the host
_CPU_UNCERTAINTY, _GPU_UNCERTAINTY = 0.1, 0.1


def split(graph: Graph, fetch_outputs: bool) -> Graph:
    """A placed copy. The inputs go to the card before the first op, and the outputs come back after the last."""
    on_host = _shape_arithmetic(graph)

    def kernel_of(op: Op) -> Kernel | None:
        if not _has_kernel(op) or id(op.attrs) in on_host:
            return None
        measures = op.type in ("Shape", "Size", "SequenceLength")
        return Kernel(_host_inputs(op), frozenset({0} if measures else ()))

    results = len(graph.outputs) if fetch_outputs else 0
    graph = place(graph, GPU, kernel_of)
    feed_first(graph)
    repacked = {x: None for op in graph.walk() if op.plan.device == GPU for x in repacked_weights(op)}
    graph.inputs += [replace(x, name=f"{x.name} (in cuDNN's layout)", device=GPU) for x in repacked]
    made_by = graph.producers()
    for tensor in graph.outputs[:results]:
        if tensor.device == GPU and tensor in made_by and tensor.category != "cache":
            copy = Tensor(f"{tensor.name}@{HOST.name}", tensor.shape, tensor.dtype, device=HOST)
            graph.ops.append(copy_op(tensor, copy, made_by[tensor].layer))
            graph.outputs.append(copy)
    return graph


def feed_first(graph: Graph) -> None:
    feeds = {tensor for tensor in graph.inputs if tensor.category == "inputs"}
    graph.ops.sort(key=lambda op: not (op.type == COPY_TO_GPU and op.inputs[0] in feeds))


def left_on_the_host(graph: Graph) -> list[str]:
    large = (op for op in graph.walk() if op.type not in COPIES and any(y.nbytes >= MIB for y in op.outputs))
    types = sorted(
        {
            op.type
            for op in large
            if op.body is None and op.plan.device == HOST and "index" in op.attrs and not _has_kernel(op)
        }
    )
    return [f"These ops have no CUDA kernel for their opset and type, and run on the host: {', '.join(types)}."] * bool(
        types
    )


def overheads(card: Card | None) -> dict[Device, tuple[int, float]]:
    """For each device, the bytes that no tensor can use, and the share by which a real run may differ."""
    if card is None:
        return {HOST: (ONNXRUNTIME_PROCESS, _CPU_UNCERTAINTY)}
    return {
        HOST: (ONNXRUNTIME_PROCESS + CUDA_LIBRARIES, _CPU_UNCERTAINTY),
        GPU: (context_bytes(card), _GPU_UNCERTAINTY),
    }


def _has_kernel(op: Op) -> bool:
    """By its opset and its data's type, as the provider registers them (benchmarks/meters/list_cuda_kernels.py)."""
    if op.type in _DEFINED_BY_OTHERS or op.type.startswith(_OF_CONTROL_FLOW) or op.attrs.get("has_cuda_kernel"):
        return True
    opset = op.attrs.get("opset", _NEWEST) if "." not in op.type else 1
    data = op.inputs[op.type == "Where"].dtype if op.inputs else "any"
    rows = _registry().get(op.type, ())
    return any(first <= opset <= last and {data, "any"} & set(types.split()) for first, last, types in rows)


@cache
def _registry() -> Any:
    return json.loads(files(__package__).joinpath("cuda_kernels.json").read_bytes())


def _host_inputs(op: Op) -> frozenset[int]:
    return frozenset(() if op.type in _READ_ON_THE_GPU else SIZE_INPUTS.get(op.type, ()))


def _shape_arithmetic(graph: Graph) -> set[int]:
    """The ops that only combine shapes and small constants: the runtime leaves them on the CPU to save copies.

    They are known by the ids of their attrs, which a placed copy shares.
    """
    shapes: set[Tensor] = set()
    indices = set()
    for op in graph.walk():
        if op.type in ("Shape", "Size"):
            shapes.update(op.outputs)
        elif not shapes.isdisjoint(op.inputs) and op.body is None and "index" in op.attrs:
            small = all(t in shapes or (t.category == "weights" and prod(t.shape) <= _SMALL) for t in op.inputs)
            if small and not any(op.inputs[slot] in shapes for slot in _host_inputs(op) if slot < len(op.inputs)):
                shapes.update(op.outputs)
                indices.add(id(op.attrs))
    return indices
