"""Drops TimeDistributed wrappers."""

import keras


def unwrap(model: keras.Model, names: list[str]) -> keras.Model:
    def changed(layer: keras.Layer) -> keras.Layer:
        return layer.layer if layer.name in names else layer

    return keras.models.clone_model(model, clone_function=changed, recursive=True)
