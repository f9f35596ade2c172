"""How the keeper and the worker are started. Neither imports a framework before the isolation is in place."""

import json
import os
import sys
from typing import NoReturn, get_args

from floodmark.frontends.programs.isolation.scratch import Level, Scratch

_START = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); from {module} import {name}; {name}(*sys.argv[2:])"


def command_for_program() -> list[str]:
    """That of the keeper, with the user's choices from the environment."""
    from floodmark.analyzer.errors import FloodmarkError
    from floodmark.parsing import parse_size

    def chosen(name: str, choices: tuple[str, ...]) -> str:
        if (choice := os.environ.get(name) or choices[0]) not in choices:
            raise FloodmarkError(f"{name} must be one of {', '.join(choices)}, not {choice[:40]!r}.")
        return choice

    size = os.environ.get("FLOODMARK_SCRATCH")
    limit = parse_size(size, "FLOODMARK_SCRATCH") if size else 0
    strongest, network = (
        chosen("FLOODMARK_ISOLATION", get_args(Level)),
        chosen("FLOODMARK_NETWORK", ("downloads", "open")),
    )
    return [*_command("keep"), strongest, str(limit), network]


def command_for_builder() -> list[str]:
    """That of a worker which builds a model for floodmark, and runs no program."""
    return _command("work")


def _command(name: str) -> list[str]:
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    return [sys.executable, "-B", "-P", "-c", _START.format(module=__name__, name=name), path]


def keep(strongest: Level, limit: str, network: str) -> NoReturn:
    from floodmark.frontends.programs.isolation.keeper import Keeper

    levels: list[Level] = list(get_args(Level)) if sys.platform == "linux" else ["python"]
    weaker = levels[levels.index(strongest) :] if strongest in levels else levels
    sys.exit(Keeper(_command("work"), int(limit), network == "open").run(weaker))


def work(described: str = "", keeper: str = "") -> NoReturn:
    from floodmark.frontends.programs.isolation import entry

    scratch = entry.enter(Scratch.from_json(described), int(keeper)) if described else None
    from floodmark.frontends.programs import worker

    worker.main(scratch)
