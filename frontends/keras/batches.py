"""The batches that `fit`, `evaluate` or `predict` would draw from their data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras import tree

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.units import BITS
from floodmark.frontends.absent.values import AbsentError, first_absent, has_absent
from floodmark.frontends.frameworks.choice import keras_backend
from floodmark.frontends.frameworks.models import is_instance
from floodmark.frontends.keras import internals
from floodmark.frontends.syntax.generators import is_steady
from floodmark.frontends.tracing.specs import Spec, dtype_name, elements, leaves, shapes_in
from floodmark.frontends.tracing.streams import MORE_EFFORT, SKIMMING, Budget, is_regular, length_of

DEFAULT_BATCH = 32  # as in fit
Specs = tuple[Any, ...]  # (x,), (x, y) or (x, y, weights): nests of Spec


class NoBatchError(FloodmarkError):
    """A stream is empty."""


@dataclass
class Batches:
    largest: list[Specs]  # in bytes; and that with the largest samples, if it is another
    samples: int | None  # in all
    is_stream: bool = False
    unseen: list[str] = field(default_factory=list)  # why a larger batch may have been missed
    loaded_bytes: int = 0  # of the largest batch of a stream, before Keras casts it
    # Where data is absent:
    arrays: tuple[Tensor, ...] = ()  # those whose size is known
    unsized: tuple[Tensor, ...] = ()  # one sample of each of the others
    names_batch: bool = True  # or else the usual one is taken


def batches_of(
    model: keras.Model,
    data: list[Any],
    batch: int | None,
    steps: int | None = None,
    counts: bool = False,
    epochs: int = 1,
    **options: object,
) -> Batches:
    """`data` is x, y and the sample weights. At most `steps` batches are used in each epoch.

    With `counts`, even a stream of like batches is gone through to find its length.
    """
    if not internals.are_arrays(data[:2]):
        return _look_through(model, data[0], steps and steps * epochs, counts)
    samples = int(tree.flatten(data[0])[0].shape[0])
    # Keras casts and reshapes the arrays. One sample shows how, and saves copying them all.
    first = tree.map_structure(lambda array: None if array is None else array[:1], data)
    specs = _specs(model, next(iter(internals.as_fit_reads(*first, **options))))
    size = min(batch or unnamed_batch(samples, steps), samples)
    return Batches([with_batch(specs, size)], min(samples, size * steps * epochs) if steps else samples)


def unnamed_batch(samples: int | None, steps: int | None) -> int:
    """Given a number of steps and no batch size, Keras cuts the arrays into that many batches."""
    return -(-samples // steps) if samples and steps else DEFAULT_BATCH


def with_batch(specs: object, batch: int) -> Any:
    return tree.map_structure(lambda x: x and Spec((batch, *x.shape[1:]), x.dtype, x.name), specs)


def batch_of(specs: object) -> int:
    return next((int(x.shape[0]) for x in tree.flatten(specs) if x is not None and len(x.shape)), 1)


def _look_through(model: keras.Model, stream: object, steps: int | None, counts: bool) -> Batches:
    length, budget = length_of(stream), Budget()
    used, regular = min(filter(None, (length, steps)), default=None), is_regular(stream)
    stops_early = regular and bool(used or not counts)
    best: list[tuple[int, Specs]] = []
    seen, samples, loaded, forms = 0, 0, 0, set[object]()
    with SKIMMING.on():
        vouched = SKIMMING.vouched
        for batch in islice(_drawn(stream, length), 1 if stops_early else length or steps):
            if (absent := first_absent(batch)) is not None:
                raise AbsentError(absent)
            loaded = max(loaded, sum(getattr(x, "nbytes", 0) for x in leaves(batch)))
            count, size = max(batch_of(batch), 1), elements(batch)
            seen, samples, sizes = seen + 1, samples + count, (size, size // count)
            if not best or any(new > most for new, (most, _) in zip(sizes, best, strict=True)):
                specs = _specs(model, batch)
                rivals = zip(sizes, best or [(-1, specs)] * 2, strict=True)
                best = [max((old, (new, specs)), key=lambda entry: entry[0]) for new, old in rivals]
            if vouched == (vouched := SKIMMING.vouched) or not length:
                budget.spend(batch)
            forms.add(shapes_in(batch))
            if seen != (length or steps) and budget.is_spent:
                # The last batch may be short.
                is_sure = regular or (len(forms) <= 2 and _keeps_its_shape(stream, model))
                of = f" of {used:,}" if used else ""
                problem = f"Only {seen:,}{of} batches were looked at, and a later one may be larger."
                unseen = f"{problem} Give them one shape in a tf.data.Dataset, or {MORE_EFFORT}"
                return Batches(_distinct(best), used and samples * used // seen, True, [unseen] * (not is_sure), loaded)
    if not best:
        raise NoBatchError("The data has no batch. Check that it is not empty, or used up by an earlier line.")
    return Batches(
        _distinct(best), samples * used // seen if used else None if stops_early else samples, True, [], loaded
    )


def _keeps_its_shape(stream: object, model: keras.Model) -> bool:
    """Of one whose batches were alike so far. A PyDataset has one batch size, and a model may fix all else."""
    shapes = [x.shape for x in tree.flatten(internals.symbolic_inputs(model)) if x is not None]
    is_fixed = bool(shapes) and all(None not in shape[1:] for shape in shapes)
    return is_steady(stream) or (is_fixed and hasattr(stream, "on_epoch_end"))


def _drawn(stream: Any, length: int | None) -> Iterator[Any]:
    """The last batch early, where that can be had: data is often sorted by length."""
    if length and hasattr(stream, "__getitem__") and hasattr(stream, "on_epoch_end"):
        return (stream[index] for index in (0, *range(length - 1, 0, -1)))
    is_loader = is_instance(stream, "torch.utils.data:DataLoader")
    return (tuple(batch) if is_loader and isinstance(batch, list) else batch for batch in stream)


def _distinct(best: list[tuple[int, Specs]]) -> list[Specs]:
    return list({shapes_in(specs): specs for _, specs in best}.values())


def _specs(model: keras.Model, batch: object) -> Specs:
    inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
    flat = tree.flatten(inputs)
    # As the model's own inputs are named, so that --input-shape NAME=... finds them.
    declared = [made[0].name for x in tree.flatten(internals.symbolic_inputs(model)) if (made := internals.origin(x))]
    names = sorted(inputs) if isinstance(inputs, dict) else declared
    named = map(_spec, flat, names if len(names) == len(flat) else [None] * len(flat))
    return tree.pack_sequence_as(inputs, list(named)), *tree.map_structure(_spec, [y for y in rest if y is not None])


def _spec(x: Any, name: str | None = None) -> Any:
    if x is None:
        return None
    if type(x).__name__ in ("RaggedTensor", "SparseTensor"):
        raise FloodmarkError("A ragged or sparse batch has no size that is known ahead. Pad it to a dense tensor.")
    if keras_backend().has_graph_mode and keras.ops.is_tensor(x):
        return Spec(tuple(x.shape), x.dtype.name, name)
    dtype = dtype_name((x := x if hasattr(x, "dtype") else np.asarray(x)).dtype)
    dtype = keras.config.floatx() if "float" in dtype else dtype if dtype in BITS else "string"
    return Spec(tuple(x.shape), dtype if keras_backend().has_graph_mode else dtype.replace("int64", "int32"), name)


def arrays_in(parts: dict[str, Any]) -> tuple[Tensor, ...]:
    """Each once: an autoencoder's labels are its inputs."""
    found = {}
    for role, part in parts.items():
        if has_absent(part) or (role == "x" and has_absent(parts.get("y"))) or (role == "y" and has_absent(parts["x"])):
            continue  # these are sized from the model
        for array in tree.flatten(part):
            if hasattr(array, "__array__") and id(array) not in found:
                dtype = dtype_name((array if hasattr(array, "dtype") else np.asarray(array[:1])).dtype)
                found[id(array)] = Tensor(role, tuple(array.shape), dtype if dtype in BITS else "string", "dataset")
    return tuple(found.values())
