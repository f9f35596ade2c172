"""Finds the largest size that really runs."""

from collections.abc import Callable


def largest(runs: Callable[[int], bool], start: int) -> dict[str, int]:
    """Whether `start` ran, and the largest size within 2%. The leaps away from `start` grow until one crosses."""
    ran, leap = runs(start), 1.04
    low, high = (start, 0) if ran else (0, start)
    while not high or (high - low > 1 and high > 1.02 * low):
        size = (low + high) // 2 if low and high else max(int(low * leap), low + 1) if low else max(int(high / leap), 1)
        low, high = (size, high) if runs(size) else (low, size)
        leap *= leap
    return {"ran": ran, "largest": low}
