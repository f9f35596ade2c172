"""Pushes Transpose nodes down through the ops that allow it, so that they meet and cancel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from floodmark.analyzer.onnx_ir.net import Fact, Node, integers
from floodmark.analyzer.onnx_ir.operators import MS, REDUCTIONS, words
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor

Perm = tuple[int, ...]

_UNARY = (
    "Cast Exp Identity LeakyRelu Log Reciprocal Relu Sigmoid Sqrt Tanh Abs Not Ceil Floor Neg Erf HardSigmoid Round "
    "IsInf IsNaN Selu Shrink Sign Softplus Softsign ThresholdedRelu Celu HardSwish Sin Cos Tan Elu Clip Gelu "
    f"QuantizeLinear DequantizeLinear {MS}QLinearSigmoid {MS}QLinearLeakyRelu"
).split()
_BROADCASTING = words("Add Max Min Mul Sub Div And Or Xor Mod PRelu Equal Greater Less Mean Sum Pow Where")
_WITH_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, f"{MS}QLinearConcat": 0}  # and its default
_QUANTIZED_BINARY = (f"{MS}QLinearAdd", f"{MS}QLinearMul")
_QUANTIZED_POOLS = (f"{MS}QLinearGlobalAveragePool", f"{MS}QLinearAveragePool", "MaxPool")
_HANDLED = {*_UNARY, *_BROADCASTING, *_WITH_AXIS, *_QUANTIZED_BINARY, *_QUANTIZED_POOLS[:2], *REDUCTIONS}
_HANDLED |= {"Transpose", "Shape", "Pad", "Slice", "Squeeze", "Unsqueeze"}
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def push_transposes(graph: Editor) -> None:
    if not graph.has("Transpose"):
        return
    nodes = graph.sort()
    hopeful = _leading_to_transposes(graph, nodes)
    for node in nodes:
        slots = _slots(graph, node) if node in graph.places else ()
        transposes = filter(None, (graph.maker(node.inputs[slot], "Transpose") for slot in slots))
        for perm in dict.fromkeys(transpose.attrs.get("perm") for transpose in transposes):
            if perm and sorted(perm) == list(range(len(perm))) and _pays(graph, node, perm, hopeful):
                _push(graph, node, perm)
                break


def _slots(graph: Editor, node: Node) -> Sequence[int]:
    """The inputs that can be transposed along with the outputs."""
    if node.op not in _HANDLED:
        return (0,) if node.op == "MaxPool" and graph.fact(node.inputs[0]).dtype in ("uint8", "int8") else ()
    if node.op in _BROADCASTING or node.op == "Concat":
        return range(len(node.inputs))
    if node.op == f"{MS}QLinearConcat":
        return range(2, len(node.inputs), 3)
    return (0, 3) if node.op in _QUANTIZED_BINARY else (0,)


def _leading_to_transposes(graph: Editor, nodes: list[Node]) -> set[str]:
    names: set[str] = set()
    for node in reversed(nodes):
        if node.op == "Transpose" or (node.op != "Shape" and not names.isdisjoint(node.outputs)):
            names.update(node.inputs[slot] for slot in _slots(graph, node))
    return names


def _pays(graph: Editor, node: Node, perm: Perm, hopeful: set[str]) -> bool:
    """Whether fewer axes get transposed afterwards, counting on an output that leads to a Transpose to cancel."""
    if node.op == "Transpose":
        return True
    cost = sum(_cost(graph, node.inputs[slot], perm) for slot in _slots(graph, node))
    if cost < 0 and node.op != "Shape" and hopeful.isdisjoint(node.outputs):
        cost += max(_axes_moved(graph, name) for name in node.outputs)
    return cost < 0


def _cost(graph: Editor, name: str, perm: Perm) -> int:
    if graph.is_constant(name):
        return 0
    if not (transpose := graph.maker(name, "Transpose")):
        return _axes_moved(graph, name)
    removable = name not in graph.pinned and all(_slots(graph, reader) for reader in graph.readers[name])
    return -_axes_moved(graph, name) if removable and transpose.attrs.get("perm") == perm else 0


def _axes_moved(graph: Editor, name: str) -> int:
    shape = graph.fact(name).shape
    return 5 if shape is None else len(shape) - shape.count(1)


def _push(graph: Editor, node: Node, perm: Perm) -> None:
    source = graph.made_by[node.inputs[0]].inputs[0] if node.op in ("Transpose", "Shape") else ""
    if node.op == "Transpose":
        _compose(graph, node, source, perm)
    elif node.op == "Shape":
        order = integers(*perm[node.attrs.get("start", 0) : node.attrs.get("end")])
        graph.fuse(node, "Gather", [graph.add("Shape", [source], node).outputs[0], graph.constant(order, node)])
    elif adapted := _adapted(graph, node, perm):
        inputs, attrs, after = adapted
        inverse = tuple(np.argsort(perm).tolist())
        for slot in _slots(graph, node):
            inputs[slot] = _transposed(graph, inputs[slot], inverse, node)
        if node.op == "MaxPool":
            node = graph.fuse(node, f"{MS}NhwcMaxPool", node.inputs, **node.attrs)
        node.attrs = attrs
        graph.rewire(node, inputs)
        transpose_outputs(graph, node, after)


def _compose(graph: Editor, node: Node, source: str, first: Perm) -> None:
    perm = tuple(first[axis] for axis in node.attrs.get("perm", reversed(range(len(first)))))
    if perm != tuple(sorted(perm)):
        node.attrs = {"perm": perm}
        graph.rewire(node, [source])
    elif not graph.bypass(node, source):
        graph.fuse(node, "Identity", [source])


def _adapted(graph: Editor, node: Node, perm: Perm) -> tuple[list[str], dict[str, Any], Perm] | None:
    """The inputs and attributes that do the same ahead of the transposition, and the one that then follows."""
    inputs, attrs, rank = node.inputs[:], dict(node.attrs), len(perm)

    def store(key: str, slot: int, values: Sequence[int]) -> None:
        if key in attrs:
            attrs[key] = tuple(values)
        else:
            inputs[slot] = graph.constant(integers(*values), node)

    if node.op in _WITH_AXIS or "axis" in attrs:
        attrs["axis"] = perm[attrs.get("axis", _WITH_AXIS.get(node.op, 0))]
        if "Softmax" in node.op and graph.opset < 13:
            return None
    elif node.op in _QUANTIZED_POOLS:
        if perm != TO_CHANNELS_FIRST or attrs.get("channels_last") or len(node.outputs) > 1:
            return None
        attrs["channels_last"] = 1
    elif node.op == "Pad":
        if not (pads := graph.integers(node, "pads", 1)) or node.input(3):
            return None
        store("pads", 1, [pads[side + perm.index(axis)] for side in (0, rank) for axis in range(rank)])
    elif node.op in ("Slice", "Squeeze", "Unsqueeze", *REDUCTIONS):
        slot = 3 if node.op == "Slice" else 1
        if not (axes := graph.integers(node, "axes", slot)):
            return None
        if node.op == "Unsqueeze":
            return inputs, attrs, _with_axes(perm, {axis % (rank + len(axes)) for axis in axes})
        store("axes", slot, moved := [perm[axis] for axis in axes])
        if node.op == "Squeeze" or not attrs.get("keepdims", 1):
            kept = [axis for axis in range(rank) if axis not in moved]
            return inputs, attrs, tuple(kept.index(axis) for axis in perm if axis in kept)
    elif not all(0 <= graph.fact(inputs[slot]).rank <= rank for slot in _slots(graph, node)):
        return None
    return inputs, attrs, perm


def _with_axes(perm: Perm, added: set[int]) -> Perm:
    old = [axis for axis in range(len(perm) + len(added)) if axis not in added]
    return tuple(axis if axis in added else old[perm[old.index(axis)]] for axis in range(len(old) + len(added)))


def _transposed(graph: Editor, name: str, perm: Perm, reader: Node) -> str:
    fact, missing = graph.fact(name), len(perm) - graph.fact(name).rank
    if fact.resolved and fact.size == 1:
        return name
    if graph.is_constant(name):
        shape = (1,) * missing + fact.sizes
        value = None if fact.value is None else fact.value.reshape(shape).transpose(perm)
        return graph.constant(Fact(fact.dtype, tuple(shape[axis] for axis in perm), value), reader)
    if missing and fact.shape is not None:
        name = graph.add_with_integers("Unsqueeze", name, "axes", range(missing), reader).outputs[0]
    if (earlier := graph.maker(name, "Transpose")) and "perm" in earlier.attrs:
        name, perm = earlier.inputs[0], tuple(earlier.attrs["perm"][axis] for axis in perm)
    if perm == tuple(sorted(perm)):
        return name
    twins = (node for node in graph.readers[name] if node.op == "Transpose" and node.attrs.get("perm") == perm)
    return (next(twins, None) or graph.add("Transpose", [name], reader, perm=perm)).outputs[0]


def transpose_outputs(graph: Editor, node: Node, perm: Perm) -> None:
    """The node has been changed to give outputs that `perm` turns into those it gave."""
    if perm == tuple(sorted(perm)):
        return
    for slot, name in enumerate(node.outputs[:]):
        fact, inner = graph.fact(name), graph.fresh(name)
        shape = tuple(fact.sizes[perm.index(axis)] for axis in range(len(perm))) if fact.rank == len(perm) else None
        graph.model.static[inner] = graph.inference.pool.share(Fact(fact.dtype, shape))
        graph.rename_output(node, slot, inner)
        graph.add("Transpose", [inner], node, [name], perm=perm)
