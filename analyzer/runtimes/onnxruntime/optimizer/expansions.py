"""With no CPU kernel for its type, an op that ONNX defines as a function runs as that function.

Which ones, and how, is read from the runtime by benchmarks/meters/list_expansions.py.
"""

import json
from importlib.resources import files

import numpy as np

from floodmark.analyzer.onnx_ir.net import Node
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor

_TABLE = json.loads(files(__package__).joinpath("expansions.json").read_bytes())
OPS = sorted({key.split()[0] for key in _TABLE})


def write_out(graph: Editor, node: Node) -> None:
    dtype = graph.fact(node.inputs[0]).dtype
    changes = _TABLE.get(f"{node.op} {dtype}", ())
    steps = next((steps for opset, steps in reversed(changes) if opset <= graph.opset), ())
    values = node.inputs[:1] if node.op.startswith("Reduce") else list(node.inputs)
    for number, (op, *places) in enumerate(steps, 1):
        places = places[:1] if op.startswith("Reduce") else places
        operands = [graph.constant(np.array(0.5, dtype), node) if at is None else values[at] for at in places]
        attrs = {}
        if op.startswith("Reduce") and node.op.startswith("Reduce"):
            operands, attrs = [*operands, *node.inputs[1:]], dict(node.attrs)
        elif op == "ReduceMax" and graph.opset < 18:
            attrs = {"axes": (node.attrs.get("axis", -1),)}
        elif op.startswith("Reduce"):
            operands.append(graph.constant(np.array([node.attrs.get("axis", -1)], np.int64), node))
        made = (
            graph.fuse(node, op, operands, **attrs) if number == len(steps) else graph.add(op, operands, node, **attrs)
        )
        values = [*values, made.outputs[0]]
