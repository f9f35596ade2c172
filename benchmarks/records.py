"""The measurements that are recorded in benchmarks/data, each file a list of cases."""

import json
from pathlib import Path
from typing import Any

DATA = Path(__file__).with_name("data")
Record = dict[str, Any]


def recorded(name: str) -> Any:
    return json.loads((DATA / f"{name}.json").read_text())


def write(name: str, cases: list[Record]) -> None:
    (DATA / f"{name}.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


def record(name: str, place: int, case: Record) -> None:
    cases = recorded(name)  # read anew, since another process may be measuring other cases
    cases[place] = case
    write(name, cases)


def chosen(name: str, words: list[str]) -> list[tuple[int, Record]]:
    """The cases whose JSON holds each word that is no flag."""
    words = [word for word in words if not word.startswith("--")]
    return [(at, case) for at, case in enumerate(recorded(name)) if all(word in json.dumps(case) for word in words)]
