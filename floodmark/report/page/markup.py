"""The page's HTML. Its sentences are written here, so that they can be read where scripts do not run."""

import hashlib
import json
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from msgspec.structs import replace

from floodmark.analysis import Analysis
from floodmark.analyzer.collector import collector_paused
from floodmark.analyzer.units import format_bytes
from floodmark.report.page.data import Earlier, page_data
from floodmark.report.page.extras import VERDICT_CLASSES, Extra, text
from floodmark.report.record import Record, StageRow
from floodmark.report.recording import record_of
from floodmark.report.verdict import (
    NOT_SEEN,
    PARTS,
    gap_reasons,
    headline,
    overall,
    parts_table,
    stage_table,
    subject,
    verdicts,
)

_SCRIPTS = "common stage view table plot lanes timeline lifetimes tree icicle listings switches copy main".split()
_MOST_BUTTONS = 4  # more stages than this are chosen from a list


class _Stage(NamedTuple):
    number: int  # 0 where the report has no stages
    record: Record
    analysis: Analysis | None


@collector_paused()
def page(
    record: Record, analysis: Analysis | None, file: str, extras: Sequence[Extra] = (), earlier: Earlier | None = None
) -> str:
    """Without the analysis, the page shows what the record holds."""
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    stages = list(_stages(record, analysis))

    def of_each_stage(html: Callable[[Record], str]) -> str:
        return "".join(
            f'<div data-stage="{x.number}"{" hidden" * (x.record is not record)}>{html(x.record)}</div>' for x in stages
        )

    data = {x.number: page_data(x.record, x.analysis, earlier if x.record is record else None) for x in stages}
    gaps = gap_reasons(record)
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        headline=text(headline(record)),
        verdict=VERDICT_CLASSES[overall(record)],
        model=text(", ".join(dict.fromkeys(filter(None, (file, record.model))))),
        lead=of_each_stage(lambda own: _lead(own, gaps if record.fits is None else [])),
        answers="\n".join(extra.html() for extra in extras if not extra.is_detail),
        details="\n".join(extra.html() for extra in extras if extra.is_detail),
        tables="\n".join(table.html() for table in _tables(record, has_switch=len(stages) > 1)),
        stages=_switch(record) if len(stages) > 1 else "",
        gaps=_section(NOT_SEEN, gaps),
        warnings=_section("Warnings", record.warnings),
        verdicts=of_each_stage(lambda own: "\n".join(_verdicts(own))),
        explanation=of_each_stage(lambda own: _list(own.explanation)),
        assumptions=of_each_stage(lambda own: _list(own.assumptions)),
        data="\n".join(f'<script id="stage-{n}" type="text/plain">{_packed(own)}</script>' for n, own in data.items()),
    )


def framed(html: str) -> str:
    """For a notebook: the frame has an origin of its own, so neither styles nor scripts reach the notebook."""
    return (
        '<iframe title="floodmark report" sandbox="allow-scripts" '
        f'style="width: 100%; height: 760px; border: 0" srcdoc="{escape(html)}"></iframe>'
    )


def _stages(record: Record, analysis: Analysis | None) -> Iterator[_Stage]:
    yield _Stage(record.stage or 0, record, analysis)
    for outcome in analysis.stages if analysis else ():
        if outcome.number != record.stage:
            own = replace(record_of(outcome.analysis, False, False), stages=record.stages, stage=outcome.number)
            yield _Stage(outcome.number, own, outcome.analysis)


def _lead(record: Record, gaps: list[str]) -> str:
    """Under the headline: why it cannot tell, or else the main cause. An older report does not mark that."""
    causes = [record.cause.text] if record.cause else record.explanation
    first = "".join(f'<p class="lead">{text(sentence)}</p>' for sentence in (gaps or causes)[:1])
    return f'{first}<p class="quiet subject">{text(subject(record))}</p>'


def _switch(record: Record) -> str:
    stages = record.stages or []

    def name(stage: StageRow) -> str:
        return text(f"{stage.number}. {stage.kind}" + (f", line {stage.line}" if stage.file else ""))

    def need(stage: StageRow) -> str:
        verdict = {True: ", fits", False: ", does not fit", None: ""}[stage.fits]
        return f"needs {format_bytes(stage.required_bytes)}{verdict}"

    if len(stages) > _MOST_BUTTONS:
        options = "".join(f'<option value="{x.number}">{name(x)}: {need(x)}</option>' for x in stages)
        controls = f'<select aria-label="Stage">{options}</select>'
    else:
        controls = "".join(
            f'<button value="{x.number}" class="{VERDICT_CLASSES[x.fits]}"><b>{name(x)}</b> <span>{need(x)}</span>'
            "</button>"
            for x in stages
        )
    return f'<div id="stages" class="switch" role="group" aria-label="Stage">{controls}</div>'


def _tables(record: Record, has_switch: bool) -> Iterator[Extra]:
    if record.stages and len(record.stages) > 1:
        shown = next((at for at, stage in enumerate(record.stages) if stage.number == record.stage), None)
        notes = [] if has_switch else [f"A saved report holds the details of one stage: here, stage {record.stage}."]
        if (each := record.cache_bytes_per_token) is not None:
            notes.insert(0, f"The cache takes {format_bytes(each)} for each token of a sequence.")
        yield Extra("Stages", notes, *stage_table(record.stages), None if has_switch else shown, is_detail=True)
    if record.parts:
        yield Extra(PARTS, (), *parts_table(record.parts), is_detail=True)


def _verdicts(record: Record) -> Iterator[str]:
    for fits, sentence in verdicts(record):
        yield f'<div class="verdict {VERDICT_CLASSES[fits]}"><p>{text(sentence)}</p></div>'


def _section(title: str, sentences: list[str]) -> str:
    name = title.lower().replace(" ", "-")
    return f'<section id="{name}"><h2>{title}</h2>{_list(sentences)}</section>' if sentences else ""


def _list(sentences: list[str]) -> str:
    items = "".join(f"<li>{text(sentence)}</li>\n" for sentence in sentences)
    return f"<ul>\n{items}</ul>"


def _packed(data: dict[str, Any]) -> str:
    """Small, and in an alphabet that cannot end the element around it."""
    return b64encode(zlib.compress(json.dumps(data, separators=(",", ":")).encode())).decode()


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="ascii")


def _hash(source: str) -> str:
    return b64encode(hashlib.sha256(source.encode()).digest()).decode()
