"""Runs the code that each piece of ONNX advice prints, and measures what it saves on the CPU.

Usage: python -m benchmarks.onnx_advice FOLDER [--save]     FOLDER: written by benchmarks.onnx_exports

Advice that lowers the live peak is measured with the arena off; the rest, by the most that loading and three runs
hold. Both sides count the weights, and leave out the inputs.
"""

import contextlib
import gc
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.onnx_runs import Row, added_by_runs, one_thread, ones, open_dims, start_counter, summarise
from floodmark.advice.onnx import changes
from floodmark.analysis import Analysis, run
from floodmark.analyzer.devices import HOST
from floodmark.analyzer.runtimes import onnx_passes
from floodmark.analyzer.settings import Settings
from floodmark.frontends.onnx.source import OnnxSource

MODELS = "mlp_dyn bert_ts llama_ts t5_ts swin_ts convnext_ts efficientnet_ts resnet_ts wav2vec_ts lstm_ts skips_ts"
BATCH, SEQUENCE, WORTHWHILE = 4, 256, 0.95


def measure(counter, path: Path, code: str, arena: bool, level: str) -> int:
    import onnxruntime

    options = one_thread()
    if level == "none":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copyfile(path, "model.onnx")
        exec(code, {"onnxruntime": onnxruntime, "options": options})
        gc.collect()
        before = counter.live
        counter.reset_peak()
        session = onnxruntime.InferenceSession(max(Path().glob("*.onnx")), options)  # smaller.onnx, if it was made
        weights, loading = counter.live - before, counter.peak - before
        running = weights + added_by_runs(counter, session, ones(session, BATCH, open_dims(path, SEQUENCE)), 3)
        return max(running, loading) if arena else running


def predicted(analysis: Analysis, arena: bool) -> int:
    inputs = analysis.execution.timeline.breakdown(0, HOST)["inputs"]
    return (analysis.execution.demands[HOST].allocator if arena else analysis.peak) - inputs


def rows_of(counter, path: Path, level: str) -> Iterator[Row]:
    source = OnnxSource(path, onnx_passes)
    plain = run(source, Settings(batch=BATCH, dims=open_dims(path, SEQUENCE), ort_optimization=level))
    baseline = {arena: measure(counter, path, "", arena, level) for arena in (False, True)}
    for change in changes(source, plain):
        changed = run(source, change.apply(plain.settings))
        for arena in (False, True):
            if predicted(changed, arena) < WORTHWHILE * predicted(plain, arena):
                real = measure(counter, path, change.code, arena, level)
                saved = f"saves {1 - real / baseline[arena]:.0%}" if real < baseline[arena] else "DOES NOT HELP"
                group = f"{change.kind} {'reserve' if arena else 'peak'}"
                yield Row(group, f"{path.stem} ({level}): {change.title}: {saved}", predicted(changed, arena), real)
                break


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    meter, results = start_counter(), []
    for name, optimization in product(MODELS.split(), ("all", "none")):
        for row in rows_of(meter, Path(sys.argv[1], "seen", f"{name}.onnx").absolute(), optimization):
            print(row, flush=True)
            results.append(row)
    summarise(results, "onnx_advice")
