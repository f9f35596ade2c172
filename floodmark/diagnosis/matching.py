"""Finds a log's tensor in a model, though the log has it channels-first, time-major, padded or folded."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.graph.step import Layer, Step
from floodmark.frontends.logs.failure import Failure, Request

# What a tensor is to its layers, whose names go in the braces.
_WEIGHT = "a weight of {}, or its gradient or optimizer slot"
_OUTPUT = "the output of {}, or its gradient"
_INNER = "a tensor inside {}"
_BATCH = "the batch"
_RECURRENT = ("LSTM", "GRU", "RNN", "Bidirectional")


@dataclass(frozen=True)
class Candidate:
    layer: str
    shape: Shape
    role: str


@dataclass(frozen=True)
class Match:
    candidates: list[Candidate]
    form: str  # how the log's shape differs from theirs

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(candidate.layer for candidate in self.candidates if candidate.layer))


def _channels_first(shape: Shape) -> Iterator[Shape]:
    if len(shape) > 2:
        yield (shape[0], shape[-1], *shape[1:-1])


def _time_major(shape: Shape) -> Iterator[Shape]:
    if len(shape) > 2:
        yield (shape[1], shape[0], *shape[2:])


def _folded(shape: Shape) -> Iterator[Shape]:
    for end in range(2, len(shape) + 1):
        folded = (prod(shape[:end]), *shape[end:])
        yield from (folded, *_channels_first(folded))


# The likeliest first. Axes of size 1 do not count: a Conv1D runs as a Conv2D.
_FORMS: dict[str, Callable[[Shape], Iterator[Shape]]] = {
    "": lambda shape: iter([shape]),
    "with its channels first": _channels_first,
    "with time before the batch": _time_major,
    "with its leading axes folded into one": _folded,
}


def find_tensor(step: Step, failure: Failure) -> Match | None:
    """What the model's author wrote down is tried before what exists only inside a layer."""
    request = failure.request
    named = _named_layers(step, failure.node)
    matches = [match for pool in _pools(step) for match in _matches(pool, request)]
    if request.shape is None and failure.kind != "xla":
        matches += _of_that_size(step, request)
    for match in matches:
        if narrowed := [candidate for candidate in match.candidates if candidate.layer in named]:
            return Match(narrowed, match.form)
    if matches and not (named and request.shape is None):
        return matches[0]
    return Match([Candidate(name, (), _INNER) for name in named], "") if named else None


def logged_batch(step: Step, shape: Shape) -> int | None:
    """The batch at which the model has a tensor of this shape."""
    for pool in _pools(step):
        for candidate in pool:
            if (
                candidate.role == _WEIGHT
                or candidate.shape[:1] != (step.batch,)
                or len(_squeezed(candidate.shape[1:])) < 1
            ):
                continue
            batch, rest = divmod(prod(shape), prod(candidate.shape[1:]) or 1)
            if batch and not rest and len(shape) > 1 and _form(shape, (batch, *candidate.shape[1:])) is not None:
                return batch
    return None


def is_whole_dataset(step: Step, shape: Shape) -> bool:
    """Whether it is like the model's input or labels, for more samples than a batch."""
    fed = (tensor.shape[1:] for tensor in step.graph.inputs if tensor.category == "inputs")
    return len(shape) > 1 and shape[0] > step.batch and _squeezed(shape[1:]) in map(_squeezed, fed)


def _pools(step: Step) -> list[list[Candidate]]:
    weights = [Candidate(x.layer, x.shape, _WEIGHT) for x in step.graph.inputs if x.category == "weights"]
    outputs = [Candidate(layer.name, layer.output_shape, _OUTPUT) for layer in step.layers if layer.output_shape]
    batch = [Candidate("", x.shape, _BATCH) for x in step.graph.inputs if x.category == "inputs"]
    inner = {Candidate(op.layer, y.shape, _INNER): None for op in step.graph.walk() for y in op.outputs}
    return [[*weights, *outputs], batch, list(_of_other_kernels(step, weights)), list(inner)]


def _of_other_kernels(step: Step, weights: list[Candidate]) -> Iterator[Candidate]:
    """Tensors that a GPU kernel or an older Keras makes, and the traced graph does not show."""
    layers = {layer.name: layer for layer in step.layers}
    kernels: dict[str, list[Shape]] = defaultdict(list)
    for weight in weights:
        kernels[weight.layer].append(weight.shape)
    for layer in step.layers:
        source = layers.get(next(iter(layer.fed_by), ""))
        before = (source and source.output_shape) or next(iter(step.input_shapes.values()), ())
        for kernel in kernels[layer.name]:
            if len(kernel) == 2 and len(before) == 3 and layer.type.endswith(_RECURRENT):
                yield Candidate(layer.name, (*before[:2], kernel[1]), "the gates of {} at every timestep")
                yield Candidate(layer.name, (before[0], kernel[1]), "the gates of {} at one timestep")
            elif len(kernel) == len(before) > 2:
                yield Candidate(layer.name, (kernel[-1], kernel[-2], *kernel[:-2]), _WEIGHT)  # in cuDNN's layout
                if padded := _padded_input(layer, before, kernel):
                    yield Candidate(layer.name, padded, "the padded input of {}")


def _padded_input(layer: Layer, before: Shape, kernel: Shape) -> Shape | None:
    """cuDNN pads both sides alike, so for an odd amount TensorFlow first copies the input with one more row."""
    after = layer.output_shape
    if layer.config.get("padding") != "same" or not after or len(after) != len(before) or 0 in after:
        return None
    axes = zip(before[1:-1], after[1:-1], kernel, strict=False)
    padded = (before[0], *(b + max((a - 1) * -(-b // a) + k - b, 0) % 2 for b, a, k in axes), before[-1])
    return padded if padded != before else None


def _matches(pool: list[Candidate], request: Request) -> list[Match]:
    if not request.shape:
        return []
    found: dict[str | None, list[Candidate]] = defaultdict(list)
    for candidate in pool:
        if prod(candidate.shape) == prod(request.shape):
            found[_form(request.shape, candidate.shape)].append(candidate)
    return [Match(found[form], form) for form in _FORMS if form in found]


def _form(logged: Shape, shape: Shape) -> str | None:
    wanted = _squeezed(logged)
    return next((name for name, forms in _FORMS.items() if wanted in map(_squeezed, forms(shape))), None)


def _of_that_size(step: Step, request: Request) -> list[Match]:
    def has_size(size: int) -> bool:
        return bool(request.size) and abs(size - (request.size or 0)) <= request.slack

    held = [x for x in step.graph.inputs if x.category in ("weights", "inputs") and has_size(x.nbytes)]
    resident = [Candidate(x.layer, x.shape, _WEIGHT if x.category == "weights" else _BATCH) for x in held]
    outputs = [Candidate(x.name, x.output_shape or (), _OUTPUT) for x in step.layers if has_size(x.output_bytes)]
    made = ((op, y) for op in step.graph.walk() for y in op.outputs if has_size(y.nbytes))
    inner = [Candidate(op.layer, y.shape, _INNER) for op, y in made]
    return [Match(found, "by its size alone") for found in (resident + outputs, inner) if found]


def _named_layers(step: Step, node: str) -> list[str]:
    """The layer in a node's path, the innermost if there are several."""
    if not node:
        return []
    if exact := [op.layer for op in step.graph.walk() if op.name == node and op.layer]:
        return exact[:1]
    names = {layer.name.rpartition("/")[2]: layer.name for layer in step.layers if layer.output_shape}
    return [names[part] for part in reversed(node.split("/")) if part in names][:1]


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
