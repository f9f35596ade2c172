"""The tree of a model's layers and modules, by which the page adds up what is alive."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from floodmark.analyzer.graph.step import Layer

ROOT = 0
_PART = re.compile(r"[^./]+")


class Module(NamedTuple):
    name: str  # within its parent
    parent: int
    type: str = ""


class Modules:
    """Keras's layers nest by their depth. Any other name is a path, such as `encoder.layer.0` or `block/conv`."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.modules = [Module("", ROOT)]  # each after its parent
        self._children: dict[tuple[int, str], int] = {}
        self._numbers: dict[str, int] = {}
        is_one_model = sum(layer.depth == 0 for layer in layers) == 1  # which is then no level of its own
        outer: list[int] = []
        for layer in layers:
            del outer[layer.depth :]
            if outer:
                parent = ROOT if is_one_model and len(outer) == 1 else outer[-1]
                self._numbers[layer.name] = self._child(parent, layer.name.rpartition("/")[2])
            outer.append(number := self.number_of(layer.name))
            self.modules[number] = self.modules[number]._replace(type=layer.type)

    def number_of(self, layer: str) -> int:
        if layer not in self._numbers:
            self._numbers[layer] = self._descend(_PART.findall(layer) or [layer or "(no layer)"])
        return self._numbers[layer]

    def _descend(self, path: Iterable[str]) -> int:
        number = ROOT
        for name in path:
            number = self._child(number, name)
        return number

    def _child(self, parent: int, name: str) -> int:
        if (parent, name) not in self._children:
            self._children[parent, name] = len(self.modules)
            self.modules.append(Module(name, parent))
        return self._children[parent, name]
