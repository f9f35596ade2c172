"""The buffer in which the blocks of a reduction meet, after setReduceConfig in ATen/native/cuda/Reduce.cuh."""

from collections.abc import Iterable
from typing import Any

from floodmark.analyzer.hardware.cards import typical_threads
from floodmark.frontends.backends.torch.card.shown import shown_card

_WARP, _MOST_THREADS, _LEAST_VALUES, _MOST_VALUES = 32, 512, 16, 256  # the last two for each thread


def _divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


def _power_of_two(size: int, most: int) -> int:
    return min(1 << max(size.bit_length() - 1, 0), most)


def staging_bytes(x: Any, axes: Iterable[int], width: int = 4) -> int:
    """`width` is that of a partial result. Only a reduction across the rows of a tensor has a buffer of any size."""
    reduced = {axis % max(x.ndim, 1) for axis in axes} or set(range(x.ndim))
    by_stride = sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=x.stride)
    if not (card := shown_card()) or not x.numel() or not by_stride or by_stride[0] in reduced:
        return 0
    values, row = 1, 1
    for axis in reduced:
        values *= x.shape[axis]
    for axis in by_stride:
        if axis in reduced or x.stride(axis) != row:
            break
        row *= x.shape[axis]
    outputs, vector = x.numel() // values, next(size for size in (4, 2, 1) if row % size == 0)
    most, across = _MOST_THREADS // vector, _power_of_two(outputs // vector, _MOST_THREADS // vector)
    height = min(_power_of_two(values, most), most // min(across, _WARP))
    across = min(across, most // height)
    each, blocks = _divide_up(values, height), _divide_up(outputs // vector, across)
    # The card is asked last, since a run that has not asked serves for other cards too.
    if each < _MOST_VALUES or blocks > (wanted := typical_threads(card) // (across * height)):
        return 0
    parts = min(max(_divide_up(wanted, blocks), _divide_up(each, _MOST_VALUES)), _divide_up(each, _LEAST_VALUES))
    return int(width * outputs * parts * across * vector) if parts > 1 else 0
