"""Holds --concurrency and --workers to real runs of public exports: `required_bytes` over the highest of three.

Usage: python -m benchmarks.services [WORD ...]        It needs huggingface_hub.

Without an arena the figure is a bound. METER_PYTHON names another environment to measure in.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download

import floodmark

METER = Path(__file__).with_name("meters") / "measure_onnx_service.py"
MINILM = "Xenova/all-MiniLM-L6-v2"
# A model, its batch and length, the requests at once, the workers, and whether it has an arena.
CASES = [
    ("float32", 8, 512, 1, 1, 1),
    ("float32", 8, 512, 8, 1, 1),
    ("float32", 4, 256, 2, 1, 1),
    ("float32", 1, 128, 16, 1, 1),
    ("float32", 16, 128, 4, 1, 1),
    ("float32", 2, 256, 1, 4, 1),
    ("float32", 4, 256, 3, 2, 1),
    ("float32", 4, 512, 4, 1, 0),
    ("external", 2, 128, 1, 3, 1),
    ("external", 4, 384, 4, 2, 1),
    ("quantized", 8, 256, 4, 1, 1),
    ("quantized", 1, 64, 2, 4, 1),
    ("quantized", 4, 256, 6, 1, 1),
    ("quantized", 2, 512, 3, 2, 0),
    ("float32", 8, 128, 1, 1, 0),
    ("float32", 24, 192, 1, 1, 0),
    ("quantized", 12, 160, 1, 1, 0),
    ("external", 6, 200, 1, 1, 0),
]


def _file(kind: str, folder: Path) -> Path:
    if not (path := folder / f"{kind}.onnx").exists():
        model = onnx.load(
            hf_hub_download(MINILM, f"onnx/model{f'_{kind}' * (kind not in ('float32', 'external'))}.onnx")
        )
        onnx.save(model, path, save_as_external_data=kind == "external", location="external.data")
    return path


def ratio(folder: Path, kind: str, batch: int, length: int, concurrency: int, workers: int, arena: int) -> float:
    path, service = _file(kind, folder), {"concurrency": concurrency, "workers": workers}
    words = [
        f"{name}={x}" for name, x in (service | {"batch": batch, "sequence_length": length, "arena": arena}).items()
    ]
    python = os.environ.get("METER_PYTHON", sys.executable)
    runs = [json.loads(subprocess.check_output([python, METER, path, *words])) for _ in range(3)]
    report = floodmark.analyze(
        path, batch=batch, dims={"sequence_length": length}, ort_arena=bool(arena), no_cache=True, **service
    )
    found = report.to_dict()["required_bytes"] / max(run["bytes"] for run in runs)
    print(f"{found:.2f}", kind, *words, [run["bytes"] >> 20 for run in runs], runs[0]["mapped"] >> 20, flush=True)
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        ratios = {case: ratio(Path(name), *case) for case in CASES if all(word in str(case) for word in sys.argv[1:])}
    for arena, own in groupby(sorted(ratios, key=itemgetter(-1)), itemgetter(-1)):
        found = [ratios[case] for case in own]
        near = sum(0.95 <= each <= 1.3 for each in found)
        print(f"arena={arena}: from {min(found):.2f} to {max(found):.2f}; {near} of {len(found)} from 0.95 to 1.3")
