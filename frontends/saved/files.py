"""Takes the config out of each kind of file. No weight is read, and nothing is unpacked to disk."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.files import text
from floodmark.frontends.files.formats import PYTORCH_WAYS, WEIGHTS_ONLY
from floodmark.frontends.frameworks.backend import default_backend
from floodmark.frontends.saved.config import Saved, read_config

MAX_CONFIG_BYTES = 64 * MIB  # a Constant initializer writes a whole embedding matrix into it
MAX_ARCHIVE_INDEX = 4 * MIB  # some 50,000 entries
_END_RECORD, _END_RECORD_REACH = b"PK\x05\x06", 2**16 + 22
_ROOT_NODE, _NODE_PATH, _NODE_METADATA = b"root", 3, 5  # in tf_keras/protobuf/saved_metadata.proto


def read_archive(path: Path) -> Saved:
    """A .keras file."""
    _check_index(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if "config.json" not in names:
                raise FloodmarkError(f"{path} {_other_archive(names)}")
            config, metadata = (
                _entry(archive, name) if name in names else "" for name in ("config.json", "metadata.json")
            )
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise FloodmarkError(f"{path} is damaged or cut short ({error}). Save or download it again.") from None
    return read_config(config, str(path), version=_version(metadata))


def read_unzipped(folder: Path) -> Saved:
    """A .keras file's entries in a folder, as model.save(zipped=False) writes them."""
    config, metadata = (folder / name for name in ("config.json", "metadata.json"))
    version = _version(text.decode(text.read_bytes(metadata))) if metadata.is_file() else ""
    return read_config(text.decode(text.read_bytes(config, MAX_CONFIG_BYTES)), str(config), version=version)


def read_hdf5(path: Path) -> Saved:
    try:
        import h5py
    except ImportError:
        raise FloodmarkError(f"Keras models need Keras. {default_backend().how_to_install}") from None
    try:
        with h5py.File(path, "r", locking=False) as file:
            found = [file.attrs.get(name, "") for name in ("model_config", "training_config", "keras_version")]
            has_weights = "layer_names" in file.attrs or any(
                name in file for name in ("layers", "vars", "model_weights")
            )
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise FloodmarkError(f"{path} is damaged or cut short ({error}). Save or download it again.") from None
    config, training, version = (
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in found
    )
    if not config:
        raise FloodmarkError(f"{path} {WEIGHTS_ONLY if has_weights else 'is an HDF5 file with no Keras model in it.'}")
    text.check_length(config, f"The config in {path}", MAX_CONFIG_BYTES)
    return read_config(config, str(path), training, version)


def read_keras_metadata(folder: Path) -> Saved | None:
    """Keras 2 put its config beside a SavedModel's graph."""
    from google.protobuf.message import DecodeError

    path = folder / "keras_metadata.pb"
    if not path.is_file():
        return None
    try:
        nodes = [dict(_fields(node)) for _, node in _fields(text.read_bytes(path, MAX_CONFIG_BYTES))]
    except DecodeError:
        raise FloodmarkError(f"{path} is damaged or cut short. Save or download it again.") from None
    root = next((node.get(_NODE_METADATA) for node in nodes if node.get(_NODE_PATH) == _ROOT_NODE), None)
    return read_config(root.decode(errors="replace"), str(folder), version="2") if root else None


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    """A protobuf message's strings and submessages, by number; its schema is not installed."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields if isinstance(field.data, bytes)]


def _check_index(path: Path) -> None:
    """zipfile loads the whole index, whose size stands in the archive's last record."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _END_RECORD_REACH))
        record = file.read().rpartition(_END_RECORD)
    if record[1] and int.from_bytes(record[2][8:12], "little") > MAX_ARCHIVE_INDEX:
        raise FloodmarkError(f"The index of {path} is longer than {format_bytes(MAX_ARCHIVE_INDEX)}, the limit.")


def _entry(archive: zipfile.ZipFile, name: str) -> str:
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("its compression is not one that Keras writes")  # and zipfile cannot bound the others
    with archive.open(name) as entry:
        return text.decode(text.read_limited(entry, f"{name} in {archive.filename}", MAX_CONFIG_BYTES))


def _other_archive(names: list[str]) -> str:
    if any(name.endswith(("data.pkl", "archive_format")) for name in names):
        return f"is a PyTorch file. {PYTORCH_WAYS}"
    if names and all(name.endswith((".npy", ".weights.h5", ".weights.npz", "metadata.json")) for name in names):
        return WEIGHTS_ONLY
    return "is a zip archive with no Keras config at its top. Unpack it, and give the model inside."


def _version(metadata: str) -> str:
    found = re.search(r'"keras_version":\s*"([^"]*)"', metadata)
    return found[1] if found else ""
