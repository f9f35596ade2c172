"""What a Keras step holds throughout: weights, slots and the batch."""

import re
from typing import Any

from keras import tree

from floodmark.analyzer.graph.ops import Category, Tensor
from floodmark.frontends.keras.compiling import slots_of, stored
from floodmark.frontends.keras.layers import Layers
from floodmark.frontends.tracing.specs import dtype_name

Residents = dict[int, tuple[Any, Tensor]]  # variables as they are `stored`, with their tensors, by id


def variables_of(layers: list[Any], optimizers: list[Any], tags: Layers) -> Residents:
    """The weights and slots, used by this step or not.

    Any other variable that the step uses, such as a metric's or a seed, counts as scratch.
    """
    weights = [weight for layer in layers for weight in layer.weights]
    found = [resident(stored(weight), _path(weight), "weights", tags.owner(stored(weight))) for weight in weights]
    # An optimizer names a slot after its variable.
    owners = {tensor.name.replace("/", "_"): tensor.layer for _, tensor in found}
    for optimizer in optimizers:
        for slot in slots_of(optimizer):
            words = re.split("[/_]", slot.name.removesuffix(":0"))
            stems = ("_".join(words[first : len(words) - last]) for first in range(3) for last in range(4))
            layer = next((owners[stem] for stem in stems if stem in owners), "")
            found.append(resident(stored(slot), _path(slot), "optimizer_state", layer))
    return {id(variable): (variable, tensor) for variable, tensor in found}


def resident(variable: Any, name: str, category: Category, layer: str) -> tuple[Any, Tensor]:
    return variable, Tensor(name, tuple(variable.shape), dtype_name(variable.dtype), category, layer)


def _path(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def batch_tensors(data: object, layers: set[str]) -> list[Tensor]:
    parts = data if isinstance(data, tuple) else (data,)
    tensors = []
    for part_name, part in zip(("input", "labels", "sample_weights"), parts, strict=False):
        for spec in filter(None, tree.flatten(part)):
            layer = spec.name if spec.name in layers else ""
            tensors.append(Tensor(spec.name or part_name, tuple(spec.shape), spec.dtype, "inputs", layer))
            tensors[-1].role = "labels" if "labels" in (part_name, spec.name) else None
    return tensors
