"""A layer whose activations are computed again in the backward pass, on JAX and PyTorch."""

from typing import Any

import keras


class Recomputed(keras.layers.Layer):
    def __init__(self, part: keras.Model) -> None:
        super().__init__()
        self.part = part

    def build(self, shape: Any) -> None:
        if not self.part.built:
            self.part.build(shape)

    def compute_output_spec(self, x: Any, training: bool = False) -> Any:
        return self.part.compute_output_spec(x)

    def call(self, x: Any, training: bool = False) -> Any:
        def run(x: Any, weights: Any, state: Any) -> Any:
            return self.part.stateless_call(weights, state, x, training=training)

        variables = self.part.non_trainable_variables
        y, state = keras.remat(run)(x, [v.value for v in self.part.trainable_variables], [v.value for v in variables])
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)
        return y
