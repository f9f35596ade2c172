"""Measures recorded cases anew, and writes them to benchmarks/data. benchmarks.accuracy then holds predictions to them.

Usage: python -m benchmarks.measure RECORDS [WORD ...]

RECORDS names a file there, and a word picks the cases that have it. To add a case, write it down without its figures.
docs/benchmarks.md lists what each needs.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import floodmark
from benchmarks import keras_runs, onnx_runs
from benchmarks.keras_runs import HERE, MODELS
from benchmarks.meters.stub_gpu.bisection import largest
from benchmarks.records import Record, chosen, record
from benchmarks.stub_runs import on_stub
from floodmark.analyzer.hardware.cards import context_bytes, find_card

PROCESSES = 3  # each takes its own order of ops, and its heap settles in its own way


def meter(name: str, *arguments: object) -> Record:
    python = os.environ.get("METER_PYTHON", sys.executable)
    done = subprocess.run([python, HERE / "meters" / name, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def step_of(case: Record) -> tuple[str, str, int]:
    return str(MODELS / case["model"]), case["mode"], case["batch"]


def export_of(case: Record) -> Path:
    return Path(os.environ["ONNX_EXPORTS"], case["model"]).absolute()


def on_tensorflow(case: Record) -> Record:
    """`defaults` is the median step of each process, and `one_thread` the lowest and highest step without oneDNN."""
    defaults = [int(keras_runs.measure(*step_of(case), "--defaults")["bytes"]) for _ in range(PROCESSES)]
    return {"one_thread": keras_runs.measure(*step_of(case))["range"], "defaults": defaults}


def on_torch(case: Record) -> Record:
    return meter("measure_torch.py", *step_of(case)) | meter("measure_torch.py", *step_of(case), "--tracker")


def of_the_hub(backend: str, case: Record) -> Record:
    os.environ["KERAS_BACKEND"] = backend
    found = meter("measure_hub.py", f"{MODELS / 'hub.py'}:{case['model']}", json.dumps(case["options"]))
    return {"bytes": found["bytes"]}


def keras_on_stub(case: Record) -> Record:
    """XLA is off, except in the set "recomputed": there the batch is so large that the compiler recomputes."""
    rows = ("--rows", case["rows"]) if "rows" in case else ("--as-compiled",) * (case["set"] == "recomputed")
    found = on_stub(("--card", case["card"], "--cards", case.get("gpus", 1)), "measure_fit.py", *step_of(case), *rows)
    return {key: found[key] for key in ("bytes", "range", "building")}


def onnx_on_stub(case: Record) -> Record:
    dims = (f"{name}={size}" for name, size in case["dims"].items())
    found = on_stub(("--card", case["card"]), "measure_session.py", export_of(case), "all", *dims)
    return {key: found[key] for key in ("bytes", "taken_bytes")}


def largest_on_stub(case: Record) -> Record:
    """The stub's card has the size of ours, less our figure for its context. The search starts at our batch."""
    card, options = find_card(case["card"]), {key: case[key] for key in ("mode", "runtime", "dims") if key in case}
    path = export_of(case) if "dims" in case else MODELS / case["model"]
    ours = floodmark.solve(path, device=case["card"], **options).value
    stub = "--card", case["like"], "--memory", card.memory_bytes, "--context", context_bytes(card)
    if "dims" in case:
        dims = (f"{name}={size}" for name, size in ({"batch": ours} | case["dims"]).items())
        return {"tried": ours, **on_stub(stub, "measure_session.py", path, "all", *dims, "--bisect")}
    # Each try is a process: running out of memory leaves TensorFlow's pool changed.
    run = partial(on_stub, stub, "measure_fit.py", path, case["mode"])
    flags = ["--allocator", "bfc", *["--as-compiled"] * ("runtime" not in case)]
    return {"tried": ours, **largest(lambda batch: run(batch, *flags)["ran"], ours)}


def resident(case: Record) -> Record:
    run = partial(meter, "measure_onnx_resident.py", Path(os.environ["ONNX_PUBLISHED"], case["model"]), *case["words"])
    sizes = [(last := run())["bytes"] for _ in range(PROCESSES)]
    lengths = {"dims": dict.fromkeys(case["dims"], last["output"][-1])} if "dims" in case else {}  # of speech
    words = " ".join(case["words"])
    live = {"live": run("live=1")["bytes"]} if "prompt=" in words and "genai" not in words else {}
    return {"bytes": {"median": statistics.median(sizes), "highest": max(sizes), **live}, **lengths}


MEASURES: dict[str, Callable[[Record], Record]] = {
    "keras_cases": on_tensorflow,
    "jax_cases": lambda case: meter("measure_jax.py", *step_of(case), case.get("gpus", 1)),
    "torch_cases": on_torch,
    **{f"hub_{backend}": partial(of_the_hub, backend) for backend in ("tensorflow", "jax", "torch")},
    "stub_keras": keras_on_stub,
    "stub_onnx": onnx_on_stub,
    "stub_verdicts": largest_on_stub,
    "onnx_accuracy": lambda case: {"bytes": onnx_runs.one_run(export_of(case), case["batch"], case["dims"])},
    "onnx_advice": lambda case: {"changes": onnx_runs.advised(export_of(case), case)},
    "onnx_training": lambda case: {"bytes": onnx_runs.trained(Path(case["model"]).stem, **case["options"])},
    "onnx_resident": resident,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or (name := sys.argv[1]) not in MEASURES:
        sys.exit(f"{__doc__}\nRECORDS is one of: {', '.join(MEASURES)}")
    for place, case in chosen(name, sys.argv[2:]):
        record(name, place, case := case | MEASURES[name](case))
        print(json.dumps(case), flush=True)
