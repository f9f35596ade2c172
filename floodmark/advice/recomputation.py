"""Chooses stretches of a Keras model whose activations are computed again in the backward pass."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise

from floodmark.advice.change import Change, with_edit
from floodmark.advice.keras_code import code_for
from floodmark.analysis import Analysis
from floodmark.analyzer.step import Layer
from floodmark.frontends.keras.edits import Recompute

REBUILDABLE = ("Functional", "Sequential")  # the models whose wiring is known
_SEGMENTS = 6
_DRAWS = re.compile("Random|rand|bernoulli|dropout|normal_|normal$|uniform")


def recomputations(analysis: Analysis) -> Iterator[Change]:
    """From the heaviest stretch alone to all of them, so that no more is recomputed than the budget asks."""
    step, timeline = analysis.step, analysis.execution.timeline
    layers = step.layers[1:]
    nested = any(layer.type in REBUILDABLE for layer in layers)
    if step.layers[0].type not in REBUILDABLE or len(step.input_shapes) != 1 or nested:
        return
    kept: Counter[str] = Counter()
    for life in timeline.lifetimes:
        if life.category == "activations" and life.last_reader and life.last_reader.phase == "backward":
            kept[life.layer] += life.nbytes
    # A random layer would draw other numbers the second time, and an embedding's input has no gradient.
    once = {op.layer for op in step.graph.walk() if _DRAWS.search(op.type)}
    once.update(layer.name for layer in layers if layer.type == "Embedding")
    segments = _segments([layer for layer in layers if layer.fed_by], kept, once)
    usable = [segment for segment in segments[:-1] if once.isdisjoint(layer.name for layer in segment)]
    usable.sort(key=lambda segment: -sum(kept[layer.name] for layer in segment))
    counts = (1, len(usable) // 2, len(usable)) if analysis.fits is False else (len(usable),)
    for count in sorted({count for count in counts if 0 < count <= len(usable)}):
        # With less to free, a lower peak would only be the luck of another order.
        if 20 * sum(kept[layer.name] for segment in usable[:count] for layer in segment) >= analysis.peak:
            yield _change(analysis, segments, usable[:count])


def _segments(layers: list[Layer], kept: Counter[str], once: set[str]) -> list[list[Layer]]:
    """Stretches of about equal memory, cut where a single tensor passes on. The output layer stands alone."""
    place = {layer.name: index for index, layer in enumerate(layers)}
    earliest = [min(place.get(name, -1) for name in layer.fed_by) for layer in layers]
    earliest_read_from = list(accumulate(reversed(earliest), min))[::-1]
    cuts, size = [0], 0
    for index, (layer, following) in enumerate(pairwise(layers)):
        size += kept[layer.name]
        wanted = _SEGMENTS * size >= kept.total() or (layer.name in once) != (following.name in once)
        if earliest_read_from[index + 1] >= index and (wanted or following is layers[-1]):
            cuts.append(index + 1)
            size = 0
    return [layers[start:stop] for start, stop in pairwise([*cuts, len(layers)])]


def _change(analysis: Analysis, segments: list[list[Layer]], chosen: list[list[Layer]]) -> Change:
    plan = tuple((segment[-1].name, segment in chosen) for segment in segments)
    layers = [layer for segment in segments if segment in chosen for layer in segment]
    edit = Recompute(plan, analysis.step.compile_arguments)
    cost = "time: those layers run forward twice"
    backend = analysis.step.backend
    if backend == "tensorflow" and any(layer.type == "BatchNormalization" for layer in layers):
        cost += ", and batch normalization updates its averages twice"
    title = f"Recompute the activations of {len(layers):,} layers, from {layers[0].name} to {layers[-1].name}"
    return Change("recompute", title, cost, 1, code_for(edit, backend), with_edit(edit), tuple(x.name for x in layers))
