"""Groups nodes into the layers that the model's author named."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.step import Layer
from floodmark.frontends.onnx.protos import text

_QUOTED = re.compile(r"'([^']*)'")
_WRAPPERS = re.compile(r"^(StatefulPartitionedCall(_\d+)?/)+")


def layer_of(node: onnx.NodeProto, name: str, layer_types: dict[str, str]) -> str:
    """The module's path, from the notes of PyTorch's dynamo exporter or from the node's name; else that name."""
    if node.metadata_props:
        notes = {entry.key: entry for entry in node.metadata_props}
        scopes, classes = notes.get("pkg.torch.onnx.name_scopes"), notes.get("pkg.torch.onnx.class_hierarchy")
        modules = _QUOTED.findall(text(scopes.value))[:-1] if scopes else []
        if modules and modules[-1]:
            if classes and modules[-1] not in layer_types and len(kinds := _QUOTED.findall(text(classes.value))) > 1:
                layer_types[modules[-1]] = kinds[-2].rpartition(".")[2]
            return str(modules[-1])
    scope = name.rpartition("/")[0]
    if not scope.startswith("/"):
        return _WRAPPERS.sub("", scope) or name.lstrip("/") or name
    # TorchScript repeats a container's name in its members': /stages/stages.0/conv
    parts = scope[1:].split("/")
    kept = [part for part, inner in zip(parts, [*parts[1:], ""], strict=True) if not inner.startswith(f"{part}.")]
    return ".".join(kept) or name


def describe_layers(graph: Graph, layer_types: Mapping[str, str]) -> list[Layer]:
    """A layer's outputs are the tensors that leave it. Unless the file tells its type, its main op gives it one."""
    members: dict[str, list[Op]] = {}
    made_in: dict[Tensor, str] = {}
    fed_by: dict[str, dict[str, None]] = {}
    leaving = set(graph.outputs)
    for op in graph.walk():
        layer = op.layer
        members.setdefault(layer, []).append(op)
        for tensor in op.inputs:
            if made_in.get(tensor, layer) != layer:
                leaving.add(tensor)
                fed_by.setdefault(layer, {})[made_in[tensor]] = None
        for tensor in op.outputs:
            made_in[tensor] = layer
        if op.body:
            leaving.update(op.body.outputs)
    layers = []
    for name, ops in members.items():
        kind = layer_types.get(name) or (max(ops, key=_importance) if len(ops) > 1 else ops[0]).type.rpartition(".")[2]
        size, largest, shape = 0, -1, None
        for op in ops:
            for tensor in op.outputs:
                if tensor in leaving:
                    size += tensor.nbytes
                    if tensor.nbytes > largest:
                        largest, shape = tensor.nbytes, tensor.shape
        layers.append(Layer(name, kind, size, shape, {}, tuple(fed_by.get(name, ()))))
    return layers


def _importance(op: Op) -> tuple[int, bool, int]:
    weights = sum([tensor.nbytes for tensor in op.inputs if tensor.category == "weights" and tensor.value is None])
    return weights, op.type == "Softmax", op.outputs[0].nbytes if op.outputs else 0
