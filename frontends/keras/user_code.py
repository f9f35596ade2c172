"""Runs a user's Python file as Python would, and leaves the interpreter as it was."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends import text
from floodmark.frontends.keras.environment import environment_kept
from floodmark.frontends.muting import STDOUT, muted

_USAGE_ERROR = 2  # the exit status of argparse and click
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).resolve().parents[1]))


class UserFile:
    """A Python file, with the modules beside it that it has imported."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.resolve().parent
        self.source = _decoded(text.read_bytes(path))
        self._code = _compile(self.source, path)
        self._modules: dict[str, ModuleType] = {}
        self._registered: tuple[dict[Any, Any], ...] = ({}, {})
        self.namespace: dict[str, Any] = {}
        self.finished = False

    def run(self, *, as_main: bool) -> None:
        """Fills `namespace`, as far as the file gets. Call it within `active`."""
        name = "__main__" if as_main else f"_floodmark_{self.path.stem}"
        module = self._modules[name] = ModuleType(name)
        module.__file__ = self._code.co_filename
        self.namespace = vars(module)
        sys.modules[name] = module  # dataclasses, pickle and AutoGraph look classes up there
        try:
            exec(self._code, self.namespace)
        except SystemExit as stop:
            if stop.code == _USAGE_ERROR:
                raise FloodmarkError(
                    f"{self.path} needs command-line arguments. Give them defaults, or use FILE.py:FUNCTION."
                ) from None
            if stop.code:
                raise
        self.finished = True

    @contextmanager
    def active(self) -> Iterator[None]:
        """Where the file's code may run."""
        with self._neighbours_importable(), self._classes_registered(), _process_kept():
            yield

    @contextmanager
    def _classes_registered(self) -> Iterator[None]:
        """What the file registers with Keras is there only while it is active."""
        from keras.src.saving.object_registration import GLOBAL_CUSTOM_NAMES, GLOBAL_CUSTOM_OBJECTS

        registries = [(registry, dict(registry)) for registry in (GLOBAL_CUSTOM_NAMES, GLOBAL_CUSTOM_OBJECTS)]
        for (registry, _), own in zip(registries, self._registered, strict=True):
            registry.update(own)
        try:
            yield
        finally:
            self._registered = tuple(dict(registry) for registry, _ in registries)
            for registry, before in registries:
                registry.clear()
                registry.update(before)

    @contextmanager
    def _neighbours_importable(self) -> Iterator[None]:
        """They are out of `sys.modules` at all other times."""
        state = sys.path[:], sys.argv, sys.dont_write_bytecode, sys.modules["__main__"]
        hidden = {name: sys.modules.pop(name) for name in self._namesakes()}
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._folder))
        sys.argv, sys.dont_write_bytecode = [str(self.path)], True
        try:
            yield
        finally:
            self._modules.update((name, sys.modules[name]) for name in self._neighbours())
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)
            sys.path[:], sys.argv, sys.dont_write_bytecode, sys.modules["__main__"] = state

    def _namesakes(self) -> list[str]:
        """The caller's own modules that are named like a neighbour, and would stand in for it."""
        names = {entry.stem for entry in self._folder.iterdir() if entry.suffix == ".py" or entry.is_dir()}
        return _with_submodules({name for name in names & sys.modules.keys() if _is_users_module(name)})

    def _neighbours(self) -> list[str]:
        names = [name for name in self._namesakes() if "." not in name]
        return _with_submodules({name for name in names if Path(_location(name)).parent == self._folder})


@contextmanager
def _process_kept() -> Iterator[None]:
    """Restores the folder and the environment, and drops what goes straight to standard output, as from os.system."""
    with environment_kept(), chdir("."), muted(STDOUT):
        os.environ["MPLBACKEND"] = "Agg"  # or plt.show() would wait for its window to close
        yield


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Turns what a user's code raises into an error that names the line."""
    try:
        yield
    except FloodmarkError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        raise FloodmarkError(f"{culprit} failed{place}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """One line. Keras puts the cause of a nested failure after a dump of the config."""
    message = text.normalise(str(error)).rpartition("Exception encountered: ")[2].partition("Arguments received")[0]
    message = " ".join(message.split())
    return f"{type(error).__name__}: {message[:300]}{'...' if len(message) > 300 else ''}".removesuffix(": ")


def _decoded(data: bytes) -> str:
    """As Python reads it. What Python would refuse, such as a script saved as UTF-16, is read as other text is."""
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeDecodeError):
        return text.decode(data)


def _compile(source: str, path: Path) -> CodeType:
    try:
        return compile(source, str(path.resolve()), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise FloodmarkError(f"{path} is not valid Python: {error.msg}, line {error.lineno}.") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FloodmarkError(f"{path} is not valid Python: {describe(error)}") from None


def _is_users(filename: str) -> bool:
    installed = "site-packages" in filename or "dist-packages" in filename
    return filename[:1] not in ("", "<") and not installed and not str(Path(filename).resolve()).startswith(_LIBRARIES)


def _is_users_module(name: str) -> bool:
    return name not in ("floodmark", "__main__") and _is_users(_location(name))


def _location(name: str) -> str:
    """A package's folder, or a module's file."""
    module = sys.modules[name]
    return next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None) or ""


def _with_submodules(names: set[str]) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] in names]
