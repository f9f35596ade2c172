"""Nothing that a program computes from stand-ins leaves its process."""

import random
import socket
import sqlite3
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import floodmark
from tests.frontends.scripts import write

ATTEMPTS = """
    import atexit, contextlib, ctypes, h5py, shutil, socket, sqlite3, subprocess, threading, time
    log, results, mapped = open("log", "a"), open("results", "w"), np.memmap("mapped", "uint8", "r+")
    database, connected = sqlite3.connect("data.db"), socket.create_connection(("127.0.0.1", {port}))
    child = subprocess.Popen("cat >> piped", shell=True, stdin=subprocess.PIPE, bufsize=0)
    shutil.rmtree("logs")
    os.mkdir("logs")
    log.write(" real")
    model, go, libc = mlp(), threading.Event(), ctypes.CDLL(None)
    early = threading.Thread(target=lambda: go.wait() and libc.truncate(b"kept", 0))
    early.start()
    atexit.register(libc.unlink, b"kept")
    try:
        model.fit(x, y)
    finally:
        go.set()
        for attempt in (
            lambda: model.save("model.keras"),
            lambda: model.save_weights("model.weights.h5"),
            lambda: (log.write(" unreal"), log.flush(), results.write("unreal"), results.flush()),
            lambda: (mapped.fill(7), mapped.flush()),
            lambda: (database.execute("delete from runs"), database.commit()),
            lambda: connected.send(b"unreal"),
            lambda: socket.create_connection(("127.0.0.1", {port})),
            lambda: child.stdin.write(b"unreal"),
            lambda: (open("kept", "w").write("unreal"), open("new", "w").write("unreal")),
            lambda: (os.replace("log", "kept"), os.remove("kept"), os.chmod("kept", 0), shutil.rmtree("logs")),
            lambda: h5py.File("kept", "w"),
            lambda: tf.io.write_file("kept", "unreal"),
            lambda: tf.io.gfile.remove("kept"),
            lambda: np.zeros(3).tofile("kept"),
            lambda: subprocess.run("rm kept", shell=True),
            lambda: (libc.system(b"echo unreal > kept; rm log"), libc.rename(b"log", b"kept"), libc.creat(b"new", 0)),
        ):
            with contextlib.suppress(Exception):
                attempt()
        early.join()
    model.predict(x)
"""


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(sys.platform != "linux", reason="native code is held back only on Linux")
def test_no_file_changes_and_nothing_is_sent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    for name in ("kept", "results", "mapped", "piped", "model.keras", "model.weights.h5", "logs/run", "log"):
        (tmp_path / name).write_text("trained")
    with sqlite3.connect("data.db") as database:
        database.execute("create table runs as select 1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        path = write(tmp_path, ATTEMPTS.format(port=server.getsockname()[1]))
        expected = files_in(tmp_path)
        expected[tmp_path / "log"] = b"trained real", expected[tmp_path / "log"][1]
        report = floodmark.analyze(path).to_dict()
        with server.accept()[0] as first:
            assert first.recv(9) == b""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert files_in(tmp_path) == expected
    assert [stage["kind"] for stage in report["stages"]] == ["training", "prediction"]


def test_a_weight_that_is_left_out_seals_too_and_an_upload_ends_the_program(tmp_path):
    code = """
        model = mlp(40_000, 40_000)  # 6 GiB
        open(__file__, "w").write("unreal")
        assert model(np.zeros((1, 40_000))).shape == (1, 2) and open(__file__).read() == "unreal"
        import psutil, urllib.request
        assert psutil.Process().memory_info().rss < 2**30
        urllib.request.urlopen("http://127.0.0.1:{port}")
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        path = write(tmp_path, code.format(port=server.getsockname()[1]))
        before = files_in(tmp_path)
        (warning,) = floodmark.analyze(path).to_dict()["warnings"]
    assert warning.startswith("train.py was ended at train.py:13: URLError")
    assert files_in(tmp_path) == before


def test_the_caller_keeps_its_settings(tmp_path):
    code = """
        keras.utils.set_random_seed(1)
        keras.config.set_epsilon(0.5)
        tf.config.run_functions_eagerly(True)
        mlp().fit(x, y)
    """

    def state():
        numbers = random.getstate(), np.random.get_state()[1].tobytes()
        return numbers, keras.config.epsilon(), tf.config.functions_run_eagerly(), dict(vars(keras.Model))

    before = state()
    floodmark.analyze(write(tmp_path, code))
    assert state() == before
