"""Replaces a function of a library, for good or for one thread and a while."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import wrapt

Hook = tuple[Any, str]  # a class or module, and the name of a function of it
Original = Callable[..., Any]  # a library's function, as its wrapper is given it
Wrapper = Callable[..., Any]  # it is given the original, and then the call's arguments


class _Builtin(functools.partial[Any]):
    """Like the native function that it replaces, it does not become a method in a class, and is pickled by name."""

    def __get__(self, *_: object) -> "_Builtin":
        return self

    def __reduce__(self) -> Any:
        return vars(self)["__name__"]


def wrap(hook: Hook, wrapper: Wrapper) -> None:
    (owner, name), original = hook, getattr(*hook)

    def function(*arguments: object, **keywords: object) -> Any:
        return wrapper(original, *arguments, **keywords)

    is_builtin = inspect.ismodule(owner) and (inspect.isbuiltin(original) or isinstance(original, _Builtin))
    replacement = functools.update_wrapper(_Builtin(function) if is_builtin else function, original, updated=())
    vars(replacement)["autograph_info__"] = None  # or AutoGraph would rewrite the wrapper as a user's code
    if is_builtin:
        vars(replacement).update(__module__=owner.__name__, __name__=name)
    elif inspect.isfunction(original):  # Keras reads its own methods with getfullargspec, which ignores `wraps`
        vars(replacement)["__signature__"] = inspect.signature(original)
    setattr(owner, name, replacement)


def wrap_everywhere(package: str, function: Any, wrapper: Wrapper) -> None:
    """Under each name that the modules of a package, as far as they are loaded, have for it."""
    home, name = sys.modules[function.__module__], function.__name__
    wrap((home, name), wrapper)
    for module in [x for path, x in sys.modules.items() if package in path.split(".")]:
        if vars(module).get(name) is function:
            setattr(module, name, getattr(home, name))


def skip(hook: Hook, result: object = None) -> None:
    wrap(hook, lambda *arguments, **keywords: result)


def do_nothing(*arguments: object, **keywords: object) -> None:
    """A wrapper that leaves the call out."""


def when_imported(module: str, name: str, wrapper: Wrapper) -> None:
    """Wraps a library's function, such as "File.__init__", if the program imports a version that has it."""

    def install(owner: object) -> None:
        *owners, last = name.split(".")
        for each in owners:
            owner = getattr(owner, each, None)
        if isinstance(method := inspect.getattr_static(owner, last, None), classmethod | staticmethod):
            wrap((plain := SimpleNamespace(function=method.__func__), "function"), wrapper)
            setattr(owner, last, type(method)(plain.function))
        elif hasattr(owner, last):
            wrap((owner, last), wrapper)

    wrapt.register_post_import_hook(install, module)


@contextlib.contextmanager
def _restored(hook: Hook) -> Iterator[None]:
    owner, name = hook
    own = vars(owner).get(name, hook)
    try:
        yield
    finally:
        delattr(owner, name) if own is hook else setattr(owner, name, own)


@contextlib.contextmanager
def replaced(hook: Hook, value: object) -> Iterator[None]:
    with _restored(hook):
        setattr(*hook, value)
        yield


@contextlib.contextmanager
def wrapped(hook: Hook, wrapper: Wrapper) -> Iterator[None]:
    with _restored(hook):
        wrap(hook, wrapper)
        yield


def wrapped_here(hook: Hook, wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Other threads, which may be using the library, still get the original."""
    thread = threading.get_ident()

    def dispatch(original: Any, /, *arguments: object, **keywords: object) -> object:
        if threading.get_ident() == thread:
            return wrapper(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    return wrapped(hook, dispatch)
