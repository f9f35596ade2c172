"""Recognises the usual reasons for a large peak in its live set."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from floodmark.analyzer.graph.ops import PIPELINE_ROLES
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.schedule.timeline import IN_FLIGHT
from floodmark.analyzer.units import format_bytes
from floodmark.explain.axes import STEPS, Axes
from floodmark.explain.live import FOR_SAMPLING, Held
from floodmark.frontends.frameworks.backend import backend_of

CULPRIT = 0.25  # the share of the peak from which something is called a cause
_WORTH_NAMING = 0.1
_RECURRENT = ("LSTM", "GRU", "RNN", "Bidirectional")


@dataclass
class LiveSet:
    held: list[Held]
    axes: Axes

    @cached_property
    def peak(self) -> int:
        return total(self.held)

    def where(self, test: Callable[[Held], bool]) -> list[Held]:
        return [item for item in self.held if test(item)]

    def of(self, layer: str) -> list[Held]:
        return self.by_layer.get(layer, [])

    @cached_property
    def by_layer(self) -> dict[str, list[Held]]:
        found: dict[str, list[Held]] = {}
        for item in self.held:
            found.setdefault(item.layer, []).append(item)
        return found

    def share(self, items: Iterable[Held]) -> float:
        return total(items) / max(self.peak, 1)

    def amount(self, items: list[Held]) -> str:
        return self.portion(total(items))

    def portion(self, size: int) -> str:
        share = size / self.peak
        return f"{format_bytes(size)}, {f'{share:.0%}' if share >= 0.01 else 'under 1%'} of the peak"

    def layer(self, name: str) -> Layer:
        return self.axes.layers.get(name) or Layer(name, "")


def total(items: Iterable[Held]) -> int:
    return sum(item.nbytes for item in items)


def names(layers: Iterable[str]) -> str:
    found = list(dict.fromkeys(layers))
    return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")


def causes(live: LiveSet) -> list[str]:
    finders = (_wrappers, _attention, _softmax, _one_hot_labels, _large_weights, _lost_cudnn, _timesteps, _sequences)
    return [sentence for finder in (_leftovers, _pipeline, _generation, *finders) for sentence in finder(live)]


def sequence_gradients(live: LiveSet) -> list[Held]:
    """What each timestep of a written-out TimeDistributed hands back."""
    return live.where(lambda h: h.op_type == "StridedSliceGrad" and bool(live.layer(h.layer).wraps))


def is_timesteps(item: Held) -> bool:
    return item.count > 1 and item.op_type != IN_FLIGHT and item.category != "dataset"


def _leftovers(live: LiveSet) -> Iterator[str]:
    results, earlier = ([h for h in live.held if h.life.tensor.role == role] for role in ("results", "earlier"))
    if live.share(results) >= CULPRIT:
        yield (
            f"The results of predict are the cause ({live.amount(results)}): it keeps those of every batch, and then "
            "joins them in a copy. No batch size helps with that."
        )
    if live.share(earlier) >= CULPRIT:
        yield f"The rest of the program holds {live.amount(earlier)}: other models, an optimizer, or earlier results."


def _pipeline(live: LiveSet) -> Iterator[str]:
    buffers = live.where(lambda item: item.life.tensor.role in PIPELINE_ROLES)
    if live.share(buffers) >= CULPRIT:
        listed = (x for x in buffers if live.share([x]) >= _WORTH_NAMING or x is buffers[0])
        parts = (
            f"{format_bytes(x.nbytes)} in {x.life.tensor.name}{f', for {x.count:,} elements' * (x.count > 2)}"
            for x in listed
        )
        yield f"The input pipeline is the cause ({live.amount(buffers)}): {'; '.join(parts)}."


def _generation(live: LiveSet) -> Iterator[str]:
    step, cache = live.axes.step, live.where(lambda item: item.category == "cache")
    if step.mode != "generation":
        return
    rate = f"{format_bytes(step.tokens.cache_bytes_per_token)} for each token of each sequence"
    whole = step.batch * step.tokens.positions_used * step.tokens.cache_bytes_per_token
    yield (
        f"The key-value cache takes {rate}: {step.batch:,} x {step.tokens.positions_used:,} tokens make "
        f"{format_bytes(whole)}. With its copies, and any cache of an encoder's output, it holds {live.amount(cache)}."
    )
    logits = live.where(lambda item: item.kept_for == FOR_SAMPLING and item.shape[1:2] != (1,))
    if live.share(logits) >= CULPRIT:
        yield (
            f"The logits are the cause ({live.amount(logits)}): the prefill scores the whole vocabulary at every token "
            "of the prompt, though only the last is used."
        )


def _wrappers(live: LiveSet) -> Iterator[str]:
    gradients = sequence_gradients(live)
    if live.share(gradients) >= CULPRIT and gradients[0].count > 1:
        yield (
            f"The TimeDistributed wrapper {gradients[0].layer} is the cause ({live.amount(gradients)}): Keras writes "
            "out each timestep, and each step's gradient is as large as the whole sequence. How many wait to be "
            "summed differs from run to run."
        )
        if live.layer(gradients[0].layer).step_type == "Dense":
            yield "The same Dense without the wrapper computes the same thing in a fraction of the memory."


def _attention(live: LiveSet) -> Iterator[str]:
    scores = live.where(live.axes.is_attention)
    if live.share(scores) >= CULPRIT:
        yield (
            f"The attention softmax in {names(item.layer for item in scores)} is the cause ({live.amount(scores)}): "
            f"it scores every step against every step, {live.axes.arithmetic(scores[0])}, so it is quadratic in length."
        )


def _softmax(live: LiveSet) -> Iterator[str]:
    """A softmax over a sequence is often blamed, so it is named whether it is guilty or not."""
    for name, shape in live.axes.classifiers.items():
        if len(shape) != 3 or shape[1] == 1:
            continue
        layer = live.layer(name)
        related = {layer.name, *layer.fed_by} if layer.type in ("Activation", "Softmax") else {layer.name}
        scores = [
            item
            for item in live.held
            if item.shape[-1:] == shape[-1:] and not live.axes.is_weight_shaped(item) and item.category != "inputs"
            if item.layer in related or (shape[-1] > shape[1] and prod(item.shape) == prod(shape))
        ]
        subject = f"The {shape[-1]:,}-way softmax in {layer.name}"
        if live.share(scores) >= CULPRIT:
            training = live.axes.step.mode == "training"
            tensors = "logits, probabilities and gradients" if training else "logits and probabilities"
            yield (
                f"{subject} is the cause ({live.amount(scores)}): {tensors} "
                f"each hold a score for every class at every step, {live.axes.arithmetic(scores[0])}."
            )
        elif (size := max(total(scores), layer.output_bytes)) < _WORTH_NAMING * live.peak:
            yield f"{subject} is innocent: its scores take {live.portion(size)}."


def _one_hot_labels(live: LiveSet) -> Iterator[str]:
    loss = (live.axes.step.trainer.loss or "").lower()
    labels = live.where(lambda h: h.life.tensor.role == "labels" and len(h.shape) > 1)
    if "categorical" in loss and "sparse" not in loss and live.share(labels) >= _WORTH_NAMING:
        yield (
            f"The one-hot labels are a cause ({live.amount(labels)}): they are as large as the scores. "
            "Sparse labels hold one integer in place of each row."
        )


def _large_weights(live: LiveSet) -> Iterator[str]:
    by_layer: Counter[str] = Counter()
    for item in live.where(live.axes.is_weight_shaped):
        by_layer[item.layer] += item.nbytes
    for name, _ in by_layer.most_common(1):
        tied = [item for item in live.of(name) if live.axes.is_weight_shaped(item)]
        kernel = next((item for item in tied if item.category == "weights"), None)
        if kernel and live.share(tied) >= 2 * CULPRIT and all(item.count == 1 for item in tied):
            layer = live.layer(name)
            flattened = any(live.layer(source).step_type == "Flatten" for source in _sources(live, layer))
            origin = " after Flatten" if flattened else ""
            yield (
                f"The {layer.step_type}{origin}, {name}, holds {_in_words(prod(kernel.shape))} weights. "
                f"With all that is kept for each weight they take {live.amount(tied)}, whatever the batch size."
            )


def _lost_cudnn(live: LiveSet) -> Iterator[str]:
    for layer in live.axes.step.layers:
        if (obstacle := layer.config.get("without_cudnn")) and live.share(live.of(layer.name)) >= CULPRIT:
            yield f"On a GPU, {layer.name} loses cuDNN because of {obstacle}, and runs as a loop over its timesteps."


def _sequences(live: LiveSet) -> Iterator[str]:
    """A recurrent layer holds the whole sequence that it is fed, so the width of the layer before it counts."""
    for layer in live.axes.step.layers:
        source = live.layer(layer.fed_by[0]) if layer.fed_by else None
        if source and (shape := source.output_shape) and any(kind in layer.type for kind in _RECURRENT):
            items = [*live.of(layer.name), *live.of(source.name)]
            copies = [x for x in items if prod(x.shape) * x.count == prod(shape) and x.shape[-1:] == shape[-1:]]
            if live.share(copies) >= _WORTH_NAMING:
                times = f", {len(copies)} times over" if len(copies) > 1 else ""
                yield f"{layer.name} needs the whole output of {source.name} at once{times} ({live.amount(copies)})."


def _timesteps(live: LiveSet) -> Iterator[str]:
    if live.axes.step.origin.framework == "onnx" and not any(op.body for op in live.axes.step.graph.ops):
        return  # its like tensors are those of several requests
    states = live.where(lambda item: is_timesteps(item) and not live.layer(item.layer).wraps)
    stacked = live.where(lambda item: _is_stack_of_weights(live, item))
    if live.share(stacked) >= CULPRIT:
        yield (
            f"XLA's loop for {names(item.layer for item in stacked)} stacks a copy of the layer's kernels for each "
            f"timestep ({live.amount(stacked)}). That does not shrink with the batch, so even batch 1 cannot help."
        )
    elif live.share(states) >= _WORTH_NAMING:
        steps = max(item.count for item in states)
        if backend_of(live.axes.step).is_eager:  # the timesteps that were really traced have rows of their own
            steps = min((n for item in states for n in live.axes.lengths(item.layer) if n >= steps), default=steps)
        yield (
            f"{names(item.layer for item in states)} keeps the state of each of {steps:,} timesteps"
            f"{' for the backward pass' if live.axes.step.mode == 'training' else ''} ({live.amount(states)})."
        )


def _is_stack_of_weights(live: LiveSet, item: Held) -> bool:
    step = live.axes.step  # JAX's scan reads its weights from outside the loop
    if item.category in ("weights", "optimizer_state") or step.runtime != "xla" or not backend_of(step).has_graph_mode:
        return False
    if live.axes.is_weight_shaped(item):
        return item.count > 1 and not live.layer(item.layer).wraps
    return (
        len(item.shape) > 2
        and live.axes.of(item)[0][0] == STEPS
        and (item.layer, item.shape[1:]) in live.axes.weight_shapes
    )


def _sources(live: LiveSet, layer: Layer) -> Iterator[str]:
    """The layers that feed it, looking through dropout."""
    for name in layer.fed_by:
        yield from live.layer(name).fed_by if live.layer(name).step_type == "Dropout" else (name,)


def _in_words(count: int) -> str:
    for word, size in (("trillion", 10**12), ("billion", 10**9), ("million", 10**6)):
        if count >= size:
            return f"{count / size:,.1f} {word}"
    return f"{count:,}"
