"""Which of a model's recurrent layers cuDNN can run."""

from collections.abc import Callable
from typing import Any

import keras

from floodmark.analyzer.graph.step import Layer
from floodmark.frontends.keras import internals
from floodmark.frontends.keras.layers import Layers

Accepts = Callable[[Any, Any], bool]  # whether the backend hands cuDNN this activation with this gate


def are_the_defaults(activation: object, gate: object) -> bool:
    return (activation, gate) == (keras.activations.tanh, keras.activations.sigmoid)


def recurrent_layers(layers: Layers) -> dict[Any, Layer]:
    """Each LSTM and GRU, with the innermost layer around it that its author wrote down."""
    return {
        part: record
        for member, record in zip(layers.members, layers.layers, strict=True)
        for part in internals.all_layers(member)
        if isinstance(part, internals.keras_of(part).layers.LSTM | internals.keras_of(part).layers.GRU)
    }


def obstacles_at_creation(layer: keras.Layer, accepts: Accepts) -> list[str]:
    """The arguments that rule cuDNN out, as they would be written. Recurrent dropout does so only in a call."""
    cell, tanh, sigmoid = layer.cell, keras.activations.tanh, keras.activations.sigmoid
    accepted = {
        f'activation="{_name(cell.activation)}"': accepts(cell.activation, sigmoid),
        f'recurrent_activation="{_name(cell.recurrent_activation)}"': accepts(tanh, cell.recurrent_activation),
        "use_bias=False": cell.use_bias,
        "unroll=True": not layer.unroll,
        "reset_after=False": getattr(cell, "reset_after", True),
        "use_cudnn=False": layer.use_cudnn,
    }
    return [argument for argument, is_accepted in accepted.items() if not is_accepted]


def obstacles_to_cudnn(layer: keras.Layer, accepts: Accepts = are_the_defaults) -> list[str]:
    dropout = layer.cell.recurrent_dropout
    return obstacles_at_creation(layer, accepts) + ([f"recurrent_dropout={dropout}"] if dropout else [])


def note_obstacles(recurrent: dict[Any, Layer], obstacles_of: Callable[[Any], list[str]] = obstacles_to_cudnn) -> None:
    for layer, record in recurrent.items():
        if obstacles := obstacles_of(layer):
            record.config = {**record.config, "without_cudnn": " and ".join(obstacles)}


def _name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
