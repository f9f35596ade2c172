"""Keeps layers on the host, with their gradients, their slots and their updates."""

from typing import Any

import keras
import tensorflow as tf


class OnCpu(keras.layers.Wrapper):
    """Keeps a layer's weights, its work and its gradient on the host."""

    def build(self, input_shape: Any) -> None:
        with tf.device("CPU:0"):
            super().build(input_shape)

    def compute_output_spec(self, x: Any) -> Any:
        return self.layer.compute_output_spec(x)

    def call(self, x: Any) -> Any:
        @tf.custom_gradient
        def run(x: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch([x] if x.dtype.is_floating else [])
                y = self.layer(x)

            def backward(dy: Any, variables: Any = None) -> Any:
                with tf.device("CPU:0"):
                    dx, gradients = tape.gradient(y, (x, variables or []), dy)
                return (dx, gradients) if variables else dx

            return y, backward

        with tf.device("CPU:0"):  # custom_gradient itself reads the weights
            return run(x)


def beside_weights(optimizer: Any) -> Any:
    """Keras would keep every slot on the GPU, and update every weight there."""
    make_slot, update = optimizer.add_variable_from_reference, optimizer.update_step

    def add_variable_from_reference(reference_variable: Any, *arguments: Any, **keywords: Any) -> Any:
        with tf.device(reference_variable.value.device):
            return make_slot(reference_variable, *arguments, **keywords)

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        with tf.device(variable.device):
            update(gradient, variable, learning_rate)

    optimizer.add_variable_from_reference, optimizer.update_step = add_variable_from_reference, update_step
    vars(optimizer)["_all_reduce_sum_gradients"] = list  # on one card, this only copies the gradients there
    return optimizer
