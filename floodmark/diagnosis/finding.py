"""What a diagnosis concludes, and what the log alone allows."""

from dataclasses import dataclass, field
from typing import Literal

from floodmark.analyzer.graph.ops import Category
from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.analyzer.units import GIB
from floodmark.diagnosis.reasons import Reason, is_environment, reason_for
from floodmark.frontends.logs.failure import Failure

Cause = Category | Literal["environment"]

_LARGEST_BATCH, _MOST_CHANNELS = 1024, 4
_LEAST_DATASET = GIB // 4  # a smaller copy fails only on a card that is full already


@dataclass
class Finding:
    reason: Reason | None  # why the request failed
    cause: Cause | None = None  # what filled the memory
    culprit: str = ""  # the cause in words, where it is a part of the program
    sentences: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)


def from_log(failure: Failure, device: Device) -> Finding:
    reason = reason_for(failure, device)
    array = of_array(failure, device, reason, False) if is_array(failure) and reason != "corrupt_size" else None
    if array and array.cause == "dataset":
        return array
    if is_environment(reason, failure):
        return Finding(reason, "environment")
    if array:
        return array
    return (
        Finding(reason, "cache", "the key-value cache, which has no room")
        if failure.kind == "cache"
        else Finding(reason)
    )


def is_array(failure: Failure) -> bool:
    """NumPy's own, or its conversion to a tensor, which is an _EagerConst."""
    is_converted = failure.kind in ("copy", "allocator") and failure.node in ("_EagerConst", "Identity")
    return is_converted or failure.kind == "array"


def of_dataset(device: Device, reason: Reason | None) -> Finding:
    held = "held whole in RAM" if device == HOST else "copied whole to the GPU"
    return Finding(reason, "dataset", f"the dataset, {held}, and no batch size helps")


def of_array(failure: Failure, device: Device, reason: Reason | None, is_foreign: bool) -> Finding:
    """Of a NumPy array, or its copy to the GPU. `is_foreign`: the model is known, and has no tensor like it."""
    shape, size = failure.request.shape or (), failure.request.size
    if failure.activity == "weights":
        return Finding(reason, "weights", "the weights, of which there are extra copies while they are loaded or saved")
    if failure.activity == "batch":
        return Finding(reason, "inputs", "the making of one batch, unless the memory was nearly full already")
    is_one_image = len(shape) == 3 and shape[2] <= _MOST_CHANNELS and shape[1] > _LARGEST_BATCH
    if shape:
        is_dataset = shape[0] > _LARGEST_BATCH and not is_one_image
    else:
        is_dataset = size >= _LEAST_DATASET if size else is_foreign or failure.activity == "dataset"
    if is_dataset:
        return of_dataset(device, reason)
    kinds = "one batch, one sample or a weight" if shape or size else "the dataset, a batch or a weight"
    return Finding(reason, sentences=[f"The array may be {kinds}."])
