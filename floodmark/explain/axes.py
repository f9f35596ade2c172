"""Names the axes of the tensors that a runtime holds, by the roles that they have in the step's graph."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from floodmark.analyzer.graph.ops import Op, Shape, Tensor
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.analyzer.units import BITS
from floodmark.explain.live import Held
from floodmark.explain.roles import (
    BATCH,
    FEATURES,
    STEPS,
    Carrier,
    Factor,
    Roles,
    by_operands,
    factors,
    size_of,
    unknown,
)

CLASSES = "classes"
_SOFTMAX_OPS = "softmax", "logsoftmax", "sparsesoftmaxcrossentropy", "log_softmax", "_softmax", "_log_softmax"


@dataclass
class Axes:
    step: Step
    _named: dict[Tensor, list[Factor]] = field(default_factory=dict)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.step.layers}

    @cached_property
    def _carrier(self) -> Carrier:
        return Carrier(self.step)

    @cached_property
    def _ops(self) -> dict[str, Op]:
        return {op.name: op for op in self.step.graph.walk()}

    @cached_property
    def _tensors(self) -> dict[tuple[str, Shape], Tensor]:
        return {(x.name, x.shape): x for x in self._carrier.roles}

    @property
    def has_steps(self) -> bool:
        return self._carrier.has_steps

    @cached_property
    def _softmaxes(self) -> list[Op]:
        return [op for op in self.step.graph.walk() if op.type.lower().startswith(_SOFTMAX_OPS) and op.inputs]

    @cached_property
    def _normalises(self) -> bool:
        """JAX may have written a softmax out."""
        return bool(self._softmaxes) or any(op.type == "exp" for op in self._ops.values())

    @cached_property
    def classifiers(self) -> dict[str, Shape]:
        """The layers whose softmax is over classes, with the shape of their scores."""
        over = {op.layer: self._carrier.of(op.inputs[0])[-1:] for op in self._softmaxes if op.phase == "forward"}
        names = {name for name, last in over.items() if [x.role for x in factors(last)] == [FEATURES]}
        names |= {layer.name for layer in self.step.layers if layer.config.get("activation") == "softmax"}
        return {name: x.output_shape for name, x in self.layers.items() if name in names and x.output_shape}

    @cached_property
    def _classes(self) -> dict[tuple[str, int], str]:
        """By the layer whose weight gives them and their number, the layer with their softmax."""
        found: dict[tuple[str, int], str] = {}
        for name, shape in self.classifiers.items():
            is_alone = self.layers[name].type in ("Activation", "Softmax")
            found |= {(source, shape[-1]): name for source in (name, *self.layers[name].fed_by * is_alone)}
        return found

    @cached_property
    def weight_shapes(self) -> set[tuple[str, Shape]]:
        weights = (tensor for tensor in self.step.graph.inputs if tensor.category == "weights")
        return {(tensor.layer, shape) for tensor in weights for shape in (tensor.shape, tensor.shape[::-1])}

    def is_weight_shaped(self, held: Held) -> bool:
        """A weight, a slot, a weight's gradient, or a temporary of its update."""
        if held.category in ("weights", "optimizer_state"):
            return True
        is_like = held.category not in ("inputs", "dataset") and (held.layer, held.shape) in self.weight_shapes
        return is_like and all(x.role != BATCH for x in factors(self._roles(held)))

    def of(self, held: Held) -> list[Factor]:
        """An axis into which the batch or the steps are folded becomes its factors."""
        if (tensor := held.life.tensor) not in self._named:
            is_plain = held.category == "dataset" or held.is_shapeless or self.is_weight_shaped(held)
            found = [x for axis in (unknown(held.shape) if is_plain else self._roles(held)) for x in self._shown(axis)]
            if sum(x.role == STEPS for x in found) > 1:
                found = [x._replace(role="heads") if x.role in ("", FEATURES) and x.size > 1 else x for x in found]
            self._named[tensor] = found
        return self._named[tensor]

    def count(self, held: Held, role: str) -> int:
        return sum(x.role == role for x in self.of(held))

    def classifier_of(self, held: Held) -> str | None:
        """The layer whose scores these are: one for each class and sample, and nothing more than its output has."""
        name = next((self._classes[x.source, x.size] for x in self.of(held) if x.role == CLASSES), None)
        is_scores = self.count(held, BATCH) and not self.count(held, FEATURES)
        return name if name and is_scores and prod(held.shape) <= prod(self.classifiers[name]) else None

    def is_attention(self, held: Held) -> bool:
        kind = self.layers[held.layer].type if held.layer in self.layers else ""
        return self.count(held, STEPS) > 1 and ("attention" in kind.lower() or self._normalises)

    def arithmetic(self, held: Held) -> str:
        if held.is_shapeless:
            return f"{held.shape[0]:,} bytes"
        sizes = [f"{x.role} {x.size:,}".strip() for x in self.of(held) if x.role or x.size != 1]
        width = BITS[held.life.tensor.dtype] / 8
        return " x ".join([*sizes, f"{width:g} byte{'' if width == 1 else 's'}"])

    def _shown(self, axis: tuple[Factor, ...]) -> list[Factor]:
        def shown(x: Factor) -> Factor:
            if x.role == FEATURES and (x.source, x.size) in self._classes:
                return x._replace(role=CLASSES)
            return x._replace(role="") if x.role == STEPS and not self.has_steps else x

        parts = list(map(shown, axis))
        is_split = len(parts) == 1 or any(x.role in (BATCH, STEPS) for x in parts)
        known = {x.role for x in parts} - {""}
        return parts if is_split else [Factor(FEATURES if len(known) > 1 else "".join(known), size_of(axis))]

    def _roles(self, held: Held) -> Roles:
        """A runtime makes tensors of its own, but names them after the graph's."""
        life, carrier = held.life, self._carrier
        if known := self._tensors.get((life.tensor.name.partition("@")[0], held.shape)):
            return carrier.of(known)
        origin = self._ops.get(life.op.name) if life.op else None
        related = [*origin.outputs, *origin.inputs] if origin else []
        read = (self._tensors.get((x.name.partition("@")[0], x.shape)) for x in (life.op.inputs if life.op else ()))
        candidates = [carrier.roles[x] for x in (*related, *read) if x in carrier.roles]
        same = (roles for roles in candidates if tuple(map(size_of, roles)) == held.shape)
        return next(same, None) or by_operands(held.shape, candidates)
