"""What a summary says: rows and totals, as printed."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from floodmark.analyzer.errors import FloodmarkError

Dims = tuple[int | None, ...]  # None where the size is open

PRINT_WIDER = "Print it again in a wide terminal, with model.summary(line_length=160)."

_LINK = re.compile(r"""([^\s,'"\[\]\u2026][^,'"\[\]\u2026]*)(\[)?(?:(\d{1,9})\]?(?:\[(\d{1,9})\]?)?)?""")
_COUNT = re.compile(r"-?\d[\d,]{0,40}")


@dataclass(frozen=True)
class Link:
    """An entry of "Connected to": an output of one call of a layer."""

    name: str
    cut: bool
    call: int | None = 0  # None where it was cut off
    output: int = 0


@dataclass(eq=False)
class Row:
    name: str
    type: str
    shapes: list[Dims]  # one for each output, without the batch; none for "multiple" or "?"
    params: int | None  # None where the column cut it
    links: list[Link] = field(default_factory=list)
    count_start: str = ""  # what is left of a count that was cut, with its commas
    batch: int | None = None
    trainable: bool | None = None
    name_cut: bool = False
    type_cut: bool = False
    shape_cut: bool = False  # the first shape lacks its end, perhaps in the middle of a number
    open_ended: bool = False  # and that cut fell between two numbers
    inside: list[Row] = field(default_factory=list)  # the rows of a nested model, where they were printed

    def __str__(self) -> str:
        return f"{self.name} ({self.type})" if self.type else self.name


@dataclass
class Table:
    name: str = ""
    rows: list[Row] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)  # "total", "trainable", "non-trainable", "optimizer"
    sizes: dict[str, float] = field(default_factory=dict)  # the bytes that are printed beside the totals
    unread: list[str] = field(default_factory=list)  # lines that look like rows, and cannot be read

    @property
    def parameters(self) -> int:
        return sum(row.params or 0 for row in self.rows)


def read_row(label: str, shape: str, params: str, links: str = "", trainable: str = "") -> Row:
    """A row from the text of its cells."""
    name, bracket, kind = label.rpartition("(") if "(" in label else (label, "", "")
    name, count = name.strip(), _COUNT.match(params)
    row = Row(
        name=_name(name.rstrip("\u2026")),
        type=kind.strip(" )\u2026"),
        shapes=[],
        params=int(count[0].replace(",", "")) if count and "\u2026" not in params else None,
        count_start=count[0] if count else "",
        links=[_link(*parts) for parts in _LINK.findall(links) if parts[0] != "-"],
        trainable={"Y": True, "N": False}.get(trainable),
        name_cut=not bracket or name.endswith("\u2026"),
        type_cut=not kind.endswith(")"),
    )
    _read_shapes(row, shape)
    return row


def _link(name: str, bracket: str, call: str, output: str) -> Link:
    return Link(_name(name), not bracket, int(call) if call else None, int(output or 0))


def _name(printed: str) -> str:
    """Keras 2 allowed spaces and slashes."""
    return printed.strip().replace(" ", "_").replace("/", "_")


def _read_shapes(row: Row, text: str) -> None:
    for inner, closed in re.findall(r"\(([^()]*)(\)?)", text):
        if row.shapes and not closed:
            row.shapes.append(row.shapes[-1])  # all that is known is that there is a further output
            return
        inner, ellipsis, _ = inner.partition("\u2026")
        words = [word.strip() for word in inner.split(",")]
        dims = [_read_size(row, word) for word in words if word]
        if not row.shapes:
            row.batch = dims[0] if dims else None
            row.shape_cut = bool(ellipsis) or not closed
            row.open_ended = row.shape_cut and not words[-1]
        row.shapes.append(tuple(dims[1:]))


def _read_size(row: Row, word: str) -> int | None:
    if "None".startswith(word) or word in ("?", "null", "NULL"):
        return None
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}L?", word):  # Python 2 printed 28L
        raise FloodmarkError(f"The output shape of {row} holds {word[:40]!r}, where a size above zero is needed.")
    return int(word.rstrip("L"))
