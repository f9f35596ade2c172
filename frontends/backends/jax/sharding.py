"""Gives the graph of one device, for a step whose inputs are split over a mesh.

As in Shardy, each op relates its dimensions by factors. A mesh axis spreads along them, and then each op is cut.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod

from floodmark.analyzer.graph.ops import Graph, Op, Shape, Tensor
from floodmark.analyzer.graph.step import Step

Axes = tuple[str | None, ...]  # for each dimension, the axis of the mesh that splits it
_Factors = Sequence[Hashable]  # for each dimension; None for one that cannot be split here
_OPAQUE = ("cudnn_lstm", "cudnn_lstm_gradient", "random_split", "random_fold_in", "Const")


def distribute(step: Step, given: Mapping[Tensor, Axes], mesh: Mapping[str, int], batch_axis: str) -> None:
    """Makes the step that of one card. Inputs that span the batch are split along `batch_axis`."""
    total, parts = step.batch, mesh.get(batch_axis, 1)
    fed = (x for x in step.graph.inputs if x.category == "inputs" and x.shape[:1] == (total,) and parts > 1)
    step.cards.gpus, step.cards.total_batch, step.batch = prod(mesh.values()), total, -(-total // parts)
    _shard(step.graph, dict.fromkeys(fed, (batch_axis,)) | dict(given), mesh)
    for layer in step.layers:
        layer.output_bytes //= parts
        layer.output_shape = layer.output_shape and (step.batch, *layer.output_shape[1:])


def _shard(graph: Graph, given: Mapping[Tensor, Axes], mesh: Mapping[str, int]) -> None:
    """Changes the graph. Inputs that are not `given` are whole on each device."""
    partition = _Partition(mesh)
    partition.axes.update((x, [*given.get(x, ()), *[None] * len(x.shape)][: len(x.shape)]) for x in graph.inputs)
    ops = [op for op in graph.walk() if op.type not in _OPAQUE]
    rules = [rule for op in ops for rule in _rules(op)]
    fixed = set(graph.inputs)
    # Ops that keep the shape go first, so that a product meets the splits of both its operands.
    for some in ([rule for rule in rules if len({x.shape for x, _ in rule if x.shape}) == 1], rules):
        while any([partition.spread(rule, fixed) for rule in (*some, *some[::-1])]):  # noqa: C419 (all must run)
            pass
    for part in graph.nested():
        partition.cut(part)
    for tensor, axes in partition.axes.items():
        tensor.shape = partition.local(tensor.shape, axes)
        tensor.__post_init__()
        tensor.value = None if any(axes) else tensor.value


class _Partition:
    def __init__(self, mesh: Mapping[str, int]) -> None:
        self.mesh = mesh
        self.axes: dict[Tensor, list[str | None]] = {}

    def of(self, tensor: Tensor) -> list[str | None]:
        return self.axes.setdefault(tensor, [None] * len(tensor.shape))

    def local(self, shape: Shape, axes: Sequence[str | None]) -> Shape:
        return tuple(-(-size // self.mesh[axis]) if axis else size for size, axis in zip(shape, axes, strict=True))

    def chosen(self, rule: Sequence[tuple[Tensor, _Factors]]) -> dict[Hashable, str]:
        """An axis splits one factor of an op. Where tensors disagree, the first has its way."""
        found: dict[Hashable, str] = {}
        for tensor, factors in rule:
            for factor, axis in zip(factors, self.of(tensor), strict=True):
                if axis and factor is not None and factor not in found and axis not in found.values():
                    sizes = (x.shape[list(own).index(factor)] for x, own in rule if factor in own)
                    if all(size % self.mesh[axis] == 0 for size in sizes):
                        found[factor] = axis
        return found

    def spread(self, rule: list[tuple[Tensor, _Factors]], fixed: set[Tensor]) -> bool:
        found, changed = self.chosen(sorted(rule, key=lambda pair: -pair[0].nbytes)), False
        for tensor, factors in rule if found else ():
            axes = self.of(tensor)
            for at, factor in enumerate(factors):
                if factor in found and not axes[at] and found[factor] not in axes and tensor not in fixed:
                    axes[at], changed = found[factor], True
        return changed

    def cut(self, graph: Graph) -> None:
        """Operands that are split in another way are gathered, and partial sums are added up over the devices."""
        ops, graph.ops = graph.ops, []
        for op in ops:
            if op.body:
                wanted = [self.of(formal) for formal in op.body.inputs]
                op.inputs = [self._as(x, axes, op, graph) for x, axes in zip(op.inputs, wanted, strict=True)]
                graph.ops.append(op)
                continue
            ins, outs = _factors(op)
            found = self.chosen([*zip(op.outputs, outs, strict=True), *zip(op.inputs, ins, strict=True)])
            op.inputs = [
                self._as(x, list(map(found.get, own)), op, graph) for x, own in zip(op.inputs, ins, strict=True)
            ]
            graph.ops.append(op)
            for slot, (y, own) in enumerate(zip(op.outputs, outs, strict=True)):
                is_partial, axes = not found.keys() <= set(own) and y.shape != (0,), list(map(found.get, own))
                if is_partial or axes != self.of(y):
                    op.outputs[slot] = part = replace(y, name=f"{y.name} (this card's part)")
                    self.axes[part] = axes
                    graph.ops.append(_beside(op, "all_reduce" if is_partial else "reshard", part, y))

    def _as(self, x: Tensor, axes: list[str | None], reader: Op, graph: Graph) -> Tensor:
        if self.of(x) == axes:
            return x
        y = Tensor(f"{x.name} (for {reader.name})", x.shape, x.dtype)
        self.axes[y] = list(axes)
        graph.ops.append(_beside(reader, "reshard", x, y))
        return y


def _beside(op: Op, kind: str, x: Tensor, y: Tensor) -> Op:
    return Op(f"{op.name}/{kind}", kind, [x], [y], op.layer, op.phase, role=op.role)


def _rules(op: Op) -> list[list[tuple[Tensor, _Factors]]]:
    if (body := op.body) is None:
        ins, outs = _factors(op)
        return [[*zip(op.outputs, outs, strict=True), *zip(op.inputs, ins, strict=True)]]
    pairs = [*zip(op.inputs, body.inputs, strict=True), *zip(op.outputs, body.outputs, strict=True)]
    pairs += zip(body.inputs[: op.carried], body.outputs, strict=False)
    return [[(x, range(len(x.shape))) for x in pair] for pair in pairs]


def _factors(op: Op) -> tuple[list[_Factors], list[_Factors]]:
    """Of the inputs, and of the outputs."""
    xs, attrs = [x.shape for x in op.inputs], op.attrs
    y = op.outputs[0].shape if op.outputs else xs[0]
    ins: list[_Factors] = [[None] * len(x) for x in xs]
    out: list[Hashable] = list(range(len(y)))
    match op.type:
        case kind if kind in _OPAQUE:
            return ins, [[None] * len(each.shape) for each in op.outputs]
        case "dot_general":
            summed, batch = attrs["dimension_numbers"]
            for side, x in enumerate(xs):
                shared = {axis: n for n, axis in enumerate(batch[side])} | {
                    a: f"k{n}" for n, a in enumerate(summed[side])
                }
                first = len(batch[0]) if side == 0 else len(xs[0]) - len(summed[0])
                free = iter(range(first, len(y)))
                ins[side] = [shared[axis] if axis in shared else next(free) for axis in range(len(x))]
        case "conv_general_dilated":
            is_grouped = attrs["feature_group_count"] > 1, attrs["batch_group_count"] > 1
            n, c, o = None if is_grouped[1] else "n", None if is_grouped[0] else "c", None if any(is_grouped) else "o"
            image, kernel, result = (
                [dict(zip(spec, named, strict=False)).get(axis) for axis in range(len(y))]
                for spec, named in zip(attrs["dimension_numbers"], ((n, c), (o, c), (n, o)), strict=True)
            )
            return [image, kernel], [result]
        case "broadcast_in_dim":
            ins[0] = [
                at if size == y[at] else None for size, at in zip(xs[0], attrs["broadcast_dimensions"], strict=True)
            ]
        case "transpose":
            ins[0] = [attrs["permutation"].index(axis) for axis in range(len(y))]
        case "reshape" | "squeeze" | "expand_dims":
            starts = {prod(y[:axis]): axis for axis, size in enumerate(y) if size > 1}
            ins[0] = [starts.get(prod(xs[0][:axis])) if size > 1 else None for axis, size in enumerate(xs[0])]
            out = [axis if axis in ins[0] else None for axis in range(len(y))]
        case "read_row":
            ins[0] = [None, *out]
        case "write_row":
            ins[:2], out[0] = [[None, *out[1:]], out[1:]], None
        case "stack" | "unstack":
            whole = list(range(len(y) + (op.type == "unstack") - 1))
            stacked = [*whole[: attrs["axis"]], None, *whole[attrs["axis"] :]]
            return ([whole] * len(xs), [stacked]) if op.type == "stack" else ([stacked], [whole] * len(op.outputs))
        case "gather":
            return _gather_factors(xs[0], xs[1], y, attrs["dimension_numbers"])
        case kind if kind.startswith("scatter"):
            (table, indices), (rows,) = _gather_factors(xs[0], xs[1], xs[2], attrs["dimension_numbers"])
            return [table, indices, rows], [table]
        case _ if "axes" in attrs:  # a reduction
            kept = iter(out)
            ins[0] = [f"k{axis}" if axis in attrs["axes"] else next(kept) for axis in range(len(xs[0]))]
        case _:  # a dimension that has one size throughout may be split
            alike = [t.shape for t in (*op.inputs, *op.outputs) if len(t.shape) == len(y)]
            worked_on = attrs.get("axis", attrs.get("dimension")) if op.type != "iota" else None
            out = [at if {x[at] for x in alike} <= {y[at], 1} and at != worked_on else None for at in range(len(y))]

            def own(t: Tensor) -> _Factors:
                if len(t.shape) != len(y):
                    return [
                        0 if at == 0 and t.shape[:1] == y[:1] and len(y) > 1 else None for at in range(len(t.shape))
                    ]
                return [factor if size > 1 else None for factor, size in zip(out, t.shape, strict=True)]

            return list(map(own, op.inputs)), list(map(own, op.outputs))
    return ins, [out] * len(op.outputs)


def _gather_factors(
    table: Shape, indices: Shape, rows: Shape, numbers: Sequence[Sequence[int]]
) -> tuple[list[_Factors], list[_Factors]]:
    offsets, collapsed, _, table_batch, index_batch = numbers
    looked_up = [axis for axis in range(len(rows)) if axis not in offsets]
    whole = [axis for axis in range(len(table)) if axis not in (*collapsed, *table_batch)]
    of_table: dict[int, Hashable] = {
        axis: at for axis, at in zip(whole, offsets, strict=True) if table[axis] == rows[at]
    }
    of_table |= {axis: looked_up[at] for axis, at in zip(table_batch, index_batch, strict=True)}
    of_table |= {axis: f"k{axis}" for axis in collapsed}
    of_rows = [axis if axis in (*looked_up, *of_table.values()) else None for axis in range(len(rows))]
    return [list(map(of_table.get, range(len(table)))), [*looked_up, None][: len(indices)]], [of_rows]
