"""Models whose weights are split over cards by a LayoutMap. Each needs JAX with four devices."""

import keras
from keras import layers as L


def _split(shape, layouts):
    mesh = keras.distribution.DeviceMesh(shape, ["batch", "model"], keras.distribution.list_devices())
    layout_map = keras.distribution.LayoutMap(mesh)
    layout_map.update({f".*{end}": axes for end, axes in layouts.items()})  # a pattern must match the whole path
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="batch"))


def _model(x, y):
    model = keras.Model(x, y)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def mlp():
    _split((2, 2), {"up.*kernel": (None, "model"), "down.*kernel": ("model", None)})
    x = first = keras.Input((1024,))
    for block in range(3):
        x = L.Dense(1024, name=f"down_{block}")(L.Dense(4096, activation="relu", name=f"up_{block}")(x))
    return _model(first, L.Dense(10)(x))


def decoder():
    heads = {"(query|key|value)/kernel": (None, "model", None), "attention_output/kernel": ("model", None, None)}
    _split(
        (1, 4), {"embeddings": (None, "model"), "up/kernel": (None, "model"), "down/kernel": ("model", None), **heads}
    )
    tokens = keras.Input((256,), dtype="int32")
    x = L.Embedding(8000, 512)(tokens)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(8, 64)(x, x))
    x = x + L.Dense(512, name="down")(L.Dense(2048, activation="gelu", name="up")(x))
    return _model(tokens, L.Dense(10)(L.GlobalAveragePooling1D()(x)))


def wide_vocabulary():
    _split((2, 2), {"embeddings": ("model", None), "words/kernel": (None, "model")})
    tokens = keras.Input((64,), dtype="int32")
    return _model(
        tokens, L.Dense(16000, name="words")(L.Dense(256, activation="tanh")(L.Embedding(16000, 256)(tokens)))
    )
