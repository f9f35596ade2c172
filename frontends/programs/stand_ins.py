"""Arrays that have a shape, read as zeros, and take no memory."""

import contextlib
import os
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.programs.dry_run import Ended

LARGEST_REAL_ARRAY = 64 * MIB


def array(shape: Shape, dtype: Any) -> Any:
    if prod(shape) * np.dtype(dtype).itemsize <= LARGEST_REAL_ARRAY:
        return np.zeros(shape, dtype)
    return np.broadcast_to(np.zeros((), dtype), shape).view(LargeZeros)


class LargeZeros(np.ndarray[Any, Any]):
    """All its elements are one. What would write them out gives another stand-in, or else ends the program."""

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        options.pop("out", None)
        if method == "__call__" and ufunc.signature is None:
            shape = np.broadcast_shapes(*map(np.shape, operands))
            return array(shape, ufunc(*map(_corner, operands), **options).dtype)
        if method == "reduce":
            return self._reduced(
                ufunc.reduce(_corner(self), **options), options.get("axis", 0), options.get("keepdims")
            )
        raise self._too_large(ufunc.__name__)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function.__name__ in ("concatenate", "stack", "vstack", "hstack", "sort", "argsort", "where", "dot"):
            raise self._too_large(function.__name__)
        if function in (np.savez, np.savez_compressed, np.savetxt):  # these can leave no hole, as np.save does
            return function(*map(_first_row, arguments), **{name: _first_row(x) for name, x in options.items()})
        return super().__array_function__(function, types, arguments, options)

    def argmax(self, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduced(np.intp(0), axis, keepdims)

    argmin = argmax

    def astype(self, dtype: object, *arguments: object, **options: object) -> Any:
        return array(self.shape, dtype)

    def copy(self, order: object = "C") -> Any:
        return self

    def flatten(self, order: object = "C") -> Any:
        return array((self.size,), self.dtype)

    ravel = flatten

    def __setitem__(self, index: object, value: object) -> None:
        """Its values mean nothing anyway."""

    def tofile(self, fid: Any, *arguments: object, **options: object) -> None:
        """Leaves a hole, which reads as zeros and takes no room."""
        with open(fid, "wb") if isinstance(fid, str | os.PathLike) else contextlib.nullcontext(fid) as file:  # noqa: PTH123
            file.truncate(file.seek(self.nbytes, os.SEEK_CUR))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return array, (self.shape, self.dtype)

    def _reduced(self, like: Any, axis: int | Sequence[int] | None, keepdims: object) -> Any:
        axes = {each % self.ndim for each in np.atleast_1d(range(self.ndim) if axis is None else axis)}
        shape = tuple(1 if at in axes else size for at, size in enumerate(self.shape) if keepdims or at not in axes)
        return array(shape, like.dtype)[()]

    def _too_large(self, function: str) -> Ended:
        return Ended(f"numpy.{function} would work on {format_bytes(self.nbytes)} of stand-ins")


def _first_row(x: object) -> Any:
    return np.asarray(x[:1]) if isinstance(x, LargeZeros) else x


def _corner(operand: Any) -> Any:
    return np.asarray(operand)[(slice(1),) * np.ndim(operand)] if np.ndim(operand) else operand
