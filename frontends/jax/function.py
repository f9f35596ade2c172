"""A jitted function and abstract arguments, as a Graph or a Step."""

from collections import defaultdict, deque
from dataclasses import replace
from math import prod
from typing import Any

import jax

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph import Graph, Op, Tensor
from floodmark.analyzer.pruning import prune
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Layer, Step
from floodmark.frontends.attribution import inherit
from floodmark.frontends.jax.convert import Converter, Scopes, tensor_like
from floodmark.frontends.jax.cudnn import as_on

_ASSIGN = "AssignVariableOp"


def graph_of(traced: Any, inputs: list[Tensor], scopes: Scopes, root: str) -> Graph:
    """`traced` is what a jitted function's `trace` returns. `inputs` has a tensor for each leaf of its arguments."""
    graph = Converter(scopes).convert(traced.jaxpr, inputs)
    _donate(graph, [x for x, info in zip(inputs, jax.tree.leaves(traced.args_info), strict=True) if info.donated])
    prune(graph, lambda op: op.type == _ASSIGN)
    inherit(graph, root)
    return graph


def _donate(graph: Graph, donated: list[Tensor]) -> None:
    """As JAX pairs them: each result takes the first buffer left that has its shape and type."""
    spare: dict[Any, deque[Tensor]] = defaultdict(deque)
    for x in donated:
        spare[x.shape, x.dtype].append(x)
    results, graph.outputs = graph.outputs, []
    for y in results:
        if not spare[y.shape, y.dtype]:
            graph.outputs.append(y)
        elif (x := spare[y.shape, y.dtype].popleft()) is not y:
            graph.ops.append(Op(f"{x.name}/assign", _ASSIGN, [x, y], [], x.layer, "update", role="optimizer"))


def function_step(function: Any, examples: tuple[Any, ...], settings: Settings) -> Step:
    """An argument that is a bare array is part of the batch. A nest of arrays holds weights."""
    for flag in ("optimizer", "loss", "precision"):
        if getattr(settings, flag):
            raise FloodmarkError(f"--{flag} cannot change a JAX function. Change the function, or its arguments.")
    shapes = settings.input_shapes.values()
    examples = examples or tuple(jax.ShapeDtypeStruct((settings.batch or 1, *shape), "float32") for shape in shapes)
    given = next((x.shape[0] for x in reversed(examples) if getattr(x, "shape", ())), 1)
    batch = settings.batch or given

    def resized(x: Any) -> Any:
        is_fed = getattr(x, "shape", ())[:1] == (given,)
        return jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) if is_fed else x

    with as_on(settings.card):
        traced = function.trace(*map(resized, examples))
    step = step_of(traced, arguments_of(traced), Scopes(), [Layer(traced.fun_name, "Function")], batch)
    if settings.mode not in (None, step.mode):
        raise FloodmarkError(f"{traced.fun_name} is a step of {step.mode}, as written. Leave out --mode.")
    step.assumptions.append("Arguments that are bare arrays count as the batch, and nests of arrays as weights.")
    return replace(step, framework="jax")


def arguments_of(traced: Any) -> list[Tensor]:
    tensors = []
    paths = (path for path, _ in jax.tree.leaves_with_path(traced.args_info))
    for path, aval in zip(paths, traced.jaxpr.in_avals, strict=True):
        tensors.append(tensor_like(aval, f"argument{jax.tree_util.keystr(path[1:])}"))
        tensors[-1].category = "weights" if len(path) > 2 else "inputs"
    return tensors


def step_of(traced: Any, inputs: list[Tensor], scopes: Scopes, layers: list[Layer], batch: int) -> Step:
    graph = graph_of(traced, inputs, scopes, layers[0].name)
    trains = any(op.phase == "backward" for op in graph.walk())
    step = Step(graph, "training" if trains else "inference", batch, "xla", layers=layers, backend="jax")
    step.parameters = sum(prod(x.shape) for x in inputs if x.category == "weights")
    step.input_shapes = {x.name: x.shape for x in inputs if x.category == "inputs"}
    return step
