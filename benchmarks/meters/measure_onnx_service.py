"""Measure worker processes that each load an ONNX model and serve several requests at once, on the CPU.

Usage: measure_onnx_service.py FILE [NAME=N ...]

The names are those of measure_onnx_resident.py, with `concurrency` and `workers`. Each thread makes three requests. It
prints the sum of the workers' peak resident sizes, in which the pages of mapped files count once.
"""

import json
import sys
import threading
from pathlib import Path

from measure_onnx_resident import feed, resident_peak, sessions


def work(path: Path, dims: dict[str, int]) -> tuple[int, int]:
    (session,), start, served = sessions(path, dims).values(), threading.Barrier(dims["concurrency"]), []

    def serve() -> None:
        inputs = feed(session, dims, {})
        for _ in range(3):
            start.wait()
            served.append(len(session.run(None, inputs)))

    threads = [threading.Thread(target=serve) for _ in range(dims["concurrency"])]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(served) == 3 * len(threads)
    return resident_peak(), 1024 * int(Path("/proc/self/status").read_text().partition("RssFile:")[2].split()[0])


def of_all(workers: int) -> dict[str, int]:
    import subprocess  # which a worker does without, since an import takes RAM

    command = [sys.executable, *sys.argv, "workers=0"]
    peaks, files = zip(*(json.loads(subprocess.check_output(command)) for _ in range(workers)), strict=True)
    return {"bytes": sum(peaks) - sum(files) + max(files), "mapped": max(files)}


if __name__ == "__main__":
    sizes = {name: int(size) for name, size in (word.rsplit("=", 1) for word in sys.argv[2:])}
    sizes = {"concurrency": 1, "workers": 1, "batch": 1, "batch_size": sizes.get("batch", 1)} | sizes
    print(json.dumps(of_all(sizes["workers"]) if sizes["workers"] else work(Path(sys.argv[1]), sizes)))
