"""Computes the activations of some segments again in the backward pass, in place of keeping them."""

import keras


def recompute(model: keras.Model, segments: list[tuple[str, bool]], wrapper: type) -> keras.Model:
    """Each segment is the name of its last layer, and whether to recompute it."""
    x = first = keras.Input(batch_shape=model.inputs[0].shape, dtype=model.inputs[0].dtype)
    sequential = isinstance(model, keras.Sequential)
    start = 0 if sequential else model.inputs[0]
    for name, recomputed in segments:
        end = model.layers.index(model.get_layer(name)) + 1 if sequential else model.get_layer(name).output
        part = keras.Sequential(model.layers[start:end]) if sequential else keras.Model(start, end)
        x, start = (wrapper(part) if recomputed else part)(x), end
    return keras.Model(first, x)
