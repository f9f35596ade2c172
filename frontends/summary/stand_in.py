"""The layer that takes the place of a row whose inside is unknown."""

from math import prod
from typing import Any

import keras
from keras import ops

from floodmark.frontends.summary.table import Dims

_WIDTH = 8
_MOST_WEIGHTS = 16  # arrays; an optimizer's temporaries are as large as the largest


class StandIn(keras.layers.Layer):  # type: ignore[misc]
    """Has `params` weights, keeps `tensors` tensors of `spread` times its largest end, and gives `shapes`."""

    def __init__(
        self, shapes: list[Dims], params: int, frozen: int, tensors: int, spread: int, **options: object
    ) -> None:
        super().__init__(**options)
        self.shapes, self.tensors, self.spread = tuple(shapes), tensors, spread
        parts = max(1, min(tensors // 2, _MOST_WEIGHTS))
        for count, trainable in ((frozen, False), (params - frozen, True)):
            for part in range(min(parts, count)):
                self.add_weight((len(range(part, count, parts)),), "zeros", trainable=trainable)

    def compute_output_spec(self, inputs: object) -> Any:
        first = keras.tree.flatten(inputs)[0]
        return [keras.KerasTensor((first.shape[0], *self._sized(s, first)), self.compute_dtype) for s in self.shapes]

    def call(self, inputs: object) -> Any:
        flat = [ops.cast(x, self.compute_dtype) for x in keras.tree.flatten(inputs)]
        batch, shapes = ops.shape(flat[0])[0], [self._sized(shape, flat[0]) for shape in self.shapes]
        value = sum(map(_mean, flat)) + sum(ops.mean(weight) for weight in self.weights)
        if self.tensors:
            size = self.spread * max(prod(shape) for shape in (*shapes, *(x.shape[1:] for x in flat)))
            # Products, because a compiler would fuse elementwise ops and keep nothing.
            kernel = ops.broadcast_to(ops.mean(value), (_WIDTH, _WIDTH))
            hidden = ops.reshape(_spread(value, batch, (-(-size // _WIDTH) * _WIDTH,)), (-1, _WIDTH))
            for _ in range(self.tensors - 1):
                hidden = ops.relu(hidden @ kernel)
            value = _mean(ops.reshape(hidden, (batch, -1)))
        return [_spread(value, batch, shape) for shape in shapes]

    @staticmethod
    def _sized(shape: Dims, like: Any) -> tuple[int, ...]:
        """An open size is the input's on the same axis."""
        sizes = (*like.shape[1:], *(1,) * len(shape))
        return tuple(size or other for size, other in zip(shape, sizes, strict=False))


def _mean(x: Any) -> Any:
    return ops.mean(x, axis=list(range(1, len(x.shape)))) if len(x.shape) > 1 else x


def _spread(value: object, batch: object, shape: tuple[int, ...]) -> Any:
    return ops.broadcast_to(ops.reshape(value, (-1, *(1,) * len(shape))), (batch, *shape))
