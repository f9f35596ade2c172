"""Finds how often a Loop runs and how its state grows, without following every trip.

After a few trips, counters and shapes that advance evenly are extrapolated, and the end is found by bisection.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.onnx_ir.net import Fact
from floodmark.frontends.onnx.sequences import sequence

State = Sequence[Fact]  # the condition, then the carried values

_FOLLOWED = 6
_FARTHEST = 2**40


@dataclass
class Trip:
    graph: Graph
    results: list[Fact]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for op in self.graph.walk() for tensor in op.outputs)


@dataclass
class Course:
    trips: int
    state: State  # after the last trip
    largest: Trip
    bounded: bool = False  # it may end sooner, on a value
    endless: bool = False  # nothing known ends it
    grows: bool = False


Run = Callable[[int, State], Trip]


def follow(run: Run, is_steady: Callable[[State], bool], state: State, limit: int | None) -> Course:
    trip = run(0, state)
    course = Course(0, state, trip)
    while _continues(course.state) and course.trips != limit:
        before = course.state
        trip = run(course.trips, before) if course.trips else trip
        course.bounded |= before[0].value is None
        _advance(course, trip, course.trips + 1)
        if course.trips == 1 and limit and limit > 1 and _continues(course.state):
            has_its_shapes = [fact.shape for fact in before] == [fact.shape for fact in course.state]
            if has_its_shapes and is_steady(course.state):
                course.trips, course.bounded = limit, course.bounded or course.state[0].value is None
                break
        if course.trips < _FOLLOWED or not _continues(course.state):
            continue
        course.grows = [fact.shape for fact in before] != [fact.shape for fact in course.state]
        if limit is None and course.state[0].value is None:
            course.bounded, course.endless = False, True
            break
        if course.trips == _FOLLOWED != limit and _skip_ahead(course, run, before, limit):
            break
    return course


def _continues(state: State) -> bool:
    return state[0].value is None or bool(state[0].value.item())


def _advance(course: Course, trip: Trip, trips: int) -> None:
    course.trips, course.state = trips, trip.results[: len(course.state)]
    course.largest = max(course.largest, trip, key=lambda trip: trip.nbytes)


def _skip_ahead(course: Course, run: Run, before: State, limit: int | None) -> bool:
    """Move to the end, unless the state turns out not to advance evenly."""
    first, now = course.trips, course.state

    def state_at(number: int) -> list[Fact]:
        return [_extrapolated(a, b, number - first) for a, b in zip(before, now, strict=True)]

    def is_last(number: int) -> bool:
        try:
            return not _continues(run(number, state_at(number)).results)
        except FloodmarkError:  # past the end, the body may index beyond its inputs
            return True

    try:
        farthest = (limit or _FARTHEST) - 1
        low, high = first - 1, first
        while high < farthest and not is_last(high):
            low, high = high, min(2 * high, farthest)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_last(middle) else (middle, high)
        trip = run(high, state_at(high))
        even = [*map(numbers_of, state_at(high + 1)[1:])] == [*map(numbers_of, trip.results[1 : len(now)])]
    except (FloodmarkError, ValueError, OverflowError):
        return False
    if not even or (limit is None and _continues(trip.results)):
        return False
    _advance(course, trip, high + 1)
    return True


def numbers_of(fact: Fact) -> tuple[Any, ...]:
    return fact.shape, fact.items, None if fact.value is None else fact.value.tolist()


def _extrapolated(before: Fact, now: Fact, trips: int) -> Fact:
    def ahead(old: Any, new: Any) -> Any:
        return new + (new - old) * trips

    if now.items is not None:
        runs = zip(before.items or (), now.items, strict=True)
        return sequence(now.dtype, [(shape, ahead(old, new)) for (_, old), (shape, new) in runs])
    shape = tuple(ahead(old, new) for old, new in zip(before.sizes, now.sizes, strict=True))
    if now.value is None or before.value is None or shape != now.shape:
        return Fact(now.dtype, shape)
    return now if now.dtype == "bool" else Fact(now.dtype, shape, np.asarray(ahead(before.value, now.value)))
