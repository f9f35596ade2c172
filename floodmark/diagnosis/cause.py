"""Names what filled the memory, from the live set of an analysis."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import Category
from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.units import GIB, format_bytes
from floodmark.diagnosis import words
from floodmark.diagnosis.finding import Finding, of_dataset
from floodmark.diagnosis.reasons import Reason
from floodmark.explain.axes import Axes
from floodmark.explain.causes import sequence_gradients
from floodmark.explain.claims import CULPRIT, LiveSet, names, total
from floodmark.explain.live import Held, held_at_peak
from floodmark.frontends.logs.failure import Failure

# A model fits easily if twice its need would, since older versions of Keras may take that much.
_EASILY = 2
_SMALLEST: dict[Device, int] = {GPU: 2 * GIB, HOST: 4 * GIB}  # where nothing tells the capacity
_WORDS: dict[Category, str] = {
    "weights": "the weights",
    "optimizer_state": "the optimizer's state",
    "inputs": "the batch itself",
    "activations": "the activations (the layers' results)",
    "gradients": "the gradients",
    "scratch": "the ops' temporary memory",
    "cache": "the key-value cache",
    "dataset": "the dataset",
}


def beside_the_model(
    analysis: Analysis, failure: Failure, device: Device, capacity: int | None, logged: Finding
) -> Finding | None:
    """Where the step cannot be what filled the memory. `logged` is what the log shows alone."""
    demand, pool = analysis.execution.demands[device], failure.pool
    need, room = demand.allocator, (capacity or _SMALLEST[device]) - demand.reserve
    if capacity is None and pool:
        room = max(room, pool)
    if need > room:
        return None
    needs = f"This step needs {format_bytes(need)} of {words.memory(failure, device)}"
    if logged.cause == "environment" and (failure.kind not in ("library", "card") or _EASILY * need <= room):
        return replace(logged, sentences=[f"{needs}, which is there."])
    if foreign := _foreign_request(analysis, failure, need, logged.reason):
        return replace(foreign, sentences=[f"{needs}, and fits.", *foreign.sentences])
    if capacity and pool and pool < min(_EASILY * need, room // 2):
        return Finding("small_share", "environment", sentences=[f"{needs}, which the card has."])
    if _EASILY * need > room:
        return None
    reason: Reason = "fits_easily"
    if logged.reason == "fragmentation":
        reason = "fragmentation"
    elif device.is_gpu and (failure.usage.in_use or 0) > _EASILY * need:
        reason = "leftovers"
    where = f"in {format_bytes(capacity)}" if capacity else "on any machine that is free"
    return Finding(reason, "environment", sentences=[f"{needs}, and fits easily {where}."])


def _foreign_request(analysis: Analysis, failure: Failure, need: int, reason: Reason | None) -> Finding | None:
    """A request that is larger than the whole step is none of its tensors."""
    request = failure.request
    if request.shape or failure.kind not in ("torch", "onnxruntime", "xla", "allocator"):
        return None
    ops = list(analysis.step.graph.walk())
    tensors = [*analysis.step.graph.inputs, *(tensor for op in ops for tensor in op.outputs)]
    # PyTorch asks for one tensor at a time. The others may ask for many as one block.
    most = max((tensor.nbytes for tensor in tensors), default=0) if failure.kind == "torch" else _EASILY * need
    size = (request.size or 0) - request.slack
    if size <= most or size <= need // 2 or size < GIB // 4:
        return None
    convolves = any("conv" in op.type.lower() and "convert" not in op.type.lower() for op in ops)
    if (
        convolves
        and failure.kind != "xla"
        and failure.device != HOST
        and failure.activity in (None, "convolution", "backward")
    ):
        told = "No tensor of it is as large as the request. If this is the batch that ran, that leaves a workspace."
        return Finding("workspace", "scratch", sentences=[told])
    told = "Nothing in it is as large as the request, so check that the model, batch and input are those that ran."
    return Finding(reason, sentences=[told])


def model_cause(analysis: Analysis, failure: Failure, device: Device, reason: Reason | None) -> Finding:
    """First whether what scales with the weights outweighs what scales with the batch; then that side's main part."""
    live = LiveSet(held_at_peak(analysis, device), Axes(analysis.step))
    arrays = live.where(lambda item: item.category == "dataset")
    tied = live.where(lambda item: item.category != "dataset" and live.axes.is_weight_shaped(item) and item.count == 1)
    unrolled = sequence_gradients(live) if failure.before_keras_3 else []
    others = {id(item) for item in arrays + tied + unrolled}
    flowing = live.where(lambda item: id(item) not in others)
    side = max(arrays, tied, flowing, key=total)
    if side is arrays:
        return of_dataset(device, reason)
    category: Category
    parts: Counter[Category] = Counter()
    for item in side:
        parts[item.category] += item.nbytes
    if side is tied:
        category = "optimizer_state" if parts["optimizer_state"] > 1.5 * parts["weights"] else "weights"
        company = "All that is kept for the weights"
    else:
        # A gradient is as large as the activation that it is of, so it is the cause only where it far outweighs them.
        largest, size = parts.most_common(1)[0]
        category = largest if largest == "inputs" or size > 3 * parts["activations"] else "activations"
        company = "All that the step makes from the batch"
    layers = _main_layers([item for item in side if item.category != "scratch" or category == "scratch"])
    where = f", above all in {names(layers)}" if layers else ""
    sentences = [f"{company} takes {live.amount(side)}."]
    if live.share(unrolled) >= CULPRIT:
        sentences.append(
            "The log is from before Keras 3, when TimeDistributed did not write out its timesteps. "
            "This is what the same model would meet today."
        )
    return Finding(reason, category, f"{_WORDS[category]}{where}", sentences, layers)


def _main_layers(items: list[Held]) -> list[str]:
    """The largest holders: enough to make up half, and any with half as much as the first."""
    sizes: Counter[str] = Counter()
    for item in items:
        if item.layer:
            sizes[item.layer] += item.nbytes
    most, whole, ranked = max(sizes.values(), default=0), sizes.total(), sizes.most_common()
    earlier = accumulate((size for _, size in ranked), initial=0)
    return [name for (name, size), held in zip(ranked, earlier, strict=False) if 2 * size >= most or 2 * held < whole]
