"""Checks an order and a memory plan. Reading a graph checks its structure: see `dataflow.read`."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from floodmark.analyzer.errors import InvalidGraphError
from floodmark.analyzer.graph.ops import Graph, Op, Tensor

# What a rule for one type of op raises when an edited op no longer has the inputs or attributes of that type.
MALFORMED = (LookupError, ValueError, TypeError, ArithmeticError)


def verify_order(graph: Graph, order: Sequence[Op]) -> None:
    """Each op runs once, after those that it depends on."""
    if order is not graph.ops and (len(order) != len(graph.ops) or set(order) != set(graph.ops)):
        raise _miscounted(graph, order)
    ready: set[Op | Tensor] = set(graph.inputs)
    for op in order:
        if not ready.issuperset(op.inputs) or (op.after and not ready.issuperset(op.after)):
            needed: list[Op | Tensor] = [*op.inputs, *op.after]
            raise _too_early(graph, op, next(item for item in needed if item not in ready))
        ready.add(op)
        ready.update(op.outputs)


def verify_buffers(graph: Graph) -> None:
    """With the ops in the graph's order, no output is put in a buffer whose tensor is still needed."""
    if not any(op.plan.reuses for op in graph.ops):
        return
    storage: dict[Tensor, Tensor] = {}  # a view -> the tensor whose bytes it shows
    last_read: dict[Tensor, int] = {}
    for position, op in enumerate(graph.ops):
        last_read.update((storage.get(tensor, tensor), position) for tensor in op.inputs)
        for output, source in op.plan.views.items():
            storage[op.outputs[output]] = storage.get(op.inputs[source], op.inputs[source])
    last_read.update((storage.get(tensor, tensor), len(graph.ops)) for tensor in graph.outputs)
    buffer: dict[Tensor, Tensor] = {}  # a tensor -> the first one in its buffer
    tenant: dict[Tensor, Tensor] = {}  # and that -> the latest
    for position, op in enumerate(graph.ops):
        for output, spent in op.plan.reuses.items():
            first = buffer.get(storage.get(spent, spent), storage.get(spent, spent))
            old, new = tenant.get(first, first), op.outputs[output]
            if (read := last_read.get(old, position)) > position or old in op.outputs:
                user = (
                    f"{label(graph.ops[read])!r} reads it later" if position < read < len(graph.ops) else "it is kept"
                )
                raise InvalidGraphError(
                    f"The node {label(op)!r} puts {new.name!r} in the buffer of {old.name!r}, but {user}. "
                    "Two live tensors cannot share a buffer: change the order, or drop that node's `reuses`.",
                    label(op),
                )
            buffer[new], tenant[first] = first, new


def apply_rule(rule: Callable[[Op], None], ops: Iterable[Op]) -> None:
    """Runs a runtime's rule on each op, and names the node that the rule cannot make sense of."""
    for op in ops:
        try:
            rule(op)
        except MALFORMED as error:
            raise malformed(op) from error


def malformed(op: Op) -> InvalidGraphError:
    return InvalidGraphError(
        f"The node {label(op)!r} ({op.type}) has inputs, outputs or attributes that it cannot take. "
        "Make them agree with its type.",
        label(op),
    )


def label(op: Op) -> Hashable:
    """What an error calls the op: its node, where it has one."""
    return op.name if op.node is None else op.node


def _miscounted(graph: Graph, order: Sequence[Op]) -> InvalidGraphError:
    waiting, known = dict.fromkeys(graph.ops), set(graph.ops)
    for op in order:
        if op not in waiting:
            fault = "repeats" if op in known else "has the foreign node"
            return InvalidGraphError(f"The order {fault} {label(op)!r}. Name each op of the graph once.", label(op))
        del waiting[op]
    omitted = label(next(iter(waiting)))
    others = f" and {len(waiting) - 1:,} more" if len(waiting) > 1 else ""
    return InvalidGraphError(f"The order omits {omitted!r}{others}. Name each op of the graph once.", omitted)


def _too_early(graph: Graph, op: Op, missing: Op | Tensor) -> InvalidGraphError:
    earlier = graph.producers().get(missing) if isinstance(missing, Tensor) else missing
    if earlier is None:
        return InvalidGraphError(f"The node {label(op)!r} reads {missing.name!r}, which nothing makes.", label(op))
    return InvalidGraphError(
        f"The order runs {label(op)!r} before {label(earlier)!r}, against the edge between them. Move it later.",
        label(op),
    )
