"""Finds the largest size that fits in few analyses: extrapolate, then confirm it and the next."""

from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from math import prod

from floodmark.analysis import Analysis
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.devices import Device

LARGEST = 2**31 - 1
_LONGEST_LEAP = 1024
_MULTIPLES = (8, 16, 32, 64, 128)  # networks that halve and double an axis take only these, or these plus one
_PATIENCE = 3  # guesses that may fail to halve the gap before one bisects


class Search:
    """`low` fits, or is 0 or too small to build. `high` does not fit, or cannot be built."""

    def __init__(self, analyse: Callable[[int], Analysis], start: int, first: Analysis, degree: int) -> None:
        self.analyse, self.start = analyse, start
        self.degree = degree  # of the polynomial that memory is expected to follow
        self.tried: dict[int, Analysis | FloodmarkError] = {}
        self.low, self.high = 0, LARGEST + 1
        self._record(start, first)

    @property
    def value(self) -> int | None:
        return self.low if isinstance(self.tried.get(self.low), Analysis) else None

    @property
    def analyses(self) -> dict[int, Analysis]:
        return {size: result for size, result in self.tried.items() if isinstance(result, Analysis)}

    def run(self) -> None:
        gaps = []
        while (gap := self.high - self.low) > 1:
            gaps.append(gap if self.high <= LARGEST else None)
            stalled = len(gaps) > _PATIENCE and (before := gaps[-1 - _PATIENCE]) and 2 * gap > before
            blind = any(isinstance(self.tried.get(end), FloodmarkError) for end in (self.low, self.high))
            self._try((self.low + self.high) // 2 if self.high <= LARGEST and (stalled or blind) else self._guess())

    def confirm(self, analyse: Callable[[int], Analysis]) -> None:
        """Analyses both sides of the answer again, in a surer way. If that overturns it, the search goes on so."""
        ends, first = (self.low, self.high), self.tried[self.start]
        assert isinstance(first, Analysis)
        self.analyse, self.tried, self.low, self.high = analyse, {}, 0, LARGEST + 1
        self._record(self.start, first)
        for size in ends:
            if self.low < size < self.high:
                self._try(size)
        self.run()

    def failing_below(self, samples: int) -> tuple[int, int] | None:
        """The highest stretch of smaller sizes that do not fit. An allocator's needs do not grow steadily."""
        value = self.value or 0

        def fails(size: int) -> bool:
            try:
                known = self.tried.get(size) or self.analyse(size)
            except FloodmarkError:
                return False
            return isinstance(known, Analysis) and not known.fits

        spread = {value - max(value * step // (2 * samples), step) for step in range(1, samples + 1)}
        sizes = sorted({size for size in (*spread, *self.tried) if 0 < size < value} | {value}, reverse=True)
        verdicts = [fails(size) for size in sizes]
        if True not in verdicts:
            return None
        top = verdicts.index(True)
        bottom = next((at for at in range(top, len(sizes)) if not verdicts[at]), len(sizes))
        last = bisect_left(range(sizes[top - 1]), True, lo=sizes[top], key=lambda size: not fails(size)) - 1
        first = bisect_left(range(sizes[bottom - 1]), True, lo=[*sizes, 0][bottom] + 1, key=fails)
        return first, last

    def _try(self, size: int) -> None:
        rounded = (round(size / step) * step + rest for step in _MULTIPLES for rest in (0, self.start % step))
        for candidate in dict.fromkeys((size, *rounded)):
            if self.low < candidate < self.high and candidate not in self.tried:
                try:
                    return self._record(candidate, self.analyse(candidate))
                except FloodmarkError as error:
                    self.tried[candidate] = error
        if self.value is None:
            self.low = size
        else:
            self.high = size
        return None

    def _record(self, size: int, analysis: Analysis) -> None:
        self.tried[size] = analysis
        if analysis.fits:
            self.low = size
        else:
            self.high = size

    def _guess(self) -> int:
        """The largest size at which the curves through the nearest analyses stay within every capacity."""
        analyses = self.analyses
        some = next(iter(analyses.values()))
        devices = [device for device in some.execution.demands if some.capacity(device) is not None]
        fullness = {size: max(_fullness(analysis, d) for d in devices) for size, analysis in analyses.items()}
        nearest = sorted(fullness, key=lambda size: abs(fullness[size] - 1))[: self.degree + 1]
        curves = [{size: _fullness(analyses[size], device) for size in nearest} for device in devices]
        if len(nearest) == 1:
            curves = [{0: Fraction(0), **curve} for curve in curves]
        low, high = self.low, min(self.high, max(self.low, 1) * _LONGEST_LEAP)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if all(_through(curve, middle) <= 1 for curve in curves) else (low, middle)
        return max(low, self.low + 1)


def _fullness(analysis: Analysis, device: Device) -> Fraction:
    demand = analysis.execution.demands[device]
    return Fraction(demand.allocator - demand.avoidable, max(analysis.room(device), 1))


def _through(points: dict[int, Fraction], x: int) -> Fraction:
    """Lagrange's polynomial, in exact arithmetic."""
    terms = (y * prod(Fraction(x - other, at - other) for other in points if other != at) for at, y in points.items())
    return sum(terms, Fraction(0))
