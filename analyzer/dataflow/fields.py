"""The attributes of a graph, with tables that give both directions.

Each reader raises ValueError, with words that follow the name of the node.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Integral
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np

from floodmark.analyzer.graph.gaps import Gap, GapKind
from floodmark.analyzer.graph.ops import CATEGORIES, PIPELINE_ROLES, Op, Plan, Shape, Tensor
from floodmark.analyzer.graph.step import BackendName, Event, Framework, Layer, Mode, Requests, RuntimeName, Tokens
from floodmark.analyzer.hardware.devices import DEVICES, Device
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
        for key in facts.keys() & TENSOR_FIELDS:
            setattr(tensor, key, TENSOR_FIELDS[key][0](facts, key))
        if (value := facts.get("value")) is not None and (array := np.asarray(value)).shape == shape:
            tensor.value = array  # one of another shape is stale: the shape was edited
    return tensor


def write_tensor(tensor: Tensor) -> dict[str, Any]:
    facts = {"tensor": tensor.name, "shape": tensor.shape, "dtype": tensor.dtype, "bytes": tensor.nbytes * tensor.count}
    if (values := _optional_values(tensor)) != _LEFT_OUT:
        facts.update((key, x) for key, x, usual in zip(TENSOR_FIELDS, values, _LEFT_OUT, strict=True) if x != usual)
    if tensor.value is not None:
        facts["value"] = tensor.value
    return facts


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


def natural(facts: Facts, key: str, default: int = 0) -> int:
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


class Field(NamedTuple):
    read: Callable[[Facts, str], Any]  # given the attributes and its key
    write: Callable[[Any], Any] = lambda value: value


def _made_by(make: Callable[[Any], Any]) -> Field:
    return Field(lambda facts, key: make(facts[key]))


def _choice(literal: object) -> Field:
    return Field(partial(one_of, choices=[x for each in get_args(literal) for x in get_args(each) or [each]]))


def _events(sessions: Facts) -> dict[str, list[Event]]:
    return {
        str(session): [(verb, name, int(size)) for verb, name, size in events] for session, events in sessions.items()
    }


def _gap(facts: Facts) -> Gap:
    kind, most = one_of(facts, "kind", get_args(GapKind)), facts.get("most") and natural(facts, "most")
    place = str(facts.get("file", "")), natural(facts, "line")
    return Gap(kind or "unmodelled", str(facts["reason"]), *place, one_of(facts, "device", DEVICES), most)


_NATURAL, _TEXT, _DICT = Field(natural), _made_by(str), _made_by(dict)
_SENTENCES = _made_by(lambda sentences: list(map(str, sentences)))
_ARRAYS = Field(
    lambda facts, key: tuple(read_tensor(x, key) for x in facts[key]), lambda xs: list(map(write_tensor, xs))
)
_LAYERS = Field(
    lambda facts, key: [Layer(**layer) for layer in facts[key]],
    lambda layers: [{key: getattr(layer, key) for key in Layer.__slots__} for layer in layers],
)

# The graph's own attributes, under the record of a Step that has fields of those names; "" is the Step itself.
STEP_FIELDS: dict[str, dict[str, Field]] = {
    "": {
        "mode": _choice(Mode),
        "runtime": _choice(RuntimeName),
        "layers": _LAYERS,
        "sessions": _made_by(_events),
        **dict.fromkeys(("batch", "parameters"), _NATURAL),
        **dict.fromkeys(("dims", "input_shapes"), _DICT),
        **dict.fromkeys(("assumptions", "warnings"), _SENTENCES),
        "gaps": Field(lambda facts, key: list(map(_gap, facts[key])), lambda gaps: [x._asdict() for x in gaps]),
    },
    "origin": {
        "framework": _choice(Framework),
        "backend": _choice(BackendName),
        "runtime_version": _TEXT,
        "editable": _made_by(bool),
    },
    "trainer": {"optimizer": _TEXT, "loss": _TEXT, "compile_arguments": _DICT},
    "library": {"runner": _TEXT, "batch_argument": _TEXT, "arguments": _DICT, "places": _DICT},
    "host": {
        **dict.fromkeys(("dataset", "unsized", "kept_arrays", "results"), _ARRAYS),
        **dict.fromkeys(("process_bytes", "loading_bytes", "compiled_bytes", "merged_ops"), _NATURAL),
    },
    "cards": {
        **dict.fromkeys(("gpus", "total_batch", "pool_limit"), _NATURAL),
        "pool_share": _made_by(float),
        "pool_grows": _made_by(bool),
        "allocator_settings": _TEXT,
        "requests": Field(lambda facts, key: facts[key] and Requests(**facts[key]), lambda x: x and x._asdict()),
    },
    "tokens": dict.fromkeys(vars(Tokens()), _NATURAL),
}
# A tensor's optional attributes: the reader of each, and the value at which it is left out.
TENSOR_FIELDS: dict[str, tuple[Callable[[Facts, str], Any], object]] = {
    "category": (partial(one_of, choices=CATEGORIES), None),
    "layer": (lambda facts, key: str(facts[key] or ""), ""),
    "count": (natural, 1),
    "role": (partial(one_of, choices=("labels", "earlier", *PIPELINE_ROLES)), None),
}
_optional_values, _LEFT_OUT = attrgetter(*TENSOR_FIELDS), tuple(usual for _, usual in TENSOR_FIELDS.values())
