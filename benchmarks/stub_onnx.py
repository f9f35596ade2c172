"""Live bytes and the arena of ONNX models on a card, beside ONNX Runtime's CUDA provider on the stub.

Usage: python -m benchmarks.stub_onnx FOLDER [--measure] [WORD ...]      FOLDER is that of benchmarks.onnx_exports.
"""

import sys
from pathlib import Path

import floodmark
from benchmarks.stub_runs import MIB, Case, chosen, on_stub, record, summarise

RECORDS = "stub_onnx"


def measure(folder: Path, case: Case) -> Case:
    dims = (f"{name}={size}" for name, size in case["dims"].items())
    found = on_stub(("--card", case["card"]), "measure_session.py", folder / case["model"], "all", *dims)
    return case | {key: found[key] for key in ("bytes", "taken_bytes")}


def main(folder: Path, words: list[str]) -> None:
    live, arena = [], []
    for place, case in chosen(RECORDS, words):
        if "--measure" in words:
            record(RECORDS, place, case := measure(folder, case))
        gpu = floodmark.analyze(folder / case["model"], device=case["card"], dims=case["dims"]).to_dict()["devices"][
            "gpu"
        ]
        live.append((case["set"], gpu["peak_bytes"] / case["bytes"] - 1))
        arena.append((case["set"], gpu["allocator_bytes"] / case["taken_bytes"] - 1))
        sizes = f"{live[-1][1]:+7.1%} of {case['bytes'] / MIB:7.1f}, {arena[-1][1]:+7.1%}"
        print(f"{sizes} of {case['taken_bytes'] / MIB:6.0f} MiB  {case['model']} {case['card']}", flush=True)
    summarise("Live bytes", live, 0.05)
    summarise("The arena", arena, 0.1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
