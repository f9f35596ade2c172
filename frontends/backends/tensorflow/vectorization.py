"""TextVectorization splits strings into as many words as they hold, which no trace can tell. Its result is known."""

from typing import Any

import keras
import tensorflow as tf

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.built import Built


def skip_tokenizing(built: Built) -> None:
    for layer in internals.all_layers(built.model):
        if isinstance(layer, keras.layers.TextVectorization):
            vars(layer)["call"] = _result_alone(layer)
            built.warnings.append(f"The text that {layer.name} splits on the host is not counted; its result is.")


def _result_alone(layer: keras.Layer) -> Any:
    def call(inputs: Any) -> Any:
        result = layer.compute_output_spec(keras.KerasTensor((inputs.shape[0], 1), "string"))
        if not result.shape[-1]:
            raise FloodmarkError(
                f"The width of {layer.name}'s result depends on the text. "
                "Give it output_sequence_length, or for counts adapt it or set pad_to_max_tokens."
            )
        lengths = tf.cast(tf.reshape(tf.strings.length(inputs), (-1, 1)), result.dtype)
        return tf.tile(lengths, (1, result.shape[-1]))

    return call
