"""Finds the longest batch that a DataLoader's data and collator can make."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import nlargest
from importlib import import_module
from itertools import cycle, islice
from math import prod
from typing import Any

import numpy as np
from torch.utils import data

from floodmark.frontends.backends.torch import internals
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.programs.stages import Stages, current_place
from floodmark.frontends.tracing.streams import MORE_EFFORT, Budget, allowed

Lengths = dict[object, Any]  # by field: that of one sample, or an array with that of each
_MOST_SAMPLES, _MOST_ELEMENTS = 50_000, 2**29  # that are read one by one
_PROBES = 16
_CANDIDATES = 256  # by the length of each field. Only the collator tells what it makes of a text.


@dataclass
class Longest:
    samples: list[int] = field(default_factory=list)  # the longest in each field first. Empty where all are alike.
    indices: list[int] | None = None  # of the whole batch, where a sampler of the program's own makes them up
    stream: list[Any] = field(default_factory=list)  # the batch itself, of data that has no indices

    def batch(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        if self.stream:
            fetch(indices)  # which tells when the stream ends
            return copy.copy(self.stream[0])
        if self.indices or not self.samples:
            return fetch(self.indices or indices)
        return fetch(list(islice(cycle(self.samples), len(indices))) if isinstance(indices, list) else self.samples[0])


def longest_of(loader: Any, most_batches: float, stages: Stages) -> Longest:
    dataset, sampler = loader.dataset, loader.batch_sampler
    if isinstance(dataset, data.IterableDataset):
        return _of_stream(loader, most_batches, stages)
    while hasattr(sampler, "batch_sampler"):  # a rank's share of it
        sampler = sampler.batch_sampler
    collate = loader.collate_fn if sampler is not None else lambda samples: loader.collate_fn(samples[0])
    if not hasattr(dataset, "__len__") or not len(dataset) or _is_uniform(dataset, collate, sampler):
        return Longest()
    lengths = _of_table(dataset) or _one_by_one(dataset, stages)
    if sampler is not None and type(sampler) is not data.BatchSampler:
        known: Any = sum(lengths.values())
        return Longest(indices=max(sampler, key=lambda batch: len(batch) * known.take(batch, mode="clip").max()))
    firsts = (
        np.argsort(-each, kind="stable")[:_CANDIDATES].tolist() for each in (sum(lengths.values()), *lengths.values())
    )
    made = {at: _lengths(collate([dataset[at]])) for at in dict.fromkeys(at for each in firsts for at in each)}
    ranked = nlargest(len(made), made, key=lambda at: sum(made[at].values()))
    leaders = (max(ranked, key=lambda at: made[at].get(name, 0)) for name in made[ranked[0]])
    return Longest(list(dict.fromkeys([ranked[0], *leaders, *ranked])))


def _is_uniform(dataset: Any, collate: Callable[[list[Any]], Any], sampler: Any) -> bool:
    """A collator that stacks its samples would fail on any that were unlike."""
    probes = [dataset[at] for at in np.unique(np.linspace(0, len(dataset) - 1, _PROBES, dtype=int)).tolist()]
    if any(_lengths(each) != _lengths(probes[0]) for each in probes) or getattr(sampler, "batch_size", 1) == 1:
        return False
    return _stacks(collate, probes[0])


def _stacks(collate: Callable[[list[Any]], Any], sample: Any) -> bool:
    """Fields of one length, such as tokens and their mask, are made longer together."""
    parts, structure = internals.flatten(dict(sample) if isinstance(sample, Mapping) else sample, _is_field)
    if not all(isinstance(x, list | int | float) or hasattr(x, "shape") for x in parts):  # such as a text or a picture
        return False
    lengths = [len(x) if isinstance(x, list) else (0, *getattr(x, "shape", ()))[-1] for x in parts]
    for length in set(lengths) - {0}:
        longer = (_longer(x) if own == length else x for x, own in zip(parts, lengths, strict=True))
        try:
            collate([copy.copy(sample), structure.unflatten(list(longer))])
        except (RuntimeError, ValueError):
            continue
        except Exception:  # which tells nothing
            pass
        return False
    return True


def _longer(x: Any) -> Any:
    return x + x[-1:] if isinstance(x, list) else x[..., [*range(x.shape[-1]), -1]]


def _is_field(x: object) -> bool:
    return isinstance(x, list) and all(isinstance(each, int | float) for each in x[:1])


def _length(x: Any) -> int:
    if isinstance(x, list | tuple):
        return len(x) if _is_field(list(x[:1])) else sum(map(_length, x))
    if isinstance(x, Mapping):
        return sum(map(_length, x.values()))
    return len(x) if isinstance(x, str | bytes) else prod(getattr(x, "shape", getattr(x, "size", ())))


def _lengths(sample: Any) -> Lengths:
    if isinstance(sample, Mapping):
        return {name: _length(x) for name, x in sample.items()}
    is_record = isinstance(sample, tuple | list) and not _is_field(list(sample[:1]))
    return dict(enumerate(map(_length, sample if is_record else [sample])))


def _one_by_one(dataset: Any, stages: Stages) -> Lengths:
    found: Lengths = defaultdict(lambda: np.zeros(len(dataset), "int64"))
    left, is_at_hand = allowed(_MOST_ELEMENTS), isinstance(dataset, list | tuple)
    for at in range(len(dataset)):
        if not is_at_hand and (left < 0 or at == allowed(_MOST_SAMPLES)):
            _note_unread(f"{at:,} of the {len(dataset):,} samples", stages)
            break
        for name, length in _lengths(dataset[at]).items():
            found[name][at], left = length, left - length
    return found


def _of_table(dataset: Any) -> Lengths | None:
    """Hugging Face's data sets keep the offsets of their lists, so no sample need be read."""
    if not is_instance(dataset, "datasets:Dataset") or dataset.format["type"] == "custom":
        return None
    columns: dict[object, list[Any]] = defaultdict(list)
    for table in dataset.with_format("arrow").iter(_MOST_SAMPLES):
        for name, column in zip(table.column_names, table.columns, strict=True):
            columns[name] += map(_of_column, column.chunks)
    is_read = all(part is not None for parts in columns.values() for part in parts)
    return {name: np.concatenate(parts) for name, parts in columns.items()} if is_read else None


def _of_column(array: Any) -> Any:
    """None for pictures, sounds and records."""
    arrow, ends = import_module("pyarrow"), np.arange(len(array) + 1)
    while hasattr(array := getattr(array, "storage", array), "offsets"):
        ends, array = np.asarray(array.offsets)[ends], array.values
    if arrow.types.is_string(array.type) or arrow.types.is_large_string(array.type):
        letters = import_module("pyarrow.compute").binary_length(array).fill_null(0)
        ends = np.concatenate([[0], np.cumsum(letters)])[ends]
    return None if arrow.types.is_struct(array.type) else np.diff(ends)


def _of_stream(loader: Any, most_batches: float, stages: Stages) -> Longest:
    budget, found, most = Budget(), [], -1
    for count, (samples, batch) in enumerate(_batches(loader), 1):
        if (size := _length(batch)) > most:
            found, most = [batch], size
        budget.spend(batch)
        if count >= most_batches or (count == 1 and len(samples) > 1 and _stacks(loader.collate_fn, samples[0])):
            break
        if budget.is_spent:
            _note_unread(f"{count:,} batches of the stream", stages)
            break
    return Longest(stream=found)


def _batches(loader: Any) -> Iterator[tuple[list[Any], Any]]:
    stream = iter(loader.dataset)
    while samples := list(islice(stream, loader.batch_size or 1)):
        yield samples, loader.collate_fn(list(map(copy.copy, samples)) if loader.batch_size else samples[0])


def _note_unread(read: str, stages: Stages) -> None:
    problem = f"Only {read} were looked at for the longest batch of the loop at {current_place()}."
    stages.gap("data", f"{problem} Give it a part of the data with the longest in it, or {MORE_EFFORT}")
