"""The descriptor of a backend. Code asks it what a backend does, and never compares a backend's name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import get_args

from floodmark.analyzer.graph.step import BackendName, CardUse, RuntimeName, Step
from floodmark.analyzer.units import MIB

Version = tuple[int, int]


@dataclass(frozen=True)
class Backend:
    """Its folder under frontends/backends has this as BACKEND, beside the modules that `part` loads."""

    name: BackendName  # also that of its package
    title: str
    extra: str  # of floodmark, which installs it
    versions: tuple[Version, Version]  # the oldest and the newest that were checked
    process_mib: Mapping[Version, int]  # resident after a tiny model has run: python -m benchmarks.programs process
    runtimes: Mapping[RuntimeName, str]  # the classes that model them, under analyzer.runtimes; the usual one first
    own_model: str = ""  # the class of the models that it has without Keras, as "module:name"
    device_count_variable: str = ""  # with it, the CPU shows as several devices
    growth_settings: tuple[tuple[str, str], ...] = ()  # variables, with values under which it takes its pool as needed
    limit_variable: str = ""  # of its pool, in MiB
    libraries: tuple[str, ...] = ()  # that are built on it, so a program which imports one is its own
    # How Keras works on it:
    has_graph_mode: bool = False  # it has graphs, tapes, variables and an input pipeline of its own, which Keras uses
    is_eager: bool = False  # Python runs each trip of a loop
    shards_in_trace: bool = False  # one trace holds the step of all cards

    @property
    def is_installed(self) -> bool:
        return find_spec(self.name) is not None

    @property
    def how_to_install(self) -> str:
        return f'In floodmark\'s folder, run: pip install ".[{self.extra}]"'

    def note_pool(self, use: CardUse) -> None:
        """As the environment has it, where a program's own settings are put too."""
        use.pool_grows = any(os.environ.get(name, "").lower() == value for name, value in self.growth_settings)
        use.pool_limit = int(limit) * MIB if (limit := os.environ.get(self.limit_variable, "")).isdecimal() else 0

    def part(self, module: str) -> ModuleType:
        """`tracer` traces Keras models, `follower` and `libraries` follow programs, `own_models` an `own_model`."""
        return import_module(f"floodmark.frontends.backends.{self.name}.{module}")


def backend_named(name: BackendName) -> Backend:
    backend: Backend = import_module(f"floodmark.frontends.backends.{name}").BACKEND
    return backend


def all_backends() -> list[Backend]:
    """Keras's default first."""
    return list(map(backend_named, get_args(BackendName)))


def default_backend() -> Backend:
    return backend_named(get_args(BackendName)[0])


def backend_of(step: Step, asked: BackendName | None = None) -> Backend:
    """Keras's default for a step that has none."""
    return backend_named(name) if (name := step.origin.backend or asked) else default_backend()
