"""Finds the tables in a text: Keras 3's boxes, and the plain columns of Keras 1 and 2, cut or wrapped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.files.formats import PYTORCH_WAYS
from floodmark.frontends.summary.lines import HEADER, RULE, table_lines
from floodmark.frontends.summary.table import Row, Table, read_row

MAX_ROWS = 5_000
MAX_DEPTH = 8
MAX_LINKS = 50_000
MAX_ROW_TEXT = 20_000  # characters; some 700 connections

_TITLE = re.compile(r"""Model:\s*["\u201c]([^"\u201d]*)""")
_TOTAL = re.compile(
    r"(Total|Non-trainable|Trainable|Optimizer) params:\s*(-?\d[\d,]{0,40})(?: \((\d{1,9}\.\d+) ([KMGTP]?)B)?",
    re.IGNORECASE,
)
_LIKE_A_ROW = re.compile(r"\S{1,200} \(\w{1,60}\)?[\s|]{1,200}\[?\(None")
_PYTORCH = re.compile(r"Layer \(type:depth-idx\)|Forward/backward pass size|\w-\d{1,6} {1,99}\[-1, ")
_SHAPE_START = re.compile(r"(?<=[\s)])(?:[\[(]{1,3}(?:None|NULL|null|\d|\?|\))|\{'|multiple\s|\?\s)")
_COUNT = re.compile(r"(?<=[\s)])-?\d(?:[\d,]*[\d\u2026])?(?: \((?:unused|unbuilt)\))?(?=\s|$)")
_LABEL_REST = re.compile(r"[^\s\[\]'(),]*(?: ?\(\w*\)?|\))?(?=\s|$)")
_SHAPE_REST = re.compile(r"[\sNone\d,()\[\]]*")
_WHOLE_LINK = re.compile(r"\S+\[\d+\]\[\d+\]")
_MOST_WORDS = 8  # of a name and its type
_LONGEST_SHAPE = 1000
_LINKS_COLUMN = 20  # a line indented further holds no part of a name


@dataclass
class _Cells:
    """A row while its lines are being gathered."""

    depth: int
    label: str
    shape: str
    params: str
    links: str = ""
    trainable: str = ""


def parse_tables(text: str) -> list[Table]:
    """Every table with rows, in order."""
    if _PYTORCH.search(text):
        raise FloodmarkError(f"This is the summary of a PyTorch model. {PYTORCH_WAYS}")
    reader = _Reader()
    for line in table_lines(text):
        reader.read(line)
    reader.end_row()
    return [table for table in reader.tables if table.rows]


class _Reader:
    def __init__(self) -> None:
        self.tables = [Table()]
        self._columns = ["label", "shape", "params", "links"]
        self._headed = False
        self._cells: _Cells | None = None
        self._rows = self._links = 0

    def read(self, line: str) -> None:
        if line.strip() == RULE:
            self.end_row()
        elif header := HEADER.search(line):
            self._start_table(line[header.start() :])
        elif title := _TITLE.search(line):
            self._end_table()
            self.tables[-1].name = title[1]
        elif totals := _TOTAL.findall(line):
            self.end_row()
            self._headed = False
            for kind, count, size, unit in totals:
                if size:
                    self.tables[-1].sizes.setdefault(kind.lower(), float(size) * 1024 ** " KMGTP".find(unit or " "))
                self.tables[-1].totals.setdefault(kind.lower(), int(count.replace(",", "")))
        elif "|" in line.strip().strip("|"):
            for cells in self._split_box(line):
                self._read_box(cells)
        elif line.strip("| "):
            self._read_plain(line)
        if self._cells and sum(len(str(cell)) for cell in vars(self._cells).values()) > MAX_ROW_TEXT:
            raise FloodmarkError(f"A row of the summary is past the limit of {MAX_ROW_TEXT:,} characters.")

    def end_row(self) -> None:
        cells, self._cells = self._cells, None
        if cells is None:
            return
        row = read_row(cells.label, cells.shape, cells.params, cells.links, cells.trainable)
        self._rows += 1
        self._links += len(row.links)
        if self._rows > MAX_ROWS or self._links > MAX_LINKS or cells.depth > MAX_DEPTH:
            raise FloodmarkError(
                f"The summary is past the limit of {MAX_ROWS:,} rows, {MAX_LINKS:,} connections or "
                f"{MAX_DEPTH} levels of nesting. Give the model itself."
            )
        rows: list[Row] = self.tables[-1].rows
        for _ in range(cells.depth):
            rows = rows[-1].inside if rows else rows
        rows.append(row)

    def _end_table(self) -> None:
        self.end_row()
        if self.tables[-1].rows or self.tables[-1].totals:
            self.tables.append(Table())

    def _start_table(self, header: str) -> None:
        if not self._headed and not self.tables[-1].totals:
            self._cells = None
            self.tables[-1].rows.clear()  # prose that looked like rows
        self._end_table()
        self._headed = True
        self._columns = ["label", "shape", "params"]
        self._columns += ["links"] * ("Conn" in header) + ["trainable"] * bool(re.search(r"[\s|]T[r\u2026]", header))

    def _split_box(self, line: str) -> Iterator[dict[str, str]]:
        """One line's cells, or those of several lines whose breaks were lost."""
        cells = line.strip().removeprefix("|").removesuffix("|").split("|")
        for start in range(0, len(cells), len(self._columns) + 1):
            yield dict(zip(self._columns, cells[start : start + len(self._columns)], strict=False))

    def _read_box(self, cells: dict[str, str]) -> None:
        indent, corner, label = cells["label"].rpartition("\u2514")
        texts = {column: text.strip() for column, text in {**cells, "label": label}.items()}
        if texts.get("params", "").removeprefix("-")[:1].isdigit() and re.match(r"[\[({?]|multiple", texts["shape"]):
            self.end_row()
            self._cells = _Cells(max(1, len(indent) // 3) if corner else 0, **texts)
        elif texts.get("params") and texts["shape"].startswith(("(None", "[(None")):
            self.tables[-1].unread.append(" ".join(texts.values()))
        elif self._cells:
            for column in ("label", "shape", "links"):
                setattr(self._cells, column, f"{getattr(self._cells, column)} {texts.get(column, '')}".strip())

    def _read_plain(self, line: str) -> None:
        depth = len(line.lstrip()) - len(line.lstrip().lstrip("|"))
        cells = self._row_start(line.strip().strip("|").strip(), depth)
        if cells:
            self.end_row()
            if self.tables[-1].totals and not self._headed:
                self._end_table()
            self._cells = cells
        elif self._headed and _LIKE_A_ROW.match(line.strip("| ")):
            self.tables[-1].unread.append(line)
        elif self._cells:
            _continue_row(self._cells, line.replace("|", " "), "links" in self._columns)

    def _row_start(self, line: str, depth: int) -> _Cells | None:
        start = _SHAPE_START.search(line)
        counts = list(_COUNT.finditer(line, start.end())) if start else []
        if not start or not counts:
            return None
        label, count = line[: start.start()].strip(), counts[-1]
        ends_earlier_label = label.endswith(")") and "(" not in label
        shape, rest = line[start.start() : count.start()].strip(), line[count.end() :].split()
        is_prose = len(label.split()) > _MOST_WORDS or not re.fullmatch(
            r"multiple|[\sNoneULul?\d,()\[\]\u2026-]*|\{.*", shape
        )
        if ends_earlier_label or is_prose or not (self._headed or re.fullmatch(r"\S+ \(\w*\)?", label)):
            return None
        trainable = rest.pop() if rest and rest[-1] in ("Y", "N") else ""
        links = " ".join(rest) if "links" in self._columns else ""
        return _Cells(depth, label, shape, count[0], links, trainable)


def _continue_row(cells: _Cells, line: str, has_links: bool) -> None:
    """Shares out a further line of a row by what each cell still lacks, since a paste may have lost the columns."""
    rest = line.strip()
    indented = len(line) - len(line.lstrip()) > _LINKS_COLUMN
    quoted_links = cells.links.startswith("[")
    if cells.links and not quoted_links:  # before Keras 2.7, cells were cut, and each link had a line
        if indented or _WHOLE_LINK.fullmatch(rest) or not cells.links.endswith("]"):
            whole = indented or cells.links.endswith("]")
            cells.links += f",{rest}" if whole else rest
        return
    if not cells.label.endswith(")") and not indented and (part := _LABEL_REST.match(rest)):
        cells.label += part[0]
        rest = rest[part.end() :].lstrip()
    if len(cells.shape) < _LONGEST_SHAPE and _is_open(cells.shape) and (part := _SHAPE_REST.match(rest)):
        taken = _until_closed(cells.shape, part[0])
        cells.shape += taken.strip()
        rest = rest[len(taken) :].strip()
    if quoted_links and (digits := re.match(r"\d+(?=\s|$)", rest)):  # the column holds seven
        cells.params += digits[0]
        rest = rest[digits.end() :].lstrip()
    if has_links and (not cells.links.endswith(("']", "[]")) if quoted_links else _WHOLE_LINK.fullmatch(rest)):
        cells.links += rest


def _is_open(text: str) -> bool:
    return text.count("(") + text.count("[") > text.count(")") + text.count("]")


def _until_closed(shape: str, more: str) -> str:
    more = re.split(r"\s{2}", more)[0][:200]
    ends = (end for end in range(1, len(more)) if more[end - 1] in ")]" and not _is_open(shape + more[:end]))
    return more[: next(ends, len(more))]
