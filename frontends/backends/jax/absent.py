"""Arrays that have a shape and no storage."""

from math import prod
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from floodmark.frontends.tracing.absence import AbsentWeight


class Absent(jax.ShapeDtypeStruct):  # type: ignore[misc]
    """JAX traces with it, and NumPy reads it as zeros."""

    variable: Any = None  # the one whose value it is

    def of(self, variable: object) -> "Absent":
        self.__dict__["variable"] = variable  # the base class lets no attribute change
        return self

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return np.zeros(self.shape, dtype or self.dtype)  # its pages take no RAM until they are written

    def __jax_array__(self) -> Any:
        return jnp.zeros(self.shape, self.dtype) if is_tracing() else self._refuse()

    def _refuse(self, *arguments: object) -> NoReturn:
        raise AbsentWeight("an array that was left out is used outside jax.jit")

    @property
    def nbytes(self) -> int:
        return int(prod(self.shape) * self.dtype.itemsize)

    def block_until_ready(self) -> "Absent":
        return self

    astype = reshape = __getitem__ = __add__ = __sub__ = __mul__ = __matmul__ = __truediv__ = _refuse


def is_tracing() -> bool:
    return isinstance(jnp.negative(0), jax.core.Tracer)
