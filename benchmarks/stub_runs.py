"""Runs of the real runtimes on the stub GPU.

STUB_GPU_PYTHON names a Python with what docs/benchmarks.md lists for the stub.
"""

import json
import os
import subprocess
from collections.abc import Iterable
from typing import Any

from benchmarks.keras_runs import HERE

STUB = HERE / "meters" / "stub_gpu"


def run_on_stub(
    card: Iterable[object], meter: str, *arguments: object, **environment: str
) -> subprocess.CompletedProcess[str]:
    """`card` has the options of run.py."""
    if not (python := os.environ.get("STUB_GPU_PYTHON")):
        raise SystemExit("Set STUB_GPU_PYTHON: see docs/benchmarks.md.")
    command = [python, STUB / "run.py", *card, "--", python, STUB / meter, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(f"{meter} failed on {arguments}: {done.stderr[-1500:]}")
    return done


def on_stub(card: Iterable[object], meter: str, *arguments: object) -> Any:
    """The meter's JSON."""
    return json.loads(run_on_stub(card, meter, *arguments).stdout.splitlines()[-1])
