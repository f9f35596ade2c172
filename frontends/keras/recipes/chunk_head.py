"""Computes the output layer and the loss a chunk of rows at a time, on JAX and PyTorch."""

from typing import Any

import keras
from keras import ops


def chunk_head(old: keras.Model, name: str, chunks: int) -> keras.Model:
    head = old.get_layer(name)
    body = keras.Model(old.inputs[0], head.input)
    loss_of = keras.losses.get(old.loss)
    model = keras.Model(old.inputs[0], old.outputs[0])
    model.compile(type(old.optimizer).from_config(old.optimizer.get_config()), old.loss, jit_compile=old.jit_compile)

    def call(inputs: Any, training: Any = None, mask: Any = None) -> Any:
        hidden = body(inputs, training=training)
        return hidden if training else head(hidden)

    def compute_loss(
        x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: Any = True
    ) -> Any:
        if not training:
            return ops.mean(loss_of(y, y_pred))
        one_chunk = keras.remat(lambda rows, labels: ops.mean(loss_of(labels, head(rows))) / chunks)
        parts = ops.reshape(y_pred, (chunks, -1, y_pred.shape[-1])), ops.reshape(y, (chunks, -1, *y.shape[2:]))
        return ops.sum(ops.map(lambda part: one_chunk(*part), parts))

    model.call, model.compute_loss = call, compute_loss
    return model
