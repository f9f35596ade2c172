"""The allocator model against TensorFlow's real BFC allocator, which also runs on the CPU.

Usage: python -m benchmarks.allocator

Each line gives the real figure, the model's error when it is fed the real requests, and its error when it is fed
floodmark's own timeline, which adds the errors of the order and of the kernels' rules.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from floodmark.analysis import run
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.memory.allocator import Chunk, Pool, replay
from floodmark.analyzer.units import MIB
from floodmark.model import prepare

FOLDER = Path(__file__).parent
BATCHES = {"wide_mlp": 64, "small_cnn": 256, "transformer": 8, "big_embedding": 32, "unet": 4}


def measure(target: str, batch: int, mode: str) -> dict[str, Any]:
    command = [sys.executable, FOLDER / "meters" / "measure_bfc.py", target, str(batch), mode]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def peak_in_use(trace: dict[str, Any]) -> tuple[int, int]:
    """Real and modelled bytes in use at the second step's peak, with regions that double."""
    pool, chunks = Pool(growth=True), {}
    for index, (address, *size) in enumerate(trace["events"]):
        if index == trace["steady"]:
            pool.peak_in_use = 0
        _serve(pool, chunks, address, size)
    return trace["peak"], pool.peak_in_use


def pool_needed(trace: dict[str, Any]) -> tuple[int, int]:
    """The real and the modelled highest address in the one large region."""
    events = trace["events"]
    first = max(range(len(events)), key=lambda index: events[index][1:])
    base, region = events[first]
    inside = [event for event in events[first + 1 :] if base <= event[0] < base + region]
    pool, chunks = Pool(), {}
    for address, *size in inside:
        _serve(pool, chunks, address, size)
    return max(map(sum, inside)) - base, pool.size


def _serve(pool: Pool, chunks: dict[int, list[Chunk]], address: int, size: list[int]) -> None:
    if size:
        chunks[address] = pool.allocate(size[0])
    else:
        pool.free(chunks.pop(address, []))


def main() -> None:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # as in the meter
    for name, batch in BATCHES.items():
        target = f"{FOLDER / 'models' / 'reference.py'}:{name}"
        source, settings, _ = prepare(target, {"batch": batch})
        timeline = run(source, settings).execution.timeline
        figures = {
            "pool needed": (*pool_needed(measure(target, batch, "whole")), replay(timeline, HOST).size),
            "peak in use": (
                *peak_in_use(measure(target, batch, "growth")),
                replay(timeline, HOST, Pool(growth=True)).peak_in_use,
            ),
        }
        for label, (real, replayed, predicted) in figures.items():
            errors = f"real requests {replayed / real - 1:+6.1%}  own timeline {predicted / real - 1:+6.1%}"
            print(f"{name:14} {label} {real / MIB:7.1f} MiB  {errors}", flush=True)


if __name__ == "__main__":
    main()
