"""The machines that people rent, by their names."""

import re
import tomllib
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from floodmark.analyzer.hardware.cards import find_card
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.units import GIB, format_bytes


class Machine(NamedTuple):
    name: str
    card: Card
    gpus: int
    host_memory: int


@cache
def all_machines() -> list[Machine]:
    rows = tomllib.loads(files(__package__).joinpath("machines.toml").read_text(encoding="utf-8"))["machines"]
    return [_machine(name, *row) for name, row in rows.items()]


def _machine(name: str, card: str, gpus: int, ram: float) -> Machine:
    note = (
        f"{name} has {gpus} x {card} and {format_bytes(size := int(ram * GIB))} of RAM, of which its system takes some."
    )
    return Machine(name, replace(find_card(card), notes=(note,)), gpus, size)


def find_machine(name: str) -> Machine | None:
    return next((machine for machine in all_machines() if _key(machine.name) == _key(name)), None)


def _key(name: str) -> str:
    """SageMaker and Azure put a word ahead of it."""
    return re.sub(r"^(ml\.|standard_|google )|[^a-z0-9]", "", name.strip().lower())
