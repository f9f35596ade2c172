"""Small ONNX models in ONNX's text form, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime as ort

from floodmark.analysis import Analysis, run
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.runtimes import onnx_passes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx.source import OnnxSource

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def model(text: str, opset: int = 18, **weights: tuple[int, ...] | np.ndarray) -> onnx.ModelProto:
    """A weight that is given as a shape is random float32."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto, random = onnx.parser.parse_model(f"{header} main {text}"), np.random.default_rng(0)
    for name, given in weights.items():
        value = given if isinstance(given, np.ndarray) else random.uniform(0.1, 1, given).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return proto


def analyse(source, **settings) -> Analysis:
    return run(OnnxSource(source, onnx_passes), Settings().having(**settings))


def activation_peak(analysis: Analysis) -> int:
    timeline = analysis.execution.timeline
    parts = timeline.breakdown(timeline.peak_step(HOST), HOST)
    return parts["activations"] + parts["scratch"]


def output_shapes(analysis: Analysis) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in analysis.step.graph.outputs]


def session_options(level: str) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[level])
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def feed(proto: onnx.ModelProto, analysis: Analysis) -> dict[str, np.ndarray]:
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in proto.graph.input}
    return {name: np.ones(shape, types[name]) for name, shape in analysis.step.input_shapes.items()}


def real_shapes(proto: onnx.ModelProto, analysis: Analysis) -> list[tuple[int, ...]]:
    session = ort.InferenceSession(proto.SerializeToString(), session_options("none"))
    return [result.shape for result in session.run(None, feed(proto, analysis))]


def block() -> onnx.ModelProto:
    """A transformer's block as TorchScript exports it: shape arithmetic, and normalisation and GELU in pieces."""
    return model(
        """(float[batch, steps, 32] x) => (float[] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[2] heads = {4, 8}, int64[1] width = {32},
         float two = {2}, float unit = {1}, float half = {0.5}, float root = {1.4142135}, float tiny = {0.00001}> {
            ["/attention/query/MatMul"] p = MatMul(x, wq)
            ["/attention/query/Add"] q = Add(p, bq)
            s = Shape(q)   b = Gather(s, zero)   n = Gather(s, one)
            b1 = Unsqueeze(b, first)   n1 = Unsqueeze(n, first)
            split = Concat<axis = 0>(b1, n1, heads)   q4 = Reshape(q, split)
            qt = Transpose<perm = [0, 2, 1, 3]>(q4)   kt = Transpose<perm = [0, 2, 3, 1]>(q4)
            ["/attention/MatMul"] raw = MatMul(qt, kt)
            ["/attention/Div"] scores = Div(raw, two)
            ["/attention/Softmax"] weights = Softmax(scores)
            mixed = MatMul(weights, qt)   back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            merge = Concat<axis = 0>(b1, n1, width)   merged = Reshape(back, merge)   sum = Add(merged, x)
            mean = ReduceMean<axes = [-1]>(sum)   centred = Sub(sum, mean)   square = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(square)   safe = Add(variance, tiny)   deviation = Sqrt(safe)
            unitary = Div(centred, deviation)   scaled = Mul(unitary, gain)   normal = Add(scaled, shift)
            ["/layers/layers.0/MatMul"] wide = MatMul(normal, w1)
            h = Add(wide, c1)   d = Div(h, root)   e = Erf(d)   g = Add(e, unit)   m = Mul(h, g)   gelu = Mul(m, half)
            y = MatMul(gelu, w2)
        }""",
        14,
        **{"wq": (32, 32), "bq": (32,), "gain": (32,), "shift": (32,), "w1": (32, 128), "c1": (128,), "w2": (128, 32)},
    )


def convolutions() -> onnx.ModelProto:
    """Channels last at both ends, as tf2onnx has it, with padding, normalisation and a residual sum to fuse."""
    return model(
        """(float[batch, 24, 24, 16] x) => (float[] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
            t = Transpose<perm = [0, 3, 1, 2]>(x)   padded = Pad(t, pads)   c = Conv(padded, w1)
            n = BatchNormalization(c, gain, shift, mean, variance)   last = Transpose<perm = [0, 2, 3, 1]>(n)
            r = Relu(last)   first = Transpose<perm = [0, 3, 1, 2]>(r)   d = Conv<pads = [1, 1, 1, 1]>(first, w2, b2)
            s = Add(d, first)   a = Relu(s)   p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
            f = Flatten(p)   m = MatMul(f, w3)   z = Add(m, b3)   y = Tanh(z)
        }""",
        **dict.fromkeys(("gain", "shift", "mean", "variance", "b2"), (32,)),
        **{"w1": (32, 16, 3, 3), "w2": (32, 32, 3, 3), "w3": (32 * 144, 10), "b3": (10,)},
    )


def growing_loop() -> onnx.ModelProto:
    """Runs while a counter is below the length; one result grows with each trip, and one is stacked."""
    return model(
        """(float[batch, steps, 8] x) => (float[] grown, float[] stacked)
        <int64 zero = {0}, int64 one = {1}, bool go = {1}> {
            s = Shape(x)   steps = Gather(s, one)   start = Gather<axis = 1>(x, zero)
            count, grown, stacked = Loop("", go, zero, start) <body = body (int64 i, bool on, int64 k, float[] so_far)
                    => (bool more, int64 next, float[] longer, float[] out) {
                row = Gather<axis = 1>(x, i)   out = Tanh(row)   longer = Concat<axis = 1>(so_far, out)
                next = Add(k, one)   more = Less(next, steps)
            }>
        }"""
    )
