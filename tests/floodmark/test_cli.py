"""The command, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from benchmarks.keras_runs import MODELS

COMMAND = [sys.executable, "-m", "floodmark"]
FULL = Path("/dev/full")


def floodmark(*words, **environment):
    env = {**os.environ, **environment}
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, encoding="utf-8", env=env)


@pytest.fixture
def model(tmp_path):
    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="größe [bold]\x1b[31m")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 64]) for name in "xy")
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(np.ones((64, 64), "float32"), "w")])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(("memory", "status"), [("64GB", 0), ("1GB", 1)])
def test_the_exit_status_is_the_verdict(model, memory, status):
    done = floodmark("analyze", model, "--batch", "4,000,000", "--host-memory", memory, "--json")
    assert (done.returncode, done.stderr) == (status, "")
    assert json.loads(done.stdout)["breakdown"]["inputs"] == 4 * 4_000_000 * 64


@pytest.mark.parametrize(
    "words",
    [["analyze", "missing.onnx"], ["analyze"], ["analyse"], ["analyze", "--batch"], ["solve", "x", "--device=T5"]],
)
def test_bad_input_gets_a_line_or_two(words):
    done = floodmark(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert 1 <= len(done.stderr.splitlines()) <= 2


@pytest.mark.parametrize("by", ["layer", "op"])
def test_output_survives_a_narrow_ascii_console_and_names_stay_text(model, by):
    done = floodmark("analyze", model, "--by", by, PYTHONIOENCODING="ascii", COLUMNS="30", NO_COLOR="1")
    assert done.returncode == 0
    assert done.stdout.isascii()
    assert "\x1b" not in done.stdout
    assert "[bold]" in floodmark("analyze", model, "--by", by).stdout


def test_a_closed_pipe_is_no_error(model):
    with subprocess.Popen(
        [*COMMAND, "analyze", model, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


@pytest.mark.skipif(not FULL.exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("words", [["devices"], ["devices", "--json"], ["--help"]])
def test_a_full_output_is_named_and_the_status_is_2_even_if_that_cannot_be_said(words):
    with FULL.open("w") as full:
        done = subprocess.run([*COMMAND, *words], stdout=full, stderr=subprocess.PIPE, text=True)
        assert done.returncode == 2
        assert done.stderr == "floodmark: Cannot write the output: No space left on device. Send it somewhere else.\n"
        assert subprocess.run([*COMMAND, *words], stdout=full, stderr=full).returncode == 2


@pytest.mark.parametrize("module", ["numpy", "click"])
def test_ctrl_c_during_the_imports_ends_cleanly(module, model, tmp_path):
    (tmp_path / f"{module}.py").write_text("raise KeyboardInterrupt")
    done = floodmark("analyze", model, PYTHONPATH=str(tmp_path))
    assert (done.stderr.strip(), done.returncode) == ("floodmark: interrupted.", 130)


def test_a_page_never_replaces_an_input_or_another_file(model, tmp_path):
    before, notes = model.read_bytes(), tmp_path / "notes.txt"
    notes.write_text("keep")
    for path in (model, notes, tmp_path / "no" / "page.html"):
        assert floodmark("analyze", model, "--html", path).returncode == 2
    assert floodmark("analyze", model, "--html", tmp_path / "page.html").returncode == 0
    assert (model.read_bytes(), notes.read_text()) == (before, "keep")
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "notes.txt", "page.html"}


def test_a_page_replaces_one_of_ours_but_none_written_by_hand(tmp_path):
    by_hand, ours = "<!doctype html><title>Peak oil - floodmark</title>", tmp_path / "ours.html"
    (tmp_path / "index.html").write_text(by_hand)
    assert floodmark("analyze", "--dataset=10x10", "--html", tmp_path / "index.html").returncode == 2
    assert (tmp_path / "index.html").read_text() == by_hand
    for shape in ("10x10", "1024x256"):
        assert floodmark("analyze", f"--dataset={shape}", "--html", ours).returncode == 0
    assert "3.0 MiB of tensors at the peak" in ours.read_text()  # with the two copies that fit makes


@pytest.mark.slow
def test_every_process_prints_the_same_json_and_no_chatter():
    words = ("analyze", f"{MODELS / 'further.py'}:stacked_lstm", "--json", "--by=op")
    one = floodmark(*words, PYTHONHASHSEED="1")
    other = floodmark(*words, "--backend=tensorflow", PYTHONHASHSEED="2", KERAS_BACKEND="jax")
    assert (one.returncode, one.stderr, other.stderr) == (0, "", "")
    assert json.loads(one.stdout) == json.loads(other.stdout)


def test_ctrl_c_ends_cleanly(tmp_path, monkeypatch):
    script = tmp_path / "slow.py"
    script.write_text("import os, time\nos.mkdir(os.environ['TMPDIR'] + '/started')\ntime.sleep(60)\n")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits ignoring it
    with subprocess.Popen(
        [*COMMAND, "analyze", f"{script}:build"], stderr=subprocess.PIPE, text=True, preexec_fn=heeding
    ) as child:
        while not any(scratch.glob("*/own/tmp/started")) and child.poll() is None:
            time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        assert (child.stderr.read().strip(), child.wait()) == ("floodmark: interrupted.", 130)
    assert not list(scratch.iterdir())
