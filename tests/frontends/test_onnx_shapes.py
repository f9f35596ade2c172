"""Sizes of tensors, against real runs of ONNX Runtime."""

from contextlib import suppress

import numpy as np
import onnx
import pytest

import floodmark
from floodmark import FloodmarkError
from tests.frontends.onnx_models import analyse, block, convolutions, growing_loop, model, output_shapes, real_shapes

SEQUENCE = "(float[batch, steps, 16] x)"
BYTES = np.ones((32, 1, 8), np.uint8)
CASES = {
    "block": block(),
    "growing loop": growing_loop(),
    "branch on a size": model(
        f"""{SEQUENCE} => (float[] y) <int64 one = {{1}}, int64 ten = {{10}}> {{
            s = Shape(x)   n = Gather(s, one)   long = Greater(n, ten)
            y = If(long) <then_branch = a () => (float[] r) {{ r = Concat<axis = 1>(x, x) }},
                          else_branch = b () => (float[] r) {{ r = Neg(x) }}> }}"""
    ),
    "scan": model(
        f"""{SEQUENCE} => (float[] last, float[] all) <int64 zero = {{0}}> {{
            h = Gather<axis = 1>(x, zero)
            last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [2], body = step
                (float[] s, float[] row) => (float[] next, float[] out) {{
                    next = Add(s, row)   out = Neg(next) }}>(h, x) }}"""
    ),
    "sequence built in a loop": model(
        f"""{SEQUENCE} => (float[] y, float[] piece) <int64 one = {{1}}, int64 three = {{3}}, int64 last = {{-1}}> {{
            s = Shape(x)   n = Gather(s, one)   empty = SequenceEmpty()   go = Equal(one, one)
            full = Loop(n, go, empty) <body = b (int64 i, bool c, seq(float[]) items) => (bool d, seq(float[]) more) {{
                d = Identity(c)   row = Gather<axis = 1>(x, i)   more = SequenceInsert(items, row) }}>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(full)
            parts = SplitToSequence<axis = 1>(x, three)   piece = SequenceAt(parts, last) }}"""
    ),
    "local function": model(
        f"""{SEQUENCE} => (float[] y) {{ a = local.twice<along = 1>(x)   y = local.twice<along = 2>(a) }}
        <domain: "local", opset_import: ["": 18]> twice <along> (p) => (r) {{
            q = Neg(p)   r = Concat<axis: int = @along>(p, q) }}"""
    ),
    "recurrent": model(
        f"""{SEQUENCE} => (float[] y, float[] h) {{
            y = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r)
            a, h = GRU<hidden_size = 4>(x, u, v) }}""",
        **{"w": (2, 20, 16), "r": (2, 20, 5), "u": (1, 12, 16), "v": (1, 12, 4)},
    ),
    "optimised transformer": model(
        f"""{SEQUENCE} => (float[] y, float[] present, float[] sum, float[] keys) {{
            a, present = com.microsoft.Attention<num_heads = 2>(x, w, b)
            n, m1, m2, sum = com.microsoft.SkipLayerNormalization(a, x, g, g)
            m, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2>(n, n, n)
            f = com.microsoft.BiasGelu(m, g)
            y = com.microsoft.MatMulNBits<K = 16, N = 32, bits = 4, block_size = 16>(f, packed, scales) }}""",
        **{"w": (16, 48), "b": (48,), "g": (16,), "packed": BYTES, "scales": (32,)},
    ),
    "value through the reference evaluator": model(
        f"""{SEQUENCE} => (float[] y) <int64 zero = {{0}}> {{
            s = Shape(x)   c = CumSum(s, zero)   y = ConstantOfShape(c) }}"""
    ),
}


@pytest.mark.parametrize("level", ["none", "all"])
@pytest.mark.parametrize("steps", [4, 37])
@pytest.mark.parametrize("name", CASES)
def test_output_shapes_are_those_of_a_real_run(name, steps, level):
    analysis = analyse(CASES[name], batch=3, dims={"steps": steps}, ort_optimization=level)
    assert output_shapes(analysis) == real_shapes(CASES[name], analysis)
    assert not analysis.step.warnings


def test_a_long_loop_is_extrapolated():
    analysis = analyse(growing_loop(), batch=2, dims={"steps": 10**9})
    assert output_shapes(analysis) == [(2, 8 * (10**9 + 1)), (10**9, 2, 8)]


def test_loops_inside_loops_are_followed_once_where_their_shapes_stay():
    body = "y0 = Neg(x0)"
    for n in range(1, 9):
        inner = f"(int64 i{n}, bool c{n}, float[] x{n - 1}) => (bool d{n}, float[] y{n - 1})"
        body = f"y{n} = Loop(trips, go, x{n}) <body = b{n} {inner} {{ d{n} = Identity(c{n})  {body} }}>"
    proto = model(f"(float[2, 3] x8) => (float[] y8) <int64 trips = {{100}}, bool go = {{1}}> {{ {body} }}")
    assert output_shapes(analyse(proto)) == [(2, 3)]


@pytest.mark.parametrize("name", ["scan", "recurrent", "optimised transformer", "block", "sequence built in a loop"])
@pytest.mark.parametrize("value", [-7, 0, 2**40])
def test_any_whole_number_in_an_attribute_gives_an_answer_or_a_clear_error(name, value):
    changed = onnx.ModelProto()
    changed.CopyFrom(CASES[name])
    numbers = [a for node in changed.graph.node for a in node.attribute if a.type == onnx.AttributeProto.INT]
    assert numbers
    for attribute in numbers:
        right, attribute.i = attribute.i, value
        with suppress(FloodmarkError):
            assert analyse(changed, batch=3, dims={"steps": 4}).peak > 0
        attribute.i = right


def test_sizes_beyond_two_to_the_63_are_exact():
    flat = model("(float[batch, a, b] x) => (float[] y) <int64[2] s = {0, -1}> { r = Reshape(x, s)   y = Neg(r) }")
    assert analyse(flat, batch=2**31 + 1, dims={"a": 2**30, "b": 2**30}).peak == 2 * 4 * (2**31 + 1) * 2**60 + 16


def test_four_bit_weights_take_half_a_byte():
    proto = model("(float[1] x) => (float[] y) <float s = {0.5}> { y = DequantizeLinear(w, s) }", 21)
    proto.graph.initializer.append(onnx.TensorProto(name="w", dims=[101, 3], data_type=onnx.TensorProto.INT4))
    assert {t.name: t.nbytes for t in analyse(proto).step.graph.inputs}["w"] == (101 * 3 + 1) // 2


def test_open_dimensions_are_all_listed():
    proto = model("(float[?, height, ?] x, float[?, width] z) => (float[] y) { y = Neg(x) }")
    with pytest.raises(FloodmarkError, match=r"--dim height=N --dim x\.2=N --dim width=N"):
        analyse(proto)
    assert analyse(proto, batch=5, dims={"height": 2, "x.2": 3, "width": 4}).step.input_shapes == {
        "x": (5, 2, 3),
        "z": (5, 4),
    }


def test_a_leading_length_is_not_the_batch():
    proto = model("(float[sequence, batch_size, 4] x) => (float[] y) { y = Neg(x) }")
    assert output_shapes(analyse(proto, batch=2, dims={"sequence": 9})) == [(9, 2, 4)]


def test_a_dimension_may_be_a_sum_and_a_cache_may_be_empty():
    proto = model("(float[batch, past] x, float[batch, 1] mask) => (float[] y) { y = Concat<axis = 1>(x, mask) }")
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "2*past + 1"
    assert output_shapes(analyse(proto, dims={"past": 5})) == [(1, 5 + 11)]
    assert output_shapes(analyse(proto, dims={"past": 0})) == [(1, 1)]


def test_a_stated_input_shape_binds_its_dimensions():
    assert analyse(block(), input_shapes={"": (7, 32)}).step.dims == {"batch": 1, "steps": 7}


def test_a_sequence_input_has_a_length():
    proto = model("(seq(float[3, 4]) x) => (float[] y) { y = ConcatFromSequence<axis = 0>(x) }")
    assert output_shapes(analyse(proto, dims={"x.length": 5})) == [(15, 4)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dims": {"steps": -1}}, "at least 1"),
        ({"dims": {"steps": 0}}, "at least 1"),
        ({"dims": {"steps": 4, "stpes": 4}}, "no dimension 'stpes'.*batch, steps"),
        ({"dims": {"steps": 4, "batch": 2}, "batch": 3}, "contradicts"),
        ({"input_shapes": {"": (7, 31)}}, "does not fit"),
        ({"input_shapes": {"z": (7, 32)}}, "no input 'z'"),
        ({"dims": {"steps": 4}, "runtime": "xla"}, "runs under onnxruntime"),
        ({"dims": {"steps": 4}, "precision": "float8"}, "float16 or int8"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(FloodmarkError, match=message):
        analyse(block(), **settings)


def test_a_fixed_batch_is_not_changed_in_silence():
    proto = model("(float[2, 4] x) => (float[] y) { y = Neg(x) }")
    assert analyse(proto).step.batch == 2
    with pytest.raises(FloodmarkError, match="fixed batch of 2"):
        analyse(proto, batch=8)


def test_sizes_that_disagree_name_the_node():
    proto = model('(float[1, a] x, float[1, b] z) => (float[] y) { ["join"] y = Add(x, z) }')
    with pytest.raises(FloodmarkError, match=r"'join' \(Add\).*\[1, 3\], \[1, 4\].*a=3, b=4"):
        analyse(proto, dims={"a": 3, "b": 4})


def test_sizes_that_depend_on_values_get_their_bounds():
    proto = model(
        """(float[1, 50, 4] boxes, float[1, 3, 50] scores) => (int64[] kept, int64[] where) <int64 most = {20}> {
            kept = NonMaxSuppression(boxes, scores, most)   where = NonZero(scores) }"""
    )
    analysis = analyse(proto)
    assert output_shapes(analysis) == [(3 * 20, 3), (3, 150)]
    assert all(word in analysis.step.warnings[0] for word in ("kept", "where", "upper bounds"))


def test_a_size_with_no_bound_asks_for_the_value():
    proto = model(
        """(int64[1, 30] durations) => (int64[] y) <int64 zero = {0}, int64 one = {1}> {
            frames = ReduceSum<keepdims = 0>(durations)   end = Add(frames, one)   y = Range(zero, end, one) }"""
    )
    with pytest.raises(FloodmarkError, match="--dim frames=N"):
        analyse(proto)
    assert output_shapes(analyse(proto, dims={"frames": 99})) == [(100,)]


def until_converged(limit: str) -> onnx.ModelProto:
    return model(
        f"""(float[1, 64] x) => (float[] last, float[] all)
        <int64 most = {{50}}, bool go = {{1}}, float tiny = {{0.1}}> {{
            ["search"] last, all = Loop({limit}, go, x) <body = b (int64 i, bool c, float[] s)
                    => (bool d, float[] t, float[] u) {{
                t = Tanh(s)   u = Neg(t)   top = ReduceMax<keepdims = 0>(t)   d = Greater(top, tiny) }}> }}"""
    )


def test_a_loop_that_ends_on_a_value_is_bounded_or_asked_about():
    bounded = analyse(until_converged("most"))
    assert output_shapes(bounded)[1] == (50, 1, 64) and "all" in bounded.step.warnings[0]
    with pytest.raises(FloodmarkError, match="--dim search=N"):
        analyse(until_converged('""'))
    assert output_shapes(analyse(until_converged('""'), dims={"search": 700}))[1] == (700, 1, 64)


def test_an_unknown_condition_takes_the_larger_branch():
    proto = model(
        """(float[1, 64] x, bool flag) => (float[] y) {
            y = If(flag) <then_branch = a () => (float[] r) { r = Neg(x) },
                          else_branch = b () => (float[] r) { r = Concat<axis = 1>(x, x) }> }"""
    )
    assert output_shapes(analyse(proto)) == [(1, 128)] and "larger branch" in analyse(proto).step.warnings[0]
    assert output_shapes(analyse(proto, dims={"flag": 1})) == [(1, 64)]


def test_a_bound_that_cannot_fit_asks_for_the_value():
    proto = model(
        """(float[3, 8] x, int64[1] offset) => (float[] y) <int64[1] three = {3}> {
            end = Add(offset, three)   rows = Slice(table, offset, end)   y = Add(x, rows) }""",
        table=(100, 8),
    )
    with pytest.raises(FloodmarkError, match="--dim offset=N"):
        analyse(proto)
    assert output_shapes(analyse(proto, dims={"offset": 7})) == [(3, 8)]


def test_an_unknown_op_is_never_passed_over():
    with pytest.raises(FloodmarkError, match=r"local\.Mystery.*is unknown"):
        analyse(model("(float[batch, 4] x) => (float[] y) { h = local.Mystery(x)   y = Neg(h) }"))
    stated = analyse(model("(float[batch, 4] x) => (float[batch, 9] y) { y = local.Mystery(x) }"), batch=2)
    assert output_shapes(stated) == [(2, 9)] and "local.Mystery is unknown" in stated.gaps[0].reason


def test_layers_and_parameters():
    step = analyse(block(), batch=2, dims={"steps": 5}).step
    layers = {layer.name: layer for layer in step.layers}
    assert (layers["attention.query"].type, layers["attention.query"].output_bytes) == ("MatMul", 2 * 5 * 32 * 4)
    assert layers["attention"].type == "Softmax" and "layers.0" in layers
    assert step.parameters == 32 * 32 + 3 * 32 + 32 * 128 + 128 + 128 * 32


def test_layers_come_from_the_dynamo_exporters_notes():
    proto = convolutions()
    notes = {
        "name_scopes": "['', 'stem', 'stem.0', 'conv2d']",
        "class_hierarchy": "['Net', 'Seq', 'torch.nn.Conv2d', 'aten']",
    }
    onnx.helper.set_metadata_props(
        proto.graph.node[2], {f"pkg.torch.onnx.{key}": value for key, value in notes.items()}
    )
    assert ("stem.0", "Conv2d") in [(layer.name, layer.type) for layer in analyse(proto).step.layers]


@pytest.mark.parametrize(
    ("text", "weights", "shape"),
    [
        ("(float[0, 3] a, float[3, 4] b) => (float[] y) { y = Gemm(a, b) }", {}, (0, 4)),
        ("(float[2, 5] x) => (int64[] y) { n = Shape<start=1>(x)  y = Range(a, n, b) }", {"a": 0, "b": 2}, (3,)),
        (
            "(float[1, 3, 9, 9] x) => (float[] y) { p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  s = Shape(x)"
            "  y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s) }",
            {},
            (1, 3, 9, 9),
        ),
    ],
)
def test_sizes_that_onnx_runtime_knows_and_onnx_does_not(text, weights, shape):
    proto = model(text, **{name: np.array(value) for name, value in weights.items()})
    assert output_shapes(analyse(proto)) == [shape]
    assert "Largest tensors" in str(floodmark.analyze(proto, verbose=True))


def test_a_declared_output_length_settles_an_inner_size():
    proto = model(
        """(int64[1, tokens] durations) => (int64[samples] audio) {
            frames = ReduceSum<keepdims=0>(durations)  r = Range(zero, frames, one)  audio = Tile(r, hop) }""",
        zero=np.array(0),
        one=np.array(1),
        hop=np.array([600]),
    )
    with pytest.raises(FloodmarkError, match="--dim samples=N"):
        analyse(proto, dims={"tokens": 4})
    assert output_shapes(analyse(proto, dims={"tokens": 4, "samples": 17_999})) == [(30 * 600,)]
    assert output_shapes(analyse(proto, dims={"tokens": 4, "frames": 30})) == [(30 * 600,)]


def test_a_dimension_that_a_weight_fixes_is_not_asked_for():
    proto = model("(float[batch, channels, 8, 8] x) => (float[] y) { y = Conv(x, w) }", w=(4, 3, 1, 1))
    assert analyse(proto).step.dims == {"batch": 1, "channels": 3}
