"""Loads Keras quietly, and keeps a trace in the caller's process from touching the caller's threads."""

import contextlib
import importlib
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from copy import copy
from typing import cast

import numpy as np

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.step import BackendName
from floodmark.analyzer.progress import announce
from floodmark.frontends.files.formats import MAX_LAYERS
from floodmark.frontends.frameworks import versions
from floodmark.frontends.frameworks.backend import Backend
from floodmark.frontends.frameworks.choice import (
    choose_backend,
    keras_backend,
    would_load,
)
from floodmark.frontends.keras.built import Tracer
from floodmark.frontends.tracing.muting import STDERR, muted, thread_muted
from floodmark.frontends.tracing.patching import wrapped_here

# For a process that exists only to analyse: it needs no GPU.
ONLY_TO_ANALYSE = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "TF_ENABLE_ONEDNN_OPTS": "0"}

_RANGE_OF_SEEDS = 1, 10**9  # as Keras asks for one
# Replacements must be undone in the reverse of the order in which they were made.
_LOCK = threading.RLock()
_AT_IMPORT: set[tuple[str, str]] = set()  # the settings, if it was floodmark that imported Keras


def load_keras(asked: BackendName | None = None) -> None:
    with _LOCK:
        backend = choose_backend(asked)
        if is_first := not sys.modules.get("keras"):
            import_quietly(backend, "keras")
        if not would_load(backend):
            raise FloodmarkError(
                f"Keras has its {sys.modules['keras'].backend.backend()} backend in this process, and so has a live "
                f"model or builder. For {backend.name}, give a file, such as model.keras or FILE.py:FUNCTION."
            )
        versions.refuse_old_versions(backend, versions.KERAS)
        try:
            tracer()
        except (ImportError, AttributeError) as error:
            causes = " ".join(versions.newer_versions(backend, versions.KERAS))
            raise FloodmarkError(
                f"floodmark cannot work with this {backend.title} and Keras: {error}. {causes} "
                "Upgrade floodmark, or install the versions in its constraints.txt."
            ) from error
        if is_first:
            _AT_IMPORT.update(_settings())


def settings_changed() -> list[tuple[str, str]] | None:
    """How the settings of Keras and its backend differ from those of a fresh process, where that is known; or else all.

    None if one is an object of the caller's, which has no lasting description.
    """
    if not sys.modules.get("keras"):
        return []
    load_keras()
    changed = sorted(_settings() ^ _AT_IMPORT)
    return None if any(" at 0x" in value or "<class " in value for _, value in changed) else changed


def _settings() -> set[tuple[str, str]]:
    from floodmark.frontends.keras import internals

    return {(name, repr(value)) for name, value in (internals.settings_in_force() | tracer().settings()).items()}


def tracer() -> Tracer:
    """That of the backend which Keras has loaded."""
    return cast(Tracer, keras_backend().part("tracer"))


def import_quietly(backend: Backend, *others: str) -> None:
    """The backend's package, and then the others."""
    announce(f"Loading {backend.title}")
    try:
        with _environment_kept(), _native_logs_muted():  # some of TensorFlow's C++ logs precede its log level
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            os.environ["KERAS_BACKEND"] = backend.name
            package = importlib.import_module(backend.name)
            if backend.has_graph_mode:  # it looks for its devices on first use, and is loud about it
                package.config.list_physical_devices()
            for name in others:
                importlib.import_module(name)
    except ImportError as error:
        raise FloodmarkError(f"{backend.title} does not load: {error}. {backend.how_to_install}") from error


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    environment = dict(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)


@contextlib.contextmanager
def isolated(backend: BackendName | None = None) -> Iterator[None]:
    """One model at a time, in a fresh Keras session, with this thread's prints and warnings dropped."""
    load_keras(backend)
    with _LOCK, _fresh_keras_state(), _own_random_numbers(), thread_muted(), _logs_dropped(), _native_logs_muted():
        yield


def _is_alone() -> bool:
    """What belongs to the whole process may be changed only where no other thread could notice."""
    return threading.active_count() == 1


def _native_logs_muted() -> contextlib.AbstractContextManager[object]:
    return muted(STDERR) if _is_alone() else contextlib.nullcontext()


@contextlib.contextmanager
def _fresh_keras_state() -> Iterator[None]:
    """Layer numbering restarts, so that a rebuilt model keeps its names; the caller's settings still apply."""
    import keras

    from floodmark.frontends.keras import internals

    state = internals.thread_state()
    saved, floatx, layout = dict(state), keras.config.floatx(), keras.config.image_data_format()
    # Keras changes its lists and tables in place, and the caller's must come back as they were.
    state.update({name: copy(value) for name, value in saved.items() if isinstance(value, list | dict | set)})
    for name in internals.STATE_OF_A_SESSION:
        state.pop(name, None)
    depth = sys.getrecursionlimit()
    sys.setrecursionlimit(depth + MAX_LAYERS)  # Keras recurses along a chain of layers
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        state.clear()
        state.update(saved)
        keras.config.set_floatx(floatx)
        keras.config.set_image_data_format(layout)


@contextlib.contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Keras would draw its seeds from the caller's generator. A builder may seed that, which is undone if it can be."""
    own, python_state, numpy_state, alone = random.Random(0), random.getstate(), np.random.get_state(), _is_alone()

    def draw(original: Callable[[int, int], int], a: int, b: int) -> int:
        return own.randint(*_RANGE_OF_SEEDS) if (a, b) == _RANGE_OF_SEEDS else original(a, b)

    try:
        with wrapped_here((random, "randint"), draw):
            yield
    finally:
        if alone:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def _logs_dropped() -> Iterator[None]:
    thread = threading.get_ident()

    def is_foreign(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with contextlib.ExitStack() as undo:
        undo.enter_context(wrapped_here((warnings, "warn"), lambda *arguments, **keywords: None))
        for logger in map(logging.getLogger, ("tensorflow", "absl")):
            logger.addFilter(is_foreign)
            undo.callback(logger.removeFilter, is_foreign)
        yield
