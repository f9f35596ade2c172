"""Makes the JSON Schema of every command's output. `python -m floodmark.report.schema` writes it to schema.json."""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from floodmark.analyzer.graph.ops import Category
from floodmark.analyzer.hardware.devices import DeviceName
from floodmark.report.record import GapRow, Json, Natural, Range, Record, Row, about

_DESCRIPTION = (
    "Sizes are integers, in bytes, and may exceed 2^53. Later versions may add keys under the same schema number. "
    "The other commands' outputs are under $defs: solve, advise, compare, diagnose and devices."
)


class Output(Row):
    schema: Literal[1]


class Answer(Output, kw_only=True):
    complete: Annotated[bool | None, about("As in a report, and of every report that the answer rests on.")] = None


class CardRow(Row):
    name: str
    capacity_bytes: Natural
    fits: bool | None
    largest_batch: Annotated[Natural | None, about("An estimate. Null where the batch cannot vary.")]


class Solve(Answer):
    target: str = msgspec.field(name="for")
    value: Annotated[int | str | None, about("A size or a card's name; null where nothing fits.")]
    report: Annotated[Record | None, about("The analysis at that value.")]
    limited_by: Annotated[Literal["memory", "model"] | None, about("For a size: what ends it.")] = None
    smaller_that_fail: Annotated[Range | None, about("The first and last of smaller sizes that do not fit.")] = None
    memory_allows: Annotated[Natural | None, about("Where the model's positions end first.")] = None
    cards: Annotated[list[CardRow] | None, about("For a device: today's common cards, the smallest first.")] = None


class Change(Row):
    title: str
    layers: list[str]
    peak_bytes: Annotated[Natural, about("After the change.")]
    saved_bytes: int
    fits: bool | None
    cost: str
    code: str
    time_ratio: Annotated[float, about("The estimated time for each sample, over that before.")] = 1
    alters_results: bool = False
    file: Annotated[str | None, about("For a program, with `line`: the call to change.")] = None
    line: Natural | None = None


class Budget(Row):
    peak_bytes: Natural
    time_ratio: float
    recomputed_layers: Natural


class Advise(Answer):
    peak_bytes: Natural
    advice: Annotated[list[Change], about("Best first.")]
    curve: Annotated[tuple[Budget, ...], about("The best recomputation, estimated for budgets from high to low.")] = ()


class LayerChange(Row):
    name: str
    change_bytes: int


class Compare(Answer):
    before: Record
    after: Record
    peak_change_bytes: int
    growth_bytes: Annotated[int, about("That change, less what other names alone can cause; or that of the need.")]
    passes: bool | None
    layers: Annotated[list[LayerChange], about("Those that hold more or less at the peak, the largest change first.")]
    max_growth_bytes: Natural | None = None
    required_change_bytes: int | None = None


class Diagnose(Answer):
    failed_bytes: Annotated[Natural | None, about("Null where the log gives no size.")]
    device: DeviceName
    failed_layers: list[str]
    cause: Category | Literal["environment"] | None
    cause_layers: list[str]
    explanation: list[str]
    fits: bool | None = None
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    gaps: tuple[GapRow, ...] = ()
    reason: Annotated[str | None, about("Why the request failed; null where the figures do not settle it.")] = None
    framework: str | None = None
    vendor: str | None = None
    figures: Annotated[dict[str, int | None], about("Those that the log gives.")] = {}  # noqa: RUF012
    buffers: tuple[Json, ...] = ()
    next_steps: tuple[str, ...] = ()


class Card(Row):
    name: str
    capacity_bytes: Natural
    compute_capability: str
    reserve_bytes: Natural


class Devices(Output):
    devices: list[Card]


def schema() -> Json:
    commands = Solve, Advise, Compare, Diagnose, Devices
    _, parts = msgspec.json.schema_components((Record, *commands))
    for command in commands:
        parts[command.__name__.lower()] = parts.pop(command.__name__)
    whole = {"$schema": "https://json-schema.org/draft/2020-12/schema", **parts.pop("Record")}
    whole |= {"title": whole["description"], "description": _DESCRIPTION}
    whole |= {"if": {"properties": {"mode": {"const": "generation"}}}}
    whole |= {"then": {"required": ["prompt", "new_tokens", "cache_bytes_per_token"]}, "$defs": parts}
    return dict(json.loads(json.dumps(whole).replace('"#/$defs/Record"', '"#"')))


if __name__ == "__main__":
    text = json.dumps(schema()).replace('}, "', '},\n"')  # a line for each key, so that a change reads well
    Path(__file__).with_suffix(".json").write_text(text + "\n")
