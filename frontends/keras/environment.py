"""Loads TensorFlow quietly, and shields the caller's process from what building a model does."""

import contextlib
import importlib
import importlib.util
import io
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from copy import copy

import numpy as np

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.progress import announce
from floodmark.frontends.muting import STDERR, muted

NEEDS_EXTRA = 'Keras models need TensorFlow. In floodmark\'s folder, run: pip install ".[keras]"'

# Tracing swaps process-wide state: standard output, warning filters, random generators.
_LOCK = threading.RLock()


def load_tensorflow() -> None:
    with _LOCK:
        if not (sys.modules.get("keras") and sys.modules.get("tensorflow")):
            _import_quietly()
        if (backend := sys.modules["keras"].backend.backend()) != "tensorflow":
            raise _wrong_backend(backend)


def _import_quietly() -> None:
    if not (importlib.util.find_spec("tensorflow") and importlib.util.find_spec("keras")):
        raise FloodmarkError(NEEDS_EXTRA)
    if (backend := os.environ.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
        raise _wrong_backend(backend)
    announce("Loading TensorFlow")
    try:
        with environment_kept(), muted(STDERR):  # some of its C++ logs precede its log level
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            importlib.import_module("tensorflow").config.list_physical_devices()
            importlib.import_module("keras")
    except ImportError as error:
        raise FloodmarkError(f'TensorFlow does not load: {error}. Reinstall it with: pip install ".[keras]"') from error


@contextlib.contextmanager
def environment_kept() -> Iterator[None]:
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
    """One model at a time, in a fresh Keras session, with prints and warnings dropped."""
    load_tensorflow()
    with _LOCK, _fresh_keras_state(), _random_state_kept(), _silenced(), muted(STDERR):
        yield


@contextlib.contextmanager
def _fresh_keras_state() -> Iterator[None]:
    """Layer numbering restarts, so that a rebuilt model keeps its names; the caller's settings still apply."""
    import keras
    from keras.src.backend.common import global_state

    state = vars(global_state.GLOBAL_STATE_TRACKER)
    saved, floatx, layout = dict(state), keras.config.floatx(), keras.config.image_data_format()
    # Keras changes its lists and tables in place, and the caller's must come back as they were.
    state.update({name: copy(value) for name, value in saved.items() if isinstance(value, list | dict | set)})
    for name in ("object_name_uids", "global_seed_generator", "name_scope_stack", "uninitialized_variables"):
        state.pop(name, None)
    try:
        yield
    finally:
        state.clear()
        state.update(saved)
        keras.config.set_floatx(floatx)
        keras.config.set_image_data_format(layout)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)  # initializers draw their seeds from it
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    loggers = {logger: logger.disabled for logger in map(logging.getLogger, ("tensorflow", "absl"))}
    for logger in loggers:
        logger.disabled = True
    try:
        sink = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", errors="replace")
        with (
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        for logger, disabled in loggers.items():
            logger.disabled = disabled
