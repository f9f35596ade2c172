"""Replays every recorded measurement, and fails when a prediction has moved.

Usage: python -m benchmarks.accuracy [--accept] [--store] [--backend NAME] [WORD ...]

A word picks the cases whose name has it. --accept takes the new predictions, and rewrites the manual's figures.
--store traces the cases and writes their graphs, from which they are replayed from then on.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from itertools import groupby, repeat

from benchmarks.accuracy import figures, keras_cases, onnx_cases
from benchmarks.accuracy.case import Case, Figures, replay
from benchmarks.records import DATA, recorded

_MOST_TRIED_AGAIN = 20


@cache
def all_cases() -> dict[str, Case]:
    cases = [*keras_cases.cases(), *onnx_cases.cases()]
    by_key = {case.key: case for case in cases}
    assert len(by_key) == len(cases), "two cases have one name"
    return by_key


def movements(case: Case, old: Figures, new: Figures) -> Iterator[str]:
    """A line for each figure that has moved, with its old error beside its new one."""
    for name, measured in case.measured.items():
        if old.get(name) != new.get(name):
            errors = (f"{each[name] / measured - 1:+.2%}" if name in each else "none" for each in (old, new))
            sizes = f"{old.get(name, 0):,} -> {new.get(name, 0):,} of {measured:,}"
            yield "{:>9} -> {:>9}".format(*errors) + f"  {case.key}: {name}, {sizes}"


def _predict(key: str, store: bool) -> Figures | str:
    case = all_cases()[key]
    try:
        predicted = replay(case, store)
    except Exception as error:  # the other cases are still of interest
        return f"{type(error).__name__}: {error}"
    return {name: size for name, size in predicted.items() if name in case.measured}


def _replayed(cases: list[Case], store: bool) -> Iterator[tuple[Case, Figures | str]]:
    """Keras has one backend in a process."""

    def backend_of(case: Case) -> str:
        return "" if case.file.exists() and not store else case.backend

    for backend, group in groupby(sorted(cases, key=backend_of), backend_of):
        own = list(group)
        os.environ.update(
            KERAS_BACKEND=backend, JAX_NUM_CPU_DEVICES="4", TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3"
        )
        with ProcessPoolExecutor(min(os.cpu_count() or 1, 4), multiprocessing.get_context("spawn")) as pool:
            yield from zip(own, pool.map(_predict, (case.key for case in own), repeat(store)), strict=True)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--accept", action="store_true")
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--backend", choices=("tensorflow", "jax", "torch"))
    options = parser.parse_args()
    named = (case for case in all_cases().values() if all(word in case.key for word in options.words))
    cases = [case for case in named if options.backend in (None, case.backend)]
    if not cases:
        parser.error("No case has those words.")
    if missing := {case.backend for case in cases if not case.file.exists() and not find_spec(case.backend)}:
        parser.error(f"Install {' and '.join(sorted(missing))}, or choose one --backend.")

    accepted, moved, failed = recorded("predictions"), 0, 0
    results = {case.key: predicted for case, predicted in _replayed(cases, options.store)}
    # On rare occasions a trace by TensorFlow gives another peak. So a few moved cases get a second try.
    if len(doubted := [case for case in cases if results[case.key] != accepted.get(case.key)]) <= _MOST_TRIED_AGAIN:
        results |= {case.key: predicted for case, predicted in _replayed(doubted, options.store)}
    for case in cases:
        predicted = results[case.key]
        if isinstance(predicted, str):
            print(f"{case.key} fails: {predicted}", flush=True)
            failed += 1
        elif lines := list(movements(case, accepted.get(case.key, {}), predicted)):
            print(*lines, sep="\n", flush=True)
            accepted[case.key], moved = predicted, moved + 1
    print(f"Of {len(cases)} cases, {moved} moved and {failed} failed.")
    if options.accept:
        _accept(accepted)
    elif moved:
        print("If that is meant, run this again with --accept.")
    return int(bool(failed or (moved and not options.accept)))


def _accept(predictions: dict[str, Figures]) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(predictions[key])}" for key in all_cases() if key in predictions)
    (DATA / "predictions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if predictions.keys() >= all_cases().keys():
        for path, text in figures.pages(list(all_cases().values()), predictions).items():
            path.write_text(text, "utf-8")
