"""Works out a model's Lengths by trying small sizes on its graph. Names only decide what is tried first."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.onnx_ir.net import Model
from floodmark.frontends.onnx.cache import Cache
from floodmark.frontends.onnx.lengths import Lengths
from floodmark.frontends.onnx.sizes import Axes, batch_names, declared_axes

# Gives the outputs' shapes, by name, at these sizes and with any switch set to use the cache.
Probe = Callable[[Mapping[str, int]], Mapping[str, Shape]]

_PAST, _NEW, _OTHER = 11, 3, 5  # no two are equal, and a total that is taken for something else comes out too short
_MOST_OPEN = 4
_HINTS = {"total": r"total|past|mask|kv", "other": r"encoder|cross|image|audio|source"}


def tie_lengths(model: Model, caches: Sequence[Cache], has_switch: bool, probe: Probe, head_size: int) -> Lengths:
    """`head_size` is tried for a cache's open last axis."""
    axes = declared_axes(model)
    batch, fixed = batch_names(axes), _fixed_by_weights(model, axes)
    if not caches:
        return Lengths(fixed=fixed)
    past = _symbols([axes[cache.past][cache.axis] for cache in caches])
    widths = [name for cache in caches for name in _symbols(axes[cache.past]) if name not in (*past, *batch)]
    every = _symbols([dim for shape in axes.values() for dim in shape])
    rest = [name for name in every if name not in (*past, *batch, *widths, *fixed)]
    first, stored = caches[0], axes[caches[0].past][caches[0].axis]
    length = stored if isinstance(stored, int) else _PAST
    for new, roles in _guesses(rest if len(rest) <= _MOST_OPEN else []):
        sizes = {"new": new, "total": length + new * first.grows, "other": _OTHER}
        dims = dict.fromkeys(every, 1) | dict.fromkeys(widths[-1:], head_size) | fixed | dict.fromkeys(past, _PAST)
        try:
            shapes = probe(dims | {name: sizes[role] for name, role in roles.items()})
        except FloodmarkError:
            continue
        named = {role: tuple(name for name in roles if roles[name] == role) for role in sizes}
        added = shapes[first.present][first.axis] - length
        if (added == new or (past and not named["new"] and added > 0) or not first.grows or not past) and (
            named["new"] or not _appears(_OTHER, shapes, caches, named["other"], added)
        ):
            for cache in caches:
                pairs = zip(axes[cache.past], shapes[cache.present], strict=False)
                fixed |= {dim: size for dim, size in pairs if dim in widths and isinstance(dim, str) and size != 1}
            tokens = None if named["new"] and new > 1 else max(added, 1)
            slack = has_switch or first.may_share or not first.grows
            return Lengths(past, named["new"], named["total"], tokens, slack, fixed)
    return Lengths(fixed=fixed)


def _appears(
    size: int, shapes: Mapping[str, Shape], caches: Sequence[Cache], others: Sequence[str], added: int
) -> bool:
    """Whether a dimension that was taken for something else is that of the new tokens."""
    presents = {cache.present for cache in caches}
    results = [shape for name, shape in shapes.items() if name not in presents]
    return bool(others) and (added == size or any(size in shape[:-1] for shape in results[:1]))


def _symbols(dims: Sequence[int | str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


def _guesses(names: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """With the fewest ties first, so that none is assumed which the graph does not need."""
    hints = [next((role for role, hint in _HINTS.items() if re.search(hint, name.lower())), "new") for name in names]

    def rank(roles: Sequence[str]) -> tuple[int, int]:
        return -roles.count("other"), sum(role != hint for role, hint in zip(roles, hints, strict=True))

    ranked = sorted(product(("new", "total", "other"), repeat=len(names)), key=rank)
    return ((new, dict(zip(names, roles, strict=True))) for new in (_NEW, 1) for roles in ranked)


def _fixed_by_weights(model: Model, axes: Mapping[str, Axes]) -> dict[str, int]:
    """The channels that a convolution reads from an input, and the features that a matrix product does."""
    fixed = {}
    for node in model.net.nodes:
        shape, weights = axes.get(node.input(0)), model.constants.get(node.input(1))
        if shape and weights and weights.rank >= 2 and len(shape) >= 2:
            if node.op == "Conv":
                fixed[shape[1]] = weights.sizes[1] * node.attrs.get("group", 1)
            elif node.op == "MatMul":
                fixed[shape[-1]] = weights.sizes[-2]
    return {name: size for name, size in fixed.items() if isinstance(name, str) and name not in batch_names(axes)}
