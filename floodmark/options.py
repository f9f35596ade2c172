"""The keywords that every call takes, and their translation into Settings."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, TypedDict, cast, get_args

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Shape
from floodmark.analyzer.graph.step import BackendName, Mode
from floodmark.analyzer.hardware.cards import card_of_size, find_card
from floodmark.analyzer.hardware.devices import DEVICES, HOST, Card
from floodmark.analyzer.hardware.machines import find_machine
from floodmark.analyzer.settings import Level, OrderChoice, Quantization, SessionOptions, Settings
from floodmark.frontends.onnx.dimensions import least_size
from floodmark.parsing import looks_like_size, parse_array, parse_count, parse_shape, parse_size

Listing = Literal["layer", "op", "tensor"]  # the rows of a report's table


class Options(TypedDict, total=False):
    """Each is a command-line option of the same name; `dims` is --dim, and `args` follow --. None means the default."""

    mode: str | None
    batch: int | str | None
    dims: Mapping[str, int | str] | Sequence[str] | None
    input_shape: Mapping[str, Sequence[int] | str] | Sequence[int] | Sequence[str] | str | None
    device: str | int | None
    gpus: int | str | None
    backend: str | None
    runtime: str | None
    prompt: int | str | None
    new_tokens: int | str | None
    lora: int | str | None
    quantize: str | None
    ort_optimization: str | None
    ort_arena: bool | str | None
    ort_memory_pattern: bool | str | None
    ort_memory_reuse: bool | str | None
    concurrency: int | str | None
    workers: int | str | None
    order: str | Iterable[Hashable] | None
    optimizer: str | None
    loss: str | None
    precision: str | None
    place: Mapping[str, str] | Sequence[str] | str | None
    host_memory: str | int | None
    dataset: Sequence[Any] | str | None
    by: str | None
    custom_objects: str | None
    trust: bool | None
    stage: int | str | None
    no_cache: bool | None
    verbose: bool | None
    args: Sequence[Any] | None


def merged(base: Options, changes: Options) -> Options:
    """`base` with what `changes` sets. Dimensions are merged one by one."""
    for name in changes:
        if name not in Options.__annotations__:
            nearest = get_close_matches(name, Options.__annotations__, n=1, cutoff=0)[0]
            raise FloodmarkError(f"There is no option {name!r}. The nearest is {nearest!r}.")
    given = {name: value for name, value in changes.items() if value is not None}
    if isinstance(order := given.get("order"), Iterator):  # a loaded model reads its options at every call
        given["order"] = tuple(order)
    dims = {**_pairs(base.get("dims"), "--dim", "batch=8"), **_pairs(changes.get("dims"), "--dim", "batch=8")}
    return cast(Options, {**base, **given, "dims": dims})


def for_mode(defaults: Options, mode: object) -> Options:
    """Those of a loaded model's options that still apply when a call names this mode."""
    dropped = tuple(vars(SessionOptions())) if str(mode).strip().lower() == "training" else ("optimizer", "loss")
    return cast(Options, {name: value for name, value in defaults.items() if name not in dropped})


def settings_from(options: Options) -> Settings:
    memory, dataset = options.get("host_memory"), options.get("dataset")
    dims = _pairs(options.get("dims"), "--dim", "batch=8")
    place = _pairs(options.get("place"), "--place", "embedding=cpu")
    arrays = [] if dataset is None else dataset if isinstance(dataset, list | tuple) else [dataset]
    mode = _choice(options.get("mode"), "--mode", get_args(Mode))
    prompt, new_tokens = _count(options, "prompt"), _count(options, "new_tokens")
    if (prompt or new_tokens) and mode not in (None, "generation"):
        raise FloodmarkError(f"--prompt and --new-tokens are for --mode generation, not {mode}. Leave out --mode.")
    machine, gpus = find_machine(str(options.get("device"))), _count(options, "gpus")
    return Settings().having(
        mode="generation" if prompt or new_tokens else mode,
        batch=_count(options, "batch"),
        prompt=prompt,
        new_tokens=new_tokens,
        lora=_count(options, "lora"),
        quantize=_choice(options.get("quantize"), "--quantize", get_args(Quantization)),
        dims={name: parse_count(value, f"--dim {name}", least_size(name)) for name, value in dims.items()},
        input_shapes=_input_shapes(options.get("input_shape")),
        optimizer=_name(options.get("optimizer"), "--optimizer"),
        loss=_name(options.get("loss"), "--loss"),
        precision=_name(options.get("precision"), "--precision"),
        backend=_choice(options.get("backend"), "--backend", get_args(BackendName)),
        runtime=_choice(options.get("runtime"), "--runtime", ("tensorflow", "xla", "onnxruntime")),
        ort_optimization=_choice(options.get("ort_optimization"), "--ort-optimization", get_args(Level)),
        ort_arena=_switch(options, "ort_arena"),
        ort_memory_pattern=_switch(options, "ort_memory_pattern"),
        ort_memory_reuse=_switch(options, "ort_memory_reuse"),
        concurrency=_count(options, "concurrency"),
        workers=_count(options, "workers"),
        order=_order(options.get("order")),
        stage=_count(options, "stage"),
        card=machine.card if machine else _card(options.get("device")),
        gpus=gpus or (machine.gpus if machine and machine.gpus > 1 else None),
        are_optional=bool(machine and not gpus),
        place=tuple((pattern, DEVICES[_choice(str(to), "--place", list(DEVICES))]) for pattern, to in place.items()),
        host_memory=(machine and machine.host_memory) if memory is None else parse_size(memory, "--host-memory"),
        dataset=tuple(parse_array(array, f"array {number}") for number, array in enumerate(arrays, start=1)),
    )


def arguments(options: Options) -> tuple[Any, ...]:
    """A script's words, or the example arguments of a JAX function or a PyTorch module."""
    given = options.get("args")
    if isinstance(given, str) or hasattr(given, "shape") or not isinstance(given, Iterable | None):
        raise FloodmarkError(f"args takes a list, such as ['--epochs', '3'] or [x], not {given!r:.60}.")
    return tuple(given or ())


def listing(options: Options) -> Listing:
    return cast(Listing, _choice(options.get("by"), "--by", get_args(Listing)) or "layer")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _count(options: Options, name: str) -> int | None:
    return None if (given := options.get(name)) is None else parse_count(given, _flag(name))


def _switch(options: Options, name: str) -> bool | None:
    given = options.get(name)
    return given if isinstance(given, bool | None) else _choice(given, _flag(name), ("on", "off")) != "off"


def _order(given: object) -> OrderChoice:
    if given is None or isinstance(given, str):
        return cast(OrderChoice, _choice(given, "--order", ("runtime", "minimal")) or "runtime")
    if isinstance(given, set | frozenset) or not isinstance(given, Iterable):
        raise FloodmarkError(f"order takes 'runtime', 'minimal' or a list of op nodes, not a {type(given).__name__}.")
    return tuple(given)


def _choice(given: object, flag: str, choices: Sequence[str]) -> Any:
    if given is not None and str(given).strip().lower() not in choices:
        raise FloodmarkError(f"{flag} must be {' or '.join(choices)}, not {given!r}.")
    return given and str(given).strip().lower()


def _name(given: object, flag: str) -> str | None:
    if given is not None and not (isinstance(given, str) and given.strip()):
        raise FloodmarkError(f"{flag} takes a name as Keras spells it. For anything else, compile the model with it.")
    return given and given.strip()


def _card(device: object) -> Card | None:
    if device is None or str(device).strip().lower() == HOST.name:
        return None
    if not isinstance(device, str) or looks_like_size(device):
        return card_of_size(parse_size(device, "--device"))
    return find_card(device)


def _pairs(given: object, flag: str, example: str) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return {str(name): value for name, value in (given or {}).items()}
    pairs = {}
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        name, equals, value = str(item).rpartition("=")
        if not (equals and name.strip()):
            raise FloodmarkError(f"{flag} takes NAME=VALUE, such as {example}, not {item!r}.")
        pairs[name.strip()] = value
    return pairs


def _input_shapes(given: object) -> dict[str, Shape]:
    if isinstance(given, str):
        given = [given]
    if given is None or isinstance(given, Mapping):
        named = given or {}
    elif isinstance(given, list | tuple) and all(isinstance(item, str) for item in given):
        named = {item.rpartition("=")[0].strip(): item.rpartition("=")[2] for item in given}
        if len(named) < len(given):
            raise FloodmarkError("--input-shape is given twice for one input. Name each: --input-shape INPUT=A,B,C.")
    else:
        named = {"": given}
    return {str(name): parse_shape(shape, "--input-shape (without the batch)") for name, shape in named.items()}
