"""A layer whose activations are computed again in the backward pass, on TensorFlow."""

from typing import Any

import keras
import tensorflow as tf


class Recomputed(keras.layers.Layer):
    def __init__(self, part: keras.Model) -> None:
        super().__init__()
        self.part = part

    def compute_output_spec(self, x: Any, training: bool = False) -> Any:
        return self.part.compute_output_spec(x)

    def call(self, x: Any, training: bool = False) -> Any:
        @tf.custom_gradient
        def run(x: Any) -> Any:
            def gradient(dy: Any, variables: Any = ()) -> Any:
                # This sum changes nothing, but it must wait for dy: no optimiser can reuse the first pass.
                probe = tf.reshape(dy, [-1])[0]
                again = x + tf.cast(tf.where(tf.math.is_nan(probe), probe, tf.zeros_like(probe)), x.dtype)
                with tf.GradientTape() as tape:
                    tape.watch(again)
                    y = self.part(again, training=training)
                dx, *d_weights = tape.gradient(y, [again, *variables], dy)
                with tf.control_dependencies(d_weights):  # finish with these activations before the next
                    dx = tf.identity(dx)
                return (dx, d_weights) if variables else dx

            return self.part(x, training=training), gradient

        return run(x)
