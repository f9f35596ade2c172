"""What each timestep of a loop leaves alive for the ops after it."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.schedule.timeline import IN_FLIGHT, Lifetime, Timeline

_RECURRENT = ("LSTM", "GRU", "RNN", "Bidirectional")
_KERNEL = re.compile("rnn|lstm|gru", re.IGNORECASE)


class Loop(NamedTuple):
    layer: str
    steps: int
    bytes_per_step: int
    first: int  # of the timeline's steps that run its timesteps forward
    last: int


def loops_of(analysis: Analysis) -> list[Loop]:
    """One for each layer that runs over timesteps in the forward pass, by a loop, written out, or in one kernel."""
    timeline, lengths = analysis.execution.timeline, _lengths(analysis.step)
    if not lengths:
        return []
    inside = _looping(timeline)
    ran = {
        layer: forward
        for layer, steps in _work(timeline, lengths, inside).items()
        if (forward := [at for at in steps if _is_forward(timeline.steps[at])])
    }
    made: dict[str, list[Lifetime]] = {layer: [] for layer in ran}
    for life in timeline.lifetimes:
        if life.op and _is_forward(life.op) and life.category == "activations":
            layer = inside.get(life.op, life.layer)
            if layer in ran and life.start <= ran[layer][-1] < life.end - 1:
                made[layer].append(life)
    loops = []
    for layer, steps in ran.items():
        own = _over_timesteps(timeline, steps, inside)
        loops.append(Loop(layer, lengths[layer], _per_step(made[layer], lengths[layer]), own[0], own[-1]))
    return loops


def own_steps(analysis: Analysis) -> dict[str, list[int]]:
    """For each such layer, the timeline's steps that run its timesteps, forward and backward."""
    timeline, lengths = analysis.execution.timeline, _lengths(analysis.step)
    if not lengths:
        return {}
    inside = _looping(timeline)
    work = _work(timeline, lengths, inside)
    return {layer: _over_timesteps(timeline, steps, inside) for layer, steps in work.items()}


def _looping(timeline: Timeline) -> dict[Op, str]:
    """Each loop op and the ops in its body, with the loop's layer."""
    loops = (op for graph in list(timeline.orders)[:1] for op in graph.ops if op.trips > 1)
    return {inner: op.layer for op in loops if op.body for inner in (op, *op.body.walk())}


def _work(timeline: Timeline, layers: Iterable[str], inside: dict[Op, str]) -> dict[str, list[int]]:
    """The steps of each layer's loops or, if it has none, those at which it makes more than a vector."""
    looped = set(inside.values())
    ran: dict[str, list[int]] = {layer: [] for layer in layers}
    for at, op in enumerate(timeline.steps):
        if op in inside:
            layer, counts = inside[op], True
        else:  # a constant, or the read of a weight, may run long before or after the rest
            is_large = op.type not in ("ReadVariableOp", "Const") and any(len(y.shape) > 1 for y in op.outputs)
            layer, counts = op.layer, is_large and op.layer not in looped
        if counts and layer in ran and op.phase != "update" and not op.role:
            ran[layer].append(at)
    return ran


def _over_timesteps(timeline: Timeline, steps: list[int], inside: dict[Op, str]) -> list[int]:
    """Where a kernel such as cuDNN's runs all timesteps, the layer's other ops only lay out its weights and results."""
    if steps and timeline.steps[steps[0]] in inside:
        return steps
    return [at for at in steps if _KERNEL.search(timeline.steps[at].type)] or steps


def _lengths(step: Step) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for op in step.graph.ops:
        if op.phase == "forward" and not op.role and op.trips > 1:
            lengths[op.layer] = max(lengths.get(op.layer, 0), op.trips)
        elif step.origin.framework == "onnx" and op.type in _RECURRENT and op.inputs[0].shape[0] > 1:
            lengths[op.layer] = op.inputs[0].shape[0]
    shapes = {layer.name: layer.output_shape for layer in step.layers} | dict(step.input_shapes)
    for layer in step.layers if step.origin.framework == "keras" else ():
        if layer.name not in lengths and (layer.unrolled or any(kind in layer.type for kind in _RECURRENT)):
            sources = (*map(shapes.get, layer.fed_by), layer.output_shape, *step.input_shapes.values())
            if shape := next((shape for shape in sources if shape and len(shape) > 2 and shape[1] > 1), None):
                lengths[layer.name] = shape[1]
    return lengths


def _is_forward(op: Op) -> bool:
    return op.phase == "forward" and not op.role and op.type != IN_FLIGHT


def _per_step(lifetimes: list[Lifetime], steps: int) -> int:
    """Tensors that every trip leaves one of, and those that span all trips. A last state is neither."""
    copies: Counter[tuple[object, int]] = Counter()
    spanning = 0
    repeated = {life.op for life in lifetimes if life.count > 1}
    for life in lifetimes:
        tensor = life.tensor
        is_bytes = len(tensor.shape) == 1 and tensor.dtype in ("uint8", "int8")  # cuDNN's reserve
        if life.op not in repeated and (is_bytes or _spans(tensor.shape, steps)):
            spanning += life.size
        else:
            copies[tensor.dtype, life.size] += life.count
    return spanning // steps + sum(size * round(count / steps) for (_, size), count in copies.items())


def _spans(shape: Shape, steps: int) -> bool:
    is_folded = len(shape) == 2 and shape[0] > steps and shape[0] % steps == 0
    return is_folded or any(size in (steps, steps + 1) for size in shape[:2])
