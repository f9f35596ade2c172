"""The copies that a framework makes of NumPy arrays that it is given."""

from collections.abc import Sequence
from dataclasses import replace

from floodmark.analyzer.graph import Tensor
from floodmark.analyzer.host import HostArrays, total_bytes
from floodmark.analyzer.step import Framework
from floodmark.analyzer.units import format_bytes

_CAST_BY_FIT = ("float16", "bfloat16", "float64")


def held_arrays(arrays: Sequence[Tensor], framework: Framework | None, free_on_gpu: int | None = None) -> HostArrays:
    """`free_on_gpu` is what the step leaves of the card, if there is one."""
    if framework != "keras":  # ONNX Runtime reads NumPy's memory in place
        return HostArrays(list(arrays))
    converted = [_converted(array) for array in arrays]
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
    if free_on_gpu is not None and 0 <= free_on_gpu < size:
        held.warnings.append(
            f"The dataset is counted in RAM only. TensorFlow may also put NumPy input ({format_bytes(size)}) on the "
            'GPU whole, where it has no room ("Dst tensor is not initialized"). A keras.utils.PyDataset avoids that.'
        )
    return held


def _converted(array: Tensor) -> Tensor:
    """convert_to_sliceable in keras/src/trainers/data_adapters/array_slicing.py makes every float a float32."""
    return replace(array, dtype="float32") if array.dtype in _CAST_BY_FIT else array


def _copy(array: Tensor, purpose: str) -> Tensor:
    return replace(array, name=f"{array.name} ({purpose})")
