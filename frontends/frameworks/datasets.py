"""The data that lies beside a step, with the copies that a framework makes of NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.graph.step import Framework, Step
from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.memory.host import HostArrays, total_bytes
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.frameworks.backend import Backend, backend_of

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
    held = HostArrays(kept, transient)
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


def kept_arrays(step: Step, settings: Settings) -> list[Tensor]:
    """Those of which the step makes no copy. TensorFlow puts the source of a pipeline on the card, if there is one."""
    counts = dict(settings.host.shortened)
    kept = [replace(x, count=count) for x in step.host.kept_arrays if (count := counts.get(x.name, x.count))]
    on_card = [replace(x, device=GPU) for x in kept if x.role == "sliced_on_card" and settings.card]
    return [*(x for x in kept if x.role != "sliced_on_card"), *on_card]


def results_of(step: Step, settings: Settings) -> list[Tensor]:
    """Of a prediction. Where its arrays are absent, the dataset that is given tells their length."""
    given = settings.host.dataset
    rows = given[0].shape[0] if given and given[0].shape and step.host.unsized else 1
    return [replace(y, shape=(y.shape[0] * rows, *y.shape[1:])) if y.shape else y for y in step.host.results]


def unsized_gaps(step: Step, settings: Settings, required: Mapping[Device, int]) -> Iterator[Gap]:
    """For each device on which arrays of unknown length would lie."""
    if not (arrays := step.host.unsized) or settings.host.dataset or settings.host.streamed:
        return
    held = held_arrays(arrays, step.origin.framework, settings.compute_device, backend_of(step))
    flags = " ".join(f"--dataset {'x'.join(['N', *map(str, x.shape[1:])])}:{x.dtype}" for x in arrays)
    for device, needed in required.items():
        each = total_bytes([x for x in (*held.kept, *held.transient) if (x.device or HOST) == device])
        each += total_bytes(step.host.results)
        if each and (room := (settings.capacity(device) or 0) - needed) > 0:
            left = f" {format_bytes(room)} is left there: enough for about {room // each:,} samples."
        else:
            left = ""
        names, where = ", ".join(dict.fromkeys(x.name for x in arrays)), "on the card" if device.is_gpu else "in RAM"
        problem = f"The data ({names}) is absent, and would be held {where} whole.{left}"
        if each:
            yield Gap("absent", f"{problem} Pass its size, with the samples for N: {flags}", device=device.name)


def _converted(array: Tensor) -> Tensor:
    """convert_to_sliceable in keras/src/trainers/data_adapters/array_slicing.py makes every float a float32."""
    return replace(array, dtype="float32") if array.dtype in _CAST_BY_FIT else array


def _copy(array: Tensor, purpose: str) -> Tensor:
    return replace(array, name=f"{array.name} ({purpose})")
