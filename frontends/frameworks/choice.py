"""Chooses the backend of an analysis, from the options, the program, Keras's settings and what is installed."""

import json
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import BackendName
from floodmark.frontends.frameworks.backend import Backend, all_backends, backend_named, default_backend

_SETS_BACKEND = re.compile(r"""^[^#\n]*(?:KERAS_BACKEND['"]?\]? *[=,: ]|set_backend\() *['"]?(\w+)""", re.MULTILINE)
_USES_KERAS_2_NAMES = re.compile(r"^\s*(import|from) tf_keras\b|\b(tf|tensorflow)(\.| import )keras", re.MULTILINE)


def choose_backend(asked: BackendName | None, with_keras: bool = True) -> Backend:
    """The one asked for; or else that of Keras in this process, of its settings, or the one that is installed."""
    known = {str(backend.name): backend for backend in all_backends()}
    installed = [name for name, backend in known.items() if backend.is_installed]
    usual = next(name for name in (_configured(), *installed, *known) if name in (installed or known))
    if (name := asked or _loaded() or os.environ.get("KERAS_BACKEND") or usual) not in known:
        raise FloodmarkError(f"Keras is set to its {name} backend. Pass --backend tensorflow, jax or torch.")
    backend, has_keras = known[name], find_spec("keras")
    needs_keras = with_keras or not backend.own_model
    if name not in installed or (needs_keras and not has_keras):
        other = f", or --backend {installed[0]}" if installed and has_keras and needs_keras else ""
        raise FloodmarkError(
            f"This needs {'Keras with ' * needs_keras}{backend.title}{other}. {backend.how_to_install}"
        )
    return backend


def keras_backend() -> Backend:
    """That of the Keras which this process has imported."""
    return backend_named(sys.modules["keras"].backend.backend())


def would_load(backend: Backend) -> bool:
    """Whether Keras has this backend in this process, or would take it when it is imported."""
    return backend.name == (_loaded() or os.environ.get("KERAS_BACKEND") or _configured())


def keras_settings() -> dict[str, Any]:
    """Those of keras.json, which Keras reads as it is imported."""
    file = Path(os.path.expanduser(os.environ.get("KERAS_HOME") or "~/.keras"), "keras.json")  # noqa: PTH111
    try:
        saved = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):  # Keras goes on without them too
        return {}
    if not isinstance(saved, dict):
        raise FloodmarkError(f"{file} holds no JSON object, so Keras cannot load. Delete it: Keras writes a new one.")
    return saved


def backend_named_in(code: str) -> BackendName | None:
    """The one that a program sets for Keras; without Keras, the framework that it imports."""
    backends = all_backends()
    if named := [x.name for name in _SETS_BACKEND.findall(code) for x in backends if x.name == name]:
        return named[-1]
    if _USES_KERAS_2_NAMES.search(code):
        return default_backend().name
    lines = re.findall(r"^\s*(?:import ([\w., ]+)|from (\w+))", code, re.MULTILINE)
    imported = {name.split()[0].partition(".")[0] for x in lines for name in "".join(x).split(",") if name.strip()}
    named_first = [x for x in backends if x.name in imported] + [x for x in backends if imported & {*x.libraries}]
    first = next(iter(named_first), None)
    return first.name if first and first.own_model and not any("keras" in name for name in imported) else None


def _loaded() -> str | None:
    return keras.backend.backend() if (keras := sys.modules.get("keras")) else None


def _configured() -> str:
    return str(keras_settings().get("backend", default_backend().name))
