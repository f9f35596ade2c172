"""Predictions against the figures for a T4 that github.com/carlosdaniel-eng/trashnet-rna publishes. Needs no GPU.

Usage: python -m benchmarks.gpu_records
"""

import floodmark
from benchmarks.keras_runs import builder
from benchmarks.records import recorded
from floodmark.analyzer.units import MIB

PUBLISHED_T4_MIB = {"trashnet": "617 and 1,012", "trashnet_192": "2,842", "trashnet_384": "7,969"}

if __name__ == "__main__":
    steps = recorded("gpu_runs")["steps"]
    for name, published in PUBLISHED_T4_MIB.items():
        predicted = floodmark.analyze(builder(f"further.py:{name}"), batch=32, device="T4", runtime="xla").peak_bytes
        first_run = next(case["first_run_peak"] for case in steps if case["model"].endswith(f":{name}"))
        print(f"{name}: predicted {predicted / MIB:,.0f} MiB; published {published}; H100 {first_run / MIB:,.0f}")
