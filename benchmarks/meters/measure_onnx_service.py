"""Measure worker processes that each load an ONNX model and serve several requests at once, on the CPU.

Usage: measure_onnx_service.py FILE [NAME=N ...]

The names are those of measure_onnx_resident.py, with `concurrency` and `workers`. Each thread makes three requests. It
prints the sum of the workers' peak resident sizes, in which the pages of mapped files count once.
"""

import json
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure_onnx_resident import feed, resident_peak, sessions


def work(path: Path, dims: dict[str, int]) -> tuple[int, int]:
    (session,), start = sessions(path, dims).values(), threading.Barrier(dims["concurrency"])

    def serve(_: int) -> None:
        inputs = feed(session, dims, {})
        for _ in range(3):
            start.wait()
            session.run(None, inputs)

    with ThreadPoolExecutor(dims["concurrency"]) as threads:
        list(threads.map(serve, range(dims["concurrency"])))
    return resident_peak(), 1024 * int(Path("/proc/self/status").read_text().partition("RssFile:")[2].split()[0])


if __name__ == "__main__":
    sizes = {name: int(size) for name, size in (word.rsplit("=", 1) for word in sys.argv[2:])}
    sizes = {"concurrency": 1, "workers": 1, "batch_size": sizes.get("batch", 1)} | sizes
    with multiprocessing.get_context("spawn").Pool(sizes["workers"], maxtasksperchild=1) as workers:
        peaks, files = zip(*workers.starmap(work, [(Path(sys.argv[1]), sizes)] * sizes["workers"], 1), strict=True)
    print(json.dumps({"bytes": sum(peaks) - sum(files) + max(files), "mapped": max(files)}))
