"""Loads TensorFlow quietly, and keeps a trace in the caller's process from touching the caller's threads."""

import contextlib
import importlib
import importlib.util
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from copy import copy

import numpy as np

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.progress import announce
from floodmark.frontends.keras.versions import newer_versions, refuse_old_versions
from floodmark.frontends.muting import STDERR, muted, thread_muted
from floodmark.frontends.patching import wrapped_here

NEEDS_EXTRA = 'Keras models need TensorFlow. In floodmark\'s folder, run: pip install ".[keras]"'
# For a process that exists only to analyse: it needs no GPU, and models TensorFlow whatever Keras is set to.
ONLY_TO_ANALYSE = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1", "TF_ENABLE_ONEDNN_OPTS": "0"}

_RANGE_OF_SEEDS = 1, 10**9  # as Keras asks for one
# Replacements must be undone in the reverse of the order in which they were made.
_LOCK = threading.RLock()


def load_tensorflow() -> None:
    with _LOCK:
        if not (sys.modules.get("keras") and sys.modules.get("tensorflow")):
            _import_quietly()
        if (backend := sys.modules["keras"].backend.backend()) != "tensorflow":
            raise _wrong_backend(backend)
        refuse_old_versions()
        try:
            importlib.import_module("floodmark.frontends.keras.internals")
        except (ImportError, AttributeError) as error:
            causes = " ".join(newer_versions())
            raise FloodmarkError(
                f"floodmark cannot work with this TensorFlow and Keras: {error}. {causes} "
                'Upgrade floodmark, or run: pip install -c constraints.txt ".[keras]"'
            ) from error


def _import_quietly() -> None:
    if not (importlib.util.find_spec("tensorflow") and importlib.util.find_spec("keras")):
        raise FloodmarkError(NEEDS_EXTRA)
    if (backend := os.environ.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
        raise _wrong_backend(backend)
    announce("Loading TensorFlow")
    try:
        with _environment_kept(), _native_logs_muted():  # some of its C++ logs precede its log level
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            importlib.import_module("tensorflow").config.list_physical_devices()
            importlib.import_module("keras")
    except ImportError as error:
        raise FloodmarkError(f'TensorFlow does not load: {error}. Reinstall it with: pip install ".[keras]"') from error


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    environment = dict(os.environ)
    try:
        yield
    finally:
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)


def _wrong_backend(backend: str) -> FloodmarkError:
    return FloodmarkError(
        f"Keras is set to its {backend} backend, and floodmark models TensorFlow. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported, or use the floodmark command, which does."
    )


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """One model at a time, in a fresh Keras session, with this thread's prints and warnings dropped."""
    load_tensorflow()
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
    try:
        yield
    finally:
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
