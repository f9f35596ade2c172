"""The manual's figures of accuracy, written from the recorded measurements and the accepted predictions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.accuracy.case import Case, Figures

ROOT = Path(__file__).parents[2]
Predictions = Mapping[str, Figures]  # by the key of each case
_UNSEEN = "held-out", "held_out", "unseen"
_ONE_THREAD, _NO_TUNING, _NO_ARENA = "One thread, oneDNN off", "Autotuning off", "One thread, no arena"


@dataclass(frozen=True)
class _Results:
    cases: Sequence[Case]
    predictions: Predictions

    def chosen(self, suite: str, sets: str = "", **facts: str) -> list[Case]:
        """`sets` is "Seen", "Unseen", the name of a set, or empty for all."""

        def is_in_sets(case: Case) -> bool:
            is_seen = case.set not in (*_UNSEEN, "recomputed", "sharded")
            return sets in ("", case.set, "Unseen" * (case.set in _UNSEEN), "Seen" * is_seen)

        own = (case for case in self.cases if case.suite == suite and facts.items() <= case.facts.items())
        return list(filter(is_in_sets, own))

    def errors(self, suite: str, figure: str = "", sets: str = "", **facts: str) -> list[float]:
        """Of one figure, or of all that were measured."""
        return [
            self.predictions[case.key][name] / measured - 1
            for case in self.chosen(suite, sets, **facts)
            for name, measured in case.measured.items()
            if figure in ("", name)
        ]


def _share(error: float, sign: bool = False) -> str:
    if abs(error) < 0.001:
        return "under 0.1%"
    return f"{error:{'+' * sign}.{0 if abs(error) >= 0.0995 else 1}%}".replace("-", "\N{MINUS SIGN}")


def _median(errors: list[float]) -> str:
    return _share(median(map(abs, errors)))


def _table(head: str, rows: Iterator[Sequence[object]]) -> str:
    columns = head.split(" | ")
    lines = (
        "|" + "".join(f" {cell} |" if cell else " |" for cell in row)
        for row in (columns, ["---"] * len(columns), *rows)
    )
    return "\n".join(lines) + "\n"


def _errors(results: _Results) -> Iterator[Sequence[object]]:
    def rows(what: str, against: str, settings: str, suite: str, figure: str = "", **facts: str):
        sets = facts.pop("sets", None)
        for own in ("Unseen", "Seen") if sets is None else (sets,):
            if errors := results.errors(suite, figure, own, **facts):
                models = own if own in ("Unseen", "Seen") else {"sharded": "Seen"}.get(own, "Some seen")
                yield what, against, settings, models, len(errors), _median(errors), _share(max(errors, key=abs), True)
                what = against = settings = ""

    cpu, real, stub, compiler = "tensorflow_cpu", "Real runs", "A stub GPU", "XLA's compiler, for"
    yield from rows("**TensorFlow on a CPU**, live bytes", real, "Defaults: oneDNN, two cores", cpu, "defaults")
    yield from rows("", "", _ONE_THREAD, cpu, "one thread")
    yield from rows("For comparison: weights plus layer outputs", real, "Defaults", cpu, "usual", sets="Unseen")
    yield from rows("**TensorFlow on a GPU, under XLA**", "A real H100", "Defaults: autotuning on", "h100")
    yield from rows("", f"{compiler} an A100", "Training, autotuning off", "xla", card="A100", mode="training")
    yield from rows("", "", "Inference, autotuning off", "xla", card="A100", mode="inference")
    for card in ("a T4", "an H100"):
        facts = {"card": card.split()[1], "mode": "training", "sets": "Seen"}
        yield from rows("", f"{compiler} {card}", "Training, autotuning off", "xla", **facts)
    yield from rows("While XLA recomputes", stub, _NO_TUNING, "stub_keras", sets="recomputed")
    yield from rows(
        "**TensorFlow on a GPU, without XLA**", stub, "No pool, so that tensors can be counted", "stub_keras"
    )
    yield from rows("**JAX on a GPU**", f"{compiler} an A100", "Without cuDNN's LSTM and flash attention", "jax")
    yield from rows("", "", "The same, on four cards", "jax", sets="sharded")
    yield from rows("**PyTorch on a CPU**, live bytes", real, "Defaults", "torch")
    tracked = [
        case.facts["tracker"] / case.facts["bytes"] - 1 for case in results.chosen("torch") if "tracker" in case.facts
    ]
    tracker = "For comparison: PyTorch's `MemTracker`", "The same runs", "Under fake tensors", ""
    yield *tracker, len(tracked), _median(tracked), _share(max(tracked, key=abs), True)
    yield from rows("Training an ONNX file's network", "Real runs of PyTorch", "One thread", "onnx_training")
    for what, kind in (("**KerasHub**, a whole generation", "generation"), ("A LoRA step", "LoRA")):
        yield from rows(what, "Real runs of TensorFlow", _ONE_THREAD, "hub_tensorflow", sets=kind)
        yield from rows("", "XLA's compiler, under JAX", _NO_TUNING, "hub_jax", sets=kind)
        yield from rows("", "Real runs of PyTorch", "One thread", "hub_torch", sets=kind)
    for what, kind in (("A training step in bfloat16", "bfloat16"), ("Either, with ten layers", "ten layers")):
        yield from rows(what, "XLA's compiler, under JAX", "Without flash attention", "hub_jax", sets=kind)
    resident = "**ONNX Runtime on a CPU**, resident size", "Real runs of public exports"
    yield from rows(*resident, "Defaults, or the options that we advise", "onnx_resident", "median")
    yield from rows("A whole generation, live bytes", "The same", _NO_ARENA, "onnx_resident", "live", sets="")
    for what, settings, figure in (("One run, live bytes", _NO_ARENA, "all"), ("The arena", "One thread", "arena")):
        yield from rows(what, real, settings, "onnx", figure)
    for what, arena in (("After a change that `advise` prints, live bytes", False), ("What the allocator holds", True)):
        changes = [(case, title) for case in results.chosen("onnx_advice") for title in case.measured]
        own = [(case, title) for case, title in changes if case.facts["changes"][title][0] == arena]
        errors = [results.predictions[case.key][title] / case.measured[title] - 1 for case, title in own]
        against = "Real runs of its code" + ", without the heap's holes" * arena
        yield what, against, "One thread", "Seen", len(errors), _median(errors), _share(max(errors, key=abs), True)
    yield from rows("**ONNX Runtime on a GPU**, live bytes", stub, "No arena", "stub_onnx", "peak")
    yield from rows("The arena", stub, "Defaults", "stub_onnx", "arena")


def _verdicts(results: _Results) -> Iterator[Sequence[object]]:
    def row(claim: str, ratios: list[float], holds: list[bool], worst: float) -> Sequence[object]:
        return claim, f"{sum(holds)} of {len(ratios)}", f"{worst:.2f} times"

    runs = [1 / (1 + error) for error in results.errors("tensorflow_cpu", "high")]
    claim = "TensorFlow on a CPU: the highest real run is at most 1.1 times the high end of our range"
    yield row(claim, runs, [ratio <= 1.1 for ratio in runs], max(runs))
    ours = [1 + error for error in results.errors("onnx_resident", "highest")]
    claim = "ONNX Runtime on a CPU: our figure is 0.95 to 1.2 times the highest resident size of three runs"
    yield row(claim, ours, [0.95 <= ratio <= 1.2 for ratio in ours], min(ours))
    steps = [(case.facts["runs"], results.predictions[case.key]["pool"]) for case in results.chosen("h100_pools")]
    failed = [max((pool for pool, taken in runs if not taken), default=0) / need for runs, need in steps]
    claim = "XLA on the H100: the step failed in no pool of over 1.01 times the need that we predict"
    yield row(claim, failed, [ratio <= 1.01 for ratio in failed], max(failed))
    solved = results.chosen("solve_keras")
    for runtime, cases in {
        "ONNX Runtime": results.chosen("solve_onnx"),
        "TensorFlow without XLA": [case for case in solved if "runtime" in case.facts],
        "TensorFlow under XLA": [case for case in solved if "runtime" not in case.facts],
    }.items():
        batches = [(results.predictions[case.key]["batch"], case.facts) for case in cases]
        shares = [batch / facts["largest"] for batch, facts in batches]
        ran = [facts["ran"] if batch == facts["tried"] else batch <= facts["largest"] for batch, facts in batches]
        yield row(
            f"{runtime} on the stub: the batch from `solve` is at most the largest that runs", shares, ran, max(shares)
        )
        yield row("It is at least 0.85 times that", shares, [share >= 0.85 for share in shares], min(shares))


def _headline(results: _Results) -> Iterator[Sequence[object]]:
    defaults = "Real runs with TensorFlow's defaults"
    for what, against, errors in (
        ("Keras on TensorFlow, on a CPU", defaults, results.errors("tensorflow_cpu", "defaults", "Unseen")),
        ("", "Real runs on one thread, with oneDNN off", results.errors("tensorflow_cpu", "one thread", "Unseen")),
        (
            "Weights plus layer outputs, the usual estimate",
            defaults,
            results.errors("tensorflow_cpu", "usual", "Unseen"),
        ),
        (
            "Keras on a GPU, training under XLA",
            "XLA's compiler",
            results.errors("xla", "", "Unseen", card="A100", mode="training"),
        ),
        ("", "A real H100, on models that were seen", results.errors("h100")),
        ("Keras on JAX, on a GPU", "XLA's compiler", results.errors("jax", "", "Unseen")),
        ("Keras on PyTorch, on a CPU", "Real runs", results.errors("torch", "", "Unseen")),
        (
            "The RAM of an ONNX Runtime process",
            "Real runs of public exports",
            results.errors("onnx_resident", "median", "Unseen"),
        ),
    ):
        yield what, against, len(errors), _median(errors)


def pages(cases: Sequence[Case], predictions: Predictions) -> dict[Path, str]:
    """Each page as it should read. A generated table stands under a comment that names it."""
    results = _Results(cases, predictions)
    tables = {
        "errors": _table(
            "Runtime and figure | Measured against | Settings | Models | Cases | Median error | Worst", _errors(results)
        ),
        "verdicts": _table("Check | Holds in | Worst", _verdicts(results)),
        "headline": _table("Prediction | Against | Cases | Median error", _headline(results)),
    }
    table = re.compile(r"(<!-- benchmarks\.accuracy writes the (\w+) -->\n\n)(?:\|.*\n)*")
    paths = ROOT / "README.md", ROOT / "docs" / "accuracy.md"
    return {path: table.sub(lambda found: found[1] + tables[found[2]], path.read_text("utf-8")) for path in paths}
