"""What a program holds at a moment: the variables of its layers and optimizers, and the results of its predictions."""

import gc
import weakref
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from floodmark.analyzer.graph import Tensor
from floodmark.frontends.keras.compiling import optimizer_classes, stored
from floodmark.frontends.keras.layers import Layers
from floodmark.frontends.keras.residents import Residents, variables_of
from floodmark.frontends.patching import wrap


class Holdings:
    def __init__(self) -> None:
        self._layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._results: list[tuple[weakref.ref[Any], Tensor]] = []

    def watch(self, keras: Any) -> None:
        optimizers = (((cls, "__init__"), self._optimizers) for cls in optimizer_classes(keras))
        for hook, found in (((keras.layers.Layer, "add_weight"), self._layers), *optimizers):

            def note(original: Any, owner: Any, *arguments: Any, found: Any = found, **options: Any) -> Any:
                found[id(owner)] = owner
                return original(owner, *arguments, **options)

            wrap(hook, note)

    def add_result(self, array: Any, tensor: Tensor) -> None:
        self._results = [
            *((kept, old) for kept, old in self._results if kept() is not None),
            (weakref.ref(array), tensor),
        ]

    def results(self) -> list[Tensor]:
        return [tensor for kept, tensor in self._results if kept() is not None]

    def count(self) -> int:
        """A cheap sign that more is held than before."""
        return len(self._layers) + len(self._optimizers)

    def variables(self, tags: Layers, collect: bool = True) -> Residents:
        """A model that was dropped is taken to be collected by now."""
        if collect:
            gc.collect()
        tags.find_owners()
        layers = [layer for layer in self._layers.values() if not hasattr(layer, "layers") or layer.built]
        return variables_of(layers, list(self._optimizers.values()), tags)

    def beside(self, own: Collection[Any]) -> list[Tensor]:
        """The variables that are not among a step's own."""
        taken = {id(stored(variable)) for variable in own}
        others = (tensor for key, (_, tensor) in self.variables(Layers()).items() if key not in taken)
        return [replace(tensor, role="earlier") for tensor in others]
