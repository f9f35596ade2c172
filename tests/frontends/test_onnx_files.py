"""Reading files: weights unread, bad input named, limits kept."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest

from floodmark import FloodmarkError
from floodmark.analysis import run
from floodmark.analyzer.runtimes import onnx_passes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx import parse
from floodmark.frontends.onnx.limits import MAX_NESTING
from floodmark.frontends.onnx.source import OnnxSource
from floodmark.frontends.onnx.wire import _varint, read_structure
from tests.frontends.onnx_models import analyse, block, convolutions, growing_loop, model, output_shapes


def test_only_the_weights_are_left_out(tmp_path):
    proto = convolutions()
    table = onnx.helper.make_tensor("table", onnx.TensorProto.FLOAT, [4000], np.ones(4000))
    proto.graph.node.append(onnx.helper.make_node("Constant", [], ["table"], value=table))
    onnx.save(proto, tmp_path / "m.onnx")
    for tensor in proto.graph.initializer:
        if tensor.name in ("w1", "w2", "w3"):
            tensor.ClearField("raw_data")
    proto.graph.node[-1].attribute[0].t.ClearField("float_data")
    assert read_structure(tmp_path / "m.onnx") == proto


def test_a_file_over_two_gibibytes(tmp_path):
    """The weight's bytes are a hole in a sparse file."""
    size, path = 3 * 2**30, tmp_path / "large.onnx"
    head = onnx.TensorProto(name="w", dims=[size // 4096, 1024], data_type=1).SerializeToString()
    for field in (9, 5, 7):  # raw_data, in an initializer, in a second part of the graph
        inner = b"" if field == 9 else head
        head = (head if field == 9 else b"") + _varint(field << 3 | 2) + _varint(len(inner) + size) + inner
    with path.open("wb") as file:
        file.write(model("(int64[1] x) => (float[] y) { y = Gather(w, x) }").SerializeToString() + head)
        file.truncate(file.tell() + size)
    assert analyse(path).peak == size + 8 + 1024 * 4


def external_shape(tmp_path, location):
    proto = model("(float[1, 6] x) => (float[] y) { y = Reshape(x, s) }")
    tensor = proto.graph.initializer.add(name="s", dims=[2], data_type=7, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path / "outside.bin", folder / "inside.bin"):
        place.write_bytes(np.array([2, 3]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_a_small_external_constant_is_read(tmp_path):
    assert output_shapes(analyse(external_shape(tmp_path, "inside.bin"))) == [(2, 3)]


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin", "absent.bin"])
def test_external_data_comes_only_from_the_models_folder(tmp_path, location):
    with pytest.raises(FloodmarkError, match=r"constant 's'.*not in the model's folder"):
        analyse(external_shape(tmp_path, location.format(tmp_path)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (convolutions().SerializeToString()[:90_000], "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
    ],
    ids=["empty", "truncated", "pointer", "page"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(FloodmarkError, match=message):
        OnnxSource(tmp_path / "m.onnx", onnx_passes)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, b)   b = Neg(a)   y = Neg(b)", "cycle"),
        ("a = Neg(b)   b = Neg(a)   y = Neg(x)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', is dangling"),
        ("z = Neg(x)", "'y', is dangling"),
        ("y = Neg(x)   y = Abs(x)", "defined twice"),
    ],
)
def test_a_bad_graph_is_named(nodes, message):
    with pytest.raises(FloodmarkError, match=message):
        OnnxSource(model(f"(float[1] x) => (float[] y) {{ {nodes} }}"), onnx_passes)


def test_a_negative_size_is_an_error():
    proto = convolutions()
    proto.graph.initializer[-1].dims[0] = -10
    with pytest.raises(FloodmarkError, match="impossible shape"):
        OnnxSource(proto, onnx_passes)
    with pytest.raises(FloodmarkError, match="Conv"):
        analyse(model("(float[1, 1, 2, 2] x) => (float[] y) { y = Conv(x, w) }", w=(1, 1, 7, 7)))


def test_unsorted_nodes_just_work():
    proto, shuffled = convolutions(), convolutions()
    del shuffled.graph.node[:]
    shuffled.graph.node.extend(reversed(proto.graph.node))
    assert analyse(shuffled, ort_optimization="none").peak == analyse(proto, ort_optimization="none").peak


def calls(depth: int, each: int) -> onnx.ModelProto:
    functions = [
        f'<domain: "local", opset_import: ["": 18, "local": 1]> f{level} (a0) => (a{each}) {{'
        + " ".join(f"a{i + 1} = {f'local.f{level + 1}' if level < depth else 'Neg'}(a{i})" for i in range(each))
        + "}"
        for level in range(depth + 1)
    ]
    return model("(float[1] x) => (float[] y) { y = local.f0(x) }" + "\n".join(functions))


def test_limits_on_nodes_and_nesting(monkeypatch):
    assert len(analyse(calls(2, 3)).step.graph.ops) == 3**3
    with pytest.raises(FloodmarkError, match="more nodes than the limit"):
        OnnxSource(calls(12, 10), onnx_passes)
    with pytest.raises(FloodmarkError, match="deeper than the limit"):
        OnnxSource(calls(MAX_NESTING + 1, 1), onnx_passes)
    monkeypatch.setattr(parse, "MAX_NODES", 10)
    with pytest.raises(FloodmarkError, match="more nodes than the limit"):
        OnnxSource(block(), onnx_passes)


def test_a_huge_constant_is_sized_but_never_made():
    nodes = "big = ConstantOfShape<value = int64[1] {1}>(s)"
    header = "(float[1] x) => (int64[] y) <int64[2] s = {1000000, 1000000}, int64 one = {1}>"
    assert analyse(model(f"{header} {{ {nodes}   y = Neg(big) }}")).peak == 8 * 10**12 + 4
    with pytest.raises(FloodmarkError, match="constant 'n', which is too large"):
        analyse(model(f"{header} {{ {nodes}   n = ReduceSum<keepdims = 0>(big)   y = Range(one, n, one) }}"))


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(5000))
    assert analyse(model(f"(float[1, 256] x0) => (float[] x5000) {{ {nodes} }}")).peak == 3 * 1024


def test_threads_agree_and_the_callers_model_is_untouched():
    proto = block()
    before, source = proto.SerializeToString(), OnnxSource(proto, onnx_passes)
    questions = [
        Settings().having(batch=batch, dims={"steps": 9}, ort_optimization=level)
        for batch in range(1, 7)
        for level in ("none", "all")
    ]
    with ThreadPoolExecutor(6) as pool:
        peaks = list(pool.map(lambda settings: run(source, settings).peak, questions))
    assert peaks == [run(OnnxSource(proto, onnx_passes), settings).peak for settings in questions]
    assert proto.SerializeToString() == before


@pytest.mark.parametrize("build", [block, convolutions, growing_loop])
def test_a_damaged_file_gives_a_report_or_a_floodmark_error(tmp_path, build):
    proto, rng, path = build(), random.Random(7), tmp_path / "m.onnx"
    content, answered = proto.SerializeToString(), 0
    for _ in range(300):
        damaged = bytearray(content)
        for _ in range(rng.choice((1, 1, 2, 5))):
            damaged[rng.randrange(min(len(damaged), 2000))] = rng.choice((0, 1, 2, 3, 255, rng.randrange(256)))
        path.write_bytes(damaged[: rng.randrange(len(damaged))] if rng.random() < 0.1 else damaged)
        with suppress(FloodmarkError):
            dims = {} if build is convolutions else {"steps": 9}
            answered += analyse(path, dims=dims, mode=rng.choice(("inference", "training"))).peak > 0
    assert answered  # the damage is mild enough to reach the later stages
