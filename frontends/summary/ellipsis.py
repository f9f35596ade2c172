"""Restores parameter counts that a narrow column cut, as in 2,506,17..., where the total leaves one way to do so."""

from collections.abc import Iterator

from floodmark.frontends.summary import rules
from floodmark.frontends.summary.geometry import USUAL_KERNELS
from floodmark.frontends.summary.table import Row, Table
from floodmark.frontends.summary.totals import printed_total
from floodmark.frontends.summary.weighted import RECURRENT

_MOST_COUNTS = 200  # of one row; with more, it can only be given what the others leave
_MOST_SUMS = 5_000
_MOST_CUT = 500
_MOST_WIDTHS = 64


def restore_cut_counts(table: Table) -> list[str]:
    """Changes the table, and gives the notes. What is not settled stays unknown."""
    total = printed_total(table)
    return [] if total is None else list(_restore(table.rows, total))


def _restore(rows: list[Row], total: int) -> Iterator[str]:
    cut = [row for row in rows if row.params is None]
    if 0 < len(cut) <= _MOST_CUT:
        widths = list(dict.fromkeys(filter(None, map(_width, rows))))[:_MOST_WIDTHS]
        rest = total - sum(row.params or 0 for row in rows)
        options = {row: _counts(row, widths, total) if len(cut) > 1 else None for row in cut}
        ways = _ways(options, rest) or [way for tied in _tied(rows, widths) for way in _ways(options, rest + tied)]
        if len(ways) == 1:
            for row, count in ways[0].items():
                row.params = count
            more = f", and {len(cut) - 1} more likewise" * (len(cut) > 1)
            yield f"The count of {cut[0]} was cut off. By the total it is {cut[0].params:,}{more}."
    for row in rows:
        if row.inside and row.params:
            yield from _restore(row.inside, row.params)


def _ways(options: dict[Row, set[int] | None], rest: int) -> list[dict[Row, int]]:
    """Those in which the rows add up to `rest`, or enough of them to show that there are several."""
    free = [row for row, counts in options.items() if counts is None]
    if len(free) > 1:
        return []
    sums: dict[int, list[tuple[int, ...]]] = {0: [()]}
    listed = {row: counts for row, counts in options.items() if counts is not None}
    for counts in listed.values():
        longer: dict[int, list[tuple[int, ...]]] = {}
        for so_far, ways in sums.items():
            for count in counts:
                if so_far + count <= rest and len(known := longer.setdefault(so_far + count, [])) < 2:
                    known += [(*way, count) for way in ways]
            if len(longer) > _MOST_SUMS:
                return []
        sums = longer
    return [
        dict(zip(listed, way, strict=True)) | dict.fromkeys(free, rest - so_far)
        for so_far, ways in sums.items()
        if (_completes(free[0], rest - so_far) if free else so_far == rest)
        for way in ways
    ]


def _completes(row: Row, count: int) -> bool:
    printed = f"{count:,}"
    return printed.startswith(row.count_start) and printed != row.count_start


def _counts(row: Row, widths: list[int], total: int) -> set[int] | None:
    """What a row of its class may have. None where that is too open to list."""
    width, name = _width(row), rules.classes(row)[0]
    if not width:
        return None
    if exact := {count for before in widths for count in _formulas(row, name, before, width) if _completes(row, count)}:
        return exact
    if name not in ("Dense", "Embedding", *RECURRENT) and not name.startswith("Conv"):
        return None
    start, counts = int(row.count_start.replace(",", "") or 0), set[int]()
    for missing in range(1, len(str(total))):  # such a layer has as many weights for each of its outputs
        low, high = start * 10**missing, min((start + 1) * 10**missing, total + 1)
        multiples = range(low + -low % width, high, width) if _completes(row, low) else range(0)
        if multiples[_MOST_COUNTS:]:
            return None
        counts.update(multiples)
    return counts


def _formulas(row: Row, name: str, before: int, width: int) -> list[int]:
    """For an input of the width `before`."""
    if name in ("Dense", "TimeDistributed") or row.type.startswith("ReversibleEmb"):
        return [(before + bias) * width for bias in (0, 1)]
    if name in RECURRENT:
        gates, biases = RECURRENT[name]
        return [gates * width * (before + width + bias) for bias in biases]
    if name == "Bidirectional":
        return [2 * count for inner in RECURRENT for count in _formulas(row, inner, before, width // 2)]
    if name == "MultiHeadAttention":  # its heads together are as wide as its output, or each of them is
        return [heads * width * (4 * width + 3 * bias) + bias * width for heads in range(1, 17) for bias in (0, 1)]
    if name.startswith("Conv") and "LSTM" not in name:
        rank = len(row.shapes[0]) - 1
        return [(side**rank * before + bias) * width for side in USUAL_KERNELS for bias in (0, 1)]
    return []


def _tied(rows: list[Row], widths: list[int]) -> set[int]:
    """What the last layer may share with an earlier one, which the total counts once."""
    head = next((row for row in reversed(rows) if row.params != 0), None)
    if head is None or not (words := _width(head)):
        return set()

    def has(count: int) -> bool:
        return _completes(head, count) if head.params is None else head.params == count

    return {words * width for width in widths if has(words * width) or has(words * (width + 1))}


def _width(row: Row) -> int | None:
    return row.shapes[0][-1] if row.shapes and row.shapes[0] and not row.shape_cut else None
