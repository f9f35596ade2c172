import io
import os
import pickle
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from onnx import TensorProto, helper

import floodmark
from floodmark import FloodmarkError
from floodmark.analyzer.runtimes import onnx_passes
from floodmark.frontends.opening.detect import open_source
from tests.frontends.any_keras import DATA


def archive(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        for name in names:
            file.writestr(name, "x")
    return data.getvalue()


def hdf5(group):
    data = io.BytesIO()
    with h5py.File(data, "w") as file:
        file.create_group(group)
    return data.getvalue()


def numpy_file():
    data = io.BytesIO()
    np.save(data, np.zeros(3))
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\x1c\0\0\0TFL3\0\0", "tf2onnx.convert --tflite"),
        (archive("model/data.pkl", "model/data/0"), "torch.onnx.export"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "torch.onnx.export"),
        (pickle.dumps({}), "is a pickle"),
        (b'\x40\0\0\0\0\0\0\0{"a":{}}', "weights only"),
        (archive("arr_0.npy"), "weights only"),
        (archive("readme.txt"), "Unpack it"),
        (archive("config.json")[:-30], "damaged or cut short"),
        (hdf5("layers"), "weights only"),
        (hdf5("images"), "no Keras model"),
        (hdf5("layers")[:300], "damaged or cut short"),
        (numpy_file(), "--dataset"),
        (bytes(range(256)), "not a model"),
        (b"Why does it crash?", "not a model"),
        (b'{"cells": []}', "notebook"),
        (b"import keras\nraise SystemExit", "ends in .py"),
        (b"Layer (type) Output Shape Param #\nConv2d-1 [-1, 8, 4, 4] 80", "torch.onnx.export"),
        (b'{"class_name": "Sequential", "config": {"lay', "damaged or cut short"),
        (b'{"class_name": "Sequential", "config": [], "keras_version": "1.2.2"}', "Keras 1.2.2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named_whatever_the_extension(tmp_path, content, words):
    path = tmp_path / "model.keras"
    path.write_bytes(content)
    with pytest.raises(FloodmarkError, match=words):
        open_source(path, onnx_passes)


@pytest.mark.parametrize(
    "given", ["", "absent.onnx", "absent.py:build", "a\0b", "x" * 5000, "~nobody-at-all/m", 3, [1]]
)
def test_a_bad_path_or_object_is_refused(given):
    with pytest.raises(FloodmarkError):
        open_source(given, onnx_passes)


def test_onnx_is_told_by_its_content(tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    model = helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y]))
    (tmp_path / "model.h5").write_bytes(model.SerializeToString())
    assert (
        open_source(tmp_path / "model.h5", onnx_passes).framework == open_source(model, onnx_passes).framework == "onnx"
    )


def test_standard_input_is_read(monkeypatch):
    data = (DATA / "convolutional-2.2.txt").read_text().encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert floodmark.analyze("-", mode="inference").to_dict()["parameters"] == 608 + 32 + 216 + 160 + 580 + 2570


def test_without_the_extra_each_keras_input_gets_the_install_command():
    code = """if True:
        import sys
        sys.modules.update(tensorflow=None, keras=None, h5py=None)
        import floodmark
        for path in sys.argv[1:]:
            try:
                floodmark.analyze(path)
            except floodmark.FloodmarkError as error:
                print(error)
    """
    names = ("convolutional-2.2.txt", "convolutional-2.2.json", "convolutional-2.2.h5", "attention-2.22.keras")
    paths = [*(os.fspath(DATA / name) for name in names), __file__]
    result = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True, check=True)
    assert result.stdout.count("[keras]") == len(paths)
