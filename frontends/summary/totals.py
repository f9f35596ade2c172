"""What the lines under a table tell: whether rows are missing, which are frozen, and the optimizer."""

from floodmark.analyzer.errors import FloodmarkError
from floodmark.frontends.summary.spec import BACKBONE, NESTED, STAND_IN, Layer, Network
from floodmark.frontends.summary.table import PRINT_WIDER, Table

_OPTIMIZER_BY_SLOTS = ("sgd", "rmsprop", "adam")
_COUNTERS = 8  # an optimizer's own scalars: the iteration, the learning rate, a loss scale


def printed_total(table: Table) -> int | None:
    """The model's parameters, without the optimizer's."""
    totals, rows = table.totals, table.parameters
    candidates = []
    if "trainable" in totals and "non-trainable" in totals:
        candidates.append(totals["trainable"] + totals["non-trainable"])
    if "total" in totals:
        candidates.append(totals["total"] - totals.get("optimizer", 0))
        trainable = totals.get("trainable", rows)
        if len(totals) < 3 and any(0 < candidates[-1] - rows - n * trainable <= _COUNTERS for n in (1, 2)):
            return rows  # the paste ends before the optimizer's line
    return rows if rows in candidates else next(iter(candidates), None)


def check_rows(table: Table) -> list[str]:
    """Gives the warnings."""
    if table.unread:
        row = " ".join(table.unread[0].split())[:120]
        raise FloodmarkError(f"This row of the summary cannot be read: {row!r}. Paste it unedited. {PRINT_WIDER}")
    total = printed_total(table)
    if unknown := [row for row in table.rows if row.params is None]:
        raise FloodmarkError(
            f"The parameter count of {unknown[0]} is cut off, and the totals do not settle it. {PRINT_WIDER}"
        )
    if total is None:
        return []
    counts = f"The rows hold {table.parameters:,} parameters, and the summary's total is {total:,}"
    if total > table.parameters:
        raise FloodmarkError(f"{counts}. Rows are missing or were changed: paste the whole summary.")
    return [f"{counts}. Rows may share weights; each is counted with its own."] if total < table.parameters else []


def tie_head(table: Table) -> list[str]:
    """Keras prints a tied head's weights in its row too, and once in the total. Changes the table; gives the notes."""
    excess = table.parameters - (printed_total(table) or table.parameters)
    widths = {shape[-1] for row in table.rows for shape in row.shapes if shape}
    for row in reversed(table.rows[1:]) if excess > 0 else ():
        words = row.shapes[0][-1] if row.shapes and row.shapes[0] else None
        is_its_matrix = words and excess % words == 0 and excess // words in widths
        if is_its_matrix and row.params and excess <= row.params <= table.parameters - excess:
            row.params -= excess
            row.type = "TiedHead" if row.type == "Dense" else row.type  # a Dense would need a kernel of its own
            return [f"By the total, {row.name} shares {excess:,} weights with an earlier layer."]
    return []


def bytes_per_parameter(table: Table) -> float | None:
    """By the sizes that are printed since Keras 2.13."""
    own = {"trainable", "non-trainable"}  # Keras 3's total has the optimizer's too
    kinds = own if own <= table.sizes.keys() else table.sizes.keys() & {"total"}
    count = sum(table.totals[kind] for kind in kinds)
    return sum(table.sizes[kind] for kind in kinds) / count if count > 0 else None


def optimizer_of(table: Table) -> str | None:
    """By how many slots it keeps for each trainable parameter."""
    state, trainable = table.totals.get("optimizer", 0), table.totals.get("trainable")
    if not trainable or state <= _COUNTERS:  # plain SGD, or any optimizer of a model that was loaded and not trained
        return None
    return _OPTIMIZER_BY_SLOTS[min(round(state / trainable), 2)]


def freeze(network: Network, table: Table) -> None:
    """Freezes layers until the printed number is left to train: one layer, the embeddings, or from the first on."""
    layers = [layer for layer in network.layers if _trainable(layer)]
    excess = sum(map(_trainable, layers)) - table.totals.get("trainable", table.parameters)
    if excess <= 0 or printed_total(table) != table.parameters:
        return
    embeddings = [layer for layer in layers if layer.spec.core.type == "Embedding"]
    exact = [group for group in (embeddings, *([layer] for layer in layers)) if sum(map(_trainable, group)) == excess]
    opaque = [layer for layer in layers if layer.spec.core.type in (BACKBONE, NESTED, STAND_IN)]
    frozen = []
    for layer in exact[0] if exact else opaque if sum(map(_trainable, opaque)) >= excess else layers:
        count = min(excess, _trainable(layer))
        if not count or (count < _trainable(layer) and layer not in opaque):
            break
        frozen.append(layer.name if count == _trainable(layer) else f"part of {layer.name}")
        layer.frozen += count
        excess -= count
    if frozen:
        listed = " and ".join(frozen) if len(frozen) < 3 else f"{len(frozen)} layers from {frozen[0]} to {frozen[-1]}"
        network.notes.append(f"To match the count of trainable parameters, this is taken to be frozen: {listed}.")
    if excess:
        network.notes.append(f"{excess:,} non-trainable parameters could not be placed, and count as trainable.")


def _trainable(layer: Layer) -> int:
    return layer.params - layer.spec.core.statistics - layer.frozen
