"""The batches of a call whose data is absent: inputs from the model, labels from its loss, the batch as it is named."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
from keras import tree

from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.units import BITS
from floodmark.frontends.absent.parts import made_up_words, rank_taken_by, without_absent
from floodmark.frontends.absent.values import Absent, absent_in, first_absent, has_absent
from floodmark.frontends.frameworks.choice import keras_backend
from floodmark.frontends.keras import compiling, feed
from floodmark.frontends.keras.batches import DEFAULT_BATCH, Batches, Specs, unnamed_batch
from floodmark.frontends.keras.built import Built
from floodmark.frontends.source import Place
from floodmark.frontends.tracing.specs import Spec, dtype_name

_FED = WeakKeyDictionary[Any, Any]()  # by model, its last absent inputs
_GIVE_ARRAYS = "numpy", "pandas", "sklearn", "cv2", "h5py"


def _is_stream(data: list[Any], batch: int | None, is_likely: bool) -> bool:
    """Of x and y. What has labels beside it, or is cut into batches by the call, is an array."""
    x, y, *_ = data
    if not isinstance(x, Absent) or y is not None:
        return False
    return x.about.is_stream or (
        is_likely and not (batch or x.about.shape or x.about.batch or x.about.package in _GIVE_ARRAYS)
    )


def absent_batches(
    model: keras.Model,
    data: list[Any],
    batch: Any,
    steps: int | None,
    takes: Callable[[Specs], object] | None,
    validates: bool = False,
) -> Batches:
    """`takes` raises for a batch that the step does not take. It is None for a prediction, which needs no labels."""
    x, y, *_ = data
    batch = batch.about.world.size(batch) if isinstance(batch, Absent) else batch
    if streams := _is_stream(data, batch, is_likely=bool(takes or steps)):
        about, item = x.about, x.about.item
        given = item if isinstance(item, tuple) else (about.derived(about.name) if item is None else item,)
        named, length = about.batch, about.world.sizes.get(about.name)
        size = named or DEFAULT_BATCH
        samples = size * count if (count := steps or (length and about.world.size(x))) else None
    else:
        given = (x,) if y is None else (x, y)
        samples = next(filter(None, map(_rows, tree.flatten(given))), None)
        size = min(batch or feed.fixed_batch(model) or unnamed_batch(samples, steps), samples or 2**62)
        named = batch or samples or not steps
    inputs = input_specs(model, given[0], size, validates)
    specs: Specs = (inputs,)
    if takes and not _is_asking(data):
        labelled = partial(_with_labels, model, labels=given[1:], batch=size, takes=takes, may_lack_them=y is None)
        specs = feed.first_that_traces(labelled, _readings(model, inputs, given[0]))
    found = Batches([specs], samples, streams, names_batch=bool(named))
    if not streams or x.about.has_arrays:
        arrays = _arrays(given, specs, None if streams else samples)
        found.arrays, found.unsized = (arrays, ()) if samples and not streams else ((), arrays)
    return found


def _readings(model: keras.Model, inputs: Any, given: Any) -> Iterator[Any]:
    """A step of its own may make all but the first input of its network, as a diffusion model draws the times."""
    yield inputs
    if isinstance(given, Absent) and isinstance(inputs, list | tuple) and type(model).call is keras.Model.call:
        yield inputs[0]


def batch_gaps(found: Batches, place: Place) -> list[Gap]:
    problem = f"The data at {place} is absent and names no batch, so {DEFAULT_BATCH} is taken."
    return [] if found.names_batch else [Gap("absent", f"{problem} Pass it: --batch N", *place)]


def _is_asking(data: list[Any]) -> bool:
    return any(x.about.world.asked for x in absent_in(data))


def _rows(array: Any) -> int | None:
    """Where the length is known, or was given."""
    if not isinstance(array, Absent):
        return int(array.shape[0]) if getattr(array, "shape", ()) else None
    about = array.about
    rows = about.axis(0)
    return rows if type(rows) is int else None


def input_specs(model: keras.Model, given: Any, batch: int, validates: bool = False) -> Any:
    """`given` is a nest of arrays, some of them absent, or one absent value that stands for all.

    Validation data is taken to be like the training data, and all data like the first for a model that declares none.
    """
    declared = feed.declared_inputs(Built(model)) if isinstance(model, keras.Model) else None
    declared = _FED.get(model, declared) if validates or declared is None else declared
    flat, own = tree.flatten(given), [] if declared is None else tree.flatten(declared)
    if isinstance(given, dict) and own and all(feed.input_name(x) in given for x in own):
        flat, given = [given[feed.input_name(x)] for x in own], declared
    elif own and (len(flat) != len(own) or isinstance(given, dict) != isinstance(declared, dict)):
        whole = first_absent(given)
        assert whole is not None
        flat, given = [whole[feed.input_name(x) or at] for at, x in enumerate(own)], declared
    specs = [_spec(model, x, like, batch) for x, like in zip(flat, own or [None] * len(flat), strict=True)]
    _FED[model] = tree.pack_sequence_as(given, specs)
    return _FED[model]


def _spec(model: keras.Model, given: Any, declared: Any, batch: int) -> Spec:
    name = None if declared is None else feed.input_name(declared)
    if not isinstance(given, Absent):
        return Spec((batch, *given.shape[1:]), _fed_type(dtype_name(given.dtype)), name)
    about, first = given.about, _first_layer(model)
    own = None if declared is None else tuple(declared.shape)[1:]
    if shape := about.world.input_shapes.get(name or "", about.world.input_shapes.get("")):
        own = shape
    elif about.shape is not None and (own is None or all(type(x) is int for x in about.shape[1:])):
        own = (None,) * (len(about.shape) - 1)
    elif own is None:
        given_axes = about.world.axes_given(about.under("shape"), 1)
        own = (None,) * (given_axes or _rank(model))
    elif about.shape is not None and len(about.shape) != len(own) + 1:
        about = replace(about, shape=None)
    sizes = (size or about.axis(at) for at, size in enumerate(own, 1))
    shape = tuple(about.world.size(x) if isinstance(x, Absent) else x for x in sizes)
    kind = type(first).__name__
    likely = (
        "string" if kind in ("TextVectorization", "StringLookup") else "int32" if "Embedding" in kind else "float32"
    )
    stated = None if declared is None or (likely != "float32" and "float" in str(declared.dtype)) else declared.dtype
    return Spec((batch, *shape), _fed_type(about.dtype or dtype_name(stated or likely)), name)


def _fed_type(dtype: str) -> str:
    """As `fit` casts it."""
    dtype = keras.config.floatx() if "float" in dtype else dtype if dtype in BITS else "string"
    return dtype if keras_backend().has_graph_mode else dtype.replace("int64", "int32")


def _parts(model: keras.Layer) -> list[Any]:
    """Its plain layers, in their order."""
    inner = [x for x in getattr(model, "layers", ()) if not isinstance(x, keras.layers.InputLayer)]
    return [part for layer in inner for part in _parts(layer)] if inner else [model]


def _first_layer(model: keras.Layer) -> Any:
    return _parts(model)[0]


def _rank(model: keras.Layer) -> int:
    return next(filter(None, (rank_taken_by(type(x).__name__) for x in _parts(model))), 1)


def _with_labels(
    model: keras.Model,
    inputs: Any,
    labels: tuple[Any, ...],
    batch: int,
    takes: Callable[[Specs], object],
    may_lack_them: bool,
) -> Specs:
    def known(y: Any) -> Spec | None:
        shape, dtype = (y.about.shape, y.about.dtype) if isinstance(y, Absent) else (y.shape, dtype_name(y.dtype))
        if not (shape and dtype) or any(type(size) is not int for size in shape[1:]):
            return None
        return Spec((batch, *shape[1:]), _fed_type(dtype))

    def taken(data: Any) -> Specs:
        specs = data if type(data) is tuple else (data,)
        if len(specs) == 1 and not may_lack_them:
            raise ValueError("The call has labels, and its step takes none")
        takes(specs)
        return specs

    own = tree.map_structure(known, labels[:1])
    built = Built(model, data=(inputs, *own) if own and all(tree.flatten(own)) else None)
    return feed.first_that_traces(taken, feed.batches(built, inputs, feed.output_specs(model, inputs), batch))


def _arrays(given: tuple[Any, ...], specs: Specs, rows: int | None) -> tuple[Tensor, ...]:
    """Whole, or else one sample of each. An autoencoder's labels are its inputs."""
    found = []
    for role, nest, like in zip(("x", "y"), given, specs, strict=False):
        if role == "y" and nest is given[0]:
            continue
        flat, sized = tree.flatten(nest), tree.flatten(like)
        for array, spec in zip(flat if len(flat) == len(sized) else flat[:1] * len(sized), sized, strict=True):
            own = array.about.dtype if isinstance(array, Absent) else dtype_name(array.dtype)
            name = array.about.name if isinstance(array, Absent) and not rows else role
            found.append(
                Tensor(name or role, (rows or 1, *spec.shape[1:]), own if own in BITS else spec.dtype, "dataset")
            )
    return tuple(found)


def present_options(options: dict[str, Any]) -> dict[str, Any]:
    """Of `fit` and its kind, without those absent values that take no memory."""
    kept = "x", "y", "validation_data", "batch_size"
    found = {key: x for key, x in options.items() if key in kept or not has_absent(x)}
    return found | {"callbacks": without_absent(options.get("callbacks"))}


def compile_options(model: keras.Model, arguments: Any, options: Any) -> tuple[dict[str, Any], list[str]]:
    """With none absent, and the reasons why the step may then need more."""
    given, reasons = dict(zip(("optimizer", "loss"), arguments, strict=False)) | options, []
    for name, value in given.items():
        if (absent := first_absent(value)) is None:
            continue
        if name in ("optimizer", "loss"):
            given[name] = "adam" if name == "optimizer" else compiling.likely_loss(model)
            problem = f"The {name} is absent, for want of {absent.about.cause}"
            reasons.append(f"{problem}, and {compiling.loss_name(given[name])} stands in for it. Have that at hand.")
        else:
            given[name] = without_absent(value)
    return given, reasons


def _size_named(name: str, data: Absent) -> int:
    size = data.about.derived(name, is_number=True)
    return data.about.world.size(size) if isinstance(size, Absent) else int(size)


def adapt(layer: Any, name: str, data: Absent) -> None:
    """A vocabulary is taken at its limit. Without one, its size is asked for. Other statistics take no memory."""
    if hasattr(layer, "num_bins"):
        layer.adapt(np.arange(layer.num_bins, dtype="float32"))
    elif isinstance(layer, keras.utils.FeatureSpace):
        kinds = np.array(made_up_words(_size_named(name, data)))
        columns = {key: kinds if x.dtype == "string" else kinds.astype(x.dtype) for key, x in layer.features.items()}
        layer.adapt(sys.modules["tensorflow"].data.Dataset.from_tensor_slices(columns))
    elif hasattr(layer, "set_vocabulary"):
        config = layer.get_config()
        count = config["max_tokens"] or _size_named(name, data)
        words = made_up_words(max(count - len(layer.get_vocabulary()), 1))
        weights = {"idf_weights": np.ones(len(words))} if config["output_mode"] == "tf_idf" else {}
        layer.set_vocabulary(
            list(map(int, words)) if isinstance(layer, keras.layers.IntegerLookup) else words, **weights
        )
