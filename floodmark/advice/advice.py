"""advise: changes that save memory. Where the model does not fit, the fastest way to fit comes first."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from floodmark.advice import batch, dataset, keras, libraries, pipeline, torch
from floodmark.advice.change import Change
from floodmark.advice.ranking import Trial, Trials
from floodmark.advice.recomputation import Point, Recomputation, recomputation_for
from floodmark.analysis import Analysis, run
from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.devices import DEVICES, HOST, Device
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import format_bytes
from floodmark.frontends.frameworks.backend import backend_of
from floodmark.frontends.source import Place, Source
from floodmark.options import Listing
from floodmark.report.record import SCHEMA
from floodmark.report.report import Report, report_on
from floodmark.report.result import Result

if TYPE_CHECKING:
    from rich.console import RenderableType

_MORE_RAM = 1.25
_SLOW = 2.0  # times the time: a slower change comes last, whatever it saves
_NOTHING = "No change that floodmark knows saves 5% or more."
_CURVE = "Memory against time, with the best recomputation for each budget (estimated)"


class _Row(NamedTuple):
    """A change, or a combination of them, with the figures after it."""

    kind: str
    title: str
    layers: list[str]
    peak_bytes: int
    peak_range_bytes: tuple[int, int]
    required_bytes: int
    saved_bytes: int
    saved_of: str  # "peak", or "need" where the tensors stay as they are
    left_bytes: int  # of that, after the change
    recomputed_bytes: int
    device: Device  # where it saves
    fits: bool | None
    cost: str
    code: str
    time_ratio: float
    alters_results: bool
    place: Place | None  # of the call in a program that it changes


class Advice(Result):
    """`report` is of the model as it is; the changes are in `to_dict()["advice"]`, best first."""

    def __init__(self, report: Report, rows: list[_Row], curve: list[Point]) -> None:
        self.report, self.complete = report, report.complete
        self._rows, self._curve = rows, curve

    @classmethod
    def _restored(cls, data: dict[str, Any]) -> Advice:
        def row(x: dict[str, Any]) -> _Row:
            own = {"device": DEVICES[x["device"]], "place": Place(x["file"], x["line"]) if "file" in x else None}
            return _Row._make((x | own)[field] for field in _Row._fields)

        return cls(Report(data["report"]), list(map(row, data["advice"])), [Point(**x) for x in data["curve"]])

    def _document(self) -> dict[str, Any]:
        facts = {"schema": SCHEMA, "peak_bytes": self.report.peak_bytes, "fits": self.report.fits}
        rows = [{**row._asdict(), "device": row.device.name} for row in self._rows]
        for row in rows:
            row.update(place._asdict() if (place := row.pop("place")) else {})
        return {
            **facts,
            "complete": self.complete,
            "advice": rows,
            "curve": [point._asdict() for point in self._curve],
            "report": self.report._document(),
        }

    def _view(self) -> RenderableType:
        from rich.console import Group

        from floodmark.report.terminal import VERDICT_STYLES, Code, assumptions_view, plain, summary_view, table

        rows, record = self._rows, self.report._record
        parts: list[RenderableType] = [summary_view(record, self._verbose)]
        parts += [assumptions_view(record.assumptions)] * self._verbose
        if not rows:
            parts += ["", plain(_NOTHING, "bold")]
        elif self.report.fits is False and all(row.fits is False for row in rows):
            parts += ["", plain("None of these fits, alone or together.", VERDICT_STYLES[False])]
        for number, row in enumerate(rows, start=1):
            title, effect, cost = self._texts(number, row)
            parts += ["", plain(title, "bold"), plain(effect, VERDICT_STYLES[row.fits]), plain(cost)]
            if self._verbose or number == 1:
                parts += ["", Code(row.code)]
        if len(rows) > 1 and not self._verbose:
            parts += ["", plain("--verbose prints the code of every change.", "dim")]
        if len(self._curve) > 1 and self._verbose:
            most = self._curve[0].peak_bytes
            points = ((format_bytes(a), f"{b:.2f}x", f"{c:,}", "#" * round(40 * a / most)) for a, b, c in self._curve)
            parts.append(table(_CURVE, (">peak", ">time", ">layers recomputed", ""), points))
        return Group(*parts)

    def _texts(self, number: int, row: _Row) -> tuple[str, str, str]:
        unjudged = "" if self.complete else ", of what was seen"
        verdict = {True: "; it fits", False: "; it still does not fit", None: unjudged}[row.fits]
        verdict += ", with recomputation by XLA" * bool(row.fits and row.recomputed_bytes)
        where = " of RAM" if row.device == HOST and self.report._record.device.is_gpu else ""
        left = f"the {row.saved_of}{' there' * bool(where)} is then {format_bytes(row.left_bytes)}"
        effect = f"Saves {format_bytes(row.saved_bytes)}{where}; {left}"
        title = f"{number}. {row.title}{f' (at {row.place})' if row.place else ''}"
        return title, f"{effect}{verdict}.", f"Takes about {row.time_ratio:.2f} times as long. Cost: {row.cost}."

    def to_html(self) -> str:
        """The page of the report, with the changes on top."""
        from floodmark.report.page.extras import Extra, Offer

        offers = [Offer(*self._texts(number, row), row.code, row.fits) for number, row in enumerate(self._rows, 1)]
        points = [(point.peak_bytes, point.time_ratio) for point in self._curve]
        extra = Extra("What to change", [] if offers else [_NOTHING], offers=offers, curve=points, curve_title=_CURVE)
        return self.report._page(extra)

    def __repr__(self) -> str:
        return f"<floodmark.Advice: {len(self._rows)} changes>"


def advise_on(source: Source | None, settings: Settings, by: Listing) -> Advice:
    whole = run(source, settings)
    baseline = run(source, whole.settings, one_call=True) if len(whole.stages) > 1 else whole
    trials = Trials(source, baseline)
    recomputation = recomputation_for(baseline) if source else None
    found = trials.singly(
        [*dataset.changes(baseline), *pipeline.changes(baseline), *_model_changes(source, baseline, recomputation)]
    )
    smaller = source and batch.smaller_batch(source, baseline)
    tried = trials.attempt([smaller]) if smaller else None
    found += [tried] if tried and trials.helps(tried.analysis, baseline) else []
    if baseline.fits is False and (plan := trials.plan(found, batch.smaller_batch)):
        found.append(plan)
    found.sort(key=lambda trial: (max(trials.time_ratio(trial), _SLOW), -trials.saving(trial)[0]))
    if baseline.fits is False:
        found.sort(key=lambda x: (0, x.alters_results, trials.time_ratio(x)) if x.analysis.fits else (1,))
    rows = [_row(trials, trial, baseline, whole) for trial in found]
    return Advice(report_on(whole, by), rows, recomputation.curve() if recomputation else [])


def _model_changes(source: Source | None, baseline: Analysis, recomputation: Recomputation | None) -> Iterable[Change]:
    if source is None:
        return ()
    if source.framework is None:
        raise FloodmarkError("Advice changes a model and builds it again, which a graph cannot be. Give the model.")
    if baseline.step.origin.framework != "keras" and backend_of(baseline.step).is_eager:
        is_module = not (baseline.stage or baseline.step.library.runner)
        return torch.changes(baseline) if is_module else libraries.changes(baseline)
    if source.framework != "onnx":
        return keras.changes(baseline, recomputation)
    from floodmark.advice import onnx  # which imports the onnx package

    return onnx.changes(source, baseline)


def _codes(changes: Iterable[Change], after: Analysis) -> Iterable[str]:
    codes = [change.code for change in changes]
    if after.step.origin.framework != "onnx":
        return codes
    from floodmark.advice.onnx import chained

    return chained(codes)


def _row(trials: Trials, trial: Trial, baseline: Analysis, whole: Analysis) -> _Row:
    changes, after = trial.changes, trial.analysis
    saved, device = trials.saving(trial)
    peaks = [x.execution.timeline.peak(device) for x in (baseline, after)]
    is_of_peak = saved == peaks[0] - peaks[1]
    costs = [change.cost for change in changes]
    if (copied := after.execution.transfer_bytes - baseline.execution.transfer_bytes) > 0:
        costs.append(f"each step copies {format_bytes(copied)} more between host and GPU")
    if after.device.is_gpu and after.required(HOST) > _MORE_RAM * baseline.required(HOST):
        costs.append(f"the host then needs {format_bytes(after.required(HOST))} of RAM")
    tried = {outcome.number for outcome in baseline.stages}
    failing = [outcome for outcome in whole.stages if outcome.fits is False and outcome.number not in tried]
    costs += [f"the {x.stage} needs a change too (see --stage {x.number})" for x in failing]
    titles = [change.title for change in changes]
    return _Row(
        kind="+".join(change.kind for change in changes),
        title=titles[0] if len(titles) == 1 else f"Together: {'; '.join(t[0].lower() + t[1:] for t in titles)}",
        layers=list(dict.fromkeys(layer for change in changes for layer in change.layers)),
        peak_bytes=after.peak,
        peak_range_bytes=(after.execution.demands[after.device].low, after.execution.demands[after.device].high),
        required_bytes=after.required(after.device),
        saved_bytes=saved,
        saved_of="peak" if is_of_peak else "need",
        left_bytes=peaks[1] if is_of_peak else after.required(device),
        recomputed_bytes=after.execution.recomputed_bytes,
        device=device,
        fits=False if failing else after.verdict and (None if whole.gaps else True),
        cost="; ".join(costs),
        code="\n\n".join(_codes(changes, after)),
        time_ratio=trials.time_ratio(trial),
        alters_results=trial.alters_results,
        place=changes[0].place or (baseline.stage.place if baseline.stage and baseline.stage.place.line else None),
    )
