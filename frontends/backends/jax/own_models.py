"""A jitted function and abstract arguments, as a Graph or a Step."""

import os
import re
from collections import defaultdict, deque
from dataclasses import replace
from itertools import accumulate, takewhile
from math import prod
from typing import Any

import jax

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.pruning import prune
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.jax.convert import Converter, Scopes, tensor_like
from floodmark.frontends.backends.jax.cudnn import as_on
from floodmark.frontends.backends.jax.sharding import Axes, distribute
from floodmark.frontends.tracing.attribution import inherit

_ASSIGN = "AssignVariableOp"
_MOST_COMPILED = 20_000  # ops, which take about a minute


def graph_of(traced: jax.stages.Traced, inputs: list[Tensor], scopes: Scopes, root: str) -> Graph:
    """`traced` is what a jitted function's `trace` returns. `inputs` has a tensor for each leaf of its arguments."""
    graph = Converter(scopes).convert(traced.jaxpr, inputs)
    _donate(graph, [x for x, info in zip(inputs, jax.tree.leaves(traced.args_info), strict=True) if info.donated])
    prune(graph, lambda op: op.type == _ASSIGN)
    inherit(graph, root)
    return graph


def ask_cpu_compiler(step: Step, traced: jax.stages.Traced) -> None:
    """It is installed wherever JAX is, and compiling allocates nothing."""
    if sum(1 for _ in step.graph.walk()) > _MOST_COMPILED:
        reason = "The step is too large to compile for the CPU, so it has the buffers of a GPU. Pass --device."
        step.gaps.append(Gap("unmodelled", reason, most=step.graph.bytes_made()))
    else:
        sizes = traced.lower().compile({"xla_backend_optimization_level": 0}).memory_analysis()
        step.host.compiled_bytes = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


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


def model_step(function: Any, examples: tuple[Any, ...], settings: Settings) -> Step:
    shapes = settings.sizes.input_shapes.values()
    examples = examples or tuple(jax.ShapeDtypeStruct((1, *shape), "float32") for shape in shapes)
    with as_on(settings.card):
        traced = function.trace(*examples)
        inputs, scopes = arguments_of(traced), Scopes()
        if batch := settings.spread.total_batch or settings.sizes.batch:
            traced = function.trace(*resized(examples, inputs, batch))
    step = step_of(traced, inputs, examples, scopes, [Layer(traced.fun_name, "Function")], settings)
    if settings.mode not in (None, step.mode):
        raise FloodmarkError(f"{traced.fun_name} is a step of {step.mode}, as written. Leave out --mode.")
    fed = ", ".join(step.input_shapes) or "no argument"
    step.assumptions.append(f"The batch is taken to be {fed}. The other arguments count as weights.")
    return step


def arguments_of(traced: jax.stages.Traced) -> list[Tensor]:
    """The first nest of arrays holds weights, and so does a later one whose arrays differ in length."""
    positional, named = traced.args_info
    tensors, has_weights = [], False
    for name, argument in (*enumerate(positional), *sorted(named.items())):
        leaves = jax.tree.leaves_with_path(argument)
        is_nest = any(path for path, _ in leaves)
        lengths = {x.shape[0] if x.shape else 0 for _, x in leaves}
        is_batch = len(lengths) == 1 and 0 not in lengths and (has_weights or not is_nest)
        has_weights |= is_nest
        slots = {
            id(x)
            for part in jax.tree.leaves(argument, _is_of_optax)
            if _is_of_optax(part)
            for x in jax.tree.leaves(part)
        }
        for path, x in leaves:
            tensors.append(tensor_like(x, f"argument {name}{jax.tree_util.keystr(path)}"))
            tensors[-1].category = "optimizer_state" if id(x) in slots else "inputs" if is_batch else "weights"
    return tensors


def _is_of_optax(node: object) -> bool:
    return type(node).__module__.startswith("optax.")


def batch_in(inputs: list[Tensor]) -> int:
    """That of the last of the inputs which have the most dimensions."""
    shapes = [x.shape for x in reversed(inputs) if x.category == "inputs" and x.shape]
    return max(shapes, key=len, default=(1,))[0]


def resized(arguments: Any, inputs: list[Tensor], batch: int) -> Any:
    """The arguments at another batch. `inputs` describes those of their leaves that are not static."""
    old, waiting = batch_in(inputs), deque(x for x in inputs if x.shape)

    def resize(x: Any) -> Any:
        if not getattr(x, "shape", ()) or waiting.popleft().category != "inputs" or x.shape[0] != old:
            return x
        return jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype, sharding=getattr(x, "sharding", None))

    return jax.tree.map(resize, arguments)


def step_of(
    traced: jax.stages.Traced,
    labels: list[Tensor],
    arguments: object,
    scopes: Scopes,
    layers: list[Layer],
    settings: Settings,
) -> Step:
    """`labels` tells what each argument is."""
    avals = traced.jaxpr.in_avals
    inputs = [replace(x, shape=tuple(aval.shape)) for x, aval in zip(labels, avals, strict=True)]
    graph = graph_of(traced, inputs, scopes, layers[0].name)
    if not scopes.layers:
        layers = [*layers, *_scopes_in(graph)]
    step = Step(graph, "training" if trains(graph) else "inference", batch_in(inputs), "xla", layers=layers)
    step.cards.pool_share = pool_share()
    step.parameters = sum(prod(x.shape) for x in inputs if x.category == "weights" and (x.shape or "float" in x.dtype))
    if settings.card:
        _split(step, [x for x in inputs if x.shape], arguments, settings.spread.gpus or 1)
    else:
        ask_cpu_compiler(step, traced)
    step.input_shapes = {x.name: x.shape for x in inputs if x.category == "inputs"}
    return step


def _scopes_in(graph: Graph) -> list[Layer]:
    """Flax names a module after its class and a number, unless it has a name of its own."""
    # By its name, since an op outside of all scopes has been given its operand's layer.
    names = {op: filter(None, op.name.rpartition("/")[0].split(".")) for op in graph.walk()}
    around = {op: list(accumulate(own, "{}.{}".format)) for op, own in names.items()}
    paths = dict.fromkeys(path for own in around.values() for path in own)
    layers = {x: Layer(x, found[1] if (found := re.search(r"([A-Z]\w*)_\d+$", x)) else "Module") for x in paths}
    made_in = {y: around[op] for op in around for y in op.outputs if y.shape}
    read = [(x, around[op]) for op in takewhile(lambda op: op.phase == "forward", around) for x in op.inputs]
    read += [] if trains(graph) else [(y, []) for y in graph.outputs]
    for x, inside in read:  # an output is what leaves it
        for layer in (layers[path] for path in made_in.get(x, ()) if path not in inside):
            layer.output_shape, layer.output_bytes = x.shape, x.nbytes
    return list(layers.values())


def _split(step: Step, inputs: list[Tensor], arguments: object, gpus: int) -> None:
    """As the arguments are split. Where none is, a step on several cards is data-parallel."""
    given: dict[Tensor, Axes] = {}
    mesh, batch_axis = {"batch": gpus}, "batch"
    for tensor, x in zip(inputs, (x for x in jax.tree.leaves(arguments) if getattr(x, "shape", ())), strict=False):
        if any(spec := getattr(getattr(x, "sharding", None), "spec", ())) and x.sharding.mesh.size > 1:
            mesh = dict(x.sharding.mesh.shape)
            given[tensor] = tuple(axes[0] if isinstance(axes, tuple) else axes for axes in spec)
            batch_axis = (given[tensor][0] if tensor.category == "inputs" else None) or batch_axis
    if prod(mesh.values()) > 1:
        distribute(step, given, mesh, batch_axis if not given or any(x.category == "inputs" for x in given) else "")


def trains(graph: Graph) -> bool:
    return any(op.phase == "backward" for op in graph.walk())


def pool_share() -> float:
    """Of the card, where the environment or the program has changed it."""
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        return 1.0
    text = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or "0"
    try:
        return min(max(float(text), 0.0), 1.0)
    except ValueError:
        raise FloodmarkError(f"XLA_PYTHON_CLIENT_MEM_FRACTION is {text!r}. Set it to a share, such as 0.9.") from None
