"""Keras 2 saved a TensorFlow function that was applied to a layer's output as a layer, by the function's name."""

import operator
import sys
from functools import reduce
from typing import Any

import keras

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.frameworks.choice import keras_backend

_ARITHMETIC = ("math.", "nn.", "linalg.", "signal.")
_ARRAY_FUNCTIONS = """
    broadcast_to cast clip_by_value concat convert_to_tensor einsum expand_dims fill gather gather_nd identity
    image.resize image.extract_patches image.flip_left_right image.per_image_standardization norm one_hot ones ones_like
    pad random.normal random.uniform range repeat reshape reverse roll shape slice split squeeze stack stop_gradient
    strided_slice tensordot tile transpose unstack where zeros zeros_like
""".split()
_OPERATORS: dict[str, Any] = {
    "__operators__.add": lambda x, y, name=None: x + y,
    "__operators__.eq": lambda self, other: operator.eq(self, other),
    "__operators__.ne": lambda self, other: operator.ne(self, other),
    "__operators__.getitem": lambda tensor, slice_spec, var=None: tensor[_index(slice_spec)],
}


class OpLayer(keras.layers.Layer):  # type: ignore[misc]
    """Called on the tensors among the function's arguments, which `bind` has told it of."""

    def __init__(self, function: str, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.function = _function(function)

    def bind(self, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        given, tf = [arguments, keywords], sys.modules["tensorflow"]
        flat = tf.nest.flatten(given)
        places = [place for place, item in enumerate(flat) if isinstance(item, keras.KerasTensor)]
        constants = [None if place in places else item for place, item in enumerate(flat)]
        function, structure = self.function, tf.nest.pack_sequence_as(given, constants)

        def apply(tensors: list[Any]) -> Any:
            items = dict(enumerate(constants)) | dict(zip(places, tensors, strict=True))
            positional, named = tf.nest.pack_sequence_as(structure, list(items.values()))
            return function(*positional, **named)

        self.apply = apply
        return self([flat[place] for place in places])

    def call(self, tensors: list[Any]) -> Any:
        return self.apply(tensors)


def _function(name: str) -> Any:
    if not keras_backend().has_graph_mode:
        raise FloodmarkError(f"The model calls tf.{name[:80]}, so it runs only with --backend tensorflow.")
    if name in _OPERATORS:
        return _OPERATORS[name]
    short = name.removeprefix("compat.v1.")
    if not (short.startswith(_ARITHMETIC) or short in _ARRAY_FUNCTIONS) or "._" in name:
        raise FloodmarkError(
            f"The model calls tf.{name[:80]}, which a file may not name. Give its code, or its summary."
        )
    return reduce(getattr, name.split("."), sys.modules["tensorflow"])


def _index(spec: object) -> Any:
    if isinstance(spec, dict):
        return slice(spec["start"], spec["stop"], spec["step"])
    return tuple(map(_index, spec)) if isinstance(spec, list | tuple) else spec
