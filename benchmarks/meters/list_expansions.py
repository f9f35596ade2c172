"""Lists the ops that ONNX Runtime runs on a CPU as their function bodies, for want of a kernel for their type.

Usage: python benchmarks/meters/list_expansions.py > analyzer/runtimes/onnxruntime/optimizer/expansions.json

For each op and type it gives the opsets at which that changes, each with its steps; none where there is a kernel.
A step's operands are positions among the op's inputs and then the earlier steps. null is a constant.
"""

import json
import tempfile

import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

TYPES = {"float16": TensorProto.FLOAT16, "float64": TensorProto.DOUBLE}
OPSETS = range(9, 26)


def steps_of(op: str, code: int, opset: int) -> list:
    try:
        count = onnx.defs.get_schema(op, opset).min_input
        inputs = [helper.make_tensor_value_info(f"x{at}", code, ["n", 4, 8, 8]) for at in range(count)]
        node, output = (
            helper.make_node(op, [x.name for x in inputs], ["y"]),
            helper.make_tensor_value_info("y", code, None),
        )
        graph, imports = helper.make_graph([node], "g", inputs, [output]), [helper.make_opsetid("", opset)]
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            options.optimized_model_filepath = file.name
            ort.InferenceSession(
                helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString(), options
            )
            nodes = onnx.load(file.name).graph.node
    except Exception:  # the op does not take this type, these inputs, or no attributes
        return []
    places, steps = {x.name: at for at, x in enumerate(inputs)}, []
    for node in nodes:
        operands = [places.get(name) for name in node.input]
        if node.op_type == "Cast":  # the runtime's pass for float16 adds them afterwards
            places[node.output[0]] = operands[0]
        elif any(x is not None for x in operands):
            places[node.output[0]] = count + len(steps)
            steps.append([node.op_type, *operands])
    return [] if [step[0] for step in steps] == [op] else steps


def expansions() -> dict:
    schemas = (x for x in onnx.defs.get_all_schemas_with_history() if not x.domain and x.min_input <= 2)
    found: dict = {}
    for op in sorted(
        {x.name for x in schemas if x.has_function or x.has_context_dependent_function} - {"Bernoulli", "CastLike"}
    ):
        for name, code in TYPES.items():
            last = []
            for opset in OPSETS:
                if (steps := steps_of(op, code, opset)) != last:
                    found.setdefault(f"{op} {name}", []).append([opset, last := steps])
    return found


if __name__ == "__main__":
    ort.set_default_logger_severity(4)
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(x)}" for key, x in expansions().items()) + "\n}")
