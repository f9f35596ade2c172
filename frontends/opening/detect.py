"""Tells what kind of model was given, by its content, and opens it with the frontend for that kind."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.files import text
from floodmark.frontends.files.formats import HDF5, WEIGHTS_ONLY, ZIP, is_onnx, is_saved_model, refuse_foreign
from floodmark.frontends.frameworks.models import OwnModelSource, backend_owning, is_instance, is_keras_model
from floodmark.frontends.keras.copying import copy_builder
from floodmark.frontends.keras.function import function_builder
from floodmark.frontends.keras.source import KerasSource
from floodmark.frontends.onnx.deployment import onnx_files
from floodmark.frontends.opening.graph import GraphSource
from floodmark.frontends.pasted.blocks import has_keras_code
from floodmark.frontends.pasted.source import PastedSource
from floodmark.frontends.programs.messages import Job
from floodmark.frontends.programs.named import BACKEND, NamedSource, has_transformers, is_hub_name
from floodmark.frontends.programs.reading import program_at
from floodmark.frontends.programs.source import PortableSource, ProgramSource
from floodmark.frontends.saved import files
from floodmark.frontends.saved.config import Saved, looks_like_config, read_config
from floodmark.frontends.saved.presets import build_preset, config_in, is_preset_folder, is_preset_name
from floodmark.frontends.saved.source import SavedModelSource, saved_source
from floodmark.frontends.source import PassesFor, Source
from floodmark.frontends.summary.parse import parse_tables
from floodmark.frontends.summary.source import SummarySource

_KINDS = (
    "Give an ONNX, .keras or .h5 file, a Keras config, a SavedModel folder, a Python file, "
    "a Hugging Face model as its folder or as OWNER/NAME, "
    "or a text with Keras code or a model.summary() in it."
)
_UNKNOWN = "is not a model that floodmark reads."
_HEAD_BYTES = 4096
_CODE_PAGES = "cp437", "cp850", "cp866", "cp1252"
_DEFAULTS = Settings()


def open_source(
    model: object,
    passes_for: PassesFor,
    *,
    custom_objects: str | None = None,
    trust: bool = False,
    settings: Settings = _DEFAULTS,
    arguments: tuple[Any, ...] = (),
) -> Source:
    """Opens a path, "FILE.py:NAME", "-", a Keras model, a function that returns one, an ONNX ModelProto or a graph.

    `custom_objects` names the module or Python file that defines a saved model's own layers, and `trust` lets a
    saved model run the code that it holds. A program runs once, with its `arguments` and under `settings`.
    """
    if isinstance(model, Job):
        return ProgramSource(replace(model, settings=settings))
    if isinstance(model, str | os.PathLike):
        return _Opener(passes_for, custom_objects, trust, settings, tuple(map(str, arguments))).given(
            os.fsdecode(model)
        )
    if is_instance(model, "onnx:ModelProto"):
        return _onnx(model, passes_for)
    if is_instance(model, "networkx:Graph"):
        return GraphSource(cast(Any, model))
    if is_keras_model(model):
        return KerasSource(copy_builder(model), "A live model")
    if owner := backend_owning(model):
        return OwnModelSource(owner, model, arguments)
    if callable(model) and not is_instance(model, "keras:Layer"):
        return KerasSource(function_builder(model), "A Keras model", "dims")
    raise FloodmarkError(
        f"A {type(model).__name__} is not a model. "
        "Give a keras.Model, a function that returns one, an onnx.ModelProto, a torch.nn.Module, a jitted JAX "
        "function, a networkx graph or a path."
    )


@dataclass(frozen=True)
class _Opener:
    passes_for: PassesFor
    custom_objects: str | None
    trust: bool
    settings: Settings
    arguments: tuple[str, ...]

    def given(self, given: str) -> Source:
        if given == "-":
            return self._stream(text.read_bytes(given), "Standard input")
        if "\n" in given or looks_like_config(given):
            return self._text(given, "The text")
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        try:
            target = re.fullmatch(r"(.+):([^\W\d][\w.]*)", str(path))
            if target and not path.exists() and Path(target[1]).is_file():
                return self._program(Path(target[1]), target[2])
            if not path.exists() and is_preset_name(given):
                return self._preset(given)
            if not path.exists() and is_hub_name(given):
                return NamedSource(given, self.trust)
            if not given or not path.exists():
                raise FloodmarkError(f"There is no file {target[1] if target else given!r}. {_KINDS}")
            if path.is_dir():
                return self._folder(path)
            return self._file(path) if path.is_file() else self._stream(text.read_bytes(path), given)
        except (OSError, ValueError) as error:
            raise FloodmarkError(f"Cannot read {given[:200]}: {getattr(error, 'strerror', None) or error}.") from None

    def _folder(self, folder: Path) -> Source:
        if (folder / "saved_model.pb").is_file():
            return SavedModelSource(folder / "saved_model.pb", self.custom_objects, self.trust)
        if onnx_files(folder):
            return _onnx(folder, self.passes_for)
        if (folder / "config.json").is_file():
            if "model_type" in config_in(folder) and not self._prefers_keras_hub():
                return NamedSource(str(folder), self.trust)
            if is_preset_folder(folder):
                return self._preset(str(folder.absolute()))
            return self._saved(files.read_unzipped(folder))
        if any(folder.glob("*.index")):
            raise FloodmarkError(f"{folder} has a checkpoint, which {WEIGHTS_ONLY}")
        raise FloodmarkError(f"{folder} is a folder with no ONNX file, saved_model.pb or config.json in it. {_KINDS}")

    def _prefers_keras_hub(self) -> bool:
        """It converts some of Transformers' models."""
        backend = self.settings.backend
        return (backend not in (None, BACKEND.name)) or bool(find_spec("keras_hub") and not has_transformers())

    def _file(self, path: Path) -> Source:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        refuse_foreign(head, str(path))
        if head.startswith(ZIP):
            return self._saved(files.read_archive(path))
        if head.startswith(HDF5):
            return self._saved(files.read_hdf5(path))
        if is_saved_model(head) and path.suffix != ".onnx":
            return SavedModelSource(path, self.custom_objects, self.trust)
        if is_onnx(head) or (path.suffix.lower() == ".onnx" and not text.is_text(head)):
            return _onnx(path, self.passes_for)
        if not text.is_text(head):
            kind = WEIGHTS_ONLY if re.search(r"\.(data-\d+-of-\d+|index)$", path.name) else f"{_UNKNOWN} {_KINDS}"
            raise FloodmarkError(f"{path} {kind}")
        if path.suffix.lower() in (".py", ".ipynb"):  # by its name alone, because running a file has to be asked for
            return self._program(path, None)
        return self._text(text.decode(text.read_bytes(path)), str(path))

    def _stream(self, data: bytes, label: str) -> Source:
        refuse_foreign(data[:_HEAD_BYTES], label)
        if is_onnx(data) or not text.is_text(data[:_HEAD_BYTES]):
            raise FloodmarkError(
                f"{label} is not text. A pipe may hold code, a summary or a config; give other models as files."
            )
        return self._text(text.decode(data), label)

    def _text(self, raw: str, label: str) -> Source:
        content = text.normalise(raw)
        if re.match(r'\s*\{\s*"cells"', content):
            raise FloodmarkError(f"{label} is a notebook. To have it run, give it as a file whose name ends in .ipynb.")
        if content.lstrip().startswith("{") and '"model_type"' in content and '"class_name"' not in content:
            raise FloodmarkError(f"{label} is a config of Transformers. Give a folder that has it as config.json.")
        if looks_like_config(content):
            try:
                return self._saved(read_config(content, label))
            except FloodmarkError:
                if content.lstrip().startswith("{") or not has_keras_code(content):
                    raise
        if "Layer (type" in content and any("│".encode().decode(page) in content for page in _CODE_PAGES):
            raise FloodmarkError(
                f"{label} has a summary whose lines a console has garbled, as PowerShell does in > FILE. "
                "Copy the table from the screen, or give the model or its script."
            )
        summary = SummarySource(tables) if (tables := parse_tables(content)) else None
        if has_keras_code(content):
            try:
                return PastedSource(content, Path(label).name.replace("The text", "the text"), summary)
            except FloodmarkError:
                if summary is None:
                    raise
        if summary:
            return summary
        if re.search(r"^(import|from) (keras|tensorflow|torch|jax)\b", content, re.MULTILINE):
            raise FloodmarkError(
                f"{label} looks like Python. To have it run, give it as a file whose name ends in .py."
            )
        if "Layer (type" in content:
            raise FloodmarkError(
                f"{label} has a summary's header, but no row with an output shape and a count. Paste all of it."
            )
        raise FloodmarkError(f"{label} {_UNKNOWN} {_KINDS}")

    def _program(self, path: Path, name: str | None) -> Source:
        return ProgramSource(replace(program_at(path, self.settings), name=name, arguments=self.arguments))

    def _preset(self, preset: str) -> Source:
        return PortableSource(
            partial(build_preset, preset, self.trust), "A preset", "dims", backend=self.settings.backend
        )

    def _saved(self, saved: Saved) -> Source:
        return saved_source(saved, self.custom_objects, self.trust, self.settings.backend)


def _onnx(model: Any, passes_for: PassesFor) -> Source:
    from floodmark.frontends.onnx.source import OnnxSource

    return OnnxSource(model, passes_for)
