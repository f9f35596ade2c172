"""The user's own classes and functions, from the module that --custom-objects names."""

import importlib
import sys
from pathlib import Path
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.tracing.user_code import blamed_on


def imported_objects(module: str | None) -> dict[str, Any]:
    """By name, with all that are registered with Keras."""
    import keras

    with blamed_on(f"Importing {module}"):
        names = vars(importlib.import_module(module)) if module else {}
    return dict(keras.saving.get_custom_objects() | names)


def find(custom: dict[str, Any], *names: object) -> Any:
    """The first of these that the user's own code defines, or None. A name may start with "package>"."""
    for name in (name for name in names if isinstance(name, str)):
        found = custom.get(name, custom.get(name.rpartition(">")[2]))
        package = str(getattr(found, "__module__", None)).partition(".")[0]
        # What the user's file merely imports, such as os.system, is not on offer.
        if callable(found) and package not in (*sys.stdlib_module_names, "keras", "tensorflow", "numpy", "None"):
            return found
    return None


def file_of(module: str) -> Path | None:
    """A module in the working folder counts as a file, as it would for `python -m`."""
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        if not Path(module).is_file():
            raise FloodmarkError(
                f"There is no file {module!r} for --custom-objects. Give a .py file or a module's name."
            )
        return Path(module)
    path = Path(module.replace(".", "/") + ".py")
    return path if module not in sys.modules and path.is_file() else None
