"""Live bytes of Keras steps on a card, beside TensorFlow's own GPU code on the stub.

Usage: python -m benchmarks.stub_keras [--measure] [WORD ...]

XLA is off, except in the set "recomputed": there the batch is so large that the compiler recomputes.
"""

import sys

import floodmark
from benchmarks.keras_runs import MODELS, builder
from benchmarks.stub_runs import MIB, Case, chosen, on_stub, record, summarise

RECORDS = "stub_keras"


def measure(case: Case) -> Case:
    card = "--card", case["card"], "--cards", case.get("gpus", 1)
    rows = ("--rows", case["rows"]) if "rows" in case else ("--as-compiled",) * (case["set"] == "recomputed")
    found = on_stub(card, "measure_fit.py", MODELS / case["model"], case["mode"], case["batch"], *rows)
    return case | {key: found[key] for key in ("bytes", "range", "building")}


def predict(case: Case) -> int:
    options = {key: case[key] for key in ("mode", "batch", "dataset", "gpus") if key in case}
    runtime = "xla" if case["set"] == "recomputed" else "tensorflow"
    return floodmark.analyze(builder(case["model"]), device=case["card"], runtime=runtime, **options).peak_bytes


def main(words: list[str]) -> None:
    errors = []
    for place, case in chosen(RECORDS, words):
        if "--measure" in words:
            record(RECORDS, place, case := measure(case))
        error = (peak := predict(case)) / case["bytes"] - 1
        errors.append((case["set"], error))
        what = " ".join(str(case[key]) for key in ("model", "mode", "card", "gpus", "rows") if key in case)
        print(f"{error:+7.1%} {peak / MIB:8.1f} of {case['bytes'] / MIB:8.1f} MiB  {what}", flush=True)
    summarise("Without XLA", [pair for pair in errors if pair[0] != "recomputed"], 0.05)
    summarise("XLA short of memory", [pair for pair in errors if pair[0] == "recomputed"], 0.1)


if __name__ == "__main__":
    main(sys.argv[1:])
