"""Sizes of element types, and sizes as people read them."""

from math import prod

from floodmark.analyzer.errors import FloodmarkError

KIB, MIB, GIB = 2**10, 2**20, 2**30

# A "handle" refers to other tensors (a list, a variable) and has no storage of its own.
HANDLE = "handle"

_TYPES_BY_BITS = {
    0: HANDLE,
    2: "int2 uint2",
    4: "int4 uint4 float4_e2m1fn",
    6: "float6_e2m3fn float6_e3m2fn",
    8: "bool int8 uint8 qint8 quint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
    16: "float16 bfloat16 int16 uint16 qint16 quint16",
    32: "float32 int32 uint32 qint32",
    64: "float64 int64 uint64 complex64",
    128: "complex128",
    192: "string",  # the string object alone; its text is on the heap
}
BITS = {dtype: bits for bits, dtypes in _TYPES_BY_BITS.items() for dtype in dtypes.split()}


def byte_size(shape: tuple[int, ...], dtype: str) -> int:
    """Exact at any size; types narrower than a byte are packed."""
    try:
        return (prod(shape) * BITS[dtype] + 7) // 8
    except KeyError:
        raise FloodmarkError(f"The element type {dtype!r} is unknown. Use one such as float32 or uint8.") from None


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def format_apart(one: int, other: int) -> tuple[str, str]:
    """Two sizes, in a unit that is small enough to tell them apart."""
    if (texts := (format_bytes(one), format_bytes(other)))[0] != texts[1] or one == other:
        return texts
    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if one // pair[0] != other // pair[0])
    return f"{one // unit:,} {name}", f"{other // unit:,} {name}"


def format_bytes(size: int) -> str:
    for power, unit in reversed(list(enumerate(("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"), start=1))):
        if size >= 1024**power:
            tenths = (size * 20 // 1024**power + 1) // 2
            return f"{tenths // 10:,}.{tenths % 10} {unit}"
    return f"{size} B"
