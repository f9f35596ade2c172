"""Puts a log and the analysis of its model together."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from floodmark.analysis import Analysis, run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.cards import card_of_size, find_card, reserve_bytes
from floodmark.analyzer.hardware.devices import HOST, Card, Device
from floodmark.analyzer.settings import Settings
from floodmark.diagnosis.cause import beside_the_model, model_cause
from floodmark.diagnosis.finding import Finding, from_log, is_array, of_array, of_dataset
from floodmark.diagnosis.matching import Match, find_tensor, is_whole_dataset, logged_batch
from floodmark.diagnosis.reasons import Reason
from floodmark.explain.explanation import explain
from floodmark.explain.live import held_at_peak
from floodmark.explain.loops import loops_of
from floodmark.frontends.logs.failure import Failure
from floodmark.frontends.source import Source
from floodmark.report.record import GapRow
from floodmark.report.recording import gap_rows

_COMMON_CARD = "T4"
_WHATEVER_THE_MODEL: tuple[Reason, ...] = ("corrupt_size", "driver", "shared_memory", "paging_file")


@dataclass
class Examination:
    finding: Finding
    match: Match | None = None
    fits: bool | None = None
    details: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gaps: list[GapRow] | None = None  # None without a model


def examine(failure: Failure, device: Device, source: Source, given: Settings) -> Examination:
    settings, capacity, notes = _as_logged(failure, device, source, given)
    analysis, logged = run(source, settings), from_log(failure, device)
    shape, step = failure.request.shape, analysis.step
    match = find_tensor(step, failure)
    known = logged if logged.reason in _WHATEVER_THE_MODEL or failure.space else None
    if not known and not match:
        known = _of_data(analysis, failure, device, logged.reason)
    if shape and not match and not known and (batch := logged_batch(step, shape)):
        with suppress(FloodmarkError):  # the model's batch may be fixed
            analysis = run(source, settings.having(batch=batch))
            match = find_tensor(analysis.step, failure)
            notes.insert(
                0, f"The log's tensor is one of batch {batch:,}, not {step.batch:,}, so that batch is analysed."
            )
    finding, details = (known, []) if known else _of_step(analysis, failure, device, capacity, logged)
    warnings = list(analysis.step.warnings)
    if shape and not match and not known:
        warnings.append(
            "No tensor of this model has the log's shape. Check that the model and its input are those that ran."
        )
    if match and finding.layers and not set(match.layers) & set(finding.layers):
        finding.sentences.insert(0, "That tensor only came last: the memory was full before it.")
    judged = given.card is not None or given.host.host_memory is not None
    fits = analysis.verdict if judged else None
    return Examination(finding, match, fits, details, notes + analysis.step.assumptions, warnings, gap_rows(analysis))


def _of_data(analysis: Analysis, failure: Failure, device: Device, reason: Reason | None) -> Finding | None:
    """For a request that is no tensor of the model."""
    shape = failure.request.shape
    if shape and is_whole_dataset(analysis.step, shape) and failure.activity != "batch":
        return of_dataset(device, reason)
    is_large_copy = failure.kind == "copy" and (failure.request.size or 0) > analysis.peak
    if not (is_array(failure) or is_large_copy):
        return None
    found = of_array(failure, device, reason, is_foreign=True)
    return found if found.cause or failure.kind == "array" else None


def _of_step(
    analysis: Analysis, failure: Failure, device: Device, capacity: int | None, logged: Finding
) -> tuple[Finding, list[str]]:
    """With the report's own sentences, where they bear on it."""
    if device not in analysis.execution.demands:
        device = analysis.device
    is_explained = device == analysis.critical_device
    claims = explain(analysis, held_at_peak(analysis, device), loops_of(analysis)) if is_explained else []
    details = [claim.text for claim in claims]
    if failure.kind == "warning" and analysis.fits is not False:
        return logged, details
    if elsewhere := beside_the_model(analysis, failure, device, capacity, logged):
        return elsewhere, []
    should_fit = bool(analysis.verdict_on(device) and capacity)
    if should_fit and logged.reason == "fragmentation":
        return Finding("fragmentation", sentences=["This step should fit, though not with room to spare."]), details
    reason = logged.reason if logged.cause != "environment" else None
    is_too_large = capacity is not None and analysis.fits_on(device) is False
    finding = model_cause(analysis, failure, device, reason or ("full" if is_too_large else None))
    if should_fit:
        finding.sentences.append("With today's versions this step should fit, though not with room to spare.")
    elif is_too_large and logged.cause == "environment":
        finding.sentences.append("The step would not fit even with all of the memory to itself.")
    return finding, details


def _as_logged(
    failure: Failure, device: Device, source: Source, given: Settings
) -> tuple[Settings, int | None, list[str]]:
    """The settings, completed from the log; the capacity, where it is known; and what was assumed."""
    settings = given
    notes: list[str] = []
    if device == HOST:
        return settings, given.host.host_memory or failure.usage.capacity, notes
    card = given.card or logged_card(failure)
    if not given.card:
        settings = replace(settings, card=card or _card_with_pool(failure.pool))
        basis = "as in the log" if card else "by the log's limit" if failure.pool else "since the log names none"
        notes.append(f"The card is taken to be a {settings.card and settings.card.name}, {basis} (see --device).")
    runtimes = source.offer(replace(given, stage=None)).limited.get("runtime", ())
    if not given.runtime and failure.kind == "tensor" and "tensorflow" in runtimes:
        settings = replace(settings, runtime="tensorflow")
        notes.append("The error is in the words of TensorFlow's own executor, so --runtime tensorflow is taken.")
    return settings, card.memory_bytes if card else None, notes


def logged_card(failure: Failure) -> Card | None:
    """By its name where that is known, and otherwise by its size."""
    size = None if failure.space else failure.usage.capacity
    with suppress(FloodmarkError):
        if failure.card and (card := find_card(failure.card)).memory_bytes >= (failure.pool or 0):
            return card
    return card_of_size(size) if size else None


def _card_with_pool(pool: int | None) -> Card:
    return card_of_size(pool + reserve_bytes(card_of_size(pool))) if pool else find_card(_COMMON_CARD)
