"""All that decides what a model file gives, found without importing a framework."""

import hashlib
import os
from pathlib import Path

from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import MIB
from floodmark.frontends.files.formats import HDF5, ZIP, is_onnx, is_saved_model
from floodmark.frontends.frameworks.choice import choose_backend, keras_settings
from floodmark.frontends.keras.environment import settings_changed
from floodmark.frontends.saved import files

_LARGEST_HASHED = 256 * MIB  # a larger ONNX file is analysed sooner than it is read
_EXTERNAL_DATA = b"\x0a\x08location"


def fingerprint(model: object, settings: Settings) -> object:
    """None for a program, a folder, a stream, or a file that refers to others."""
    if not isinstance(model, str | os.PathLike) or not (path := Path(model)).is_file():
        return None
    with path.open("rb") as file:
        head = file.read(8)
    if path.suffix.lower() in (".py", ".ipynb") or is_saved_model(head):
        return None
    if head.startswith((ZIP, HDF5)):  # only the config counts
        content = repr((files.read_archive if head.startswith(ZIP) else files.read_hdf5)(path)).encode(errors="replace")
    elif path.stat().st_size > _LARGEST_HASHED:
        return None
    else:
        content = path.read_bytes()
    own = path.name, hashlib.sha256(content).hexdigest()
    if is_onnx(head):
        return None if _EXTERNAL_DATA in content or path.with_name("genai_config.json").exists() else own
    changed = settings_changed()
    return None if changed is None else (own, choose_backend(settings.backend).name, keras_settings(), changed)
