"""Makes the Graph of a step from the operators that the recorder saw."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from floodmark.analyzer.graph.ops import Graph, Tensor, rewired
from floodmark.frontends.backends.torch.folding import unfold
from floodmark.frontends.backends.torch.recorder import Recorder, Recording
from floodmark.frontends.tracing.attribution import inherit

Residents = Iterable[tuple[Any, Tensor]]  # PyTorch's tensors that stay throughout, each with what it is


def steady_step(watch: Recorder, step: Callable[[], Any], trains: bool) -> tuple[Recording, Graph]:
    """The first step makes the optimizer's state, and leaves gradients that the second starts with."""
    if trains:
        watch.begin()
        step()
        watch.end()
        gc.collect()
    watch.begin()
    results = step()
    recorded = watch.end()
    del results
    return recorded


def graph_of(watch: Recorder, recording: Recording, graph: Graph, residents: Residents, root: str) -> Graph:
    """A copy that holds nothing of PyTorch's."""
    tensors = {x: replace(x) for x in (*graph.inputs, *graph.producers())}
    inputs, unused = dict.fromkeys(graph.inputs), []
    earlier = set(recording.earlier)
    for value, resident in residents:
        if (storage := watch.storage_of(value)) is None:
            unused.append(resident)
        elif storage.is_foreign or storage.first in earlier:
            tensors[storage.first], inputs[storage.first] = resident, None
    ops = {op: rewired(op, tensors, {}) for op in graph.ops}
    ops[graph.ops[0]].outputs = [tensors[x] for x in recording.earlier if x not in inputs]
    made = Graph(list(ops.values()), [*map(tensors.__getitem__, inputs), *unused], [tensors[y] for y in graph.outputs])
    for fold, inside in recording.folds.items():
        unfold(made, [ops[op] for op in inside], fold)
    inherit(made, root)
    return made


def warnings_of(recording: Recording) -> list[str]:
    names = ", ".join(recording.bounded)
    return [f"These sizes depend on values, and count at their largest: {names}."] if names else []
