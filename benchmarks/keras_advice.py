"""Applies the code that `advise` prints to the real model, and measures what it does to the peak.

Usage: python -m benchmarks.keras_advice [KIND ...]
"""

import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np

import floodmark
from benchmarks.keras_runs import MODELS, measure

MIB = 2**20
PROCESSES = 3  # the order of ops differs between them
# For each kind of advice that runs on a CPU, a model that it applies to.
CASES = [
    ("reference.py:vocabulary_one_hot", 16, ("labels", "chunks", "windows", "batch")),
    ("reference.py:time_distributed_softmax", 64, ("unwrap",)),
    ("reference.py:unet", 4, ("precision", "recompute")),
    ("reference.py:wide_mlp", 64, ("optimizer",)),
    ("further.py:vgg16", 16, ("pooling",)),
]
BUILDER = """\
import runpy

def build():
{before}
    model = runpy.run_path({path!r})[{function!r}]()
{after}
    return model
"""
TRAINING = """\
import runpy
import numpy as np

model = runpy.run_path({path!r})["normalised_mlp"]()
{code}
model.fit({data}, batch_size=32, steps_per_epoch=20, verbose=0)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
ARRAYS = {"x": (400_000, 512), "y": (400_000, 100)}


def streaming() -> None:
    """The dataset is no tensor of the step, so this compares the process's resident memory with required_bytes."""
    path = str(MODELS / "further.py")
    dataset = [f"{rows}x{columns}" for rows, columns in ARRAYS.values()]
    advice = floodmark.advise(f"{path}:normalised_mlp", dataset=dataset).to_dict()["advice"]
    row = next(row for row in advice if row["kind"] == "stream")
    with tempfile.TemporaryDirectory() as folder:

        def resident(code: str, data: str) -> int:
            script = TRAINING.format(path=path, code=code, data=data)
            done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, check=True)
            return 1024 * int(done.stdout)

        for name, shape in ARRAYS.items():
            np.save(Path(folder, name), np.ones(shape, "float32"))
        before, after = (
            resident("", 'np.load("x.npy"), np.load("y.npy")'),
            resident(row["code"], 'FromDisk("x.npy", "y.npy")'),
        )
    show("stream", before, [after], row["required_bytes"], "further.py:normalised_mlp, resident")


def show(kind: str, before: int, after: list[int], predicted: int, model: str) -> None:
    sizes = "".join(f"{size / MIB:10.1f} MiB" for size in (before, min(after), max(after), predicted))
    print(f"{kind:10}{sizes} {predicted / statistics.median(after) - 1:+7.1%}  {model}", flush=True)


def changed_builder(code: str, target: str, folder: Path) -> str:
    """The target with the code pasted where its comments say."""
    path, function = target.rsplit(":", 1)
    first = code.startswith("# Before the model is built")
    before, after = (textwrap.indent(part, "    ") for part in ((code, "") if first else ("", code)))
    (folder / "changed.py").write_text(BUILDER.format(before=before, after=after, path=path, function=function))
    return f"{folder / 'changed.py'}:build"


def measure_with(code: str, target: str, batch: int) -> list[int]:
    """Feeds the batch that the code names."""
    if named := re.search(r"batch_size=(\d+)", code):
        batch = int(named[1])
    with tempfile.TemporaryDirectory() as folder:
        changed = changed_builder(code, target, Path(folder))
        return [measure(changed, "training", batch)["bytes"] for _ in range(PROCESSES)]


def main() -> None:
    print("kind       before (real)  after, least   after, most     predicted   error")
    for model, batch, kinds in CASES:
        if kinds := [kind for kind in kinds if kind in sys.argv[1:] or not sys.argv[1:]]:
            target = str(MODELS / model)
            advice = {row["kind"]: row for row in floodmark.advise(target, batch=batch).to_dict()["advice"]}
            before = measure(target, "training", batch)["bytes"]
            for kind in kinds:
                show(kind, before, measure_with(advice[kind]["code"], target, batch), advice[kind]["peak_bytes"], model)
    if "stream" in sys.argv[1:] or not sys.argv[1:]:
        streaming()


if __name__ == "__main__":
    main()
