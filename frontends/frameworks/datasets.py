"""The copies that a framework makes of NumPy arrays that it is given."""

from collections.abc import Sequence
from dataclasses import replace

from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.graph.step import Framework
from floodmark.analyzer.hardware.devices import Device
from floodmark.analyzer.memory.host import HostArrays, total_bytes
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.frameworks.backend import Backend

_CAST_BY_FIT = ("float16", "bfloat16", "float64")
_KEPT_ON_THE_HOST = ("int32", "string")


def held_arrays(arrays: Sequence[Tensor], framework: Framework | None, device: Device, backend: Backend) -> HostArrays:
    """`device` is where the step computes."""
    if framework != "keras":  # ONNX Runtime reads NumPy's memory in place
        return HostArrays(list(arrays))
    converted = [_converted(array) for array in arrays]
    if not backend.has_graph_mode:  # there fit slices the arrays, and copies only those that it casts
        return HostArrays([*arrays, *(_copy(new, "cast by fit") for new in converted if new not in arrays)])
    kept = [*arrays, *(_copy(array, "copy kept by fit") for array in converted)]
    transient = [_copy(array, "copy while fit starts") for array in converted]
    transient += [_copy(new, "cast by fit") for old, new in zip(arrays, converted, strict=True) if new is not old]
    size = total_bytes(converted)
    held = HostArrays(kept, transient, possible_extra=size)  # with some models, fit has been seen to make one more copy
    held.assumptions.append(
        f"The dataset's arrays take {format_bytes(total_bytes(arrays))}. Given NumPy arrays, Keras makes copies: "
        f"{format_bytes(total_bytes(kept + transient))} in all while it starts and {format_bytes(total_bytes(kept))} "
        "after. A keras.utils.PyDataset that slices the arrays makes none."
    )
    if on_card := [array for array in converted if device.is_gpu and array.dtype not in _KEPT_ON_THE_HOST]:
        held.kept += [replace(_copy(array, "copy on the GPU"), device=device) for array in on_card]
        held.assumptions.append(
            f"Keras also keeps NumPy input on the GPU, whole: {format_bytes(total_bytes(on_card))}. It does not with "
            "a PyDataset, or a tf.data.Dataset that is made under tf.device('CPU')."
        )
    return held


def _converted(array: Tensor) -> Tensor:
    """convert_to_sliceable in keras/src/trainers/data_adapters/array_slicing.py makes every float a float32."""
    return replace(array, dtype="float32") if array.dtype in _CAST_BY_FIT else array


def _copy(array: Tensor, purpose: str) -> Tensor:
    return replace(array, name=f"{array.name} ({purpose})")
