"""File formats by their first bytes, and what to do about those that floodmark does not read."""

import re
from collections.abc import Iterable

from floodmark.analyzer.errors import FloodmarkError

HDF5, ZIP = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04"

MAX_LAYERS = 1_200  # of a config or a summary; Keras's largest application has 1,041
_SLOW_TO_TRACE = {"Bidirectional": 16, "LSTM|GRU|RNN": 8, "Attention": 4}  # as so many layers each
PYTORCH_WAYS = (
    "Give the training script, or the module as FILE.py:NAME with --input-shape, or a file from torch.onnx.export."
)
WEIGHTS_ONLY = (
    "holds weights only, not the model's layers. "
    "Give the code that builds the model (FILE.py:FUNCTION), a file from model.save(), or the model's summary."
)

_FOREIGN = {
    rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\Z": "is empty. Save, paste or download the model again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.",
    rb"\s*(?i:<!doctype html|<html)": "is a web page, not the model. Download the raw file instead.",
    rb".{4}TFL3": "is a TFLite model. Export it to ONNX: python -m tf2onnx.convert --tflite FILE --output model.onnx",
    rb".{4}ORTM": "is in ONNX Runtime's own format. Give the .onnx file that it was made from.",
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": f"is a PyTorch file. {PYTORCH_WAYS}",
    rb"\x80[\x02-\x05]": "is a pickle, which would run code if opened. Save the model with model.save(), or as ONNX.",
    rb'.{4}\0{4}\{"': f"is a safetensors file, which holds weights only. {PYTORCH_WAYS}",
    rb"GGUF": "is a GGUF file, which holds weights only. Give the model as ONNX.",
    rb"\x93NUMPY": "is a NumPy array, not a model. To count an array in RAM, pass its shape to --dataset.",
    rb"\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|7z\xbc\xaf|.{257}ustar": "is an archive. Unpack it, and give the model inside.",
    rb"\0\0.{1,40}_CHECKPOINTABLE_OBJECT_GRAPH|model_checkpoint_path:": f"is a checkpoint, which {WEIGHTS_ONLY}",
}


def refuse_foreign(head: bytes, label: str) -> None:
    for start, problem in _FOREIGN.items():
        if re.match(start, head, re.DOTALL):
            raise FloodmarkError(f"{label} {problem}")


def is_onnx(head: bytes) -> bool:
    """A ModelProto starts with its IR version, which is 3 or more in any file in use."""
    return len(head) >= 2 and head[0] == 0x08 and 2 <= head[1] < 0x20


def is_saved_model(head: bytes) -> bool:
    """Schema version 1, then a MetaGraphDef."""
    return head.startswith(b"\x08\x01\x12")


def refuse_too_many_layers(label: str, types: Iterable[str]) -> None:
    """A small text must not cost many minutes and gigabytes to trace."""
    counts = (next((n for names, n in _SLOW_TO_TRACE.items() if re.search(names, type_)), 1) for type_ in types)
    if sum(counts) > MAX_LAYERS:
        raise FloodmarkError(
            f"{label} is past the limit of {MAX_LAYERS:,} layers, where recurrent and attention layers count several "
            "times. Give the code that builds it."
        )
