"""Each summary is printed by a real Keras, and the model that printed it is the oracle."""

import re
from contextlib import suppress
from functools import cache
from math import prod

import keras
import pytest
from keras import layers

import floodmark
from floodmark import FloodmarkError
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.tensorflow.weightless import weightless
from floodmark.frontends.files.text import normalise
from floodmark.frontends.keras.environment import isolated
from floodmark.frontends.summary import parse
from floodmark.frontends.summary.backbones import BACKBONES
from floodmark.frontends.summary.build import build_model
from floodmark.frontends.summary.reading import Summary
from tests.frontends import any_keras
from tests.frontends.any_keras import DATA, summary_of
from tests.frontends.mutations import mutations


@pytest.fixture(autouse=True)
def without_weights():
    with isolated(), weightless():
        yield


def read(text, shape=None, reading="usual"):
    return Summary(parse.parse_tables(normalise(text))).read(reading, {"": shape} if shape else {})


def rebuilt(text, shape=None):
    return build_model(read(text, shape), Settings()).model


def anatomy(model):
    """Every call's class, shapes and weights."""
    calls = [
        (
            type(layer).__name__,
            [x.shape for x in node.input_tensors],
            [y.shape for y in node.output_tensors],
            [tuple(weight.shape) for weight in layer.weights],
            layer.trainable or not layer.weights,
        )
        for layer in model.layers
        if not isinstance(layer, layers.InputLayer)
        for node in layer._inbound_nodes
    ]
    return sorted(set(map(repr, calls)))


def chain(shape, *stack, dtype=None):
    x = first = keras.Input(shape, dtype=dtype)
    for layer in stack:
        x = layer(x)
    return keras.Model(first, x)


@cache
def fixture(name):
    return (DATA / f"{name}.txt").read_text()


def residual():
    x = image = keras.Input((32, 32, 3))
    for width in (8, 8, 16):
        inner = layers.BatchNormalization()(layers.Conv2D(width, (3, 1), padding="same", use_bias=False)(x))
        x = layers.Activation("relu")(layers.Add()([inner, layers.Conv2D(width, 1)(x)]))
    pooled = layers.Concatenate()([layers.GlobalAveragePooling2D()(x), layers.GlobalMaxPooling2D()(x)])
    return keras.Model(image, layers.Dense(3)(pooled))


def shared():
    pair = [keras.Input((20,), dtype="int32") for _ in range(2)]
    embed, encode = layers.Embedding(500, 16, trainable=False), layers.Bidirectional(layers.GRU(8))
    return keras.Model(pair, layers.Dense(1)(layers.Multiply()([encode(embed(x)) for x in pair])))


def video():
    each = layers.TimeDistributed
    stack = [each(layers.Conv2D(8, 3)), each(layers.MaxPooling2D()), layers.ConvLSTM2D(4, 3, return_sequences=True)]
    return chain((3, 18, 18, 3), *stack, each(layers.Flatten()), layers.SimpleRNN(8), layers.Dense(3))


def signal():
    stack = [layers.ZeroPadding1D(2), layers.Conv1D(6, 9, dilation_rate=5), layers.Cropping1D(3), layers.PReLU()]
    stack += [layers.UpSampling1D(3), layers.Permute((2, 1)), layers.Reshape((-1, 4)), layers.LayerNormalization()]
    return chain((60, 2), *stack, layers.GRU(5, reset_after=False), layers.RepeatVector(7), layers.Dense(2))


def translator():
    return any_keras.translator(keras)


@pytest.mark.parametrize("width", [64, 160])
@pytest.mark.parametrize("build", [residual, shared, video, signal, translator])
def test_keras_3_tables_give_the_model_back(build, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    model = build()
    assert anatomy(rebuilt(summary_of(model, line_length=width))) == anatomy(model)


@pytest.mark.parametrize("version", ["2.2", "2.22"])
@pytest.mark.parametrize(("name", "shape"), [("convolutional", (33, 33, 3)), ("translator", None)])
def test_keras_2_tables_give_the_model_back(name, shape, version):
    assert anatomy(rebuilt(fixture(f"{name}-{version}"), shape)) == anatomy(getattr(any_keras, name)(keras))


def test_a_shape_cut_within_a_number_is_completed():
    assert "(None, 128, 128, 128 " in fixture("siamese-2.2")
    text = fixture("siamese-2.2").replace("(None, 128, 128, 128 ", "(None, 128, 128, 12 ")
    assert [call.shapes for call in read(text).network.calls if call.layer.spec.type == "Conv2D"] == [[(128,) * 3]] * 2


def wide_convolutions():
    stack = [layers.Conv2D(width, 3, padding="same") for width in (64, 512, 512, 1024)]
    return chain((14, 14, 3), *stack, layers.Flatten(), layers.Dense(4096), layers.Dense(4096), layers.Dense(1000))


def wide_sequences():
    stack = [
        layers.Embedding(50_257, 768),
        layers.LSTM(1024, return_sequences=True),
        layers.Bidirectional(layers.GRU(2048)),
    ]
    return chain((9,), *stack, layers.Dense(50_257), dtype="int32")


@pytest.mark.parametrize("build", [wide_convolutions, wide_sequences])
def test_counts_that_keras_cut_are_restored(build, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    model = build()
    text = summary_of(model, line_length=100, positions=[0.45, 0.91, 1.0])
    assert len(re.findall(r"[\d,]\u2026", text)) > 2
    assert anatomy(rebuilt(text)) == anatomy(model)
    assert "was cut off. By the total" in " ".join(read(text).assumptions)


def boxed(total, *rows):
    cells = [("Layer (type)", "Output Shape", "Param #"), ("x (InputLayer)", "(None, 8)", "0"), *rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in cells) + f"Total params: {total:,}\n"


BODY, HEAD = ("body (Backbone)", "(None, 8, 512)"), ("head (ReversibleEmbedding)", "(None, 8, 30000)")


@pytest.mark.parametrize("body", ["91,234,567", "91,234,5\u2026"])
@pytest.mark.parametrize("head", ["15,360,000", "15,360,\u2026"])
@pytest.mark.parametrize("own", [0, 512 * 30_000])
def test_a_cut_count_is_restored_whether_or_not_the_head_is_tied(body, head, own):
    plan = read(boxed(91_234_567 + own, (*BODY, body), (*HEAD, head)))
    assert [layer.params for layer in plan.network.layers] == [0, 91_234_567, own]


@pytest.mark.parametrize(
    "rows",
    [
        [(*BODY, "91,234,5\u2026"), ("more (Custom)", "(None, 8, 512)", "8,765,4\u2026")],  # many pairs add up
        [(*BODY, "91,234,5\u2026")],  # a row is missing
    ],
)
def test_a_cut_count_that_the_total_does_not_settle_is_an_error(rows):
    with pytest.raises(FloodmarkError, match="totals do not settle it"):
        read(boxed(100_000_000, *rows))


PASTES = {
    "quoted": lambda text: "It crashes (every 2 runs) on\n" + re.sub(r"(?m)^", "> ", text) + "\nwith 12 GB (batch 4).",
    "indented": lambda text: re.sub(r"(?m)^", "    ", text),
    "commented": lambda text: re.sub(r"(?m)^", "## ", text),
    "logged": lambda text: "".join(f"2024-01-02 10:00:{n:02},123 INFO {x}\n" for n, x in enumerate(text.splitlines())),
    "composed": lambda text: re.sub(r"(?m)^", "trainer-1  | ", text),
    "fenced": lambda text: f"```\n{text}```",
    "escaped": lambda text: text.replace("_", "\\_").replace("\n", "<br>"),
    "collapsed": lambda text: re.sub(r"(?m)^ +", "", re.sub(" +", " ", text)),
    "double-spaced": lambda text: text.replace("\n", "\r\n\r\n"),
    "non-breaking": lambda text: text.replace(" ", "\xa0"),
    "without rules": lambda text: re.sub(r"(?m)^[_=┏┡├└].*\n", "", text),
    "ascii": lambda text: re.sub("[│┃]", "|", re.sub("[─━]", "-", re.sub("[┏┓┡┩├┤└┘┳╇┼┴]", "+", text))),
    "twice": lambda text: text + text,
}


@pytest.mark.parametrize("paste", PASTES.values(), ids=list(PASTES))
def test_the_way_of_pasting_changes_nothing(paste):
    names = ("convolutional-2.2", "convolutional-2.22", "translator-2.2", "translator-2.22", "siamese-2.22")
    for text in (*map(fixture, names), printed_by_keras_3()):
        assert read(paste(text)).network == read(text).network


@cache
def printed_by_keras_3():
    return summary_of(shared(), line_length=70)


def test_a_table_on_one_line_is_read():
    text = fixture("convolutional-2.2")
    assert read(" ".join(text.split())).network == read(text).network


def table(*rows, totals=""):
    return "Layer (type)  Output Shape  Param #\n" + "\n".join(rows) + f"\n{totals}"


def test_a_name_may_have_spaces():
    rows = "days of the week (InputLayer) (None, 7) 0\nhead (Dense) (None, 1) 8 days of the week[0][0]"
    assert read(f"Layer (type) Output Shape Param # Connected to\n{rows}").input_shapes == {"days_of_the_week": (7,)}


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ("a (Conv2D) (None, 26, 26, 32) 320", (28, 28, 1)),  # 32 x (3 x 3 x 1 + 1)
        ("a (Conv2D) (None, 64, 64, 8) 608", (64, 64, 3)),  # 8 x (5 x 5 x 3 + 1)
        ("a (Dense) (None, 10) 7850", (784,)),
        ("a (LSTM) (None, 50, 8) 416", (50, 4)),  # 4 x 8 x (4 + 8 + 1)
        ("a (Embedding) (None, 30, 4) 400", (30,)),
        ("a (Functional) (None, 7, 7, 512) 14714688", (224, 224, 3)),
        ("a (Convolution2D) (None, 32, 26, 26) 320", (28, 28, 1)),  # channels first
    ],
)
def test_the_input_is_worked_out_and_stated(row, shape):
    plan = read(table(row))
    assert list(plan.input_shapes.values()) == [shape]
    assert any("--input-shape" in sentence for sentence in plan.assumptions)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (table("a (LSTM) (None, 8) 416"), "--input-shape N,4"),
        (table("a (KerasLayer) (None, 128) 1000"), "--input-shape"),
        (table("a (Dense) multiple 50", "b (Dense) ? 0 (unbuilt)"), "FILE.py:FUNCTION"),
        (table("a (Dense) (None, 10) 50", totals="Total params: 1,050"), "Rows are missing"),
        (table("a (Dense) (None, 10) 50", "b (Dense) (None, 2) 23"), "cannot have 23 parameters"),
        (table("a (Dense) (None, 10) 50", "b (Dense) (None, 2) 2.2e1"), "cannot be read"),
        (table("a (Dense) (None, 0) 0"), "above zero"),
        (table("a (Dense) (None, -4) 20"), "above zero"),
        (table(*["a (Dropout) (None, 4) 0"] * (parse.MAX_ROWS + 1)), "limit"),
        (table(*["a (GRU) (None, 4, 4) 120"] * 151), "limit of 1,200 layers"),
    ],
    ids=lambda value: value[:20],
)
def test_what_the_text_cannot_tell_is_said(text, words):
    with pytest.raises(FloodmarkError, match=words):
        read(text)


def parameters(text, shape=None):
    return sum(prod(weight.shape) for weight in rebuilt(text, shape).weights)


def in_32_bits(count):
    return (count + 2**31) % 2**32 - 2**31


@pytest.mark.parametrize("units", [72_534, 90_000, 200_000])  # negative, positive again, and twice around
def test_a_count_that_overflowed_is_restored(units):
    first, second = (4 + 1) * 55_296, (55_296 + 1) * units
    rows = f"a (Dense) (None, 55296) {first}", f"b (Dense) (None, {units}) {in_32_bits(second)}"
    total = f"{in_32_bits(first + second):,}"
    text = table(*rows, totals=f"Total params: {total}\nTrainable params: {total}\nNon-trainable params: 0")
    assert parameters(text) == first + second
    assert any("overflowed" in sentence for sentence in read(text).assumptions)


@pytest.mark.parametrize(("head", "own"), [("ReversibleEmbedding", 0), ("Dense", 1000), ("MaskedLMHead", 1000 + 72)])
def test_a_tied_head_is_counted_once(head, own):
    rows = "words (Embedding) (None, 5, 8) 8000", f"head ({head}) (None, 5, 1000) {8000 + own}"
    assert parameters(table(*rows, totals=f"Total params: {8000 + own}")) == 8000 + own


@pytest.mark.parametrize(("printed", "width"), [("3.82 MB", 4), ("1.91 MB", 2), ("7.64 MB", 8)])
def test_the_printed_size_tells_the_type_of_the_weights(printed, width):
    text = table("a (Dense) (None, 1000) 1001000", totals=f"Total params: 1,001,000 ({printed})")
    assert floodmark.analyze(text, mode="inference").to_dict()["breakdown"]["weights"] == width * 1_001_000


@pytest.mark.parametrize(("optimizer", "expected"), [("adam", "adam"), ("rmsprop", "rmsprop"), ("sgd", "adam")])
def test_slots_in_the_total_tell_the_optimizer_if_there_are_any(optimizer, expected):
    model = chain((100,), layers.Dense(10))
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    plan = read(summary_of(model))
    assert (plan.optimizer, plan.warnings) == (expected, [])


def test_a_backbone_is_recognised_and_frozen_as_far_as_the_totals_say():
    backbone = keras.applications.MobileNet(weights=None, include_top=False, input_shape=(64, 64, 3), alpha=0.25)
    assert BACKBONES[backbone.count_params()].statistics == sum(prod(w.shape) for w in backbone.non_trainable_weights)
    for layer in backbone.layers[:40]:
        layer.trainable = False
    model = chain((64, 64, 3), backbone, layers.GlobalAveragePooling2D(), layers.Dense(4))
    twin = rebuilt(summary_of(model))
    assert [w.shape for w in twin.trainable_weights] == [w.shape for w in model.trainable_weights]


def test_a_nested_model_is_rebuilt_where_its_rows_are_printed():
    model = any_keras.siamese(keras)
    tower = model.get_layer("tower")
    texts = fixture("siamese-nested-2.22"), summary_of(model, expand_nested=True), summary_of(tower) + summary_of(model)
    for text in texts:
        assert anatomy(rebuilt(text).get_layer("tower")) == anatomy(tower)


def test_an_unknown_inside_keeps_its_weights_is_a_gap_and_widens_the_range():
    report = floodmark.analyze(fixture("siamese-2.22"), batch=2).to_dict()
    assert report["parameters"] == 128 * (9 + 1) + 8 * (9 * 128 + 1) + 17
    assert ["inside of tower" in gap["reason"] for gap in report["gaps"]] == [True]
    tensors = [
        read(fixture("siamese-2.22"), reading=r).network.layers[-3].spec.options["tensors"] for r in ("light", "heavy")
    ]
    assert tensors[0] < tensors[1]


def test_the_peak_is_that_of_the_model_and_the_range_covers_another_activation():
    def build(activation="relu"):
        hidden = [layers.Dense(64, activation=activation, name=f"größe_{n}") for n in range(3)]
        model = chain((200, 16), *hidden, layers.Dense(4, activation="softmax"))
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    report = floodmark.analyze(summary_of(build()))
    assert report.peak_bytes == pytest.approx(floodmark.analyze(build).peak_bytes, rel=0.02)
    assert report.peak_bytes < floodmark.analyze(lambda: build("silu")).peak_bytes <= report.peak_range_bytes[1] * 1.02
    assert "größe_0" in [layer["name"] for layer in report.to_dict()["layers"]]


def test_another_input_shape_is_applied_and_stated():
    plan = read(summary_of(residual()), (64, 64, 3))
    assert build_model(plan, Settings()).model.get_layer(index=1).output.shape == (None, 64, 64, 8)
    assert any("another input shape" in sentence for sentence in plan.assumptions)


def test_damaged_summaries_give_a_model_or_a_clear_error():
    plans = []
    names = ("convolutional-2.2", "translator-2.22", "siamese-2.2", "siamese-nested-2.22")
    for original in (*map(fixture, names), printed_by_keras_3()):
        for text in mutations(original, 200):
            with suppress(FloodmarkError):
                plans += [read(text)] if parse.parse_tables(text) else []
    assert len(plans) > 100
    for plan in plans[::25]:
        with suppress(FloodmarkError):
            build_model(plan, Settings())
