"""Sizes and shapes, as logs print them."""

import re
from decimal import Decimal

from floodmark.analyzer.units import BITS, byte_size
from floodmark.frontends.logs.failure import Request

SIZE = r"(\d{1,30}(?:\.\d{0,6})?) ?([KMGTPE]i?B?\b|kB\b|B\b|bytes?\b)"
SHAPE = r"((?: ?\d{1,30}L? ?,){0,31} ?\d{0,30}L? ?)"
NEARBY = 1500  # characters around an error that still belong to it
_TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "object": "int64", "bool_": "bool"}


def sized(number: str, unit: str) -> Request:
    """The units are powers of 1,024, with or without their "i"."""
    scale = 1024 ** ("KMGTPE".find(unit[0].upper()) + 1)
    places = len(number.partition(".")[2])
    return Request(round(Decimal(number) * scale), slack=scale // (2 * 10**places) + (scale > 1))


def size_in(passage: str, *patterns: str) -> int | None:
    """By the first pattern that is found. Each has {} where the size stands."""
    matches = (re.search(pattern.replace("{}", rf"(?<![\d.]){SIZE}"), passage) for pattern in patterns)
    return next((sized(match[1], match[2]).size for match in matches if match), None)


def shaped(sizes: str, type_name: str | None) -> Request:
    shape = tuple(int(size) for size in re.findall(r"\d+", sizes))
    dtype = type_name and _TYPE_NAMES.get(type_name, type_name)
    if coded := re.fullmatch(r"[<>|]([USfiu])(\d{1,9})", dtype or ""):  # NumPy's codes; a U is four bytes a character
        return Request(byte_size((*shape, int(coded[2])), "int32" if coded[1] == "U" else "int8"), 0, shape, dtype)
    return Request(byte_size(shape, dtype or "float32") if dtype in (*BITS, None) else None, 0, shape, dtype)


def numbers(pattern: str, flat: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, flat)]


def after(found: re.Match[str], length: int = NEARBY) -> str:
    return found.string[found.end() : found.end() + length]


def before(found: re.Match[str], length: int = NEARBY) -> str:
    return found.string[max(0, found.start() - length) : found.start()]


def squeezed(passage: str) -> str:
    """For words that change an error's meaning, which must be found wherever a wrap has put or lost a space."""
    return passage.replace(" ", "")
