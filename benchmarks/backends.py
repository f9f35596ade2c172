"""Keras on JAX beside XLA's GPU compiler, and on PyTorch beside real runs and PyTorch's MemTracker.

Usage: python -m benchmarks.backends jax|torch [--measure] [WORD ...]

Measuring JAX needs XLA_GPU_PYTHON to name a Python with keras and jax[cuda12]==0.10.2.
"""

import json
import os
import subprocess
import sys

import floodmark
from benchmarks.keras_runs import HERE, MODELS, builder
from benchmarks.stub_runs import MIB, Case, chosen, record, summarise


def meter(case: Case, python: str, name: str, *others: object) -> Case:
    arguments = HERE / "meters" / name, MODELS / case["model"], case["mode"], case["batch"], *others
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1]) if not done.returncode else {}


def measure(backend: str, case: Case) -> Case:
    if backend == "jax":
        return case | meter(case, os.environ["XLA_GPU_PYTHON"], "measure_jax.py", case.get("gpus", 1))
    return (
        case
        | meter(case, sys.executable, "measure_torch.py")
        | meter(case, sys.executable, "measure_torch.py", "--tracker")
    )


def predict(backend: str, case: Case) -> int:
    """As the meter has it: Keras takes no LSTM from cuDNN."""
    import keras

    def build() -> keras.Model:
        model = builder(case["model"])()
        for layer in model._flatten_layers() if backend == "jax" else ():
            layer.use_cudnn = False
        return model

    options = {key: case[key] for key in ("mode", "batch", "gpus") if key in case}
    return floodmark.analyze(build, device="A100 40GB" if backend == "jax" else "cpu", **options).peak_bytes


def main(backend: str, *words: str) -> None:
    os.environ.update(KERAS_BACKEND=backend, JAX_NUM_CPU_DEVICES="4")
    errors, trackers = [], []
    for place, case in chosen(f"{backend}_cases", list(words)):
        if "--measure" in words:
            record(f"{backend}_cases", place, case := measure(backend, case))
        what = " ".join(str(case[key]) for key in ("model", "mode", "gpus") if key in case)
        if "bytes" not in case:
            print(f"The meter failed on {what}.")
            continue
        errors.append((case["set"], predict(backend, case) / case["bytes"] - 1))
        trackers += [(case["set"], case["tracker"] / case["bytes"] - 1)] if "tracker" in case else []
        print(f"{errors[-1][1]:+7.1%} of {case['bytes'] / MIB:8.1f} MiB  {what}", flush=True)
    summarise("floodmark", errors, 0.15 if backend == "jax" else 0.1)
    summarise("MemTracker", trackers, 0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
