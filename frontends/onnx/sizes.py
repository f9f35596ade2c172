"""Gives the model's inputs their sizes, from the batch, the named dimensions and the stated shapes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.onnx_ir.net import UNKNOWN, Fact, Model
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx.dimensions import least_size
from floodmark.frontends.onnx.lengths import Lengths
from floodmark.frontends.onnx.sequences import sequence

Axes = tuple[int | str, ...]

_NOT_A_BATCH = re.compile(r"seq|len|time|step|frame|token|past|height|width", re.IGNORECASE)
_MADE_UP = re.compile(
    r"_dim_\d+$|^unk_+\d+$|^[su]\d+$|_dynamic_axes_\d+$|^(Dynamic)?Dim(ension)?[._]?\d+$", re.IGNORECASE
)
_FORMULA = re.compile(r"[+*]| - ")


@dataclass
class Sizes:
    inputs: dict[str, Fact]
    batch: int
    dims: dict[str, int]  # of the inputs' open dimensions
    values: dict[str, int]  # the other names given with --dim: tensors' values and loops' trip counts


def bind_inputs(model: Model, settings: Settings, lengths: Lengths) -> Sizes:
    stated = _stated_shapes(model.net.inputs, settings.sizes.input_shapes)
    axes = {name: _axes(name, model.declared.get(name, UNKNOWN), stated.get(name)) for name in model.net.inputs}
    symbols = list(dict.fromkeys(dim for shape in axes.values() for dim in shape if isinstance(dim, str)))
    dims = dict(settings.sizes.dims)
    for name, shape in stated.items():
        _match(name, axes[name], shape, dims)
    batch = _bind_batch(axes, settings.sizes.batch, dims)
    dims = lengths.completed(dims)
    free = list(dict.fromkeys(term for symbol in symbols if symbol not in dims for term in _terms(symbol)))
    if missing := [name for name in free if name not in dims]:
        repeated = (*lengths.past[1:], *lengths.new[1:], *lengths.total)
        asked = [name for name in missing if name not in repeated] or missing
        follows = f" ({lengths.rule})" if set(lengths.total) & set(missing) - set(asked) else ""
        listed = ", ".join(_with_place(name, axes) for name in asked)
        raise UnboundDimensionError(
            f"The model's inputs have open dimensions: {listed}{follows}. Add {dim_words(asked)}, with sizes for N.",
            missing,
        )
    bound = {name: dims[name] for name in (*symbols, *free) if name in dims}
    for name, size in (bound | {symbol: evaluate_dim(symbol, dims) or 0 for symbol in symbols}).items():
        if size < least_size(name) and name not in lengths.past:
            raise FloodmarkError(f"The dimension {name} is {size}; it must be at least {least_size(name)}.")
    inputs = {}
    for name in axes:
        fact, sizes = model.declared[name], tuple(evaluate_dim(dim, dims) or 0 for dim in axes[name])
        inputs[name] = Fact(fact.dtype, sizes) if fact.items is None else sequence(fact.dtype, [(sizes[1:], sizes[0])])
    return Sizes(inputs, batch, bound, {name: size for name, size in dims.items() if name not in bound})


def _with_place(name: str, axes: Mapping[str, Axes]) -> str:
    """A name that an exporter has made up tells nothing."""
    place = next(((each, shape) for each, shape in axes.items() if name in shape), None)
    if not (place and _MADE_UP.search(name)):
        return name
    return f"{name} (axis {place[1].index(name)} of the input {place[0]}: [{', '.join(map(str, place[1]))}])"


def declared_axes(model: Model) -> dict[str, Axes]:
    """Of the inputs that state a type and a shape."""
    facts = {name: model.declared.get(name, UNKNOWN) for name in model.net.inputs}
    return {name: _axes(name, fact, None) for name, fact in facts.items() if fact.dtype and fact.shape is not None}


def symbols_of(axes: Mapping[str, Axes]) -> set[str]:
    return {name for shape in axes.values() for dim in shape if isinstance(dim, str) for name in (dim, *_terms(dim))}


def dim_words(names: Iterable[str]) -> str:
    return " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in names)


def evaluate_dim(dim: int | str | None, dims: Mapping[str, int]) -> int | None:
    """Exporters name some dimensions by a sum of products, such as "past_sequence_length + 1"."""
    if not isinstance(dim, str):
        return dim
    if dim in dims or not all(term in dims for term in _terms(dim)):
        return dims.get(dim)
    products = [[factor.strip() for factor in term.split("*")] for term in dim.replace(" - ", "+-1*").split("+")]
    return sum(prod(dims[factor] if factor in dims else int(factor) for factor in factors) for factors in products)


def _terms(symbol: str) -> list[str]:
    words = [word.strip() for word in _FORMULA.split(symbol)]
    names = [word for word in words if not re.fullmatch(r"[0-9]{1,18}", word)]
    return names if len(words) > 1 and all(name.isidentifier() for name in names) else [symbol]


def _axes(name: str, fact: Fact, stated: Shape | None) -> Axes:
    """A dimension with no name is called after its input and axis. A sequence's length comes first."""
    if not fact.dtype:
        raise FloodmarkError(f"The model states no type for its input {name!r}, so it is invalid.")
    shape = (f"{name}.length", *fact.items[0][0]) if fact.items else fact.shape
    if shape is None and stated is None:
        raise FloodmarkError(f"The model states no shape for its input {name!r}. Add --input-shape {name}=A,B,C.")
    if shape is None:
        shape = (None if fact.items is None else f"{name}.length", *[None] * len(stated or ()))
    return tuple(f"{name}.{axis}" if dim in (None, "?") else dim or 0 for axis, dim in enumerate(shape))


def _stated_shapes(inputs: list[str], shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    if unknown := [name for name in shapes if name and name not in inputs]:
        raise FloodmarkError(f"The model has no input {unknown[0]!r}. Its inputs are: {', '.join(inputs)}.")
    everywhere = dict.fromkeys(inputs, shapes[""]) if "" in shapes else {}
    return everywhere | {name: shape for name, shape in shapes.items() if name}


def _match(name: str, axes: Axes, stated: Shape, dims: dict[str, int]) -> None:
    agrees = len(stated) == len(axes) - 1 and all(
        size == (dims.setdefault(dim, size) if isinstance(dim, str) else dim)
        for dim, size in zip(axes[1:], stated, strict=True)
    )
    if not agrees:
        raise FloodmarkError(
            f"The input {name!r} has the shape {list(axes)}, which the stated {list(stated)} does not fit. Leave out "
            "the batch, name the input (--input-shape INPUT=A,B,C), and agree with any --dim."
        )


def _bind_batch(axes: Mapping[str, Axes], asked: int | None, dims: dict[str, int]) -> int:
    names = batch_names(axes)
    given = next((dims[name] for name in names if name in dims), None)
    if asked is not None and given is not None and asked != given:
        raise FloodmarkError(f"--batch {asked} contradicts the {given} given with --dim. Keep one of them.")
    if names:
        batch = next(size for size in (asked, given, 1) if size is not None)
        dims |= {name: batch for name in names if name not in dims}
        return batch
    fixed = next((shape[0] for shape in axes.values() if len(shape) > 1 and isinstance(shape[0], int)), 1)
    if asked not in (None, fixed):
        raise FloodmarkError(
            f"The model was exported with a fixed batch of {fixed}, so it cannot run at {asked}. "
            "Export it with a dynamic batch axis, or leave out --batch."
        )
    return fixed


def batch_names(axes: Mapping[str, Axes]) -> list[str]:
    inner = {dim for shape in axes.values() for dim in shape[1:]}
    names: list[str] = []
    for shape in axes.values():
        symbols = [term for dim in shape if isinstance(dim, str) for term in _terms(dim)]
        if named := [symbol for symbol in symbols if "batch" in symbol.lower()]:
            names += named
        elif symbols and symbols[0] == shape[0] and shape[0] not in inner:
            unnamed = symbols[0].endswith(".0")
            names += symbols[:1] if unnamed or not _NOT_A_BATCH.search(symbols[0]) else []
    return list(dict.fromkeys(names))
