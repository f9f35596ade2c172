"""The versions of TensorFlow and Keras that are known to work. This module loads without them."""

import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB

SUPPORTED = {"tensorflow": ((2, 18), (2, 22)), "keras": ((3, 8), (3, 16))}
_TITLES = {"tensorflow": "TensorFlow", "keras": "Keras"}
# Resident MiB after a tiny model has run, by TensorFlow's version: python -m benchmarks.programs process.
_PROCESS = {(2, 18): 484, (2, 20): 536, (2, 22): 672}


def process_bytes() -> int:
    """A version in between counts as the next that was measured."""
    return MIB * next(
        (size for version, size in _PROCESS.items() if _minor("tensorflow") <= version), max(_PROCESS.values())
    )


def refuse_old_versions() -> None:
    for name, (oldest, _) in SUPPORTED.items():
        if _minor(name) < oldest:
            wanted = "{}.{}".format(*oldest)
            raise FloodmarkError(
                f"{_installed(name)} is older than {wanted}, the oldest that floodmark reads. "
                f'Run: pip install "{name}>={wanted}"'
            )


def newer_versions() -> Iterator[str]:
    """A warning for each."""
    for name, (_, newest) in SUPPORTED.items():
        if _minor(name) > newest:
            yield "{} is newer than {}.{}, the last that floodmark was checked with.".format(_installed(name), *newest)


def keras_version(model: Any = None) -> str:
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        return f"Keras {version('tf_keras')}"
    return _installed("keras")


def runtime_version(model: Any = None) -> str:
    return f"{_installed('tensorflow')}, {keras_version(model)}"


def _installed(name: str) -> str:
    return f"{_TITLES[name]} {sys.modules[name].__version__}"


def _minor(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules[name].__version__)[:2]))
