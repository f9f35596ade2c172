"""Names the axes of a tensor, by comparing their sizes with those of the batch, the inputs and the tensor's layer."""

from dataclasses import dataclass, field
from functools import cached_property

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.analyzer.units import BITS
from floodmark.explain.live import Held

BATCH, STEPS = "batch", "steps"
Axis = tuple[str, int]  # the name is empty where it is unknown

_LENGTH_WORDS = ("seq", "len", "past", "total", "time", "step", "token")
_SOFTMAX_OPS: tuple[str, ...] = (
    "Softmax",
    "LogSoftmax",
    "SoftmaxCrossEntropy",
    "SparseSoftmaxCrossEntropy",
    "Attention",
)
_SOFTMAX_OPS += ("softmax", "log_softmax", "_softmax", "_log_softmax")  # of JAX and PyTorch


@dataclass
class Axes:
    step: Step
    _named: dict[object, list[Axis]] = field(default_factory=dict)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.step.layers}

    @cached_property
    def softmax_layers(self) -> set[str]:
        ops = self.step.graph.walk()
        found = {op.layer for op in ops if op.type.startswith(_SOFTMAX_OPS) or op.type.endswith("Attention")}
        return found | {layer.name for layer in self.step.layers if layer.config.get("activation") == "softmax"}

    @cached_property
    def classifiers(self) -> dict[str, Shape]:
        """The layers whose softmax is over classes, with the shape of their scores."""
        shapes = {op.layer: op.outputs[-1].shape for op in self.step.graph.walk() if op.type.startswith(_SOFTMAX_OPS)}
        return {
            name: shape
            for name, layer in self.layers.items()
            if name in self.softmax_layers and "attention" not in f"{name} {layer.type}".lower()
            if (shape := layer.output_shape) and shapes.get(name, shape)[-1:] == shape[-1:]
            if len(shape) == 2 or (len(shape) > 2 and shape[-1] != shape[-2])
        }

    @cached_property
    def class_counts(self) -> set[int]:
        return {shape[-1] for shape in self.classifiers.values()}

    @cached_property
    def input_lengths(self) -> dict[int, str]:
        """The lengths of sequences among the inputs: tokens, or vectors or frames over time."""
        tokens = {x.shape for x in self.step.graph.inputs if x.category == "inputs" and "int" in x.dtype}
        shapes = self.step.input_shapes.values()
        lengths = {s[1]: STEPS for s in shapes if len(s) == 3 or (len(s) == 2 and s in tokens) if s[1] > 1}
        if self.step.origin.framework == "onnx":
            symbols = self.step.dims.items()
            lengths |= {size: STEPS for name, size in symbols if size > 1 and any(w in name for w in _LENGTH_WORDS)}
        of_generation = self.step.tokens.prompt, self.step.tokens.positions_used - 1, self.step.tokens.positions_used
        return lengths | {size: STEPS for size in of_generation if size > 1 and self.step.mode == "generation"}

    @cached_property
    def weight_sizes(self) -> dict[str, set[int]]:
        sizes: dict[str, set[int]] = {}
        for tensor in self.step.graph.inputs:
            if tensor.category == "weights":
                sizes.setdefault(tensor.layer, set()).update(tensor.shape)
        return sizes

    @cached_property
    def weight_shapes(self) -> set[tuple[str, Shape]]:
        weights = (tensor for tensor in self.step.graph.inputs if tensor.category == "weights")
        return {(tensor.layer, shape) for tensor in weights for shape in (tensor.shape, tensor.shape[::-1])}

    def lengths(self, layer: str) -> set[int]:
        shape = self.layers[layer].output_shape if layer in self.layers else None
        own = {shape[1]} if shape and len(shape) == 3 and shape[0] == self.step.batch and shape[1] > 1 else set()
        return own | set(self.input_lengths)

    def is_weight_shaped(self, held: Held) -> bool:
        """A weight, a slot, a weight's gradient, or a temporary of its update."""
        if held.category in ("weights", "optimizer_state"):
            return True
        return held.category != "inputs" and (held.layer, held.shape) in self.weight_shapes

    def of(self, held: Held) -> list[Axis]:
        """A folded axis becomes two."""
        key = held.layer, held.shape, held.category, held.is_shapeless
        if key not in self._named:
            self._named[key] = self._name(held)
        return self._named[key]

    def _name(self, held: Held) -> list[Axis]:
        shape, batch, lengths = held.shape, self.step.batch, self.lengths(held.layer)
        if self.is_weight_shaped(held) or held.category == "dataset" or held.is_shapeless:
            return [("", size) for size in shape]
        if len(shape) > 2 and (held.layer, shape[1:]) in self.weight_shapes and shape[0] in lengths:
            return [(STEPS, shape[0]), *(("", size) for size in shape[1:])]  # a loop's stack of weights
        axes: list[Axis] = []
        for index, size in enumerate(shape):
            named = {name for name, _ in axes}
            is_feature = 0 < index == len(shape) - 1 and (len(shape) == 3 or size in self._features(held.layer))
            if BATCH not in named and size == batch and not is_feature:
                axes.append((BATCH, size))
            elif size in lengths and (not is_feature or self.is_attention(held)):
                axes.append((STEPS, size))
            elif (
                BATCH not in named
                and index == 0
                and 0 < batch < size
                and size % batch == 0
                and not self._batch_in(shape)
            ):
                axes += [(BATCH, batch), (STEPS if size // batch in lengths else "", size // batch)]
            else:
                axes.append((self._feature_name(held) if index == len(shape) - 1 else "", size))
        return self._with_inner_names(held, axes)

    def is_attention(self, held: Held) -> bool:
        lengths, shape = self.lengths(held.layer), held.shape
        square = len(shape) > 2 and shape[-1] in lengths and shape[-2] in lengths
        return square and (len(shape) > 3 or shape[-1] not in self._features(held.layer)) and bool(self.softmax_layers)

    def arithmetic(self, held: Held) -> str:
        factors = [f"{name} {size:,}".strip() for name, size in self.of(held)]
        if held.is_shapeless:
            return f"{held.shape[0]:,} bytes"
        width = BITS[held.life.tensor.dtype] / 8
        return " x ".join([*factors, f"{width:g} byte{'' if width == 1 else 's'}"])

    def _batch_in(self, shape: Shape) -> bool:
        return self.step.batch in shape[1:-1]

    def _features(self, layer: str) -> set[int]:
        shape = self.layers[layer].output_shape if layer in self.layers else None
        widths = set(shape[-1:]) if shape and len(shape) < 4 else set()
        return widths | self.weight_sizes.get(layer, set())

    def _feature_name(self, held: Held) -> str:
        if held.shape[-1] in self.class_counts:
            return "classes"
        return "features" if len(held.shape) in (2, 3) else ""

    def _with_inner_names(self, held: Held, axes: list[Axis]) -> list[Axis]:
        names = [name for name, _ in axes]
        if names == [BATCH, "", STEPS, STEPS]:
            names[1] = "heads"
        elif len(held.shape) == 4 and names[0] == BATCH and not self.input_lengths and not any(names[1:]):
            first = self.step.origin.framework != "keras" and self.step.runtime in ("onnxruntime", "torch_eager")
            layer = self.layers.get(held.layer)
            if first or (layer and layer.output_shape == held.shape):
                names[1:4] = ("channels", "height", "width") if first else ("height", "width", "channels")
        return [(name, size) for name, (_, size) in zip(names, axes, strict=True)]
