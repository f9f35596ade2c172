"""Train models on this machine's GPU, and compare what they take with the prediction for its card.

Usage: python -m benchmarks.gpu [FILE.py:FUNCTION BATCH]...      needs an NVIDIA card that TensorFlow can use

Each model trains in a process of its own, and this one keeps off the GPU.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import floodmark
from floodmark.analyzer.hardware.cards import find_card
from floodmark.analyzer.units import MIB

FOLDER = Path(__file__).parent
BATCHES = {
    "reference.py:wide_mlp": 64,
    "reference.py:transformer": 64,
    "reference.py:resnet50": 32,
    "further.py:trashnet_192": 32,
    "reference.py:tagger_relu": 8,
    "reference.py:tagger_tanh_20000": 8,
}


def measure(target: str, batch: int, environment: dict[str, str]) -> dict[str, Any]:
    command = [sys.executable, FOLDER / "meters" / "measure_gpu.py", target, str(batch)]
    child = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if child.returncode:
        sys.exit(f"Measuring {target} failed: {' '.join(child.stderr.splitlines()[-1:])}")
    return json.loads(child.stdout.splitlines()[-1])


def device_for(name: str) -> str:
    """The card's name where it is known and sold in one size, and else its size."""
    with contextlib.suppress(floodmark.FloodmarkError):
        if not find_card(name).notes:
            return name
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0] + "MiB"


def compare(target: str, batch: int, real: dict[str, Any], card: str) -> str:
    report = floodmark.analyze(target, batch=batch, device=card).to_dict()
    verdict = "fits" if report["fits"] else "does not fit"
    predicted = f"predicted {report['peak_bytes'] / MIB:,.0f} MiB under {report['runtime']}, {verdict}"
    if not real["ran"]:
        return f"{predicted}; ran out of memory"
    measured = f"{real['bytes'] / MIB:,.0f} MiB under {real['runtime']} ({real['first'] / MIB:,.0f} in the first step)"
    return f"{predicted}; measured {measured}; error {report['peak_bytes'] / real['bytes'] - 1:+.1%}"


def main(words: list[str]) -> None:
    if len(words) % 2 or not all(map(str.isdigit, words[1::2])):
        sys.exit(__doc__)
    cases = list(zip(words[::2], map(int, words[1::2]), strict=True))
    with_gpu = dict(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for target, batch in cases or [(str(FOLDER / "models" / name), batch) for name, batch in BATCHES.items()]:
        real = measure(target, batch, with_gpu)
        card = device_for(real["card"])
        print(f"{Path(target).name} at batch {batch} on {card}: {compare(target, batch, real, card)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
