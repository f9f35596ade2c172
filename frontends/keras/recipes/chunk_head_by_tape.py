"""Computes the output layer and the loss a chunk of rows at a time, on TensorFlow."""

from operator import add
from typing import Any

import keras
import tensorflow as tf


def chunk_head(old: keras.Model, name: str, chunks: int) -> keras.Model:
    head = old.get_layer(name)
    body = keras.Model(old.inputs[0], head.input)
    loss_of = keras.losses.get(old.loss)
    model = keras.Model(old.inputs[0], old.outputs[0])
    model.compile(old.optimizer, old.loss, jit_compile=old.jit_compile)
    mean_loss = model.metrics[0]

    def train_step(data: Any) -> Any:
        x, y = data
        with tf.GradientTape() as tape:
            hidden = body(x, training=True)
        rows = tf.reshape(hidden, (chunks, -1, hidden.shape[-1]))
        labels = tf.reshape(y, (chunks, -1, *y.shape[2:]))

        def one_chunk(i: Any, total: Any, d_rows: Any, d_head: Any) -> Any:
            chunk = rows[i]
            with tf.GradientTape() as inner:
                inner.watch(chunk)
                loss = tf.reduce_mean(loss_of(labels[i], head(chunk))) / chunks
                scaled = model.optimizer.scale_loss(loss)
            d_chunk, *d_weights = inner.gradient(scaled, [chunk, *head.trainable_weights])
            return i + 1, total + loss, d_rows.write(i, d_chunk), list(map(add, d_head, d_weights))

        start = 0, 0.0, tf.TensorArray(rows.dtype, chunks), [tf.zeros(w.shape, w.dtype) for w in head.trainable_weights]
        _, loss, d_rows, d_head = tf.while_loop(
            lambda i, *_: i < chunks, one_chunk, start, parallel_iterations=1, maximum_iterations=chunks
        )
        d_body = tape.gradient(hidden, body.trainable_weights, tf.reshape(d_rows.stack(), tf.shape(hidden)))
        model.optimizer.apply(d_body + d_head, body.trainable_weights + head.trainable_weights)
        return {"loss": mean_loss(loss)}

    model.train_step = train_step
    return model
