"""Puts the claims together: what fills the peak, the cause, the arithmetic, and how it grows."""

from collections import Counter
from collections.abc import Iterator, Sequence

from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import PIPELINE_ROLES, Category
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.analyzer.units import format_bytes
from floodmark.explain.axes import Axes
from floodmark.explain.causes import causes, is_timesteps, sequence_gradients
from floodmark.explain.claims import CULPRIT, Claim, LiveSet, total
from floodmark.explain.live import Held, called
from floodmark.explain.loops import Loop
from floodmark.explain.roles import BATCH, STEPS

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the optimizer's update"}
_LAYERS_DESCRIBED = 3
_NO_CAUSES = "memory", "moment", "innocent", "cudnn", "category", "layer", "growth", "any_batch"
_MEANINGS: dict[Category, str] = {
    "weights": "The weights hold",
    "optimizer_state": "The optimizer's state, which it keeps for each weight, holds",
    "inputs": "The batch itself holds",
    "activations": "Activations, the results of layers that are still needed, hold",
    "gradients": "The gradients hold",
    "scratch": "Scratch, which ops need only while they run, holds",
    "dataset": "The data set's arrays, with their copies, hold",
    "cache": "The key-value cache holds",
}


def explain(analysis: Analysis, held: list[Held], loops: Sequence[Loop] = ()) -> list[Claim]:
    """`held` is the live set of the critical device."""
    device, live = analysis.critical_device, LiveSet(held, Axes(analysis.step))
    if not live.peak:
        return [Claim("moment", "No tensor holds any memory.")]
    found = causes(live, loops if device == analysis.device else ())
    if not _main_cause(found, live.peak):
        found.append(_largest_category(live))
    return [_moment(analysis, live, device), *found, *_largest_layers(live), *_growth(analysis, live, device, loops)]


def lead(claims: Sequence[Claim], peak: int) -> Claim | None:
    """The one to tell first."""
    return _main_cause(claims, peak) or next((claim for claim in claims if claim.kind == "category"), None)


def _main_cause(claims: Sequence[Claim], peak: int) -> Claim | None:
    large = (x for x in claims if x.kind not in _NO_CAUSES and total(x.evidence) >= CULPRIT * peak)
    return max(large, key=lambda claim: total(claim.evidence), default=None)


def which_memory(analysis: Analysis) -> Iterator[Claim]:
    gpu, host = analysis.fits_on(analysis.device), analysis.fits_on(HOST)
    if analysis.device.is_gpu and gpu is False:
        both = "Both the GPU's memory and the host's RAM run out; what follows is about the GPU."
        one = "It is the GPU's memory that runs out" + (", not the host's RAM." if host else ".")
        yield Claim("memory", both if host is False else one)
    elif analysis.device.is_gpu and host is False:
        yield Claim(
            "memory", "It is the host's RAM that runs out, not the GPU's memory; what follows is about the RAM."
        )


def _moment(analysis: Analysis, live: LiveSet, device: Device) -> Claim:
    timeline = analysis.execution.timeline
    step = timeline.peak_step(device)
    op, parts = timeline.steps[step], Counter(timeline.breakdown(step, device))
    large = {name.replace("_", " "): size for name, size in parts.most_common() if size * 20 >= live.peak}
    rest = live.peak - sum(large.values())
    shares = percentages(large | {"other": rest} if 200 * rest >= live.peak else large)
    phase = _PHASES[op.phase]
    if analysis.step.mode == "generation":
        phase = "the last decoding step" if op.role == "decode" else "the prefill"
    is_of_one = op.layer and all(y.layer in ("", op.layer) for y in op.outputs)
    when = f"in {phase}, at {called(op.layer)}" if is_of_one else f"in {phase}"
    if op.type == "ConvertDataset" or not (op.layer or op.inputs):
        when = "after the last batch" if step else "before the first step"
    made_of = ", ".join(f"{share}% {name}" for name, share in shares.items())
    return Claim("moment", f"The peak of {format_bytes(live.peak)} comes {when}. It is {made_of}.")


def percentages(sizes: dict[str, int]) -> dict[str, int]:
    """They add up to 100: the largest remainders are rounded up."""
    whole = max(sum(sizes.values()), 1)
    shares = {name: 100 * size // whole for name, size in sizes.items()}
    for name in sorted(sizes, key=lambda name: -(100 * sizes[name] % whole))[: 100 - sum(shares.values())]:
        shares[name] += 1
    return shares


def _largest_category(live: LiveSet) -> Claim:
    """Where no one thing is the cause."""
    tied = live.where(live.axes.is_weight_shaped)
    groups: dict[str, list[Held]] = {}
    for item in live.held:
        groups.setdefault(_MEANINGS[item.category], []).append(item)
    if live.share(tied) > 0.5 and any(x.category == "optimizer_state" or x.category == "gradients" for x in tied):
        groups = {"The weights, with their gradients and what the optimizer keeps for them, hold": tied}
    subject, items = max(groups.items(), key=lambda group: total(group[1]))
    layers: Counter[str] = Counter()
    for item in items:
        layers[item.layer] += item.nbytes
    (name, most), count = layers.most_common(1)[0], sum(map(bool, layers))
    where = f", mostly in {called(name)}" if 2 * most > total(items) else f", spread over {count:,} layers"
    return Claim("category", f"{subject} {live.amount(items)}{where * bool(name)}.", items)


def _largest_layers(live: LiveSet) -> Iterator[Claim]:
    ranked = sorted((entry for entry in live.by_layer.items() if entry[0]), key=lambda entry: -total(entry[1]))
    for rank, (name, items) in enumerate(ranked[:_LAYERS_DESCRIBED]):
        if live.share(items) < (0.15 if rank else 0.01):
            break
        largest = items[0]
        if largest.life.tensor.role in PIPELINE_ROLES:  # which the causes describe
            continue
        each = largest.life.tensor.nbytes
        alike = [x for x in items if x.life.tensor.nbytes == each and not x.is_shapeless] or [largest]
        reasons: Counter[str] = Counter()
        for item in alike:
            reasons[item.kept_for] += item.count
        copies, kind = reasons.total(), live.layer(name).type
        size, described = f"{live.axes.arithmetic(largest)} = {format_bytes(each)}", min(copies * each, total(alike))
        if largest.is_shapeless:
            alike, described = [largest], largest.nbytes
            detail = f"{format_bytes(largest.nbytes)} of that is kept for {largest.kept_for}"
        elif copies == 1:
            detail = f"its largest tensor is {size}, kept for {largest.kept_for}"
        elif len(reasons) == 1:
            detail = f"{copies:,} tensors of {size} each, kept for {largest.kept_for}"
        else:
            why = [f"{count:,} for {reason}" for reason, count in reasons.most_common(5)]
            others = copies - sum(count for _, count in reasons.most_common(5))
            why += [f"{others:,} for other ops"] * bool(others)
            detail = f"{copies:,} tensors of {size} each. It keeps {', '.join(why)}"
        rest, spare = total(items) - described, ", and room to spare in buffers," * (described < total(alike))
        detail += f". Its other tensors{spare} take {format_bytes(rest)}" * (200 * rest > total(items))
        subject = f"{called(name)} ({kind})" if kind and kind != name else called(name)
        yield Claim("layer", f"{subject} holds {live.amount(items)}: {detail}.", items, {"others": rest})


def _growth(analysis: Analysis, live: LiveSet, device: Device, loops: Sequence[Loop]) -> Iterator[Claim]:
    if not (analysis.step.origin.framework and analysis.step.layers) or live.held[0].category == "dataset":
        return
    per_step = {id(item) for item in sequence_gradients(live)}
    by_batch: Counter[int] = Counter()
    by_length: Counter[int] = Counter()
    fixed, unsure = [], 0
    for item in live.held:
        is_reserve = item.is_shapeless and item.op_type.startswith(("CudnnRNN", "cudnn_lstm", "_cudnn_rnn"))
        by_batch[1 if is_reserve else live.axes.count(item, BATCH)] += item.nbytes
        is_repeated = id(item) in per_step or is_timesteps(item, loops)
        by_length[1 if is_reserve else live.axes.count(item, STEPS) + is_repeated] += item.nbytes
        if live.axes.is_weight_shaped(item) or item.category == "dataset":
            fixed.append(item)
        elif not is_reserve and any(not x.role and x.size > 1 for x in live.axes.of(item)):
            unsure += item.nbytes
    # Of scratch, and of axes with no role, nothing is known.
    least = "at least " * (20 * unsure > live.peak)
    if by_batch[0] < live.peak or not least:
        text = f"With the batch, {_rates(by_batch, live.peak, least)}."
        text += f" With the length, {_rates(by_length, live.peak, least)}." * (
            live.axes.has_steps and by_length[0] < live.peak
        )
        yield Claim("growth", text)
    capacity = analysis.capacity(device)
    if capacity is not None and total(fixed) + analysis.reserve(device) > capacity:
        text = f"No batch size helps: {format_bytes(total(fixed))} is held at any batch"
        yield Claim("any_batch", f"{text}, and with what the runtime keeps for itself that does not fit.", fixed)


def _rates(by_degree: Counter[int], peak: int, least: str) -> str:
    rates = {"quadratically": sum(size for degree, size in by_degree.items() if degree > 1), "linearly": by_degree[1]}
    growing = [
        f"{least}{100 * size // peak}% of the peak grows {how}" for how, size in rates.items() if size * 100 >= peak
    ]
    return " and ".join(growing) or ("little is known to grow" if least else "this peak hardly grows at all")
