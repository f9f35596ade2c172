"""Arrays and tensors that have a shape, read as zeros, and take no memory."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf

from floodmark.analyzer.graph import Shape
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.keras import internals
from floodmark.frontends.programs.seal import NO_RESERVE, Ended

LARGEST_REAL_ARRAY = 64 * MIB
_BUFFER_SLOT, _GET_BUFFER = 20, 1  # tp_as_buffer among the words of a PyTypeObject; Py_bf_getbuffer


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
        return super().__array_function__(function, types, arguments, options)

    def argmax(self, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduced(np.intp(0), axis, keepdims)

    argmin = argmax

    def astype(self, dtype: Any, *arguments: Any, **options: Any) -> Any:
        return array(self.shape, dtype)

    def copy(self, order: Any = "C") -> Any:
        return self

    def flatten(self, order: Any = "C") -> Any:
        return array((self.size,), self.dtype)

    ravel = flatten

    def __setitem__(self, index: Any, value: Any) -> None:
        """Its values mean nothing anyway."""

    def _reduced(self, like: Any, axis: int | Sequence[int] | None, keepdims: object) -> Any:
        axes = {each % self.ndim for each in np.atleast_1d(range(self.ndim) if axis is None else axis)}
        shape = tuple(1 if at in axes else size for at, size in enumerate(self.shape) if keepdims or at not in axes)
        return array(shape, like.dtype)[()]

    def _too_large(self, function: str) -> Ended:
        return Ended(f"numpy.{function} would work on {format_bytes(self.nbytes)} of stand-ins")


def _corner(operand: Any) -> Any:
    return np.asarray(operand)[(slice(1),) * np.ndim(operand)] if np.ndim(operand) else operand


def tensor(shape: Shape, dtype: Any) -> Any:
    """An EagerTensor on borrowed memory. No kernel may read it unless `is_readable` says so."""
    if dtype == tf.variant:
        return internals.run_op("OptionalNone", 1, [], ())[0]
    if dtype == tf.string or not prod(shape):
        return tf.constant(np.zeros(shape, dtype.as_numpy_dtype if dtype != tf.string else "S1"), dtype)
    carrier = np.dtype(bool if dtype.is_bool else "complex128" if dtype.size == 16 else f"int{8 * dtype.size}")
    strides = [carrier.itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape))]
    view = np.lib.stride_tricks.as_strided(_zeros()[:16].view(carrier), shape, strides)
    borrowed = tf.experimental.dlpack.from_dlpack(view.__dlpack__())
    if borrowed.dtype == dtype:
        return borrowed
    types = "T", borrowed.dtype.as_datatype_enum, "type", dtype.as_datatype_enum
    return internals.run_op("Bitcast", 1, [borrowed], types)[0]


def is_readable(size: int) -> bool:
    return size <= len(_zeros())


@cache
def _zeros() -> Any:
    """Pages that are never written take no memory, only addresses, of which a capped process has few."""
    if os.name == "posix":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            pages = mmap.mmap(-1, 2**38, mmap.MAP_PRIVATE | NO_RESERVE, mmap.PROT_READ)
            return np.asarray(_Writable(np.frombuffer(pages, np.uint8)))
    return np.frombuffer(mmap.mmap(-1, LARGEST_REAL_ARRAY), np.uint8)


class _Writable:
    """DLPack takes no array that admits to being read-only."""

    def __init__(self, base: Any) -> None:
        self.base = base
        self.__array_interface__ = {**base.__array_interface__, "data": (base.ctypes.data, False)}


def hide_tensors_memory() -> None:
    """NumPy would read a tensor through the buffer protocol, which Python code cannot replace. It then asks instead."""
    slot = ctypes.pythonapi.PyType_GetSlot
    slot.restype, slot.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_int)
    buffer = ctypes.c_void_p.from_address(id(internals.EagerTensor) + _BUFFER_SLOT * ctypes.sizeof(ctypes.c_void_p))
    if buffer.value and ctypes.c_void_p.from_address(buffer.value).value == slot(internals.EagerTensor, _GET_BUFFER):
        buffer.value = None
