"""The shape and type of an array, whichever framework it belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Spec:
    shape: tuple[Any, ...]  # None where a size is open
    dtype: str = "float32"
    name: str | None = None


def spec_of(array: Any, name: str | None = None) -> Spec:
    return Spec(tuple(array.shape), dtype_name(array.dtype), name)


def dtype_name(dtype: Any) -> str:
    dtype = np.dtype(dtype) if isinstance(dtype, type) else dtype
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
