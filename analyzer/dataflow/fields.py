"""Reads single attributes of a graph. Each raises ValueError, with words that follow the name of the node."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from floodmark.analyzer.devices import DEVICES, Device
from floodmark.analyzer.graph import CATEGORIES, Op, Plan, Shape, Tensor
from floodmark.analyzer.units import BITS

Facts = Mapping[str, Any]

_BASIC_KEYS = 4  # tensor, shape, dtype and bytes
_INTEGERS = {int}


def read_tensor(facts: Facts, default_name: str) -> Tensor:
    name, shape, dtype = facts.get("tensor", default_name), facts.get("shape"), facts.get("dtype")
    if type(shape) is not tuple or not _INTEGERS.issuperset(map(type, shape)) or (shape and min(shape) < 0):
        shape = _shape(shape, name)
    if type(dtype) is not str or dtype not in BITS:
        dtype = _dtype(dtype, name)
    tensor = Tensor(name if type(name) is str else str(name), shape, dtype)
    if len(facts) > _BASIC_KEYS or "bytes" not in facts or "tensor" not in facts:
        tensor.category = one_of(facts, "category", CATEGORIES)
        tensor.role = one_of(facts, "role", ("labels", "earlier")) if "role" in facts else None
        tensor.layer, tensor.count = (
            str(facts.get("layer") or ""),
            natural(facts, "count", 1) if "count" in facts else 1,
        )
        if (value := facts.get("value")) is not None and (array := np.asarray(value)).shape == shape:
            tensor.value = array  # one of another shape is stale: the shape was edited
    return tensor


def read_device(facts: Facts) -> Device | None:
    name = one_of(facts, "device", DEVICES)
    return DEVICES[name] if name else None


def read_plan(facts: Facts, op: Op) -> Plan:
    """The use of memory that a node states itself. The op has its inputs and outputs by now."""
    plan = Plan(scratch=natural(facts, "scratch", 0))
    plan.views = {output: slots[0] for output, slots in _sharing(facts, "views", op).items()}
    plan.forwards = _sharing(facts, "forwards", op)
    plan.reuses = {output: op.inputs[slots[0]] for output, slots in _sharing(facts, "reuses", op).items()}
    if op.body and (plan.scratch or plan.views or plan.forwards or plan.reuses):
        raise ValueError("has a body, so its scratch and sharing belong on the ops inside that")
    return plan


def natural(facts: Facts, key: str, default: int) -> int:
    value = facts.get(key, default)
    if not _is_natural(value):
        raise ValueError(f"has {key}={value!r:.60}, where a whole number of 0 or more is needed")
    return int(value)


def one_of(facts: Facts, key: str, choices: Collection[str]) -> Any:
    """None where the key is absent."""
    value = facts.get(key)
    if value is not None and not (isinstance(value, str) and value in choices):
        raise ValueError(f"has {key}={value!r:.60}. Use one of: {', '.join(choices)}")
    return value


def _is_natural(value: Any) -> bool:
    return (type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))) and int(value) >= 0


def _shape(given: Any, name: object) -> Shape:
    if not isinstance(given, tuple | list | np.ndarray) or not all(map(_is_natural, given)):
        raise ValueError(f"gives {name!r} the shape {given!r:.60}. Write whole numbers of 0 or more, as in (32, 100)")
    return tuple(map(int, given))


def _dtype(given: Any, name: object) -> str:
    is_numpys = isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic))
    dtype = np.dtype(given).name if is_numpys else str(given)
    if dtype not in BITS:
        raise ValueError(f"gives {name!r} the unknown dtype {given!r:.60}. Use one such as 'float32' or 'uint8'")
    return dtype


def _sharing(facts: Facts, key: str, op: Op) -> dict[int, tuple[int, ...]]:
    given = facts.get(key) or {}
    if isinstance(given, Mapping):
        found = {output: tuple(at) if isinstance(at, tuple | list) else (at,) for output, at in given.items()}
        outputs, inputs = range(len(op.outputs)), range(len(op.inputs))
        if all(output in outputs and slots and all(s in inputs for s in slots) for output, slots in found.items()):
            return {int(output): tuple(map(int, slots)) for output, slots in found.items()}
    raise ValueError(
        f"has {key}={given!r:.60}. Map the positions of its outputs to those of its inputs, as in {{0: 0}}"
    )
