"""Whole programs, small enough to run for real. HELD_OUT was first run after the host's figure was modelled."""

START = """\
import keras, numpy as np, tensorflow as tf
from keras import layers as L
random = np.random.default_rng(0)
floats = lambda *shape: random.random(shape, "float32")
classes = lambda count, *shape: random.integers(count, size=shape, dtype="int32")
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
def chain(shape, *layers, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
def mlp(width, depth=2, out=10):
    return chain((256,), *(L.Dense(width, activation="relu") for _ in range(depth)), L.Dense(out))
def cnn(side, width, *more):
    blocks = [x for n in (width, 2 * width) for x in (L.Conv2D(n, 3, padding="same", activation="relu"), *(m() for m in more), L.MaxPool2D())]
    return chain((side, side, 3), *blocks, L.GlobalAveragePooling2D(), L.Dense(10))
def words(vocabulary, steps, *layers):
    return chain((steps,), L.Embedding(vocabulary, 128), *layers, dtype="int32")
def attention(steps, depth):
    h = L.Embedding(1000, 128)(tokens := keras.Input((steps,), dtype="int32"))
    for _ in range(depth):
        h = L.LayerNormalization()(h + L.MultiHeadAttention(4, 32)(h, h))
        h = L.LayerNormalization()(h + L.Dense(128)(L.Dense(512, activation="gelu")(h)))
    return keras.Model(tokens, L.Dense(10)(L.GlobalAveragePooling1D()(h)))
def fit(model, x, y, batch, optimizer="adam", loss=SPARSE, **more):
    model.compile(optimizer, loss)
    model.fit(x, y, batch_size=batch, verbose=0, **more)
    return model
def by_hand(model, x, y, batch, optimizer, wrap=lambda step: step):
    @wrap
    def step(a, b):
        with tf.GradientTape() as tape:
            loss = SPARSE(b, model(a, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    for start in range(0, len(x), batch):
        step(tf.constant(x[start : start + batch]), tf.constant(y[start : start + batch]))
"""

EAGER = {
    "eager_mlp": "by_hand(mlp(4096), floats(3072, 256), classes(10, 3072), 1024, keras.optimizers.Adam())",
    "eager_cnn": "by_hand(cnn(64, 32), floats(384, 64, 64, 3), classes(10, 384), 128, keras.optimizers.SGD())",
    "eager_normalised": "by_hand(cnn(64, 32, L.BatchNormalization), floats(192, 64, 64, 3), classes(10, 192), 64, keras.optimizers.SGD(momentum=0.9))",
    "eager_attention": "by_hand(attention(256, 2), classes(1000, 96, 256), classes(10, 96), 32, keras.optimizers.AdamW())",
    "eager_lstm": "by_hand(words(2000, 40, L.LSTM(256, return_sequences=True), L.Dense(2000)), classes(2000, 384, 40), classes(2000, 384, 40), 128, keras.optimizers.RMSprop())",
    "eager_calls": "model, x = cnn(128, 32), floats(192, 128, 128, 3)\nkept = [model(x[at : at + 64]) for at in (0, 64, 128)]",
    "eager_kept": """\
model, optimizer, x, y = words(8000, 64, L.Dense(8000)), keras.optimizers.Adam(), classes(8000, 192, 64), classes(8000, 192, 64)
for a, b in tf.data.Dataset.from_tensor_slices((x, y)).batch(64):
    with tf.GradientTape() as tape:
        logits = model(a)
        loss = SPARSE(b, logits)
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply(gradients, model.trainable_weights)""",
}

# Their tensors are tiny, so they show the process alone.
PROCESS = {
    "predict": "mlp(8).predict(floats(4, 256), verbose=0)",
    "shallow": "fit(mlp(8), floats(64, 256), classes(10, 64), 32)",
    "deep": "fit(mlp(8, 60), floats(64, 256), classes(10, 64), 32)",
    "attention": "fit(attention(4, 4), classes(10, 8, 4), classes(10, 8), 4)",
    "mobilenet": "fit(keras.applications.MobileNetV2(weights=None, alpha=0.35, input_shape=(32, 32, 3), classes=10, classifier_activation=None), floats(4, 32, 32, 3), classes(10, 4), 2)",
    "eager": "by_hand(mlp(8, 150), floats(8, 256), classes(10, 8), 4, keras.optimizers.Adam())",
}

STUDIED = {
    "tiny": "fit(mlp(16), floats(256, 256), classes(10, 256), 32)",
    "deep": "fit(mlp(16, depth=150), floats(256, 256), classes(10, 256), 32)",
    "wide": "fit(mlp(6144), floats(512, 256), classes(10, 512), 128)",
    "wide_predict": "mlp(8192).predict(floats(512, 256), verbose=0)",
    "cnn": "fit(cnn(96, 32), floats(512, 96, 96, 3), classes(10, 512), 128)",
    "cnn_normalised": "fit(cnn(64, 64, L.BatchNormalization), floats(384, 64, 64, 3), classes(10, 384), 128, validation_split=0.25)",
    "much_data": "fit(mlp(32), floats(400_000, 256), classes(10, 400_000), 4096)",
    "vocabulary": "fit(words(10_000, 100, L.Dense(10_000)), classes(10_000, 384, 100), classes(10_000, 384, 100), 128)",
    "lstm": "fit(words(5000, 200, L.LSTM(256), L.Dense(10)), classes(5000, 384, 200), classes(10, 384), 128)",
    "attention": "fit(attention(512, 2), classes(1000, 96, 512), classes(10, 96), 32)",
    "mobilenet": "fit(keras.applications.MobileNetV2(weights=None, input_shape=(96, 96, 3), classes=10, classifier_activation=None), floats(96, 96, 96, 3), classes(10, 96), 32)",
    "scores": "words(4000, 100, L.Dense(4000)).predict(classes(4000, 512, 100), batch_size=32, verbose=0)",
    "function": "by_hand(cnn(96, 32), floats(384, 96, 96, 3), classes(10, 384), 128, keras.optimizers.Adam(), tf.function)",
    "embedding": "fit(words(300_000, 20, L.Flatten(), L.Dense(10)), classes(300_000, 2048, 20), classes(10, 2048), 256)",
    "gru": "fit(words(8000, 120, L.Bidirectional(L.GRU(128, return_sequences=True)), L.Dense(500)), classes(8000, 512, 120), classes(500, 512, 120), 128, 'rmsprop')",
    "resnet": "fit(keras.applications.ResNet50(weights=None, input_shape=(96, 96, 3), classes=10, classifier_activation=None), floats(96, 96, 96, 3), classes(10, 96), 32, 'sgd')",
    "vgg_predict": "keras.applications.VGG16(weights=None).predict(floats(32, 224, 224, 3), batch_size=16, verbose=0)",
    "autoencoder": "x = floats(384, 64, 64, 3)\nfit(chain((64, 64, 3), L.Conv2D(64, 3, 2, 'same', activation='relu'), L.Conv2DTranspose(64, 3, 2, 'same', activation='relu'), L.Conv2D(3, 3, padding='same')), x, x, 128, loss='mse').predict(x, verbose=0)",
    "doubles": "fit(mlp(1024), random.random((200_000, 256)), classes(10, 200_000), 8192, validation_split=0.2)",
    "two_models": "a = fit(mlp(4096), floats(512, 256), classes(10, 512), 128)\nb = fit(cnn(64, 48), floats(384, 64, 64, 3), classes(10, 384), 128)\nb.evaluate(floats(512, 64, 64, 3), classes(10, 512), batch_size=256, verbose=0)",
    "scaled": "x = random.integers(255, size=(20_000, 48, 48, 3), dtype='uint8').astype('float32') / 255\nfit(cnn(48, 16), x[:1024], classes(10, 1024), 64)",
    "pipeline": "data = tf.data.Dataset.from_tensor_slices((floats(2048, 64, 64, 3), classes(10, 2048))).batch(256).prefetch(2)\nfit(cnn(64, 24), data, None, None)",
    "sound": "fit(chain((4000, 8), L.Conv1D(64, 9, activation='relu'), L.Conv1D(64, 9, activation='relu'), L.GlobalMaxPooling1D(), L.Dense(10)), floats(384, 4000, 8), classes(10, 384), 128)",
    "function_attention": "by_hand(attention(384, 3), classes(1000, 96, 384), classes(10, 96), 32, keras.optimizers.AdamW(), tf.function)",
    **{name: code for name, code in EAGER.items() if name != "eager_calls"},
}

HELD_OUT = {
    "xception": "fit(keras.applications.Xception(weights=None, input_shape=(96, 96, 3), classes=10, classifier_activation=None), floats(72, 96, 96, 3), classes(10, 72), 24)",
    "efficientnet": "fit(keras.applications.EfficientNetB0(weights=None, input_shape=(96, 96, 3), classes=10, classifier_activation=None), floats(72, 96, 96, 3), classes(10, 72), 24, 'rmsprop')",
    "stacked_lstm": "fit(chain((150, 32), L.LSTM(192, return_sequences=True), L.LSTM(192), L.Dense(10)), floats(576, 150, 32), classes(10, 576), 192)",
    "narrowing": "fit(chain((256,), *(L.Dense(n, activation='gelu') for n in (5000, 3000, 2000)), L.Dropout(0.2), L.Dense(10)), floats(6144, 256), classes(10, 6144), 2048, 'adamw')",
    "deep_attention": "fit(attention(200, 6), classes(1000, 120, 200), classes(10, 120), 40, validation_split=0.2)",
    "resnet_predict": "keras.applications.ResNet50(weights=None).predict(floats(72, 224, 224, 3), batch_size=24, verbose=0)",
    "upsampling": "x = floats(192, 96, 96, 3)\nfit(chain((96, 96, 3), L.Conv2D(32, 3, 2, 'same', activation='relu'), L.UpSampling2D(), L.Conv2D(3, 3, padding='same')), x, x, 64, loss='mae')",
    "eager_calls": EAGER["eager_calls"],
}
