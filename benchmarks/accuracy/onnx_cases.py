"""The recorded cases of ONNX models.

Our own exports are stored with zeros for weights, by `benchmarks.onnx_exports`. Exports of public models are not ours
to store, so their graphs are. Storing those again needs ONNX_PUBLISHED to name the folder of `onnx_published`.
"""

import lzma
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.accuracy.case import Case, Figures, peak
from benchmarks.accuracy.claims import checked_run
from benchmarks.accuracy.keras_cases import largest_batch
from benchmarks.records import DATA, Record, recorded
from floodmark.advice.onnx import changes
from floodmark.analysis import Analysis, run
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.runtimes.onnxruntime.arena import arena_reserve
from floodmark.analyzer.runtimes.onnxruntime.scratch import cpu_scratch
from floodmark.analyzer.settings import Settings
from floodmark.frontends.source import Source


def cases() -> Iterator[Case]:
    for x in recorded("onnx_accuracy"):
        name = f"{x['model']} batch={x['batch']}"
        yield _case("onnx", name, x, x["bytes"], partial(_in_one_run, x), batch=x["batch"])
    for x in recorded("stub_onnx"):
        measured = {"peak": x["bytes"], "arena": x["taken_bytes"]}
        yield _case("stub_onnx", f"{x['model']} {x['card']}", x, measured, _on_a_card, device=x["card"], dims=x["dims"])
    for x in recorded("stub_verdicts"):
        if "dims" in x:
            options = {"device": x["card"], "dims": x["dims"]}
            yield _case("solve_onnx", x["model"], x, {"batch": x["largest"]}, largest_batch, **options)
    for x in recorded("onnx_training"):
        yield _case("onnx_training", x["model"], x, {"peak": x["bytes"]}, peak, mode="training", **x["options"])
    for x in recorded("onnx_advice"):
        name, measured = f"{x['model']} {x['level']}", {title: size for title, (_, size) in x["changes"].items()}
        yield _case(
            "onnx_advice", name, x, measured, partial(_advised, x), batch=x["batch"], ort_optimization=x["level"]
        )
    for x in recorded("onnx_resident"):
        name = " ".join([x["model"], *x["words"]])
        model = partial(_published, x["model"])
        yield Case("onnx_resident", name, x["set"], x["bytes"], model, resident_options(x), _resident)


def _case(suite: str, name: str, record: Record, measured: Figures, predict, **options) -> Case:
    return Case(suite, name, record["set"], measured, partial(_export, record["model"]), options, predict, facts=record)


_unpacked = cache(tempfile.TemporaryDirectory)


@cache
def _export(name: str) -> Path:
    import onnx

    if name.endswith("_light.onnx"):
        return Path(onnx.__file__).parent / f"backend/test/data/light/light_{Path(name).name.replace('_light', '')}"
    (path := Path(_unpacked().name, name)).parent.mkdir(exist_ok=True)
    with lzma.open(DATA / "onnx" / f"{name}.xz") as packed, path.open("wb") as file:
        shutil.copyfileobj(packed, file)
    return path


def _published(name: str) -> Path:
    return Path(os.environ["ONNX_PUBLISHED"], name)


def _in_one_run(record: Record, source: Source, settings: Settings) -> Figures:
    """Without the weights and the inputs, at each level of optimisation. The arena is that after three runs."""
    settings, figures = settings.having(dims=record["dims"]), {}
    for level in ("none", "all"):
        timeline = run(source, settings.having(ort_optimization=level)).execution.timeline
        parts = timeline.breakdown(timeline.peak_step(HOST), HOST)
        figures[level] = parts["activations"] + parts["scratch"]
    return figures | {"arena": arena_reserve(timeline, HOST, pattern=True, scratch=cpu_scratch, room=None).later}


def _on_a_card(source: Source, settings: Settings) -> Figures:
    analysis = checked_run(source, settings)
    return {"peak": analysis.peak, "arena": analysis.execution.demands[GPU].allocator}


def _advised(record: Record, source: Source, settings: Settings) -> Figures:
    plain = run(source, settings.having(dims=record["dims"]))
    return {
        change.title: without_inputs(run(source, change.apply(plain.settings)), record["changes"][change.title][0])
        for change in changes(source, plain)
        if change.title in record["changes"]
    }


def without_inputs(analysis: Analysis, arena: bool) -> int:
    inputs = analysis.execution.timeline.breakdown(0, HOST)["inputs"]
    return (analysis.execution.demands[HOST].allocator if arena else analysis.peak) - inputs


def resident_options(record: Record) -> dict:
    """From the words that the meter takes."""
    dims = {name: int(size) for name, size in (word.split("=") for word in record["words"] if word != "genai=1")}
    options = {name: dims.pop(name, None) for name in ("batch", "prompt", "new_tokens")}
    options |= {"ort_arena": bool(dims.pop("arena", 1)), "ort_memory_pattern": bool(dims.pop("pattern", 1))}
    return options | {"dims": dims | record.get("dims", {})}


def _resident(source: Source, settings: Settings) -> Figures:
    analysis = checked_run(source, settings)
    timeline, required = analysis.execution.timeline, analysis.required(HOST)
    weights = timeline.breakdown(timeline.peak_step(HOST), HOST)["weights"]
    return {"median": required, "highest": required, "live": analysis.peak - weights}
