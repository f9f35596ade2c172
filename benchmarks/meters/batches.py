"""The shapes and types of the batch that a built Keras model takes, on any backend."""

import runpy
from collections.abc import Callable
from typing import Any


def build(target: str) -> Any:
    path, function = target.rsplit(":", 1)
    return runpy.run_path(path)[function]()


def batch_for(model: Any, mode: str, batch: int, make: Callable[[tuple[int, ...], str], Any]) -> tuple[Any, ...]:
    """(x,) or (x, y). `make` gives an array of a shape and type."""
    groups = [[make((batch, *x.shape[1:]), x.dtype) for x in model.inputs]]
    if mode == "training":
        losses = model.loss if isinstance(model.loss, list) else [model.loss]
        sparse = [getattr(loss, "name", loss).startswith("sparse") for loss in losses]
        shapes = [(batch, *y.shape[1:]) for y in model.outputs]
        groups.append([make(y[:-1], "int32") if s else make(y, "float32") for y, s in zip(shapes, sparse, strict=True)])
    return tuple(group[0] if len(group) == 1 else group for group in groups)
