"""Rebuilds recurrent layers with other arguments."""

import keras


def reconfigure(
    model: keras.Model, names: list[str], wanted: dict[str, object], batch_shape: tuple[int, ...] | None = None
) -> keras.Model:
    def changed(layer: keras.Layer, chosen: bool = False) -> keras.Layer:
        if not chosen and layer.name not in names:
            return layer
        if isinstance(layer, keras.layers.Bidirectional):
            inner = changed(layer.forward_layer, chosen=True)
            return keras.layers.Bidirectional(inner, merge_mode=layer.merge_mode, name=layer.name)
        return type(layer).from_config({key: wanted.get(key, value) for key, value in layer.get_config().items()})

    inputs = batch_shape and keras.Input(batch_shape=batch_shape, dtype=model.inputs[0].dtype)
    return keras.models.clone_model(model, inputs, clone_function=changed, recursive=True)
