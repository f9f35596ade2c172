"""Carries what each axis means from the step's inputs through its ops: the batch, the steps, a layer's features.

A role moves only from an op's operands to its results. Where the operands leave it open, the axis has none.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations
from math import prod
from typing import NamedTuple

from floodmark.analyzer.graph.ops import Graph, Op, Shape, Tensor
from floodmark.analyzer.graph.step import Step

BATCH, STEPS, FEATURES, CHANNELS = "batch", "steps", "features", "channels"


class Factor(NamedTuple):
    role: str  # empty where it is unknown
    size: int
    source: str = ""  # of features, the layer whose weight gave them


Axis = tuple[Factor, ...]  # several, where a reshape has folded them into one
Roles = tuple[Axis, ...]

_SYMBOLS = {BATCH: "batch", STEPS: "seq|len|past|total|time|step|token", "height": "height", "width": "width"}
_SPACE = {1: (STEPS,), 2: ("height", "width")}
_RESHAPES = re.compile(r"reshape|view|squeeze|flatten|expanddims")
_PRODUCTS = re.compile(r"matmul|gemm|^b?mm$|^(add|badd)b?mm$|^linear$")
_RESIZES = re.compile(r"conv(?!ert)|pool|pad|slice|concat|^cat$|split|resize|upsample|window|tile|sum|mean|max|min")
_LOOKUPS = re.compile(r"gather|^embedding$")
_READS_SEQUENCES = re.compile(r"matmul|gemm|mm$|linear|gather|embedding|^dot|einsum|conv(?!ert)|rnn|lstm|gru")
_SLICES, _SLICES_BACK = ("stridedslice", "slice", "select"), ("stridedslicegrad", "slice_backward", "select_backward")
_STACKS, _ROWS = ("tensorliststack", "write_row", "stack"), ("tensorlistfromtensor", "read_row")
_MOST_FACTORS = 8


def unknown(shape: Shape) -> Roles:
    return tuple((Factor("", size),) for size in shape)


def factors(roles: Iterable[Axis]) -> list[Factor]:
    return [factor for axis in roles for factor in axis]


def size_of(axis: Axis) -> int:
    return prod(factor.size for factor in axis)


def by_operands(shape: Shape, operands: Sequence[Roles]) -> Roles:
    """For an op with no rule. An axis is an operand's, or several of one operand's, if there is only one such."""
    groups = [[x for x in factors(roles) if x.size > 1][:_MOST_FACTORS] for roles in operands]
    found = []
    for size in shape:
        parts = (part for group in groups for count in (1, 2, 3) for part in combinations(group, count))
        matches = {tuple(x[:2] for x in part): part for part in parts if size_of(part) == size}
        matches = {key: part for key, part in matches.items() if len(key) == min(map(len, matches))}
        found.append(next(iter(matches.values())) if len(matches) == 1 else (Factor("", size),))
    is_doubled = sum(x.role == BATCH for x in factors(found)) > 1
    return unknown(shape) if is_doubled else tuple(found)


def regrouped(roles: Roles, shape: Shape) -> Roles:
    """The same elements in another shape. Of a factor that is split, only the features' parts keep their role."""
    waiting, found = [x for x in reversed(factors(roles)) if x.size > 1], []
    for size in shape:
        axis, rest = [], size
        while rest > 1 and waiting:
            factor = waiting.pop()
            if rest % factor.size and factor.size % rest:
                return by_operands(shape, [roles])
            if factor.size > rest:
                waiting.append(factor._replace(size=factor.size // rest, role=FEATURES * (factor.role == FEATURES)))
            axis.append(factor._replace(size=min(factor.size, rest)))
            rest //= axis[-1].size
        found.append(tuple(axis) if rest == 1 and axis else (Factor("", size),))
    return tuple(found)


def _filled(roles: Roles, others: Iterable[Roles]) -> Roles:
    """What is open, from operands that line up with it from the right, as in broadcasting."""
    found = list(roles)
    for other in others:
        if len(other) <= len(found) and all(
            size_of(b) in (1, size_of(a)) for a, b in zip(found[::-1], other[::-1], strict=False)
        ):
            for at, axis in enumerate(other, len(found) - len(other)):
                if size_of(axis) == size_of(found[at]) and not any(x.role for x in found[at]):
                    found[at] = axis
    return tuple(found)


def _named(shape: Shape, names: Sequence[str], source: str = "") -> Roles:
    return tuple((Factor(name, size, source),) for name, size in zip(names, shape, strict=True))


class Carrier:
    """`roles` has those of every tensor that is no scalar, and for a list those of its items."""

    def __init__(self, step: Step) -> None:
        self.roles: dict[Tensor, Roles] = {}
        self.has_steps = False  # or else no op treats the inputs' second axis as a sequence
        self._step, self._weights = step, set[Tensor]()
        self._sliced: dict[str, dict[Shape, Roles]] = {}  # what each layer took slices of
        for x in step.graph.inputs:
            if x.category in ("weights", "optimizer_state"):
                self._weights.add(x)
                self.roles[x] = _named(x.shape, [FEATURES] * len(x.shape), x.layer)
            elif x.category in ("inputs", "cache") and x.shape[:1] == (step.batch,):
                self.roles[x] = _named(x.shape, [BATCH, *self._of_a_sample(x)])
        self._carry(step.graph)

    def of(self, x: Tensor) -> Roles:
        return self.roles.get(x) or unknown(x.shape)

    def _of_a_sample(self, x: Tensor) -> Sequence[str]:
        rank = len(x.shape) - 1
        if x.role == "labels" or x.category == "cache":
            return [""] * rank
        usual = {1: (FEATURES if "float" in x.dtype else STEPS,), 2: (STEPS, FEATURES)}
        return usual.get(rank, [""] * rank)

    def _carry(self, graph: Graph) -> None:
        for op in graph.ops:
            self._read_symbols(op)
            kind = op.type.lower().rpartition(".")[2]
            if op.inputs and op.inputs[0] in self.roles:
                self._read_operand(op, kind, op.inputs[0])
            if op.body:
                self._carry_through(op, op.body)
            elif _keeps_its_axes(op, kind) and op.inputs[0] in self.roles:
                self.roles[op.outputs[0]] = self.roles[op.inputs[0]]
            else:
                self._carry_over(op, kind)
        for op in reversed(graph.ops):  # masks, zeros and labels are what they are combined with
            if len(op.outputs) == 1 and (roles := self.roles.get(y := op.outputs[0])) and not op.body:
                for x in self._in_line(op):
                    if x.shape == y.shape and self.roles.get(x) is not roles and not _mixes(op.type.lower()):
                        self.roles[x] = _filled(self.of(x), [roles])

    def _carry_over(self, op: Op, kind: str) -> None:
        for slot, y in enumerate(op.outputs):
            if roles := self._of_a_list(op, kind, y) or (y.shape and self._result(op, kind, slot, y)):
                self.roles[y] = roles
                if not self.has_steps and op.phase == "forward" and _READS_SEQUENCES.search(kind):
                    self.has_steps = any(x.role == STEPS for x in factors(roles))

    def _read_operand(self, op: Op, kind: str, x: Tensor) -> None:
        if kind in _SLICES:
            self._sliced.setdefault(op.layer, {})[x.shape] = self.roles[x]
        elif len(x.shape) == 4 and op.phase == "forward" and _convolves(kind) and x in self._in_line(op):
            # Only a convolution tells where an image has its channels.
            names = ("", CHANNELS, *_SPACE[2]) if _has_channels_first(op, kind) else ("", *_SPACE[2], CHANNELS)
            named = [name * (size > 1) for name, size in zip(names, x.shape, strict=True)]
            self.roles[x] = _filled(self.roles[x], [_named(x.shape, named)])

    def _read_symbols(self, op: Op) -> None:
        """An ONNX file names its dimensions."""
        for x, symbols in zip(op.inputs, op.attrs.get("static_inputs", ()), strict=False):
            if symbols and len(symbols) == len(x.shape) and (x.category in ("inputs", "cache") or x not in self.roles):
                names = [next((k for k, words in _SYMBOLS.items() if re.search(words, str(s))), "") for s in symbols]
                self.roles[x] = _filled(_named(x.shape, names), [self.of(x)])

    def _carry_through(self, op: Op, body: Graph) -> None:
        self.has_steps |= op.trips > 1 and not op.role
        self._pass_on(op.inputs, body.inputs)
        self._carry(body)
        if op.carried and not any(inner.body for inner in body.ops):  # a state starts as zeros, with no roles
            self._pass_on(body.outputs[: op.carried], body.inputs)
            self._carry(body)
        self._pass_on(body.outputs, op.outputs)

    def _pass_on(self, sources: list[Tensor], targets: list[Tensor]) -> None:
        for x, y in zip(sources, targets, strict=False):
            if x in self.roles and (x.shape == y.shape or not y.shape):
                self.roles[y] = self.roles[x]

    def _of_a_list(self, op: Op, kind: str, y: Tensor) -> Roles:
        """A list of timesteps is a handle in TensorFlow, and an array in JAX."""
        if not (y.dtype == "handle" or kind.startswith("tensorlist") or kind in (*_STACKS, *_ROWS)):
            return ()
        given = next((self.roles[x] for x in reversed(op.inputs) if x in self.roles), ())
        sizes = tuple(map(size_of, given))
        if kind in _STACKS:
            is_of_steps = kind != "stack" or len(op.inputs) > _MOST_FACTORS
            return ((Factor(STEPS, y.shape[0]),), *given) if y.shape[1:] == sizes and y.shape and is_of_steps else ()
        items = given[kind in _ROWS :]
        return items if y.dtype == "handle" or y.shape == tuple(map(size_of, items)) else ()

    def _in_line(self, op: Op) -> list[Tensor]:
        """PyTorch's graph has no op for a view that only turns the axes."""
        turned = op.attrs.get("strided", ())
        return [x for slot, x in enumerate(op.inputs) if x.shape and slot not in turned]

    def _result(self, op: Op, kind: str, slot: int, y: Tensor) -> Roles:
        operands = [self.roles[x] for x in op.inputs if x in self.roles]
        if not operands:
            return ()
        if kind.startswith(("_foreach", "_fused_")) and op.phase == "update":
            return self.of(op.inputs[slot]) if op.inputs[slot:] and op.inputs[slot].shape == y.shape else ()
        for roles in self._by_rule(op, kind, y):
            if tuple(map(size_of, roles)) == y.shape:
                return roles
        lined_up = sorted(self._in_line(op), key=lambda x: (x.shape != y.shape, x in self._weights))
        found = _filled(unknown(y.shape), () if _mixes(kind) else map(self.of, lined_up))
        if all(axis[0].role or size_of(axis) == 1 for axis in found):
            return found
        return _filled(found, [by_operands(y.shape, operands)])

    def _by_rule(self, op: Op, kind: str, y: Tensor) -> Iterator[Roles]:
        """Readings, the surest first. One counts only if it has the result's shape."""
        given = [self.of(x) for x in op.inputs if x.shape]
        if not given:
            return
        first, rank = given[0], len(y.shape)
        if order := _order_in(op):
            yield tuple(first[at] for at in order if at < len(first))
        elif kind in _SLICES_BACK:
            yield self._sliced.get(op.layer, {}).get(y.shape, ())
        elif _RESHAPES.search(kind) and not op.attrs.get("strided") and prod(y.shape) == prod(map(size_of, first)):
            yield regrouped(first, y.shape)
        elif kind == "broadcast_in_dim":
            placed = dict(zip(op.attrs.get("broadcast_dimensions", ()), first, strict=False))
            yield _filled(unknown(y.shape), [tuple(placed.get(at, (Factor("", 1),)) for at in range(rank))])
        elif kind == "einsum" and (found := re.fullmatch(r"([\w,]+)->(\w+)", str(op.attrs.get("equation")))):
            pairs = (
                pair
                for term, roles in zip(found[1].split(","), given, strict=False)
                for pair in zip(term, roles, strict=False)
            )
            letters = dict(reversed(list(pairs)))
            yield tuple(letters.get(letter, ()) for letter in found[2])
        elif kind == "dot_general" and len(given) == 2 and "dimension_numbers" in op.attrs:
            summed, shared = op.attrs["dimension_numbers"]
            free = (axis for n in (0, 1) for at, axis in enumerate(given[n]) if at not in (*summed[n], *shared[n]))
            yield (*(first[at] for at in shared[0]), *free)
        elif _PRODUCTS.search(kind) and len(given) > 1 and rank > 1:
            yield from self._product(op, kind, y)
        elif _LOOKUPS.search(kind) and len(given) > 1 and len(first) == 2:
            yield (*given[1][: rank - 1], first[1])
        elif _convolves(kind) and _has_channels_first(op, kind) and rank - 2 in _SPACE:
            yield (
                regrouped(first, (y.shape[0], prod(map(size_of, first)) // max(y.shape[0], 1)))[0],
                *_named(y.shape[1:], (CHANNELS, *_SPACE[rank - 2])),
            )
        elif _RESIZES.search(kind) and "backpropfilter" not in kind:
            like = (self.of(x) for x in self._in_line(op) if len(x.shape) == rank)
            if roles := next((x for x in like if any(each.role == BATCH for each in factors(x))), None):
                yield tuple(_resized(axis, size) for axis, size in zip(roles, y.shape, strict=True))

    def _product(self, op: Op, kind: str, y: Tensor) -> Iterator[Roles]:
        """The rows of the first operand, and the columns of the second."""
        xs = [x for x in op.inputs if len(x.shape) > 1]
        if len(xs) < 2:
            return
        slots = [op.inputs.index(x) for x in (xs[-2:] if "add" in kind else xs[:2])]
        left, right = (self.of(op.inputs[slot]) for slot in slots)
        turned = [
            any(op.attrs.get(name) for name in names)
            for names in (("transpose_a", "adj_x", "transA"), ("transpose_b", "adj_y", "transB"))
        ]
        rows = (*left[:-2], left[-1]) if turned[0] else left[:-1]
        columns = right[-2] if turned[1] else right[-1]
        if slots[0] in op.attrs.get("strided", ()):
            return
        if slots[1] in op.attrs.get("strided", ()) or size_of(columns) != y.shape[-1]:
            columns = by_operands(y.shape[-1:], [right])[0]
        yield (*rows, columns)


@cache
def _mixes(kind: str) -> bool:
    """Whether an axis of a result may stand elsewhere than in an operand of the same shape."""
    return bool(_PRODUCTS.search(kind) or re.search(r"transpose$|reorder|einsum|^dot|backpropfilter", kind))


@cache
def _convolves(kind: str) -> bool:
    return bool(re.search(r"conv(?!ert)(?!.*(backprop|backward|grad))", kind))


def _has_channels_first(op: Op, kind: str) -> bool:
    """JAX and TensorFlow state a convolution's layout. In ONNX and PyTorch it is that, unless it says otherwise."""
    if numbers := op.attrs.get("dimension_numbers"):
        return tuple(numbers[0][:2]) == tuple(numbers[2][:2]) == (0, 1)
    if layout := op.attrs.get("data_format"):
        return "NC" in str(layout)
    return not op.attrs.get("channels_last") and "nhwc" not in kind


def _keeps_its_axes(op: Op, kind: str) -> bool:
    is_plain = len(op.inputs) == len(op.outputs) == 1 and not _mixes(kind) and "strided" not in op.attrs
    return is_plain and op.inputs[0].shape == op.outputs[0].shape != ()


def _resized(axis: Axis, size: int) -> Axis:
    if size_of(axis) == size:
        return axis
    return (axis[0]._replace(size=size) if len(axis) == 1 and axis[0].size > 1 and size > 1 else Factor("", size),)


def _order_in(op: Op) -> Sequence[int] | None:
    """Of a transpose, where it is known."""
    if "Reorder" in op.type and op.attrs.get("channels_last"):  # ONNX Runtime's way into and out of its blocked layout
        return (0, 3, 1, 2) if op.type.endswith("Input") else (0, 2, 3, 1)
    if op.type.lower() != "transpose":
        return None
    value = op.inputs[1].value if op.inputs[1:] else None
    return op.attrs.get("perm") or op.attrs.get("permutation") or (() if value is None else value.tolist())
