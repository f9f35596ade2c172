"""One reading of a pasted summary, with everything that it assumes put into words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.gaps import Gap
from floodmark.analyzer.graph.ops import Shape
from floodmark.frontends.files.formats import refuse_too_many_layers
from floodmark.frontends.summary import totals
from floodmark.frontends.summary.activations import choose_activations, loss_of
from floodmark.frontends.summary.ellipsis import restore_cut_counts
from floodmark.frontends.summary.geometry import quotient
from floodmark.frontends.summary.overflow import restore_counts
from floodmark.frontends.summary.planner import Context, plan
from floodmark.frontends.summary.spec import BACKBONE, STAND_IN, Layer, Network, Reading
from floodmark.frontends.summary.table import Dims, Row, Table
from floodmark.frontends.summary.weighted import RECURRENT

_LISTED = 4


@dataclass
class Plan:
    """All that it takes to build the model."""

    name: str
    network: Network
    input_shapes: dict[str, Shape]
    resized: bool  # the inputs are not those that the summary was printed for
    batch: int | None
    optimizer: str
    optimizer_is_told: bool
    losses: list[str]
    assumptions: list[str]
    warnings: list[str]
    gaps: list[Gap]


class Summary:
    """Of several tables, the largest is the model, and the others may be its parts."""

    def __init__(self, tables: list[Table]) -> None:
        restored = [restore_cut_counts(table) for table in tables]
        self._table = table = max(reversed(tables), key=lambda table: table.parameters)
        self._others = {other.name: other for other in tables if other is not table}
        self._notes = restored[tables.index(table)]
        if not any(row.shapes for row in table.rows):
            raise FloodmarkError(
                'The summary has no output shapes, only "multiple" or "?", as for a subclassed or unbuilt model. '
                "Give the model itself (FILE.py:FUNCTION with --input-shape), or call it on a keras.Input and print it."
            )
        refuse_too_many_layers("The summary", (row.type for row in table.rows))
        self._notes += restore_counts(table) + totals.tie_head(table)
        self._warnings = totals.check_rows(table)
        self.weight_width = totals.bytes_per_parameter(table)
        if len(tables) > 1:
            self._notes.append(f"The text has {len(tables)} summaries. This is the largest, {table.name or 'unnamed'}.")
        self._channels_first = _is_channels_first(table.rows)
        self._rows = [_channels_last(row) for row in table.rows] if self._channels_first else table.rows
        if self._channels_first:
            self._notes.append("The summary has its channels first. They are last here, and in --input-shape.")

    def read(self, reading: Reading, given: Mapping[str, Shape], on_gpu: bool = False) -> Plan:
        table = self._table
        network = plan(
            self._rows, Context(reading, given, self._others, confirmed=totals.printed_total(table) == table.parameters)
        )
        network = _without_unread_inputs(network)
        totals.freeze(network, table)
        choose_activations(network, reading, on_gpu=on_gpu)
        shapes = _input_shapes(network, given)
        printed = {call.layer.name: call.shapes[0] for call in network.inputs}
        resized = any(_contradicts(shapes[name], shape) for name, shape in printed.items())
        layers = list(_all_layers(network))
        assumptions = [*self._notes, *dict.fromkeys(network.notes), *_assumptions(layers)]
        if any(None in shape for shape in printed.values()) and any("strides" in x.spec.core.options for x in layers):
            assumptions.append("With open sizes, convolutions are taken to keep a size, and pooling to halve it.")
        if resized:
            assumptions.append("The summary was printed for another input shape; its layers are applied to this one.")
        told = totals.optimizer_of(table)
        return Plan(
            table.name,
            network,
            shapes,
            resized,
            batch=table.rows[0].batch,
            optimizer=told or ("sgd" if reading == "light" else "adam"),
            optimizer_is_told=told is not None,
            losses=[loss_of(network.calls[index], reading) for index in network.outputs()],
            assumptions=assumptions,
            warnings=self._warnings,
            gaps=list(_gaps(table, layers)),
        )


def _without_unread_inputs(network: Network) -> Network:
    """Such as the text in front of a TextVectorization."""
    readers = network.readers()
    kept = [index for index, call in enumerate(network.calls) if call.inputs or readers[index]]
    place = {index: new for new, index in enumerate(kept)}
    calls = [network.calls[index] for index in kept]
    return replace(network, calls=[replace(c, inputs=tuple((place[i], n) for i, n in c.inputs)) for c in calls])


def _input_shapes(network: Network, given: Mapping[str, Shape]) -> dict[str, Shape]:
    printed = {call.layer.name: call.shapes[0] for call in network.inputs}
    if unknown := [name for name in given if name and name not in printed]:
        raise FloodmarkError(f"The summary has no input named {unknown[0]}. Its inputs are: {', '.join(printed)}.")
    shapes = {name: given.get(name, given.get("", shape)) for name, shape in printed.items()}

    def option(name: str) -> str:
        sizes = ",".join(str(size or "N") for size in printed[name])
        return f"--input-shape {name}={sizes}" if len(printed) > 1 else f"--input-shape {sizes}"

    if unsized := [name for name, shape in shapes.items() if None in shape or len(shape) != len(printed[name])]:
        problem = "does not tell every size of its input" if None in shapes[unsized[0]] else "has other axes"
        raise FloodmarkError(f"The summary {problem}. Pass {' '.join(map(option, unsized))}, with a number for each N.")
    return {name: tuple(size or 0 for size in shape) for name, shape in shapes.items()}


def _contradicts(shape: Shape, printed: Dims) -> bool:
    return any(other not in (size, None) for size, other in zip(shape, printed, strict=True))


def _is_channels_first(rows: list[Row]) -> bool:
    """A convolution's parameters are a multiple of its filters, which shows the axis that holds them."""
    convolutions = [row for row in rows if row.type in ("Conv2D", "Convolution2D") and row.shapes and not row.shape_cut]
    counts = [(row.params or 0, row.shapes[0]) for row in convolutions if len(row.shapes[0]) == 3]
    first, last = (all(quotient(params, shape[axis]) for params, shape in counts) for axis in (0, -1))
    return first and not last


def _channels_last(row: Row) -> Row:
    return replace(row, shapes=[(*shape[1:], shape[0]) if len(shape) == 3 else shape for shape in row.shapes])


def _all_layers(network: Network) -> Iterator[Layer]:
    for layer in network.layers:
        yield layer
        if layer.spec.network:
            yield from _all_layers(layer.spec.network)


def _assumptions(layers: list[Layer]) -> Iterator[str]:
    yield (
        "A summary shows no activations. Hidden layers are taken to use ReLU, and outputs softmax or sigmoid; "
        "the range goes from none to SiLU."
    )
    if any(layer.spec.core.type in RECURRENT for layer in layers):
        yield "Recurrent layers are taken to have their defaults; the range covers dropout, or on a GPU losing cuDNN."
    for layer in layers:
        spec = layer.spec.core
        if spec.type == BACKBONE:
            yield f"By its parameter count, {layer.name} is taken to be keras.applications.{spec.options['name']}."
    if wrapped := [f"{x.name}: {x.spec.core.type}" for x in layers if x.spec.inner and x.spec.core.type != BACKBONE]:
        yield f"By their shapes and counts, the wrappers are taken to hold these layers: {_listed(wrapped)}."
    if attention := [x for x in layers if x.spec.type == "MultiHeadAttention"]:
        heads = [f"{layer.name}: {layer.spec.options['num_heads']}" for layer in attention]
        yield f"The number of attention heads is not printed; the range covers fewer and more than {_listed(heads)}."
    if plain := [x.name for x in layers if x.spec.type == STAND_IN and not x.params]:
        yield f"These are taken to make their output and little else: {_listed(plain)}."


def _gaps(table: Table, layers: list[Layer]) -> Iterator[Gap]:
    if totals.printed_total(table) is None:
        yield Gap("data", "The summary has no totals, so a missing row would go unnoticed. Paste it to its end.")
    if opaque := [f"{x.name} ({x.printed_type})" for x in layers if x.spec.type == STAND_IN and x.params]:
        reason = (
            f"The summary does not show the inside of {_listed(opaque)}. The weights are exact, but the tensors inside "
            "are a guess, and the range is wide. Give the model itself, or paste a nested model's summary too."
        )
        yield Gap("unmodelled", reason)


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
