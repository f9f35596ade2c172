"""Chooses stretches of a Keras model whose activations are computed again in the backward pass."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from floodmark.advice.change import Change, with_edit
from floodmark.advice.keras_code import code_for
from floodmark.advice.schedules import Chain, Link, Schedule
from floodmark.analysis import Analysis
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.timing.estimate import times
from floodmark.frontends.frameworks.backend import backend_of
from floodmark.frontends.keras.edits import Recompute

REBUILDABLE = ("Functional", "Sequential")  # the models whose wiring is known
_DRAWS = re.compile("Random|rand|bernoulli|dropout|normal_|normal$|uniform")
_POINTS = 8
_KNEE = 0.1  # of the possible saving, which is given up where no budget asks for it
_MARGINS = 0.03, 0.12  # of the peak: the first try's, and the next one's if that was too little


class Point(NamedTuple):
    """On the curve of memory against time, as the chain estimates it."""

    peak_bytes: int
    time_ratio: float
    recomputed_layers: int


class Recomputation:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, step = analysis, analysis.step
        self._layers = _outermost(step.layers)
        seconds = times(step, analysis.execution, analysis.settings.card)
        self._whole = seconds.total()
        self._chain = Chain(
            self._links({layer: time for (layer, phase), time in seconds.items() if phase == "forward"})
        )
        self._least = self._chain.least()

    def _links(self, seconds: dict[str, float]) -> list[Link]:
        analysis, timeline = self._analysis, self._analysis.execution.timeline
        place = _places(analysis.step.layers, self._layers)
        kept, time, level, reader = Counter[int](), Counter[int](), Counter[int](), Counter[int]()
        last = len(self._layers) - 1
        for life in timeline.lifetimes:
            is_kept = life.op and life.last_reader and life.last_reader.phase == "backward"
            if is_kept and life.category == "activations" and life.device == analysis.device:
                kept[place.get(life.layer, last)] += life.nbytes
        for op, live in zip(timeline.steps, timeline.live_bytes(analysis.device), strict=True):
            if op.phase != "update" and op.layer in place:
                at = last if op.role else place[op.layer]
                level[at] = max(level[at], live)
        for name, duration in seconds.items():
            time[place.get(name, last)] += duration  # type: ignore[assignment]
        for at, layer in enumerate(self._layers):
            reader.update({place[name]: at - reader[place[name]] for name in layer.fed_by if name in place})
        # A random layer would draw other numbers the second time, and an embedding's input has no gradient.
        once = {place.get(op.layer) for op in analysis.step.graph.walk() if _DRAWS.search(op.type)}
        once |= {last, *(place.get(x.name) for x in analysis.step.layers if x.type == "Embedding")}
        level[last] = max(level[last], analysis.peak)
        # An op that runs late sees what later layers keep, which no earlier layer's level may depend on.
        base, links = min(timeline.live_bytes(analysis.device)), []
        above = max(analysis.peak - base - kept.total(), 0)
        for at, layer in enumerate(self._layers):
            base += kept[at]
            own = level[at] if at == last else min(level[at], base + max(above, 3 * layer.output_bytes))
            links.append(Link(kept[at], layer.output_bytes, reader[at], own, time[at], at not in once))
        return links

    def curve(self) -> list[Point]:
        most = self._chain.peak(())
        budgets = (most - (most - self._least) * step // (_POINTS - 1) for step in range(_POINTS))
        schedules = dict.fromkeys(filter(None, map(self._chain.fastest, budgets)))
        return [
            Point(self._chain.peak(x.stretches), round(1 + x.seconds / self._whole, 3), len(self._repeated(x)))
            for x in schedules
        ]

    def changes(self) -> Iterator[Change]:
        """The fastest for the budget, and then for tighter ones."""
        analysis, most = self._analysis, self._chain.peak(())
        budgets = [self._least + int(_KNEE * (most - self._least))]
        if analysis.fits_on(analysis.device) is False:
            demand = analysis.execution.demands[analysis.device]
            room = ((analysis.capacity(analysis.device) or 0) - demand.reserve) * most // max(demand.allocator, 1)
            budgets = [*(max(room - int(margin * most), self._least) for margin in _MARGINS), self._least]
        for schedule in dict.fromkeys(filter(None, map(self._chain.fastest, budgets))):
            # With less to free, a lower peak would only be the luck of another order.
            if schedule.stretches and (
                analysis.fits is False or 20 * self._chain.peak(schedule.stretches) <= 19 * most
            ):
                yield self._change(schedule)

    def _repeated(self, schedule: Schedule) -> list[Layer]:
        return [layer for start, stop in schedule.stretches for layer in self._layers[start:stop]]

    def _change(self, schedule: Schedule) -> Change:
        step, layers = self._analysis.step, self._repeated(schedule)
        names = [layer.name.rpartition("/")[2] for layer in self._layers]
        edit = Recompute(tuple((names[a], names[b - 1]) for a, b in schedule.stretches), step.trainer.compile_arguments)
        cost = "time: those layers run forward twice"
        if backend_of(step).has_graph_mode and any(layer.type == "BatchNormalization" for layer in layers):
            cost += ", and batch normalization updates its averages twice"
        title = f"Recompute the activations of {len(layers):,} layers, from {layers[0].name} to {layers[-1].name}"
        code = code_for(edit, step.origin.backend)
        return Change("recompute", title, cost, 1, code, with_edit(edit), tuple(x.name for x in layers))


def recomputation_for(analysis: Analysis) -> Recomputation | None:
    """None where the model cannot be cut into stretches."""
    step = analysis.step
    if step.mode != "training" or not step.origin.editable or step.layers[0].type not in REBUILDABLE:
        return None
    return Recomputation(analysis) if len(_outermost(step.layers)) > 1 else None


def _outermost(layers: list[Layer]) -> list[Layer]:
    return [layer for layer in layers[1:] if layer.depth == 1 and layer.type != "InputLayer"]


def _places(layers: list[Layer], outermost: list[Layer]) -> dict[str, int]:
    """For each layer, the position of the outermost one that it is, or is a part of."""
    own, place, at = {layer.name: at for at, layer in enumerate(outermost)}, {}, None
    for layer in layers[1:]:
        at = own.get(layer.name) if layer.depth == 1 else at
        if at is not None:
            place[layer.name] = at
    return place
