"""Splits the timeline of several session runs by the arena that serves each tensor."""

from __future__ import annotations

from dataclasses import replace
from heapq import nlargest

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline

_MOST_BLOCKS_REPLAYED = 30_000  # so that any number of tokens is analysed as quickly
_LEAST_STEPS_REPLAYED = 16


def runs_in(graph: Graph) -> list[Op]:
    """Empty where the graph itself is the one run."""
    return [op for op in graph.ops if op.body and "session" in op.attrs]


def by_session(timeline: Timeline, graph: Graph, only: str) -> dict[str | None, Timeline]:
    """Under None is what the caller makes on the host. A copy to the card is the next run's."""
    if not (runs := runs_in(graph)):
        return {only: timeline}
    owners: dict[Op | Tensor | None, str | None] = {}
    upcoming = runs[-1].attrs["session"]
    for op in reversed(graph.ops):
        upcoming = op.attrs.get("session", upcoming)
        if "session" in op.attrs or op.plan.device.is_gpu:
            owners |= dict.fromkeys((op, *op.inputs, *(op.body.walk() if op.body else ())), upcoming)
    timeline = _with_steps_between(timeline, [run for run in runs if run.role == "decode"])
    split: dict[str | None, Timeline] = {run.attrs["session"]: Timeline(timeline.steps, []) for run in runs}
    for life in timeline.lifetimes:
        split.setdefault(owners.get(life.op or life.tensor), Timeline(timeline.steps, [])).lifetimes.append(life)
    return split


def _with_steps_between(timeline: Timeline, decodes: list[Op]) -> Timeline:
    """A growing cache never fits the holes that it has left, so the arena's size depends on all the steps.

    They are put between the first and the last, with sizes between theirs. Where they are many, their smallest
    blocks are left out, and then evenly spaced steps stand for all.
    """
    if len(decodes) != 2:
        return timeline
    (start, end, first), (later, _, last) = (_made_by(run, timeline) for run in decodes)
    if [life.op and life.op.name for life in first] != [life.op and life.op.name for life in last]:
        return timeline
    pairs = list(zip(first, last, strict=True))
    cache = max((life.size for life in last if life.category == "cache"), default=0)
    steps, length = decodes[1].attrs["steps"], end - start
    largest = set(nlargest(_MOST_BLOCKS_REPLAYED // steps, range(len(last)), key=lambda at: last[at].size))
    shaping = [pair for at, pair in enumerate(pairs) if at in largest or 2 * pair[1].size >= cache]
    count = min(steps, max(_MOST_BLOCKS_REPLAYED // max(len(shaping), 1), _LEAST_STEPS_REPLAYED))
    finish, number = start + (count + 1) * length, 1 + max(life.buffer for life in timeline.lifetimes)
    lifetimes = [replace(x, end=x.end if x.end < later else finish) for x in timeline.lifetimes if x.start < start]
    lifetimes = [replace(life, end=min(life.end, end)) if life.end < finish else life for life in lifetimes]
    for step in range(count + 1):
        shift = step * length
        for small, large in shaping if 0 < step < count else pairs:
            size = small.size + (large.size - small.size) * step // count
            stop = min(end + length + shift, finish) if small.category == "cache" else min(small.end, end) + shift
            buffer = small.buffer + number * (step + 1)
            lifetimes.append(replace(small, buffer=buffer, start=small.start + shift, end=stop, size=size))
    return Timeline([*timeline.steps[:start], *timeline.steps[start:end] * (count + 1)], lifetimes)


def _made_by(run: Op, timeline: Timeline) -> tuple[int, int, list[Lifetime]]:
    """Its first step, the one after its last, and its tensors."""
    own = set(run.body.walk() if run.body else ())
    steps = [at for at, op in enumerate(timeline.steps) if op in own]
    return steps[0], steps[-1] + 1, [life for life in timeline.lifetimes if life.op in own]
