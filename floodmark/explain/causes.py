"""Recognises the usual reasons for a large peak in its live set."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from floodmark.analyzer.graph.ops import PIPELINE_ROLES
from floodmark.analyzer.graph.step import Layer
from floodmark.analyzer.schedule.timeline import IN_FLIGHT
from floodmark.analyzer.units import format_bytes
from floodmark.explain.claims import CULPRIT, Claim, LiveSet, names, total
from floodmark.explain.live import FOR_SAMPLING, Held, called
from floodmark.explain.loops import Loop
from floodmark.explain.roles import STEPS
from floodmark.frontends.frameworks.backend import backend_of

_WORTH_NAMING = 0.1
_LOOPS_NAMED = 3
_RECURRENT = ("LSTM", "GRU", "RNN", "Bidirectional")


def causes(live: LiveSet, loops: Sequence[Loop]) -> list[Claim]:
    finders = _leftovers, _pipeline, _generation, _wrappers, _attention, _softmax, _one_hot_labels, _large_weights
    return [
        *(claim for finder in (*finders, _lost_cudnn) for claim in finder(live)),
        *_timesteps(live, loops),
        *_sequences(live),
    ]


def sequence_gradients(live: LiveSet) -> list[Held]:
    """What each timestep of a written-out TimeDistributed hands back."""
    return live.where(lambda h: h.op_type == "StridedSliceGrad" and bool(live.layer(h.layer).wraps))


def is_timesteps(item: Held, loops: Sequence[Loop]) -> bool:
    """Like tensors may also be those of several requests, or what a program's loop has piled up."""
    is_kept = item.count > 1 and item.op_type != IN_FLIGHT and item.category not in ("dataset", "weights", "inputs")
    return is_kept and any(loop.layer == item.layer for loop in loops)


def _leftovers(live: LiveSet) -> Iterator[Claim]:
    results, earlier = ([h for h in live.held if h.life.tensor.role == role] for role in ("results", "earlier"))
    if live.share(results) >= CULPRIT:
        text = (
            f"The results of predict are the cause ({live.amount(results)}): it keeps those of every batch, and then "
            "joins them in a copy. No batch size helps with that."
        )
        yield Claim("results", text, results)
    if live.share(earlier) >= CULPRIT:
        text = f"The rest of the program holds {live.amount(earlier)}: other models, an optimizer, or earlier results."
        yield Claim("earlier", text, earlier)


def _pipeline(live: LiveSet) -> Iterator[Claim]:
    buffers = live.where(lambda item: item.life.tensor.role in PIPELINE_ROLES)
    if live.share(buffers) >= CULPRIT:
        listed = (x for x in buffers if live.share([x]) >= _WORTH_NAMING or x is buffers[0])
        parts = (
            f"{format_bytes(x.nbytes)} in {x.life.tensor.name}{f', for {x.count:,} elements' * (x.count > 2)}"
            for x in listed
        )
        yield Claim(
            "pipeline", f"The input pipeline is the cause ({live.amount(buffers)}): {'; '.join(parts)}.", buffers
        )


def _generation(live: LiveSet) -> Iterator[Claim]:
    step, cache = live.axes.step, live.where(lambda item: item.category == "cache")
    if step.mode != "generation":
        return
    rate = step.tokens.cache_bytes_per_token
    whole = step.batch * step.tokens.positions_used * rate
    text = (
        f"The key-value cache takes {format_bytes(rate)} for each token of each sequence: {step.batch:,} x "
        f"{step.tokens.positions_used:,} tokens make {format_bytes(whole)} by the end. At the peak, with any copies, "
        f"it holds {live.amount(cache)}."
    )
    yield Claim("cache", text, cache, {"each_token": rate, "all_tokens": whole})
    logits = live.where(lambda item: item.kept_for == FOR_SAMPLING and item.shape[1:2] != (1,))
    if live.share(logits) >= CULPRIT:
        text = (
            f"The logits are the cause ({live.amount(logits)}): the prefill scores the whole vocabulary at every token "
            "of the prompt, though only the last is used."
        )
        yield Claim("logits", text, logits)


def _wrappers(live: LiveSet) -> Iterator[Claim]:
    gradients = sequence_gradients(live)
    if live.share(gradients) >= CULPRIT and gradients[0].count > 1:
        text = (
            f"The TimeDistributed wrapper {gradients[0].layer} is the cause ({live.amount(gradients)}): Keras writes "
            "out each timestep, and each step's gradient is as large as the whole sequence. How many wait to be "
            "summed differs from run to run."
        )
        if live.layer(gradients[0].layer).step_type == "Dense":
            text += " The same Dense without the wrapper computes the same thing in a fraction of the memory."
        yield Claim("wrapper", text, gradients)


def _attention(live: LiveSet) -> Iterator[Claim]:
    scores = live.where(live.axes.is_attention)
    if live.share(scores) >= CULPRIT:
        text = (
            f"The attention softmax in {names(item.layer for item in scores)} is the cause ({live.amount(scores)}): "
            f"it scores every step against every step, {live.axes.arithmetic(scores[0])}, so it is quadratic in length."
        )
        yield Claim("attention", text, scores)


def _softmax(live: LiveSet) -> Iterator[Claim]:
    """A softmax over a sequence is often blamed, so it is named whether it is guilty or not."""
    for name, shape in live.axes.classifiers.items():
        if len(shape) != 3 or shape[1] == 1:
            continue
        scores = [item for item in live.held if item.category != "inputs" and live.axes.classifier_of(item) == name]
        subject, output = f"The {shape[-1]:,}-way softmax in {called(name)}", live.layer(name).output_bytes
        scratch = [x for x in live.of(name) if x.is_shapeless and "softmax" in x.op_type.lower()] if scores else []
        if live.share(scores := scores + scratch) >= CULPRIT:
            training = live.axes.step.mode == "training"
            tensors = "logits, probabilities and gradients" if training else "logits and probabilities"
            text = (
                f"{subject} is the cause ({live.amount(scores)}): {tensors} "
                f"each hold a score for every class at every step, {live.axes.arithmetic(scores[0])}."
            )
            yield Claim("softmax", text, scores)
        elif (size := max(total(scores), output)) < _WORTH_NAMING * live.peak:
            text = f"{subject} is innocent: its scores take {live.portion(size)}."
            yield Claim("innocent", text, scores, {"output": output})


def _one_hot_labels(live: LiveSet) -> Iterator[Claim]:
    loss = (live.axes.step.trainer.loss or "").lower()
    labels = live.where(lambda h: h.life.tensor.role == "labels" and len(h.shape) > 1)
    if "categorical" in loss and "sparse" not in loss and live.share(labels) >= _WORTH_NAMING:
        text = (
            f"The one-hot labels are a cause ({live.amount(labels)}): they are as large as the scores. "
            "Sparse labels hold one integer in place of each row."
        )
        yield Claim("labels", text, labels)


def _large_weights(live: LiveSet) -> Iterator[Claim]:
    by_layer: Counter[str] = Counter()
    for item in live.where(live.axes.is_weight_shaped):
        by_layer[item.layer] += item.nbytes
    for name, _ in by_layer.most_common(1):
        tied = [item for item in live.of(name) if live.axes.is_weight_shaped(item)]
        count = sum(
            prod(item.shape) for item in tied if item.category == "weights" and "float" in item.life.tensor.dtype
        )
        if name and count and live.share(tied) >= 2 * CULPRIT and all(item.count == 1 for item in tied):
            layer = live.layer(name)
            flattened = any(live.layer(source).step_type == "Flatten" for source in _sources(live, layer))
            subject = f"The {layer.step_type or 'layer'}{' after Flatten' * flattened}, {called(name)},"
            text = (
                f"{subject} holds {_in_words(count)} weights. With all that is kept for each weight they take "
                f"{live.amount(tied)}, whatever the batch."
            )
            yield Claim("weights", text, tied)


def _lost_cudnn(live: LiveSet) -> Iterator[Claim]:
    for layer in live.axes.step.layers:
        if (obstacle := layer.config.get("without_cudnn")) and live.share(live.of(layer.name)) >= CULPRIT:
            text = f"On a GPU, {layer.name} loses cuDNN because of {obstacle}, and runs as a loop over its timesteps."
            yield Claim("cudnn", text, live.of(layer.name))


def _sequences(live: LiveSet) -> Iterator[Claim]:
    """A recurrent layer holds the whole sequence that it is fed, so the width of the layer before it counts."""
    for layer in live.axes.step.layers:
        source = live.layer(layer.fed_by[0]) if layer.fed_by else None
        if source and (shape := source.output_shape) and any(kind in layer.type for kind in _RECURRENT):
            items = (x for x in (*live.of(layer.name), *live.of(source.name)) if x.category != "gradients")
            whole = (x for x in items if prod(x.shape) * x.count == prod(shape) and x.shape[-1:] == shape[-1:])
            copies = [x for x in whole if all(factor.source != layer.name for factor in live.axes.of(x)[-1:])]
            if live.share(copies) >= _WORTH_NAMING:
                times = f", {len(copies)} times over" if len(copies) > 1 else ""
                text = f"{layer.name} needs the whole output of {source.name} at once{times} ({live.amount(copies)})."
                yield Claim("sequence", text, copies)


def _timesteps(live: LiveSet, loops: Sequence[Loop]) -> Iterator[Claim]:
    stacked = live.where(lambda item: _is_stack_of_weights(live, item))
    if live.share(stacked) >= CULPRIT:
        text = (
            f"XLA's loop for {names(item.layer for item in stacked)} stacks a copy of the layer's kernels for each "
            f"timestep ({live.amount(stacked)}). That does not shrink with the batch, so even batch 1 cannot help."
        )
        yield Claim("stacked_weights", text, stacked)
        return
    reader = "the backward pass" if live.axes.step.mode == "training" else "later ops"
    for loop in sorted(loops, key=lambda loop: -loop.steps * loop.bytes_per_step)[:_LOOPS_NAMED]:
        if whole := loop.steps * loop.bytes_per_step:
            each = f"each of {loop.steps:,} timesteps keeps {format_bytes(loop.bytes_per_step)} for {reader}"
            kept = (x for x in live.of(loop.layer) if x.category == "activations")
            states = [x for x in kept if x.count > 1 or x.is_shapeless or live.axes.count(x, STEPS)]
            text = f"In {called(loop.layer) or 'a loop'}, {each}: {format_bytes(whole)} in all."
            yield Claim("timesteps", text, states, {"each_step": loop.bytes_per_step, "all_steps": whole})


def _is_stack_of_weights(live: LiveSet, item: Held) -> bool:
    step = live.axes.step  # JAX's scan reads its weights from outside the loop
    if item.category in ("weights", "optimizer_state") or step.runtime != "xla" or not backend_of(step).has_graph_mode:
        return False
    if live.axes.is_weight_shaped(item):
        return item.count > 1 and not live.layer(item.layer).wraps
    return item.life.tensor.name.endswith("(stacked)") and (item.layer, item.shape[1:]) in live.axes.weight_shapes


def _sources(live: LiveSet, layer: Layer) -> Iterator[str]:
    """The layers that feed it, looking through dropout."""
    for name in layer.fed_by:
        yield from live.layer(name).fed_by if live.layer(name).step_type == "Dropout" else (name,)


def _in_words(count: int) -> str:
    for word, size in (("trillion", 10**12), ("billion", 10**9), ("million", 10**6)):
        if count >= size:
            return f"{count / size:,.1f} {word}"
    return f"{count:,}"
