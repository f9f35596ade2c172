"""Services, the folders of exporters, and what genai_config.json changes."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import floodmark
from floodmark.analyzer.runtimes.onnxruntime.optimizer.expansions import OPS
from floodmark.analyzer.units import MIB
from tests.frontends.decoders import PER_TOKEN, WORDS, decoder
from tests.frontends.onnx_models import analyse, model, session_options

WEIGHT, ROW = 1024 * 1024 * 4, 1024 * 4
PRODUCT = model("(float[batch, 1024] x) => (float[] y) { y = MatMul(x, w) }", w=(1024, 1024))
LOADED = floodmark.load(PRODUCT, batch=2048)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.integers(1, 40))
def test_requests_share_the_weights_and_workers_do_not(concurrency, workers):
    report = floodmark.analyze(LOADED, concurrency=concurrency, workers=workers)
    assert report.peak_bytes == workers * (WEIGHT + concurrency * 2 * 2048 * ROW) < report.required_bytes
    assert sum(report.to_dict()["breakdown"].values()) == report.peak_bytes
    assert "timesteps" not in str(report)


def test_workers_share_the_pages_of_a_mapped_file(tmp_path):
    table = model("(float[batch, 4096] x) => (float[] y) { y = Add(x, w) }", w=(1, 2048, 4096))
    onnx.save(table, tmp_path / "inside.onnx")
    onnx.save(table, tmp_path / "beside.onnx", save_as_external_data=True)

    def each_more(name):
        two, three = (floodmark.analyze(tmp_path / name, workers=n).required_bytes for n in (2, 3))
        return three - two

    assert each_more("inside.onnx") - each_more("beside.onnx") >= 2048 * 4096 * 4


def test_the_threads_of_requests_cannot_use_the_holes_that_loading_left():
    body = " ".join(f"h{n + 1} = Conv<pads=[1, 1, 1, 1]>(h{n}, w{n})" for n in range(4))
    weights = {f"w{n}": (512, 512, 3, 3) for n in range(4)}
    proto = model(f"(float[batch, 512, 14, 14] h0) => (float[batch, 512, 14, 14] h4) {{ {body} }}", **weights)
    four, eight = (floodmark.analyze(proto, batch=batch, concurrency=2).required_bytes for batch in (4, 8))
    assert eight - four >= 2 * 3 * (
        4 * 512 * 14 * 14 * 4
    )  # of each request: the input, and a layer's operand and result


@pytest.mark.parametrize("target", ["concurrency", "workers"])
def test_the_most_that_fit(target):
    most = floodmark.solve(LOADED, target, host_memory="2GiB").value
    fits = [floodmark.analyze(LOADED, host_memory="2GiB", **{target: n}).fits for n in (most, most + 1)]
    assert fits == [True, False]


def test_each_worker_has_a_context_on_the_card():
    one, three = (floodmark.analyze(LOADED, device="T4", workers=n).to_dict()["devices"]["gpu"] for n in (1, 3))
    assert three["reserve_bytes"] == 3 * one["reserve_bytes"] > 100 * MIB


@pytest.mark.parametrize("opset", [17, 18, 20])
@pytest.mark.parametrize("op", ["Relu", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "Softplus", "Softmax", "Tanh"])
def test_a_half_op_is_written_out_where_the_runtime_does(op, opset, tmp_path):
    proto = model(f"(float16[8, 64] x) => (float16[8, 64] y) {{ y = {op}(x) }}", opset)
    options = session_options("all")
    options.optimized_model_filepath = str(tmp_path / "real.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    real = {node.op_type for node in onnx.load(tmp_path / "real.onnx").graph.node}
    ours = {step.type for step in analyse(proto).execution.timeline.steps}
    assert (op in ours) == (op in real)
    assert op in real or op in OPS


@pytest.mark.parametrize("second", ["b", "c"])
def test_a_half_bias_that_two_layers_share_is_cast_in_each_run(second, tmp_path):
    weights = {name: np.full((16, 16, 1, 1), n + 1, "float16") for n, name in enumerate("vw")}
    weights |= {name: np.full(16, n + 1, "float16") for n, name in enumerate({"b", second})}
    body = f"{{ h = Conv(x, v, b)  y = Conv(h, w, {second}) }}"
    proto = model(f"(float16[1, 16, 8, 8] x) => (float16[1, 16, 8, 8] y) {body}", **weights)
    options = session_options("all")
    options.optimized_model_filepath = str(tmp_path / "real.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    real = [node.op_type for node in onnx.load(tmp_path / "real.onnx").graph.node]
    ours = [step.type for step in analyse(proto).execution.timeline.steps]
    assert ours.count("Cast") == real.count("Cast") == 2 + (second == "b")


def test_a_diffusion_pipeline_is_all_its_models_and_a_variant_is_none(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    for name in ("unet/model", "unet/model_optimized_quantized", "vae_decoder/model"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        onnx.save(PRODUCT, tmp_path / f"{name}.onnx")
    found = floodmark.analyze(tmp_path).to_dict()
    assert [part["name"] for part in found["parts"]] == ["unet.onnx", "vae_decoder.onnx"]
    assert found["breakdown"]["weights"] == 2 * WEIGHT


def test_a_made_up_name_of_a_dimension_is_placed():
    proto = model("(float[batch, 3, Unsqueezeoutput_dim_3] audio) => (float[] y) { y = Relu(audio) }")
    with pytest.raises(floodmark.FloodmarkError, match=r"Unsqueezeoutput_dim_3 \(axis 2 of the input audio"):
        floodmark.analyze(proto)


def generation(folder, search=(), of_decoder=(), proto=None, **options):
    onnx.save(proto or decoder(), folder / "model.onnx")
    config = {"model": {"decoder": {"filename": "model.onnx", **dict(of_decoder)}}, "search": dict(search)}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return floodmark.analyze(folder, no_cache=True, **{"batch": 2, "prompt": 200, "new_tokens": 9} | options).to_dict()


def test_each_beam_has_a_cache(tmp_path):
    found = generation(tmp_path, {"num_beams": 3}, prompt=2, new_tokens=300)
    assert found["batch"] == 2
    assert found["peak_bytes"] == generation(tmp_path, batch=6, prompt=2, new_tokens=300)["peak_bytes"]
    assert found["breakdown"]["cache"] >= 6 * 302 * PER_TOKEN


def test_a_prefill_in_chunks_has_the_logits_of_one(tmp_path):
    tensors = generation(tmp_path, {"chunk_size": 50}, stage=1, by="tensor")["tensors"]
    assert max(x["bytes"] for x in tensors if "logits" in x["name"]) == 2 * 50 * WORDS * 4


def test_half_logits_are_allocated_again_in_float32_on_a_card(tmp_path):
    proto = decoder()
    proto.graph.node[-1].output[0] = "wide"
    proto.graph.node.append(onnx.helper.make_node("Cast", ["wide"], ["logits"], to=onnx.TensorProto.FLOAT16))
    proto.graph.output[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype("float16"))
    for device, expected in (("T4", [("gpu", 2 * 200 * WORDS * 4)]), ("cpu", [])):
        tensors = generation(tmp_path, proto=proto, stage=1, by="tensor", device=device)["tensors"]
        assert [(x["device"], x["bytes"]) for x in tensors if "in float32" in x["name"]] == expected


def test_a_key_that_is_not_modelled_is_a_gap(tmp_path):
    found = generation(tmp_path, of_decoder={"sliding_window": {"window_size": 64}}, host_memory="8GiB")
    assert (found["fits"], ["sliding_window" in gap["reason"] for gap in found["gaps"]]) == (None, [True])
