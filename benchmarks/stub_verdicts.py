"""The largest batch that `solve` finds for a card, beside the largest that really runs on the stub.

Usage: python -m benchmarks.stub_verdicts FOLDER [--measure] [WORD ...]      FOLDER is that of benchmarks.onnx_exports.

The stub's card has the size of ours, and our figure for its context is taken from it. Keras runs as it chooses to,
unless a case names a runtime. Without --measure, ours is held against the recorded largest.
"""

import sys
from functools import partial
from pathlib import Path

import floodmark
from benchmarks.keras_runs import MODELS
from benchmarks.meters.stub_gpu.bisection import largest
from benchmarks.stub_runs import Case, chosen, on_stub, record
from floodmark.analyzer.cards import context_bytes, find_card

RECORDS = "stub_verdicts"


def solve(folder: Path, case: Case) -> int:
    path = (folder if case["model"].endswith(".onnx") else MODELS) / case["model"]
    options = {key: case[key] for key in ("mode", "runtime", "dims") if key in case}
    return floodmark.solve(path, device=case["card"], **options).value


def measure(folder: Path, case: Case, ours: int) -> Case:
    card = find_card(case["card"])
    stub = "--card", case["like"], "--memory", card.memory_bytes, "--context", context_bytes(card)
    if case["model"].endswith(".onnx"):
        dims = (f"{name}={size}" for name, size in ({"batch": ours} | case["dims"]).items())
        found = on_stub(stub, "measure_session.py", folder / case["model"], "all", *dims, "--bisect")
    else:
        # Each try is a process: running out of memory leaves TensorFlow's pool changed.
        run = partial(on_stub, stub, "measure_fit.py", MODELS / case["model"], case["mode"])
        flags = ["--allocator", "bfc", *["--as-compiled"] * ("runtime" not in case)]
        found = largest(lambda batch: run(batch, *flags)["ran"], ours)
    return case | {"tried": ours, **found}


def main(folder: Path, words: list[str]) -> None:
    outcomes = []
    for place, case in chosen(RECORDS, words):
        ours = solve(folder, case)
        if "--measure" in words:
            record(RECORDS, place, case := measure(folder, case, ours))
        runs, share = case["ran"] if ours == case["tried"] else ours <= case["largest"], ours / case["largest"]
        outcomes.append((runs, share >= 0.85))
        what = " ".join(case[key] for key in ("model", "mode", "runtime", "card") if key in case)
        print(f"{'runs ' if runs else 'FAILS'} {share:6.1%} {ours:7,} of {case['largest']:7,}  {what}", flush=True)
    ran, near = map(sum, zip(*outcomes, strict=True))
    print(f"Of {len(outcomes)}, ours runs in {ran}, and is at least 85% of the real largest in {near}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
