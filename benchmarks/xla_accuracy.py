"""Compare predictions with the memory that XLA's GPU compiler assigns, as meters/measure_xla_gpu.py read it.

Usage: python -m benchmarks.xla_accuracy [WORD ...]     only the cases whose line holds every WORD, such as T4 or unet
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.keras_runs import builder
from floodmark.analysis import run
from floodmark.model import prepare

FOLDER = Path(__file__).parent
MIB = 2**20


def main(words: list[str]) -> None:
    errors = defaultdict(list)
    for case in json.loads((FOLDER / "data" / "xla_cases.json").read_text()):
        label = "{model} {mode} {batch} {card} {set}".format(**case)
        if all(word in label for word in words):
            options = {"mode": case["mode"], "batch": case["batch"], "device": case["card"], "runtime": "xla"}
            source, settings, _ = prepare(builder(case["model"]), options)
            predicted = run(source, settings).peak  # a report would trace at other sizes too, for its explanation
            error = predicted / case["bytes"] - 1
            print(f"{error:+7.1%}  {predicted / MIB:9.1f} of {case['bytes'] / MIB:9.1f} MiB  {label}", flush=True)
            errors[case["set"], case["card"], case["mode"]].append(abs(error))
    for group, found in sorted(errors.items()):
        within = ", ".join(f"{sum(error <= limit for error in found)} within {limit:.0%}" for limit in (0.1, 0.2))
        spread = f"median {statistics.median(found):.1%}, worst {max(found):.1%}"
        print(f"{' '.join(group)}: {len(found)} cases, {spread}; {within}")


if __name__ == "__main__":
    main(sys.argv[1:])
