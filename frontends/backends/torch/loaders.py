"""Runs a DataLoader in this process, lets a loop skim it, and gives it the batch that is asked for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from math import inf
from typing import Any

import torch
from torch.utils import data

from floodmark.frontends.backends.torch import faking, internals
from floodmark.frontends.backends.torch.longest import Longest, longest_of
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.pipelines import Reader, Reading, add_workers
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.source import Place
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.specs import elements, shapes_in
from floodmark.frontends.tracing.streams import SKIMMING, length_of

_COSTLY = 2**21  # elements. Such a batch is loaded once, and then serves each round.


@dataclass
class _Batches:
    """Those of a loader that stacks its samples, which fails unless all in a batch have one shape."""

    is_uniform: bool  # it draws them at random, or from tensors
    probed: set[int] = field(default_factory=set)  # the samples that were found to be like the first
    sample: object = None
    last: dict[int, Any] = field(default_factory=dict)  # by its length


@dataclass(eq=False)
class _Ahead:
    """What a loader would load ahead of the step."""

    place: Place
    workers: int
    prefetch_factor: int | None
    pins: bool
    length: int | None = None
    batch_bytes: int = 0

    def read(self, has_card: bool) -> Reading:
        reading, name, size = Reading(), f"the DataLoader at {self.place}", self.batch_bytes
        queued = self.workers * (self.prefetch_factor or 0)
        queued = min(queued, self.length or queued)
        if self.pins and has_card:  # the caching host allocator rounds up to a power of two, and keeps the blocks
            reading.add(
                (self, "pinned"), f"the pinned memory of {name}", "queued", queued + 2, 1 << (size - 1).bit_length()
            )
            queued = min(queued, self.workers)
        reading.add(self, f"the queue of {name}", "queued", queued, size)
        add_workers(reading, self, name, min(self.workers, self.length or self.workers), size)  # the samples, unstacked
        if not self.workers:
            reading.add((self, "samples"), f"the batch that {name} makes", "queued", 2, size)
        return reading


def _note_size(original: Original, iterator: Any) -> Any:
    batch = original(iterator)
    if ahead := getattr(iterator, "floodmark_ahead", None):
        size = sum(x.numel() * x.element_size() for x in internals.leaves(batch) if torch.is_tensor(x))
        ahead.batch_bytes = max(ahead.batch_bytes, size)
    return batch


class Loaders:
    def __init__(self, follower: Follower) -> None:
        self._pipelines, self._batch, self._has_card = follower.pipelines, follower.batch, bool(follower.settings.card)
        self._stages, self._most_batches = follower.stages, 0.0
        wrap(internals.NEXT_BATCH, _note_size)
        wrap((data.DataLoader, "__iter__"), self._load_here)
        wrap(internals.FETCH, self._fetch)

    @contextlib.contextmanager
    def at_their_longest(self, most_batches: float = inf) -> Iterator[None]:
        """Around a library's loop, of which few rounds run. Each batch is then the longest that its loader can make."""
        before, self._most_batches = self._most_batches, most_batches
        try:
            yield
        finally:
            self._most_batches = before

    def _load_here(self, original: Original, loader: data.DataLoader) -> object:
        """Only a few batches are needed, and each worker would load several ahead."""
        ahead = vars(loader).setdefault(
            "floodmark_ahead", _Ahead(current_place(), loader.num_workers, loader.prefetch_factor, loader.pin_memory)
        )
        vars(loader).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0)
        is_plain = type(loader.batch_sampler) is data.BatchSampler
        if is_resized := is_plain and loader.batch_size == self._batch:
            loader.batch_sampler.drop_last = False
        fetcher = internals.fetcher_of(iterator := original(loader))
        fetcher.is_resized, iterator.floodmark_ahead, ahead.length = is_resized, ahead, length_of(loader)
        self._pipelines.begin((loader, self.reader_of(loader)), iterator=iterator)
        if self._most_batches:
            if "floodmark_longest" not in vars(loader):
                vars(loader)["floodmark_longest"] = longest_of(loader, self._most_batches, self._stages)
            fetcher.fetch = partial(self._fetch_longest, vars(loader)["floodmark_longest"], fetcher.fetch, is_resized)
        elif is_plain and loader.collate_fn is data.default_collate:
            is_mixed = isinstance(loader.sampler, data.RandomSampler) and (loader.batch_size or 1) > 1
            fetcher.batches = vars(loader).setdefault("floodmark", _Batches(is_mixed or _is_of_tensors(loader.dataset)))
        return iterator

    def reader_of(self, loader: data.DataLoader) -> Reader:
        return partial(vars(loader)["floodmark_ahead"].read, self._has_card)

    def _fetch_longest(self, longest: Longest, fetch: Original, is_resized: bool, indices: Any) -> Any:
        return longest.batch(fetch, [0] * self._batch if self._batch and is_resized else indices)

    def _fetch(self, original: Original, fetcher: Any, indices: list[int]) -> Any:
        batches: _Batches | None = getattr(fetcher, "batches", None)
        if self._batch and getattr(fetcher, "is_resized", False):
            if batches is None:
                return original(fetcher, list(islice(cycle(indices), self._batch)))
            SKIMMING.vouched += _is_like_the_first(fetcher.dataset, indices[0], batches)
            rows, batch = original(fetcher, indices[:1]), self._batch
            return internals.map_only(torch.Tensor, lambda x: faking.fake((batch, *x.shape[1:]), x.dtype), rows)
        may_repeat = batches and (SKIMMING.is_on or elements(batches.last.get(len(indices))) > _COSTLY)
        if batches is None or (may_repeat and not _is_like_the_first(fetcher.dataset, indices[0], batches)):
            return original(fetcher, indices)
        SKIMMING.vouched += bool(may_repeat)
        if not (may_repeat and len(indices) in batches.last):
            batches.last[len(indices)] = original(fetcher, indices)
        return batches.last[len(indices)]


def _is_of_tensors(dataset: object) -> bool:
    return _is_of_tensors(dataset.dataset) if isinstance(dataset, data.Subset) else type(dataset) is data.TensorDataset


def _is_like_the_first(dataset: Any, index: int, batches: _Batches) -> bool:
    """Data that is sorted by length may change its shape from one batch to the next."""
    if not (batches.is_uniform or index in batches.probed):
        shapes = shapes_in(dataset[index])
        batches.sample = batches.sample or shapes
        if shapes != batches.sample:
            return False
        batches.probed.add(index)
    return True
