"""The Follower for JAX. A call that uses weights or takes a gradient is traced in place of being run."""

import contextlib
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import wrapt

from floodmark.analyzer.graph.ops import Category, OpRole, Shape, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.memory.host import total_bytes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.backends.jax import cudnn, results
from floodmark.frontends.backends.jax.absent import Absent, is_tracing
from floodmark.frontends.backends.jax.convert import Converter, Scopes, tensor_like
from floodmark.frontends.backends.jax.own_models import arguments_of, batch_in, resized, step_of, trains
from floodmark.frontends.programs.follower import Follower
from floodmark.frontends.programs.hand_steps import HandStep
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.specs import elements, shapes_in
from floodmark.frontends.tracing.unmodelled import not_jitted

_WORK_OF_A_CALL = 200
_PRODUCTS = ("dot_general", "conv_general_dilated")
_STATE = ("weights", "optimizer_state", "scratch")


@dataclass(eq=False)
class _Seen(HandStep):
    """What a function did when it was traced. JAX runs its Python only once for each shape."""

    has_weights: bool = False
    has_products: bool = False
    makes_weights: bool = False


class Steps(Follower):
    def install(self) -> None:
        self._scopes, self._results, self._jit = Scopes(), results.Results(), jax.jit
        self._tracing: _Seen | None = None
        self._last: set[int] = set()  # the ids of the last step's results
        self._batch = 1  # of the last step that was fed any data
        self._seen: weakref.WeakKeyDictionary[Any, dict[object, _Seen]] = weakref.WeakKeyDictionary()
        self._donated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # variables, by id
        wrap((jax, "jit"), partial(self._transform, self._call_jitted))
        for name in ("grad", "value_and_grad"):
            wrap((jax, name), partial(self._transform, self.call_eagerly))
        for name in ("normal", "uniform", "truncated_normal"):
            wrap((jax.random, name), self._draw)
        wrap((jax, "device_put"), self._put)
        for name in ("devices", "local_devices", "device_count", "local_device_count") if self.shown_card else ():
            wrap((jax, name), _without_platform)
        results.watch_operators()

    def watch(self, keras: ModuleType) -> None:
        from floodmark.frontends.backends.jax import keras_calls

        keras_calls.watch(self, self.call_eagerly)

    def hooks(self) -> contextlib.AbstractContextManager[None]:
        return cudnn.as_on(self.settings.card)

    @property
    def sees_calls(self) -> bool:
        """Also while a step is traced, which is when its layers run."""
        return True

    @property
    def is_between_steps(self) -> bool:
        return super().is_between_steps and not is_tracing() and not self.keras_is_tracing()

    def current_step(self) -> _Seen | None:
        return None if self.keras_is_tracing() else self._tracing

    @contextlib.contextmanager
    def marked(self, layer: str = "", role: OpRole | None = None) -> Iterator[None]:
        with self.within(layer=layer or self.inside.layer), self._scopes(layer, role):
            yield

    def held(self) -> list[Tensor]:
        return self._results.all()

    def is_result(self, tensor: object) -> bool:
        return results.is_unknown(tensor)

    def tensor_like(self, tensor: Any, shape: Shape) -> Any:
        made = results.result(jax.ShapeDtypeStruct(shape, tensor.dtype))
        if label := self._results.label(tensor):
            self._results.add(made, replace(label, shape=shape))
        return made

    def mark_unknown(self, result: object) -> None:
        results.marked(result)

    def as_state(self, nest: Any, category: Category) -> Any:
        """A library has made these arrays. They count from now on, for as long as the program holds them."""
        self.begin_dry_run()
        for path, x in jax.tree.leaves_with_path(nest):
            if results.is_array(x) and x.shape and not self._results.label(x):
                self._results.add(x, replace(tensor_like(x, jax.tree_util.keystr(path)), category=category))
        return nest

    def gpus_of(self, model: object) -> int | None:
        distribution = sys.modules["keras"].distribution.distribution()
        return int(distribution.device_mesh.devices.size) if distribution else None

    def _transform(
        self, call: Callable[..., Any], original: Original, /, *arguments: object, **options: object
    ) -> object:
        if not arguments and "fun" not in options:  # as a decorator with options
            return partial(self._transform, call, original, **options)
        return wrapt.FunctionWrapper(original(*arguments, **options), lambda made, _, *given: call(made, *given))

    def _call_jitted(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if not self.is_between_steps:
            return function(*arguments, **keywords)
        return self._call(function, results.values((arguments, keywords)), "jax.jit", partial(function, *arguments))

    def call_eagerly(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if not self.is_between_steps:
            return function(*arguments, **keywords)
        call, given = results.on_arrays(function, (arguments, keywords))
        return self._call(self._jit(call), (given, {}), "eager", partial(call, *given))

    def _draw(self, original: Original, /, *arguments: object, **keywords: object) -> object:
        """Without Keras, this is how weights are made."""
        if self.is_between_steps:
            shape_only = jax.eval_shape(lambda: original(*arguments, **keywords))
            if shape_only.size * shape_only.dtype.itemsize > results.LARGEST_REAL:
                self.begin_dry_run()
                return results.result(shape_only)
        return original(*arguments, **keywords)

    def _put(self, original: Original, nest: object, device: object = None, **options: object) -> object:
        def put(place: object, x: object) -> Any:
            split = place if isinstance(place, jax.sharding.NamedSharding) else None
            moved = results.result(x, split) if isinstance(x, Absent) else original(x, place, **options)
            if isinstance(x, Absent) and isinstance(moved, Absent):
                moved.of(x.variable)
            if label := self._results.label(x):
                self._results.add(moved, label)
            return moved

        if not self.is_between_steps:
            return original(nest, device, **options)
        return jax.tree.map(
            lambda place, part: jax.tree.map(partial(put, place), part), device, results.values(nest), is_leaf=_is_none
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
            seen.has_weights, seen.roots = any(root.weights for root in seen.roots), []
            seen.tags = seen.tags and seen.tags.detached(seen.tags.layers)
        return traced, known.setdefault(traced.jaxpr.jaxpr, seen)

    def _call(self, function: Any, given: Any, call: str, run: Callable[..., Any]) -> Any:
        shapes_only = jax.tree.map(results.abstract, given)
        traced, seen = self._trace(function, shapes_only)
        leaves, labels = [x for x in jax.tree.leaves(given) if results.is_array(x) and x.shape], arguments_of(traced)
        if seen.makes_weights and not seen.trains:
            return self.as_state(jax.tree.map(results.result, traced.out_info), "weights")
        known = filter(None, map(self._results.label, leaves))
        takes_weights = any(x.category == "weights" and len(x.shape) > 1 for x in (*labels, *known))
        is_step = seen.trains or seen.has_weights or (seen.has_products and takes_weights)
        if is_update := not is_step and self._updates_weights(leaves, traced):
            is_step, seen = True, replace(seen, trains=True)
            labels = [replace(x, category="scratch") if x.category == "inputs" else x for x in labels]
        if not is_step:
            if any(isinstance(x, Absent) for x in leaves):
                return jax.tree.map(results.result, traced.out_info)
            self.inside.is_unrecorded = True  # but what it makes is the program's own data
            try:
                made = run(**given[1])
                return results.marked(made) if any(map(self.is_unknown, jax.tree.leaves(given))) else made
            finally:
                self.inside.is_unrecorded = False
        self.begin_dry_run()
        self.stages.begin(_WORK_OF_A_CALL)
        with self.unrecorded():
            held, variables = self._label(leaves, labels, seen)
            for x, at in zip(leaves, (at for at, label in enumerate(labels) if label.shape), strict=False):
                labels[at] = (
                    replace(labels[at], category="gradients") if is_update and id(x) in self._last else labels[at]
                )
            self._offer(function, shapes_only, labels, seen, held, call)
            donated = (info.donated for info in jax.tree.leaves(traced.args_info) if info.shape)
            for x in (x for x, is_donated in zip(leaves, donated, strict=False) if is_donated):
                self._results.forget(x)
                self._donated.update({id(variables[id(x)]): variables[id(x)]} if id(x) in variables else {})
            made = self._stand_ins(traced, leaves, labels)
            self._last = set() if is_update else set(map(id, jax.tree.leaves(made)))
            return made

    def _updates_weights(self, leaves: list[Any], traced: jax.stages.Traced) -> bool:
        """An optimizer's update that is jitted by itself holds the old weights, the gradients and the new ones."""
        state = {x.shape for x in leaves if (label := self._results.label(x)) and label.category in _STATE}
        return any(len(y.shape) > 1 and y.shape in state for y in jax.tree.leaves(traced.out_info))

    def _label(self, leaves: list[Any], labels: list[Tensor], seen: _Seen) -> tuple[list[Tensor], dict[int, Any]]:
        """Names the arguments. Returns what else the program holds, and the variables by the ids of their values."""
        residents, variables = self.holdings.variables(seen.tags, collect=False), {}
        by_value = self.backend.part("tracer").variables_by_value(residents) if residents else {}
        for x, at in zip(leaves, (at for at, label in enumerate(labels) if label.shape), strict=False):
            variable = x.variable if isinstance(x, Absent) else by_value.get(id(x))
            if id(variable) in residents:
                variables[id(x)] = variable
                labels[at] = residents.pop(id(variable))[1]
            elif (
                (earlier := self._results.label(x))
                and earlier.category in _STATE
                and labels[at].category != "optimizer_state"
            ):
                labels[at] = earlier
            elif seen.has_weights and not isinstance(x, jax.Array if len(x.shape) < 2 else ()):
                labels[at].category = "inputs"
        kept = (replace(x, role="earlier") for key, (_, x) in residents.items() if key not in self._donated)
        return [*kept, *self._results.beside(leaves)], variables

    def _offer(
        self, function: object, given: object, labels: list[Tensor], seen: _Seen, held: list[Tensor], call: str
    ) -> None:
        self._batch = batch_in(labels) if any(x.category == "inputs" for x in labels) else self._batch
        step = replace(seen, place=current_place(), batch=(batch := self._batch))

        def make(settings: Settings) -> Step:
            with cudnn.as_on(settings.card), self.keras_hooks(settings.card):
                sized = resized(given, labels, settings.spread.total_batch or settings.sizes.batch or batch)
                traced, now = self._trace(function, sized)
            outline = now.outline(self.backend)
            made = step_of(traced, labels, sized, self._scopes, list(map(replace, outline.layers)), settings)
            made.origin, made.warnings = outline.origin, [*made.warnings, *outline.warnings]
            if call == "eager":
                made.gaps.append(not_jitted(f"The call at {step.place}", made.graph)._replace(**step.place._asdict()))
            return made

        fed = [x for x in labels if x.category == "inputs"]
        sizes = total_bytes([*labels, *held]), elements(fed), elements(fed) // max(batch, 1)
        key = step.place, shapes_in([x for x in labels if x.category == "weights"])
        self.stages.offer(
            key, shapes_in(fed), elements(fed), sizes, partial(self.recorded, step, call, make, held, is_retraced=True)
        )

    def _stand_ins(self, traced: jax.stages.Traced, leaves: list[Any], labels: list[Tensor]) -> Any:
        """A result that is shaped like a part of the state is its next value."""
        state: dict[object, deque[tuple[Tensor, Any]]] = defaultdict(deque)
        for x, label in zip(leaves, (label for label in labels if label.shape), strict=False):
            if label.category in _STATE:
                state[label.shape, label.dtype].append((label, results.abstract(x).sharding))

        def stand_in(like: object) -> Any:
            own = replace(tensor_like(like, f"a result at {current_place()}"), category="activations")
            label, sharding = (state[own.shape, own.dtype] or deque([(own, None)])).popleft()
            self._results.add(y := results.result(like, sharding), label)
            return y

        return jax.tree.map(stand_in, traced.out_info)


def _without_platform(original: Original, /, *arguments: object, **keywords: object) -> object:
    """The CPU's devices stand in for the cards."""
    kept = {name: value for name, value in keywords.items() if name != "backend"}
    return original(*(x for x in arguments if not isinstance(x, str)), **kept)


def _is_none(x: object) -> bool:
    return x is None
