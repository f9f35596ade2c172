"""The time and memory that analysing Keras models takes.

Usage: python -m benchmarks.keras_speed [jax|torch]
"""

import json
import os
import subprocess
import sys
import time

from benchmarks.keras_runs import MODELS

REFERENCE = MODELS / "reference.py"
MIB = 2**20


def command(function: str, *options: str) -> tuple[float, int, dict]:
    """Seconds, resident bytes and the report of one whole command."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "floodmark", "analyze", f"{REFERENCE}:{function}", "--json", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as child:
        report = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start, 1024 * usage.ru_maxrss, report


def main(backend: str = "tensorflow") -> None:
    os.environ["KERAS_BACKEND"] = backend
    _, resident, report = command("cnn_lstm_640px", "--batch=1")
    print(f"cnn_lstm_640px: {resident / MIB:.0f} MiB resident; first at the peak is {report['at_peak'][0]['name']}")
    short, long = (min(command("tagger", f"--dim=steps={steps}")[0] for _ in range(2)) for steps in (20, 20_000))
    print(f"tagger: {short:.1f} s at 20 steps, {long:.1f} s at 20,000: {long / short:.2f} times")
    print(f"TimeDistributed over 20,000 steps: {command('time_distributed_softmax', '--dim=steps=20000')[0]:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
