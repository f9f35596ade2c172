"""Turns a jaxpr into a Graph. An op's type is its primitive's name, and calls are written out."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from floodmark.analyzer.graph.ops import Graph, Op, OpRole, Phase, Tensor
from floodmark.frontends.tracing.specs import dtype_name

_TAG = re.compile(r"floodmark\.(layer|role)\.(\w+)")
_TRANSFORMS = re.compile(r"\w+\(|\)|\b(checkpoint|rematted_computation)\b")
_CALLED = ("jaxpr", "call_jaxpr", "fun_jaxpr")
_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_NAMED = ("softmax", "log_softmax")  # these end in an op of their name that does nothing, for the explanation
_LARGEST_VALUE = 64  # elements of a constant that the graph carries
_UNCOUNTED_TRIPS = 2  # of a `while`: its state has one size, so any number gives the same peak


class Scopes:
    """Marks the equations that are traced inside. JAX carries the marks over to their gradients."""

    def __init__(self) -> None:
        self.layers: dict[str, int] = {}

    def __call__(self, layer: str = "", role: OpRole | None = None) -> contextlib.AbstractContextManager[None]:
        tag = f"role.{role}" if role else f"layer.{self.layers.setdefault(layer, len(self.layers))}"
        return jax.named_scope(f"floodmark.{tag}")  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Context:
    layer: str = ""
    role: Any = None
    phase: Phase = "forward"
    scope: int = 0  # ops of different scopes are never merged, which is how a recomputation stays one


class Converter:
    def __init__(self, scopes: Scopes) -> None:
        self._layers = list(scopes.layers)
        self._numbers = count(1)
        self._ops: list[Op] = []
        self._context = _Context()

    def convert(self, closed: object, inputs: list[Tensor]) -> Graph:
        outputs = self._call(closed, inputs)
        return Graph(self._ops, inputs, outputs)

    def add(self, kind: str, inputs: Sequence[Tensor], like: Sequence[Any], **attrs: object) -> Op:
        """`like` has an abstract value or a Tensor for each output."""
        at, name = self._context, f"{kind}_{next(self._numbers)}"
        name = f"{at.layer}/{name}" if at.layer else name
        outputs = [tensor_like(each, f"{name}:{index}") for index, each in enumerate(like)]
        attrs |= {"scope": at.scope} if at.scope else {}
        self._ops.append(Op(name, kind, list(inputs), outputs, at.layer, at.phase, attrs, at.role))
        return self._ops[-1]

    def _call(self, called: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
        jaxpr, outer = getattr(called, "jaxpr", called), self._context
        constants = map(self._constant, jaxpr.constvars, getattr(called, "consts", ()))
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(variables: Sequence[Any]) -> list[Tensor]:
            return [self._constant(x, x.val) if isinstance(x, Literal) else values[x] for x in variables]

        for equation in jaxpr.eqns:
            self._context = self._within(outer, str(equation.source_info.name_stack))
            values.update(zip(equation.outvars, self._equation(equation, read(equation.invars)), strict=True))
        self._context = outer
        return read(jaxpr.outvars)

    def _within(self, outer: _Context, stack: str) -> _Context:
        tags = dict(_TAG.findall(stack))  # the innermost of each kind
        layer, role = self._layers[int(tags["layer"])] if "layer" in tags else outer.layer, tags.get("role", outer.role)
        if not self._layers:  # without Keras, a layer is a path of the program's own scopes, which Flax's modules open
            scopes = (name for name in _TRANSFORMS.sub("", stack).split("/") if name.isidentifier())
            layer = ".".join(filter(None, (outer.layer, *scopes)))
        phase = "update" if role == "optimizer" else "backward" if "transpose(" in stack else outer.phase
        return _Context(layer, role, phase, outer.scope)

    def _constant(self, variable: Any, value: Any) -> Tensor:
        is_small = prod(variable.aval.shape) <= _LARGEST_VALUE
        tensor = self.add("constant" if is_small else "Const", [], [variable.aval]).outputs[0]
        if is_small:
            is_known = isinstance(variable, Literal) or (isinstance(value, np.ndarray) and tensor.shape == value.shape)
            tensor.value = np.asarray(value) if is_known else np.full(tensor.shape, next(self._numbers) + 1)
        return tensor

    def _equation(self, equation: Any, xs: list[Tensor]) -> list[Tensor]:
        kind, params, like = equation.primitive.name, equation.params, [y.aval for y in equation.outvars]
        if kind in _CALLS:
            if params.get("differentiated") and params.get("prevent_cse"):
                xs = self.add("optimization_barrier", xs, xs).outputs
                self._context = replace(self._context, scope=next(self._numbers))
            ys = self._call(next(params[key] for key in _CALLED if key in params), xs)
            if params.get("name") in _NAMED and self._context.phase == "forward" and ys:
                ys[0] = self.add(params["name"], ys[:1], ys[:1]).outputs[0]
            return ys
        if kind == "scan":
            return self._scan(params, xs, like)
        if kind == "while":
            fixed = xs[params["cond_nconsts"] :][: params["body_nconsts"]]
            return self._loop(kind, params["body_jaxpr"], xs[len(xs) - len(like) :], fixed, _UNCOUNTED_TRIPS)
        if kind == "cond":
            return self._larger_branch(params["branches"], xs, like)
        if kind == "ffi_call":
            return self.add(params["target_name"], xs, like).outputs
        attrs = {key: value for key, raw in params.items() if (value := _plain(raw)) is not None}
        return self.add(kind, xs, like, **attrs).outputs

    def _scan(self, params: dict[str, Any], xs: list[Tensor], like: list[Any]) -> list[Tensor]:
        first, rows = params["num_consts"], params["num_consts"] + params["num_carry"]
        stacks = [self.add("empty_stack", [], [each]).outputs[0] for each in like[params["num_carry"] :]]
        return self._loop("scan", params["jaxpr"], xs[first:rows], xs[:first], params["length"], xs[rows:], stacks)

    def _loop(
        self,
        kind: str,
        called: object,
        state: list[Tensor],
        fixed: list[Tensor],
        trips: int,
        read: Sequence[Tensor] = (),
        written: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Each trip takes a row of the tensors that are `read`, and gives one to those that are `written`."""
        start = self.add("constant", [], [Tensor("", (), "int32")]).outputs[0]
        start.value = np.zeros((), "int32")
        carried = [*(self.add("copy", [x], [x]).outputs[0] for x in state), *written, start]
        op = self.add(kind, [*carried, *fixed, *read], carried)
        formals = [tensor_like(x, f"{op.name}/input_{slot}") for slot, x in enumerate(op.inputs)]
        outer, self._ops, trip = self._ops, [], formals[len(carried) - 1]
        stacks, first_read = formals[len(state) : len(carried) - 1], len(formals) - len(read)
        rows = [
            self.add("read_row", [x, trip], [replace(x, shape=x.shape[1:])]).outputs[0] for x in formals[first_read:]
        ]
        ys = self._call(called, [*formals[len(carried) : first_read], *formals[: len(state)], *rows])
        filled = [
            self.add("write_row", [x, y, trip], [x]).outputs[0] for x, y in zip(stacks, ys[len(state) :], strict=True)
        ]
        results = [*ys[: len(state)], *filled, *self.add("next_trip", [trip], [trip]).outputs]
        op.body, op.trips, op.carried, self._ops = Graph(self._ops, formals, results), trips, len(carried), outer
        return op.outputs[:-1]

    def _larger_branch(self, branches: Sequence[Any], xs: list[Tensor], like: list[Any]) -> list[Tensor]:
        op, outer, bodies = self.add("cond", xs, like), self._ops, []
        for branch in branches:
            self._ops, formals = [], [tensor_like(x, f"{op.name}/input_{slot}") for slot, x in enumerate(xs)]
            results = self._call(branch, formals[1:])
            bodies.append(Graph(self._ops, formals, results))
        op.body = max(bodies, key=lambda body: sum(y.nbytes for inner in body.walk() for y in inner.outputs))
        self._ops = outer
        return op.outputs


def tensor_like(value: Any, name: str) -> Tensor:
    if not hasattr(value, "shape"):  # a token, which orders effects
        return Tensor(name, (0,), "bool")
    dtype = value.dtype if isinstance(value, Tensor) else dtype_name(value.dtype)
    if dtype.startswith("key<"):
        return Tensor(name, tuple(value.shape), "uint64")
    return Tensor(name, (0,), "bool") if value.dtype == jax.dtypes.float0 else Tensor(name, tuple(value.shape), dtype)


def _plain(value: object) -> Any:
    """A parameter as numbers, text and tuples; None if it is anything else."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, np.integer):
        return int(value)
    return value if type(value) in (bool, int, float, str) else None
