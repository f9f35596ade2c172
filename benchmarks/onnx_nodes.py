"""What a session of ONNX Runtime keeps for each node: python -m benchmarks.onnx_nodes"""

import tempfile

import onnx

from benchmarks.measure import meter


def bytes_per_node() -> float:
    sizes = []
    for count in (2000, 12000):
        body = " ".join(f'["/layers.{n}/block/Add"] x{n + 1} = Add(x{n}, x0)' for n in range(count))
        text = f'<ir_version: 10, opset_import: ["": 18]> g (float[batch, 4] x0) => (float[] x{count}) {{ {body} }}'
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(onnx.parser.parse_model(text), file.name)
            sizes.append(meter("measure_onnx_resident.py", file.name)["bytes"])
    return (sizes[1] - sizes[0]) / 10000


if __name__ == "__main__":
    print(f"{bytes_per_node():,.0f} bytes for each node")
