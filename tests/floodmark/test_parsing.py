"""Options as people type them."""

import random

import numpy as np
import pytest

from floodmark import FloodmarkError
from floodmark.analyzer.units import format_bytes
from floodmark.options import merged, settings_from
from floodmark.parsing import parse_array, parse_count, parse_shape, parse_size


@pytest.mark.parametrize("text", ["11GiB", "11GB", "11 gb", "11G", " 11\N{NO-BREAK SPACE}GB ", "11,264 MiB", "11,0 GB"])
def test_sizes(text):
    assert parse_size(text, "size") == 11 * 2**30
    assert settings_from({"device": text}).card.memory_bytes == 11 * 2**30


@pytest.mark.parametrize(
    "given",
    ["224x224x3", "224,224,3", "(224, 224, 3)", "[224 224 3]", "224 \N{MULTIPLICATION SIGN} 224 X 3", (224, 224, 3)],
)
def test_shapes(given):
    assert parse_shape(given, "shape") == (224, 224, 3)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("20,000", (20_000,)),
        ("(20,000, 32)", (20_000, 32)),
        ("20,000x4", (20_000, 4)),
        ("100,128", (100, 128)),
        ("(9,)", (9,)),
    ],
)
def test_a_comma_groups_thousands_only_where_it_cannot_part_sizes(text, shape):
    assert parse_shape(text, "shape") == shape


def test_counts_and_arrays():
    assert parse_count("20,000", "n") == parse_count("20_000", "n") == parse_count(np.int64(20_000), "n") == 20_000
    assert parse_array("60000x28x28:uint8", "x").nbytes == 60_000 * 28 * 28
    assert parse_array(np.zeros((5, 3)), "x").nbytes == 5 * 3 * 8


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 0},
        {"batch": "-3"},
        {"batch": 1.5},
        {"batch": True},
        {"batch": 10**5000},
        {"device": "0GB"},
        {"host_memory": "-1GB"},
        {"host_memory": "64"},
        {"input_shape": "None,3"},
        {"input_shape": (0, 3)},
        {"dims": ["batch"]},
        {"dataset": "5x5:float33"},
        {"place": "dense=tpu"},
        {"mode": "train"},
        {"bacth": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_refused(options):
    with pytest.raises(FloodmarkError):
        settings_from(merged({}, options))


@pytest.mark.parametrize("option", ["batch", "device", "host_memory", "input_shape", "dataset", "dims", "place"])
def test_any_text_is_read_or_refused(option):
    draw = random.Random(option)
    pieces = [*"0123456789,.x:=-+ ()[]_'*e", "GB", "MiB", "k", "bool", "٣", "²", "\0", "9" * 40]
    refused = 0
    for _ in range(1500):
        try:
            settings_from({option: "".join(draw.choices(pieces, k=draw.randrange(7)))})
        except FloodmarkError:
            refused += 1
    assert refused


def test_bytes_are_shown_exactly_at_any_size():
    assert [format_bytes(n) for n in (1023, 1536, 3 * 2**90)] == ["1023 B", "1.5 KiB", f"{3 * 2**30:,}.0 EiB"]
