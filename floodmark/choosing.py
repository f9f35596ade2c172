"""Which of today's common cards a step fits on, and the largest batch of each."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from floodmark.analysis import Analysis, run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.cards import common_cards
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.frontends.source import Source

_LEAPS = 2  # towards the largest batch of the largest card


class OnCard(NamedTuple):
    analysis: Analysis  # at the step's own batch
    largest_batch: int | None  # an estimate. None where the batch cannot vary, and 0 where none fits.


def on_common_cards(source: Source, settings: Settings) -> list[OnCard]:
    """The smallest first. Each is analysed once, and the largest at a few other batches, whose curve serves for all."""
    analyses = []
    for card in sorted(common_cards(), key=lambda card: card.compute_capability):  # like ones share a run of a program
        announce(f"Trying the {card.name}")
        analyses.append(run(source, replace(settings, card=card)))
    analyses.sort(key=lambda analysis: analysis.capacity(GPU) or 0)
    curve = _curve(source, replace(settings, card=analyses[-1].settings.card), analyses[-1]) if source.framework else {}
    return [OnCard(x, _largest(x, curve) if len(curve) > 1 else None) for x in analyses]


def _need(analysis: Analysis) -> int:
    """Of the allocator, in the stage that needs most."""
    return max([analysis.required(GPU), *(x.required for x in analysis.stages)]) - analysis.reserve(GPU)


def _curve(source: Source, settings: Settings, own: Analysis) -> dict[int, int]:
    curve = {own.batch: _need(own)}

    def add(batch: int) -> None:
        announce(f"Trying batch {batch:,}")
        if batch not in curve:
            curve[batch] = _need(run(source, settings.having(batch=batch, is_guess=source.derives_graphs)))

    with suppress(FloodmarkError):  # the model fixes its batch, or takes no larger one
        add(max(own.batch // 8, 2) if own.batch > 2 else 2 * own.batch)
        for _ in range(_LEAPS):
            if (batch := min(_batch_at(curve, own.room(GPU)), 1024 * max(curve))) > max(curve):
                add(batch)
    return curve


def _batch_at(curve: dict[int, int], room: float) -> int:
    """On straight lines between its points, and past its ends."""
    batches = sorted(curve)
    needs = np.maximum.accumulate([curve[batch] for batch in batches]).tolist()
    at = min(max(int(np.searchsorted(needs, room)), 1), len(batches) - 1)
    (few, many), (low, high) = batches[at - 1 : at + 1], needs[at - 1 : at + 1]
    if high == low:
        return 1024 * many if room >= high else 0
    return max(int(few + (room - low) * (many - few) / (high - low)), 0)


def _largest(analysis: Analysis, curve: dict[int, int]) -> int:
    """Another generation of card may take other kernels, which its own analysis tells."""
    need, room = _need(analysis), analysis.room(GPU)
    batch = min(_batch_at(curve, room / max(need / max(curve[analysis.batch], 1), 1)), max(curve))
    return max(batch, analysis.batch) if need <= room else min(batch, analysis.batch - 1)
