import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import floodmark
from benchmarks.keras_runs import HERE
from floodmark.analyzer.runtimes.onnxruntime.heap import Heap
from floodmark.analyzer.units import MIB
from tests.frontends.onnx_models import model

METER = HERE / "meters" / "measure_onnx_resident.py"

LOOKUP = "(int64[batch, 16] ids) => (float[] y) { y = Gather(w, ids) }"


def table():
    return model(LOOKUP, w=(100_000, 256))


def layers():
    body = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(8))
    weights = {f"w{n}": (1536, 1536) for n in range(8)}
    return model(f"(float[batch, 1536] h0) => (float[] h8) {{ {body} }}", **weights)


def forest(trees=60, nodes=2047):
    ids, inner = np.arange(nodes), nodes // 2

    def each(values):
        return np.tile(values, trees).tolist()

    lists = {
        "nodes_treeids": np.repeat(np.arange(trees), nodes).tolist(),
        "nodes_nodeids": each(ids),
        "nodes_featureids": each(ids % 4),
        "nodes_values": each(ids / nodes),
        "nodes_modes": (["BRANCH_LEQ"] * inner + ["LEAF"] * (nodes - inner)) * trees,
        "nodes_truenodeids": each((2 * ids + 1) * (ids < inner)),
        "nodes_falsenodeids": each((2 * ids + 2) * (ids < inner)),
        "target_treeids": np.repeat(np.arange(trees), nodes - inner).tolist(),
        "target_nodeids": each(ids[inner:]),
        "target_ids": each(ids[inner:] * 0),
        "target_weights": each(ids[inner:] / nodes),
    }
    proto = model("(float[batch, 4] x) => (float[batch, 1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1>(x) }")
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in lists.items())
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return proto


def allocator(source, **options):
    return floodmark.analyze(source, **options).to_dict()["devices"]["cpu"]["allocator_bytes"] / MIB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("build", "external"), [(table, False), (table, True), (layers, True), (forest, False)])
def test_required_bytes_is_what_a_real_process_takes(build, external, tmp_path):
    onnx.save(build(), path := tmp_path / "model.onnx", save_as_external_data=external)
    real = json.loads(subprocess.run([sys.executable, METER, path], capture_output=True, check=True).stdout)["bytes"]
    assert 0.9 <= floodmark.analyze(path).required_bytes / real <= 1.2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("batch", "tokens"), [(12, 100), (16, 90)])
def test_a_growing_cache_creeps_through_the_arena_as_in_a_real_generation(batch, tokens, tmp_path):
    past = "".join(f', float[batch, past, 768] "past_key_values.{n}"' for n in range(12))
    present = "".join(f', float[batch, total, 768] "present.{n}"' for n in range(12))
    body = " ".join(f'"present.{n}" = Concat<axis=1>("past_key_values.{n}", logits)' for n in range(12))
    header = f"(int64[batch, sequence] input_ids{past}) => (float[batch, sequence, 768] logits{present})"
    onnx.save(model(f"{header} {{ logits = Gather(w, input_ids) {body} }}", w=(100, 768)), path := tmp_path / "a.onnx")
    command = [
        sys.executable,
        METER,
        path,
        f"batch={batch}",
        "prompt=10",
        f"new_tokens={tokens}",
    ]
    real = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["bytes"]
    required = floodmark.analyze(path, batch=batch, prompt=10, new_tokens=tokens).required_bytes
    assert required == pytest.approx(real, rel=0.07)


def test_a_stored_table_exists_twice_and_a_mapped_one_hardly_at_all(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(table(), "model.onnx")
    assert allocator("model.onnx") == pytest.approx(2 * 100_000 * 256 * 4 / MIB, abs=0.1)
    (row,) = [row for row in floodmark.advise("model.onnx", host_memory="128MiB").to_dict()["advice"] if row["fits"]]
    exec(row["code"], {})
    assert floodmark.analyze("mapped.onnx").required_bytes == row["required_bytes"]
    assert allocator("mapped.onnx") < 0.2  # 16 rows


def test_changes_that_are_made_together_read_each_others_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(int64[batch, 16] ids) => (float[] y) { e = Gather(w, ids)  y = MatMul(e, head) }"
    onnx.save(model(text, w=(20_000, 512), head=(512, 20_000)), "model.onnx")
    row = floodmark.advise("model.onnx", host_memory="100MiB").to_dict()["advice"][0]
    assert (row["kind"], row["fits"]) == ("precision+storage", True)
    assert 'onnx.load("smaller.onnx"), "mapped.onnx"' in row["code"]


def test_trees_are_weights():
    lists = 60 * (2047 * (5 * 8 + 4 + 56) + 1024 * (3 * 8 + 4))
    assert floodmark.analyze(forest()).to_dict()["breakdown"]["weights"] == lists


def test_session_options():
    chain = model("(float[batch, 1024] x) => (float[] y) { a = Neg(x)  b = Abs(a)  y = Neg(b) }")
    batch = 10 * 1024  # 40 MiB for each tensor: the input, and two more at a time
    assert allocator(chain, batch=batch, ort_arena="off") == pytest.approx(3 * 40, abs=0.1)
    assert allocator(chain, batch=batch, ort_memory_pattern=False) == pytest.approx(3 * 40, abs=0.1)
    assert allocator(chain, batch=batch) == pytest.approx(3 * 40 + 2 * 40, abs=0.1)  # and the pattern's block


@pytest.mark.parametrize(("is_tuned", "kept"), [(False, 8), (True, 0)])
def test_glibc_keeps_a_hole_once_it_has_freed_a_mapping_of_that_size(is_tuned, kept):
    heap = Heap(is_tuned)
    for key in range(2):
        heap.allocate(key, 8 * MIB)
        heap.free(key)
    assert heap.resident // MIB == kept
