"""Skips what would save a model, which would be untrained, and what would load weights that were left out."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from floodmark.analyzer.units import MIB
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.twin import twin_of
from floodmark.frontends.patching import skip, wrap
from floodmark.frontends.programs.seal import Seal

_LARGEST_LOADED = 64 * MIB  # a smaller file is really read: it may hold a vocabulary that the program needs


class Storage:
    def __init__(self, seal: Seal) -> None:
        self._seal = seal
        self._saved: dict[Path, Any] = {}  # the model that a file would hold
        for hook in internals.SAVES:
            wrap(hook, self._save)
        for name in ("save", "savez", "savez_compressed", "savetxt"):
            wrap((np, name), self._unless_sealed)

    def watch(self, module: Any) -> None:
        """`module` is keras or tf_keras."""
        for hook in ((module.Model, "save"), (module.Model, "save_weights"), (module.models, "save_model")):
            wrap(hook, self._save)
        for owner in filter(None, (module.models, getattr(module, "saving", None))):
            wrap((owner, "load_model"), self._load)
        wrap((module.Model, "load_weights"), self._unless_sealed)
        wrap(internals.DOWNLOAD if module is keras else internals.keras_2_download(), self._download)
        skip((module.utils, "plot_model"))

    def note_saved(self, model: Any, path: Any) -> None:
        if isinstance(path, str | os.PathLike) and hasattr(model, "fit"):
            self._saved[Path(path).absolute()] = twin_of(model)

    def _save(self, original: Any, model: Any = None, filepath: Any = "", *arguments: Any, **options: Any) -> None:
        self._seal.set()
        self.note_saved(model, filepath)

    def _unless_sealed(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        return None if self._seal.is_set else original(*arguments, **options)

    def _download(self, original: Any, fname: Any = None, *arguments: Any, **options: Any) -> Any:
        """Pretrained weights are fetched only to be loaded."""
        return fname if self._seal.is_set and str(fname).endswith(".h5") else original(fname, *arguments, **options)

    def _load(self, original: Any, filepath: Any, *arguments: Any, **options: Any) -> Any:
        path = Path(filepath).absolute()
        if path in self._saved:
            return twin_of(self._saved[path])
        is_keras_3 = original.__module__.startswith("keras.")
        if not (is_keras_3 and path.is_file() and path.stat().st_size > _LARGEST_LOADED and zipfile.is_zipfile(path)):
            return original(filepath, *arguments, **options)
        self._seal.set()
        given = {**dict(zip(("custom_objects", "compile", "safe_mode"), arguments, strict=False)), **options}
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
        if not given.pop("compile", True):
            config["compile_config"] = None
        return keras.saving.deserialize_keras_object(config, **given)
