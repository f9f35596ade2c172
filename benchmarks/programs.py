"""Whole programs, beside real runs of them on this machine.

Usage: python -m benchmarks.programs eager|process|studied|held_out [NAME ...]

`eager` compares live bytes. The others compare the host's `required_bytes` with the peak resident size.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import floodmark
from benchmarks.keras_runs import HERE
from benchmarks.models import programs

MIB = 2**20


def measure(path: Path, what: str) -> int:
    environment = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    command = [sys.executable, str(HERE / "meters" / "measure_program.py"), str(path), what]
    return int(subprocess.run(command, capture_output=True, check=True, env=environment).stdout.split()[-1])


def main(group: str, *names: str) -> None:
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for name, code in getattr(programs, group.upper()).items():
            if name in names or not names:
                (path := Path(folder, f"{name}.py")).write_text(programs.START + code)
                report, real = floodmark.analyze(path), measure(path, "live" if group == "eager" else "resident")
                predicted = report.peak_bytes if group == "eager" else report.required_bytes
                errors.append(predicted / real - 1)
                print(f"{errors[-1]:+7.1%} {predicted / MIB:7,.0f} MiB, real {real / MIB:7,.0f}  {name}", flush=True)
    median = statistics.median(map(abs, errors))
    print(f"{len(errors)} programs: median error {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
