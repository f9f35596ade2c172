"""The versions of Keras and its backends that are known to work, and the size of a process that has them."""

import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import NamedTuple

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.units import MIB
from floodmark.frontends.frameworks.backend import Backend, Version


class Package(NamedTuple):
    name: str
    title: str
    versions: tuple[Version, Version]


KERAS = Package("keras", "Keras", ((3, 8), (3, 16)))


def process_bytes(backend: Backend) -> int:
    """A version in between counts as the next that was measured."""
    measured = backend.process_mib
    return MIB * next((size for at, size in measured.items() if _minor(backend) <= at), measured[max(measured)])


def refuse_old_versions(*packages: Backend | Package) -> None:
    for package in packages:
        if _minor(package) < package.versions[0]:
            wanted = "{}.{}".format(*package.versions[0])
            raise FloodmarkError(
                f"{installed(package)} is older than {wanted}, the oldest that floodmark reads. "
                f'Run: pip install "{package.name}>={wanted}"'
            )


def newer_versions(*packages: Backend | Package) -> Iterator[str]:
    """A warning for each."""
    for package in packages:
        if _minor(package) > (newest := package.versions[1]):
            yield "{} is newer than {}.{}, the last that floodmark was checked with.".format(
                installed(package), *newest
            )


def keras_version(model: object = None) -> str:
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        return f"Keras {version('tf_keras')}"
    return installed(KERAS)


def installed(package: Backend | Package) -> str:
    return f"{package.title} {sys.modules[package.name].__version__}"


def _minor(package: Backend | Package) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules[package.name].__version__)[:2]))
