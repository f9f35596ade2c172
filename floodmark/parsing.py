"""Reads numbers, sizes and shapes as people type them."""

import operator
import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from typing import SupportsIndex

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Shape, Tensor
from floodmark.analyzer.units import BITS, HANDLE

_MAX_DIGITS = 30
_MAX_AXES = 32
_GROUPED = r"[1-9]\d{0,2}(?:[,_' ]\d{3})+"
_SIZE = re.compile(rf"([-+]?(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+|\d+,\d\d?) ?(?:([kmgtp])i?)?(b|bytes?)?")
_DTYPE_NAMES = {"float": "float64", "double": "float64", "half": "float16", "int": "int64", "bool_": "bool"}


def _clean(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower().split())


def parse_count(given: object, what: str, least: int = 1) -> int:
    """A whole number, such as 20000 or "20,000"."""
    number = None
    if isinstance(given, str):
        if len(text := _clean(given)) <= _MAX_DIGITS and re.fullmatch(rf"[-+]?(?:{_GROUPED}|\d+)", text):
            number = int(re.sub(r"[,_' ]", "", text))
    elif isinstance(given, SupportsIndex) and not isinstance(given, bool):
        number = operator.index(given)
    if number is None or not least <= number < 10**_MAX_DIGITS:
        raise FloodmarkError(f"{what} must be a whole number of at least {least}, not {_quoted(given)}.")
    return number


def looks_like_size(text: str) -> bool:
    """A bare number does not: "3090" names a card."""
    found = _SIZE.fullmatch(_clean(text))
    return bool(found and (found[2] or found[3]))


def parse_size(given: object, what: str) -> int:
    """Bytes. As on the box of a card or a memory module, GB means GiB."""
    if not isinstance(given, str):
        return parse_count(given, f"{what}, in bytes,")
    found = _SIZE.fullmatch(_clean(given)) if len(given) <= _MAX_DIGITS else None
    if not found or not (found[2] or found[3]):
        raise FloodmarkError(f"{what} must be a size with its unit, such as 16GiB or 512MiB, not {_quoted(given)}.")
    digits = found[1].replace(",", ".") if re.fullmatch(r"\d+,\d\d?", found[1]) else re.sub(r"[,_' ]", "", found[1])
    size = int(Fraction(digits) * 1024 ** " kmgtp".index(found[2] or " "))
    if size <= 0:
        raise FloodmarkError(f"{what} must be above zero, such as 16GiB, not {_quoted(given)}.")
    return size


def parse_shape(given: object, what: str) -> Shape:
    """Such as "224,224,3", "224x224x3", "(224, 224, 3)" or a sequence of integers."""
    parts: list[object]
    if isinstance(given, str):
        text = _clean(given).strip("()[] ").replace("\N{MULTIPLICATION SIGN}", "x").replace("*", "x")
        if "x" in text:
            parts = [*text.split("x")]
        elif re.search(r",0\d\d\b", text):  # no size starts with a zero, so this comma groups thousands
            parts = [*re.split(r", |,(?!0\d\d\b)", text.rstrip(","))]
        else:
            parts = [*re.split(r" ?, ?| ", text.rstrip(","))]
    else:
        parts = list(given) if isinstance(given, Iterable) else [given]
    try:
        if len(parts) <= _MAX_AXES:
            return tuple(parse_count(part, what) for part in parts)
    except FloodmarkError:
        pass
    raise FloodmarkError(f"{what} must be sizes above zero, such as 224x224x3, not {_quoted(given)}.")


def parse_array(given: object, name: str) -> Tensor:
    """An array of a dataset: "60000x28x28:uint8", or anything with a shape and a dtype."""
    if isinstance(given, str):
        shape, _, dtype = given.partition(":")
    elif hasattr(given, "shape") and hasattr(given, "dtype"):
        shape, dtype = given.shape, str(getattr(given.dtype, "name", given.dtype))
    else:
        raise FloodmarkError(f"--dataset takes arrays or text such as 60000x28x28:uint8, not {_quoted(given)}.")
    dtype = _clean(dtype).rpartition(".")[2] or "float32"
    dtype = _DTYPE_NAMES.get(dtype, dtype)
    if dtype not in BITS or dtype == HANDLE:
        raise FloodmarkError(
            f"--dataset has the unknown type {_quoted(dtype)}. Use one such as float32, uint8 or bool."
        )
    return Tensor(name, parse_shape(shape, "--dataset"), dtype, "dataset")


def _quoted(given: object) -> str:
    return "a number so large" if isinstance(given, int) and abs(given) >= 10**_MAX_DIGITS else repr(given)[:60]
