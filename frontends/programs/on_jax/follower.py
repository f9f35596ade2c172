"""The Follower for JAX. A call that uses weights or takes a gradient is traced in place of being run."""

import contextlib
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import keras
import wrapt

from floodmark.analyzer.graph import OpRole, Tensor
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.step import Step
from floodmark.frontends import versions
from floodmark.frontends.jax.absent import Absent, is_tracing
from floodmark.frontends.jax.convert import Converter, Scopes, tensor_like
from floodmark.frontends.jax.function import arguments_of, batch_in, resized, step_of, trains
from floodmark.frontends.keras import internals, on_jax
from floodmark.frontends.keras.batches import elements, shapes_in
from floodmark.frontends.keras.compiling import only_prepares_data
from floodmark.frontends.keras.layers import Layers, is_model, note_outputs
from floodmark.frontends.patching import wrap
from floodmark.frontends.programs.dry_run import DryRun
from floodmark.frontends.programs.follower import ROOT, Follower, kind_of, refuse_changes
from floodmark.frontends.programs.messages import Stage
from floodmark.frontends.programs.on_jax import arrays
from floodmark.frontends.programs.stages import Recorded, Stages, current_place
from floodmark.frontends.programs.stand_ins import LARGEST_REAL_ARRAY

_WORK_OF_A_CALL = 200
_PRODUCTS = ("dot_general", "conv_general_dilated")
_STATE = ("weights", "optimizer_state", "scratch")


@dataclass(eq=False)
class _Seen:
    """What a function did when it was traced. JAX runs its Python only once for each shape."""

    tags: Layers = field(default_factory=Layers)
    has_weights: bool = False
    has_loss: bool = False
    has_products: bool = False
    trains: bool = False


class Steps(Follower):
    def __init__(self, dry_run: DryRun, stages: Stages, settings: Settings) -> None:
        super().__init__(dry_run, stages, settings)
        self._scopes, self._results, self._jit = Scopes(), arrays.Results(), jax.jit
        self._tracing: _Seen | None = None
        self._seen: weakref.WeakKeyDictionary[Any, dict[object, _Seen]] = weakref.WeakKeyDictionary()
        self._donated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # variables, by id
        wrap((jax, "jit"), partial(self._transform, self._call_jitted))
        for name in ("grad", "value_and_grad"):
            wrap((jax, name), partial(self._transform, self._call_eagerly))
        for name in ("normal", "uniform", "truncated_normal"):
            wrap((jax.random, name), self._draw)
        wrap((jax, "device_put"), self._put)
        for name in ("devices", "local_devices", "device_count", "local_device_count") if settings.card else ():
            wrap((jax, name), _without_platform)

    def watch(self, module: Any) -> None:
        for method in ("__call__", "stateless_call"):
            wrap((keras.layers.Layer, method), self._call_layer)
        wrap((keras.losses.Loss, "__call__"), partial(self._in_role, "loss"))
        wrap((keras.metrics.Metric, "stateless_update_state"), partial(self._in_role, "metrics"))
        for method in ("apply", "stateless_apply"):
            wrap((keras.Optimizer, method), partial(self._in_role, "optimizer"))
        wrap((keras.Variable, "assign"), lambda assign, x, y: y if isinstance(y, Absent) else assign(x, y))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with on_jax.building(), on_jax.as_on(self.settings.card), super().running():
            yield

    def leftovers(self) -> list[Tensor]:
        return self._results.beside([])

    def gpus_of(self, model: Any) -> int | None:
        distribution = keras.distribution.distribution()
        return int(distribution.device_mesh.devices.size) if distribution else None

    def _transform(self, call: Callable[..., Any], original: Any, /, *arguments: Any, **options: Any) -> Any:
        if not arguments and "fun" not in options:  # as a decorator with options
            return partial(self._transform, call, original, **options)
        return wrapt.FunctionWrapper(original(*arguments, **options), lambda made, _, *given: call(made, *given))

    @property
    def _is_at_top(self) -> bool:
        return self.is_between_steps and not is_tracing() and not internals.is_tracing()

    def _call_jitted(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if not self._is_at_top:
            return function(*arguments, **keywords)
        return self._call(function, arrays.values((arguments, keywords)), "jax.jit", partial(function, *arguments))

    def _call_eagerly(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if not self._is_at_top:
            return function(*arguments, **keywords)
        call, given = arrays.on_arrays(function, (arguments, keywords))
        return self._call(self._jit(call), (given, {}), "eager", partial(call, *given))

    def _call_layer(self, original: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        leaves = jax.tree.leaves((arguments, keywords))
        if any(isinstance(x, keras.KerasTensor) for x in leaves) or (not self._tracing and only_prepares_data(layer)):
            with self.unrecorded():
                return original(layer, *arguments, **keywords)
        if self._is_at_top:
            if not layer.built and original.__name__ == "__call__":  # its weights must not be made inside a trace
                symbolic = jax.tree.map(_symbolic, (arguments, keywords))
                layer(*symbolic[0], **symbolic[1])
            variables = layer.variables if original.__name__ == "__call__" else []

            def call(values: list[Any], /, *given: Any, **named: Any) -> Any:
                with keras.StatelessScope(list(zip(variables, values, strict=True))):
                    return self._call_layer(original, layer, *given, **named)

            if not layer.weights and not any(isinstance(x, Absent) for x in leaves):
                return original(layer, *arguments, **keywords)
            return self._call_eagerly(call, (variables, *arguments), keywords)
        if (seen := self._tracing) is None or internals.is_tracing():
            return original(layer, *arguments, **keywords)
        if not self._scopes.is_in_layer and seen.tags.record_of(layer) is None:
            seen.tags.add(layer)
            seen.has_weights |= bool(layer.weights)
        if (record := seen.tags.record_of(layer)) is None:
            return original(layer, *arguments, **keywords)
        with self._scopes(layer=record.name):
            outputs = original(layer, *arguments, **keywords)
        if not is_model(layer):
            note_outputs(record, outputs)
        return outputs

    def _in_role(self, role: OpRole, original: Any, owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self._is_at_top and any(isinstance(x, Absent) for x in jax.tree.leaves((arguments, keywords))):
            if original.__name__ != "apply":
                return arrays.dry(partial(original, owner), *arguments, **keywords)
            return (
                None if owner.built else owner.build(arguments[1] if arguments[1:] else keywords["trainable_variables"])
            )
        if self._tracing:
            self._tracing.has_loss = True
        with self._scopes(role=role):
            return original(owner, *arguments, **keywords)

    def _draw(self, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Without Keras, this is how weights are made."""
        if self._is_at_top:
            shape_only = jax.eval_shape(lambda: original(*arguments, **keywords))
            if shape_only.size * shape_only.dtype.itemsize > LARGEST_REAL_ARRAY:
                self.pretend()
                return arrays.result(shape_only)
        return original(*arguments, **keywords)

    def _put(self, original: Any, nest: Any, device: Any = None, **options: Any) -> Any:
        def put(place: Any, x: Any) -> Any:
            split = place if isinstance(place, jax.sharding.NamedSharding) else None
            moved = arrays.result(x, split) if isinstance(x, Absent) else original(x, place, **options)
            if isinstance(x, Absent) and isinstance(moved, Absent):
                moved.of(x.variable)
            if label := self._results.label(x):
                self._results.add(moved, label)
            return moved

        if not self._is_at_top:
            return original(nest, device, **options)
        return jax.tree.map(
            lambda place, part: jax.tree.map(partial(put, place), part), device, arrays.values(nest), is_leaf=_is_none
        )

    def _trace(self, function: Any, given: Any) -> tuple[Any, _Seen]:
        self._tracing = seen = _Seen()
        try:
            with self.unrecorded():
                traced = function.trace(*given[0], **given[1])
        finally:
            self._tracing = None
        known = self._seen.setdefault(function, {})
        if traced.jaxpr.jaxpr not in known:
            graph = Converter(self._scopes).convert(traced.jaxpr, arguments_of(traced))
            seen.trains, seen.has_products = trains(graph), any(op.type in _PRODUCTS for op in graph.walk())
            seen.tags = seen.tags.detached(ROOT)
        return traced, known.setdefault(traced.jaxpr.jaxpr, seen)

    def _call(self, function: Any, given: Any, call: str, run: Callable[..., Any]) -> Any:
        shapes_only = jax.tree.map(arrays.abstract, given)
        traced, seen = self._trace(function, shapes_only)
        leaves, labels = [x for x in jax.tree.leaves(given) if arrays.is_array(x) and x.shape], arguments_of(traced)
        takes_weights = any(x.category == "weights" and len(x.shape) > 1 for x in labels)
        if not (seen.trains or seen.has_weights or (seen.has_products and takes_weights)):
            if any(isinstance(x, Absent) for x in leaves):
                return jax.tree.map(arrays.result, traced.out_info)
            self.depth += 1  # what it makes is the program's own data
            try:
                return run(**given[1])
            finally:
                self.depth -= 1
        self.pretend()
        self.stages.begin(_WORK_OF_A_CALL)
        with self.unrecorded():
            held, variables = self._label(leaves, labels, seen)
            self._offer(function, shapes_only, labels, seen, held, call)
            donated = (info.donated for info in jax.tree.leaves(traced.args_info) if info.shape)
            for x in (x for x, is_donated in zip(leaves, donated, strict=False) if is_donated):
                self._results.forget(x)
                self._donated.update({id(variables[id(x)]): variables[id(x)]} if id(x) in variables else {})
            return self._stand_ins(traced, leaves, labels)

    def _label(self, leaves: list[Any], labels: list[Tensor], seen: _Seen) -> tuple[list[Tensor], dict[int, Any]]:
        """Names the arguments. Returns what else the program holds, and the variables by the ids of their values."""
        residents, variables = self.holdings.variables(seen.tags, collect=False), {}
        by_value = {id(internals.raw_value(variable)): variable for variable, _ in residents.values()}
        by_value = {key: x for key, x in by_value.items() if not isinstance(internals.raw_value(x), Absent)}
        for x, at in zip(leaves, (at for at, label in enumerate(labels) if label.shape), strict=False):
            variable = x.variable if isinstance(x, Absent) else by_value.get(id(x))
            if id(variable) in residents:
                variables[id(x)] = variable
                labels[at] = residents.pop(id(variable))[1]
            elif (earlier := self._results.label(x)) and earlier.category in _STATE:
                labels[at] = earlier
            elif seen.has_weights and not isinstance(x, jax.Array if len(x.shape) < 2 else ()):
                labels[at].category = "inputs"
        kept = (replace(x, role="earlier") for key, (_, x) in residents.items() if key not in self._donated)
        return [*kept, *self._results.beside(leaves)], variables

    def _offer(
        self, function: Any, given: Any, labels: list[Tensor], seen: _Seen, held: list[Tensor], call: str
    ) -> None:
        place, batch = current_place(), batch_in(labels)
        stage = Stage(kind_of(seen.trains, seen.has_loss), place, batch, call)

        def make(settings: Settings) -> Step:
            refuse_changes(settings)
            with on_jax.building(), on_jax.as_on(settings.card):
                sized = resized(given, labels, settings.total_batch or settings.batch or batch)
                traced, now = self._trace(function, sized)
            step = step_of(traced, labels, sized, self._scopes, list(map(replace, now.tags.layers)), settings)
            step.framework, step.runtime_version = "jax", versions.runtime_version()
            step.warnings += versions.newer_versions()
            if call == "eager" and (seen.trains or batch > 1):
                step.warnings.append(f"The call at {place} is not jitted, so it needs more than this compiled step.")
            return step

        fed = [x for x in labels if x.category == "inputs"]
        sizes = sum(x.nbytes for x in (*labels, *held)), elements(fed) // max(batch, 1)
        key = place, shapes_in([x for x in labels if x.category == "weights"])
        self.stages.offer(
            key, shapes_in(fed), sizes, lambda: Recorded(stage, make, held=held, arrays=self.holdings.results())
        )

    def _stand_ins(self, traced: Any, leaves: list[Any], labels: list[Tensor]) -> Any:
        """A result that is shaped like a part of the state is its next value."""
        state: dict[object, deque[tuple[Tensor, Any]]] = defaultdict(deque)
        for x, label in zip(leaves, (label for label in labels if label.shape), strict=False):
            if label.category in _STATE:
                state[label.shape, label.dtype].append((label, arrays.abstract(x).sharding))

        def stand_in(like: Any) -> Any:
            own = replace(tensor_like(like, f"a result at {current_place()}"), category="activations")
            label, sharding = (state[own.shape, own.dtype] or deque([(own, None)])).popleft()
            self._results.add(y := arrays.result(like, sharding), label)
            return y

        return jax.tree.map(stand_in, traced.out_info)


def _without_platform(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The CPU's devices stand in for the cards."""
    kept = {name: value for name, value in keywords.items() if name != "backend"}
    return original(*(x for x in arguments if not isinstance(x, str)), **kept)


def _symbolic(x: Any) -> Any:
    return keras.KerasTensor(x.shape, jax.dtypes.canonicalize_dtype(x.dtype).name) if arrays.is_array(x) else x


def _is_none(x: Any) -> bool:
    return x is None
