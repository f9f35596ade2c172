"""A diagnosis: the answer, its evidence, and what to do."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from floodmark.analysis import run
from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.settings import Settings
from floodmark.diagnosis import evidence
from floodmark.diagnosis.finding import Cause, from_log
from floodmark.diagnosis.headline import headline
from floodmark.diagnosis.reasons import Reason
from floodmark.diagnosis.remedies import remedies
from floodmark.diagnosis.with_model import Examination, examine, logged_card
from floodmark.frontends.logs.failure import Buffer, Failure, Framework, Vendor
from floodmark.frontends.source import Source
from floodmark.report.record import SCHEMA
from floodmark.report.result import Result

if TYPE_CHECKING:
    from rich.console import RenderableType


class _Outcome(NamedTuple):
    failed_bytes: int | None
    device: Device
    framework: Framework | None
    vendor: Vendor | None
    reason: Reason | None
    figures: dict[str, int | None]
    buffers: list[dict[str, Any]]
    failed_layers: list[str]
    cause: Cause | None
    cause_layers: list[str]
    fits: bool | None
    next_steps: list[str]
    assumptions: list[str]
    warnings: list[str]
    complete: bool | None
    gaps: list[dict[str, Any]]


class _Story(NamedTuple):
    headline: str
    why: list[str]
    details: list[str]


class Diagnosis(Result):
    """Which request failed, and what had filled the memory."""

    def __init__(self, data: _Outcome, story: _Story) -> None:
        self._outcome, self._story = data, story

    @property
    def failed_bytes(self) -> int | None:
        """None where the log gives no size of a failed request."""
        return self._outcome.failed_bytes

    @property
    def cause(self) -> str | None:
        """A key of a report's breakdown, or "environment". None where it takes the model to tell, or nothing failed."""
        return self._outcome.cause

    @property
    def reason(self) -> str | None:
        """Why the request failed, such as "fragmentation". None where the figures do not settle it."""
        return self._outcome.reason

    @property
    def fits(self) -> bool | None:
        """Whether the model fits, if it and a capacity were given."""
        return self._outcome.fits

    @property
    def complete(self) -> bool | None:
        """Whether every step of the model was seen, if one was given."""
        return self._outcome.complete

    def _document(self) -> dict[str, Any]:
        outcome, story = self._outcome, self._story
        explanation = [story.headline, *story.why, *story.details, *outcome.next_steps]
        return {"schema": SCHEMA, **outcome._asdict(), "device": outcome.device.name, "explanation": explanation}

    def _view(self) -> RenderableType:
        from floodmark.diagnosis.view import diagnosis_view

        outcome, story = self._outcome, self._story
        return diagnosis_view(
            story.headline,
            story.why,
            outcome.next_steps,
            story.details,
            gaps=[gap["reason"] for gap in outcome.gaps],
            warnings=outcome.warnings,
            assumptions=outcome.assumptions,
            verbose=self._verbose,
        )

    def __repr__(self) -> str:
        return f"<floodmark.Diagnosis failed_bytes={self.failed_bytes} cause={self.cause!r}>"


def diagnose_failure(
    failure: Failure, source: Source | None, settings: Settings, cpu_chosen: bool, unread: str = ""
) -> Diagnosis:
    """`cpu_chosen` tells --device cpu from no --device at all. `unread` is why the log's own code gave no model."""
    on_cpu = cpu_chosen or (failure.kind == "onnxruntime" and not settings.card)
    device = failure.device or (HOST if on_cpu else GPU)
    failure = _with_capacity(failure, device, settings)
    if source is None:
        found = Examination(from_log(failure, device), fits=run(None, settings).fits if settings.host.dataset else None)
    else:
        found = examine(failure, device, source, settings)
    finding, tensor = found.finding, [evidence.of_match(found.match)] if found.match else []
    why = [*evidence.evidence(failure, device, finding.reason), *tensor, *finding.sentences]
    outcome = _Outcome(
        failed_bytes=failure.request.size,
        device=device,
        framework=failure.framework,
        vendor=failure.vendor,
        reason=finding.reason,
        figures={f"{name}_bytes": size for name, size in asdict(failure.usage).items()},
        buffers=[_row(buffer) for buffer in (failure.program.buffers if failure.program else ())],
        failed_layers=found.match.layers if found.match else [],
        cause=finding.cause,
        cause_layers=finding.layers,
        fits=found.fits,
        next_steps=list(remedies(failure, device, finding, has_model=source is not None)),
        assumptions=[*evidence.assumptions(failure, device), *found.assumptions],
        warnings=found.warnings + [f"The code beside the log was not analysed. {unread}"] * bool(unread),
        complete=None if found.gaps is None else not found.gaps,
        gaps=msgspec.to_builtins(found.gaps or []),
    )
    return Diagnosis(outcome, _Story(headline(failure, device, finding), why, found.details))


def _with_capacity(failure: Failure, device: Device, settings: Settings) -> Failure:
    """Where the log gives no size of the memory, the options or the card's name may."""
    usage = failure.usage
    if usage.capacity is not None or failure.vendor not in ("nvidia", None):
        return failure
    card = settings.card or logged_card(failure)
    size = settings.host.host_memory if device == HOST else card.memory_bytes if card else None
    return replace(failure, usage=replace(usage, capacity=size)) if size and size >= (usage.allowed or 0) else failure


def _row(buffer: Buffer) -> dict[str, Any]:
    return {"bytes": buffer.size, "shape": buffer.shape, "op": buffer.op, "padding_bytes": buffer.padding}
