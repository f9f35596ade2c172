"""The versions of Keras and its backends that are known to work. This module loads without them."""

import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB
from floodmark.frontends.backends import TITLES, loaded_backend

SUPPORTED = {
    "tensorflow": ((2, 18), (2, 22)),
    "jax": ((0, 7), (0, 10)),
    "torch": ((2, 9), (2, 13)),
    "keras": ((3, 8), (3, 16)),
}
_TITLES = {**TITLES, "keras": "Keras"}
# Resident MiB after a tiny model has run, by TensorFlow's version: python -m benchmarks.programs process.
_PROCESS = {(2, 18): 484, (2, 20): 536, (2, 22): 672}
_OTHER_PROCESSES = {"jax": 385, "torch": 503}  # the same, for JAX 0.10 and PyTorch 2.13


def process_bytes(backend: str | None = None) -> int:
    """A version of TensorFlow in between counts as the next that was measured."""
    if size := _OTHER_PROCESSES.get(backend or loaded_backend() or ""):
        return MIB * size
    return MIB * next(
        (size for version, size in _PROCESS.items() if _minor("tensorflow") <= version), max(_PROCESS.values())
    )


def refuse_old_versions(*names: str) -> None:
    for name, (oldest, _) in _ranges(names):
        if _minor(name) < oldest:
            wanted = "{}.{}".format(*oldest)
            raise FloodmarkError(
                f"{installed(name)} is older than {wanted}, the oldest that floodmark reads. "
                f'Run: pip install "{name}>={wanted}"'
            )


def newer_versions(*names: str) -> Iterator[str]:
    """A warning for each."""
    for name, (_, newest) in _ranges(names):
        if _minor(name) > newest:
            yield "{} is newer than {}.{}, the last that floodmark was checked with.".format(installed(name), *newest)


def _ranges(names: tuple[str, ...]) -> list[tuple[str, tuple[tuple[int, int], tuple[int, int]]]]:
    """Of these packages, or else of Keras and its backend."""
    return [(name, SUPPORTED[name]) for name in names or (loaded_backend() or "tensorflow", "keras")]


def keras_version(model: Any = None) -> str:
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        return f"Keras {version('tf_keras')}"
    return installed("keras")


def runtime_version(model: Any = None) -> str:
    return f"{installed(loaded_backend() or 'tensorflow')}, {keras_version(model)}"


def installed(name: str) -> str:
    return f"{_TITLES[name]} {sys.modules[name].__version__}"


def _minor(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules[name].__version__)[:2]))
