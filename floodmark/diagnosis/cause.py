"""Names what filled the memory, from the live set of an analysis."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

from floodmark.analysis import Analysis
from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.units import GIB, format_bytes
from floodmark.diagnosis.wording import MEMORY, OTHER_USERS, owner
from floodmark.explain.axes import Axes
from floodmark.explain.causes import CULPRIT, LiveSet, names, sequence_gradients, total
from floodmark.explain.live import Held, held_at_peak
from floodmark.frontends.logs.failure import Failure

ENVIRONMENT = "environment"
# A model fits easily if twice its need would, since older versions of Keras may take that much.
_EASILY = 2
_SMALLEST: dict[Device, int] = {GPU: 2 * GIB, HOST: 4 * GIB}  # where nothing tells the capacity
_LARGEST_BATCH, _MOST_CHANNELS = 1024, 4
_LEAST_DATASET = GIB // 4  # a smaller copy fails only on a card that is full already
_FIND_OUT = "Give the program, and the whole traceback."
_WORDS = {
    "weights": "the weights",
    "optimizer_state": "the optimizer's state",
    "inputs": "the batch itself",
    "activations": "the activations",
    "gradients": "the gradients",
    "scratch": "the kernels' scratch memory",
    "dataset": "the dataset",
}


@dataclass
class Cause:
    category: str | None
    sentences: list[str]
    layers: list[str] = field(default_factory=list)


def dataset_cause(device: Device) -> Cause:
    held = "held whole in RAM" if device == HOST else "copied whole to the GPU"
    return Cause(
        "dataset",
        [
            f"The cause is the dataset, {held}, and no batch size helps. Stream it with a keras.utils.PyDataset or "
            "tf.data, and keep it in a narrow type: integers, not one-hot rows."
        ],
    )


def cause_beyond_the_model(failure: Failure) -> Cause | None:
    if failure.request.is_corrupt:
        sources = "a size that overflowed, was negative or was never set: a wrong input shape, a damaged file, or a bug"
        return Cause(None, [f"Such a request comes from {sources}."])
    return Cause(ENVIRONMENT, []) if failure.kind == "driver" else None


def array_cause(failure: Failure, device: Device, is_foreign: bool) -> Cause:
    """Of a NumPy array, or its copy to the GPU. `is_foreign`: the model is known, and has no tensor like it."""
    shape, size = failure.request.shape or (), failure.request.size
    if failure.activity == "weights":
        return Cause("weights", ["It failed while weights were being made, loaded or saved, which holds extra copies."])
    if failure.activity == "batch":
        advice = "Use a smaller batch, or queue fewer of them, unless the memory was nearly full already."
        return Cause("inputs", [f"It failed while one batch was being made. {advice}"])
    is_one_image = len(shape) == 3 and shape[2] <= _MOST_CHANNELS and shape[1] > _LARGEST_BATCH
    if shape:
        is_dataset = shape[0] > _LARGEST_BATCH and not is_one_image
    else:
        is_dataset = size >= _LEAST_DATASET if size else is_foreign or failure.activity == "dataset"
    if is_dataset:
        return dataset_cause(device)
    kinds = "one batch, one sample or a weight" if shape or size else "the dataset, a batch or a weight"
    return Cause(None, [f"The array may be {kinds}; the log does not show what filled {MEMORY[device]}. {_FIND_OUT}"])


def limit_cause(failure: Failure) -> Cause:
    return Cause(ENVIRONMENT, [f"Raise or remove {failure.limit}."])


def environment_cause(analysis: Analysis, failure: Failure, device: Device, capacity: int | None) -> Cause | None:
    """Where the step cannot be what filled the memory."""
    demand = analysis.execution.demands[device]
    needs = f"This step needs {format_bytes(demand.allocator)} of {MEMORY[device]}"
    if failure.limit and demand.allocator + demand.reserve <= (capacity or _SMALLEST[device]):
        return Cause(ENVIRONMENT, [f"{needs}, which is there.", *limit_cause(failure).sentences])
    if capacity and failure.pool and failure.pool < min(_EASILY * demand.allocator, (capacity - demand.reserve) // 2):
        if demand.allocator + demand.reserve > capacity:
            return None
        reason = f"{needs}, which the card has. But {owner(failure)} got less than half of the card"
    elif capacity is None and failure.pool:
        if _EASILY * demand.allocator > max(failure.pool, _SMALLEST[device] - demand.reserve):
            return None
        reason = f"{needs}, and fits easily on any card that is free"
    elif _EASILY * demand.allocator + demand.reserve <= (capacity or _SMALLEST[device]):
        reason = f"{needs}, and fits easily in {format_bytes(capacity or _SMALLEST[device])}"
    else:
        return None
    return Cause(ENVIRONMENT, [f"{reason}. The cause is in the environment, not the model.", OTHER_USERS[device]])


def model_cause(analysis: Analysis, failure: Failure, device: Device) -> Cause:
    """First whether what scales with the weights outweighs what scales with the batch; then that side's main part."""
    live = LiveSet(held_at_peak(analysis, device), Axes(analysis.step))
    arrays = live.where(lambda item: item.category == "dataset")
    tied = live.where(lambda item: item.category != "dataset" and live.axes.is_weight_shaped(item) and item.count == 1)
    unrolled = sequence_gradients(live) if failure.before_keras_3 else []
    others = {id(item) for item in arrays + tied + unrolled}
    flowing = live.where(lambda item: id(item) not in others)
    side = max(arrays, tied, flowing, key=total)
    if side is arrays:
        return dataset_cause(device)
    parts: Counter[str] = Counter()
    for item in side:
        parts[item.category] += item.nbytes
    if side is tied:
        category = "optimizer_state" if parts["optimizer_state"] > 1.5 * parts["weights"] else "weights"
        company = "With all else that is kept for each weight"
    else:
        # A gradient is as large as the activation that it is of, so it is the cause only where it far outweighs them.
        largest, size = parts.most_common(1)[0]
        category = largest if largest == "inputs" or size > 3 * parts["activations"] else "activations"
        company = "With all else that the step makes from the batch"
    layers = _main_layers([item for item in side if item.category != "scratch" or category == "scratch"])
    where = f", above all of {names(layers)}" if layers else ""
    sentences = [f"The cause is {_WORDS[category]}{where}. {company}, that is {live.amount(side)}."]
    if live.share(unrolled) >= CULPRIT:
        sentences.append(
            "The log is from before Keras 3, when TimeDistributed did not write out its timesteps. "
            "What follows is what the same model would meet today."
        )
    return Cause(category, sentences, layers)


def _main_layers(items: list[Held]) -> list[str]:
    """The largest holders: enough to make up half, and any with half as much as the first."""
    sizes: Counter[str] = Counter()
    for item in items:
        if item.layer:
            sizes[item.layer] += item.nbytes
    most, whole, ranked = max(sizes.values(), default=0), sizes.total(), sizes.most_common()
    earlier = accumulate((size for _, size in ranked), initial=0)
    return [name for (name, size), held in zip(ranked, earlier, strict=False) if 2 * size >= most or 2 * held < whole]
