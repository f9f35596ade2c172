"""Puts global average pooling in the place of Flatten."""

import keras


def pool(model: keras.Model, names: list[str], pooling: type) -> keras.Model:
    def changed(layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, keras.layers.TimeDistributed):
            inner = pooling() if layer.name in names else changed(layer.layer)
            return keras.layers.TimeDistributed(inner, name=layer.name)
        if layer.name in names:  # better still, write the pooling in place of Flatten in the model's source
            return pooling()
        return type(layer).from_config(layer.get_config())

    return keras.models.clone_model(model, clone_function=changed, recursive=True)
