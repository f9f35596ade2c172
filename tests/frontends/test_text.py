import io

import pytest

import floodmark
from floodmark import FloodmarkError
from floodmark.frontends.files import text

TABLE = "┏━━━━━━━━┓\n│ größe_層 (Dense) │ (None, 4) │ 20 │\n"


def read(data):
    return text.normalise(text.decode(data))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_newlines_give_the_same_text(encoding, newline):
    data = TABLE.replace("\n", newline).encode(encoding)
    assert text.is_text(data)
    assert read(data) == TABLE


@pytest.mark.parametrize("escape", ["\x1b", "\u241b", "^[", "\\x1b", ""])
def test_colour_codes_go_however_the_escape_was_pasted(escape):
    assert text.normalise(f"{escape}[38;5;33mDense{escape}[0m\xa0x[0][0]") == "Dense x[0][0]"


def test_a_windows_code_page_is_read():
    assert read("größe (Dense)".encode("cp1252")) == "größe (Dense)"


def test_a_table_that_powershell_garbled_is_named_as_that(tmp_path):
    (path := tmp_path / "summary.txt").write_text(
        "┃ Layer (type) ┃\n│ dense (Dense) │".encode().decode("cp437"), "utf-16"
    )
    with pytest.raises(FloodmarkError, match="garbled, as PowerShell does"):
        floodmark.analyze(path)


def test_binary_is_not_text():
    assert not text.is_text(bytes(range(256)))


def test_text_past_the_limits_is_refused():
    assert text.read_limited(io.BytesIO(b"x" * 10), "It", 10) == b"x" * 10
    with pytest.raises(FloodmarkError, match="the limit"):
        text.read_limited(io.BytesIO(b"x" * 11), "It", 10)
    with pytest.raises(FloodmarkError, match="lines"):
        list(text.lines("x\n" * (text.MAX_LINES + 1)))
