"""Runs the code of the advice that only a card needs on the stub GPU, and measures what it does to the peak.

Usage: python -m benchmarks.stub_advice [KIND ...]
"""

import sys
import tempfile
from pathlib import Path

import floodmark
from benchmarks.keras_advice import changed_builder, show
from benchmarks.keras_runs import MODELS
from benchmarks.records import recorded
from benchmarks.stub_runs import on_stub

CASES = [("reference.py:tagger_relu", 8, ("xla_off", "cudnn")), ("gpu.py:recommender", 1024, ("place",))]
CASES += [("reference.py:wide_mlp", 64, ("place",))]
# Does to the builder's source what the advice's comment asks for.
PLACED = """
import gc
import runpy

def build():
    model = runpy.run_path({path!r})[{function!r}]()
    loss, optimizer = model.loss, type(model.optimizer)()

    def clone(layer):
        fresh = type(layer).from_config(layer.get_config())
        return OnCpu(fresh) if layer.name in {names!r} else fresh

    model = keras.models.clone_model(model, clone_function=clone)
    model.compile(beside_weights(optimizer), loss, jit_compile=False)
    gc.collect()
    return model
"""


def measure(target: str, batch: int) -> dict:
    return on_stub((), "measure_fit.py", target, "training", batch, "--as-compiled")


def before_change(model: str, batch: int) -> int:
    """The stub cannot run a loop that XLA has compiled, so the compiler's own figure comes first."""
    for case in recorded("xla_cases"):
        if (case["model"], case["mode"], case["batch"], case["card"]) == (model, "training", batch, "T4"):
            return case["bytes"]
    return measure(str(MODELS / model), batch)["bytes"]


def changed(row: dict, target: str, folder: Path) -> str:
    if row["kind"] != "place":
        return changed_builder(row["code"], target, folder)
    path, function = target.rsplit(":", 1)
    (folder / "placed.py").write_text(row["code"] + PLACED.format(path=path, function=function, names=row["layers"]))
    return f"{folder / 'placed.py'}:build"


def main(wanted: list[str]) -> None:
    print("kind       before (real)  after, least   after, most     predicted   error")
    for model, batch, kinds in CASES:
        if kinds := [kind for kind in kinds if kind in wanted or not wanted]:
            target = str(MODELS / model)
            rows = floodmark.advise(target, batch=batch, device="T4").to_dict()["advice"]
            before = before_change(model, batch)
            for row in (next(row for row in rows if row["kind"] == kind) for kind in kinds):
                with tempfile.TemporaryDirectory() as folder:
                    after = measure(changed(row, target, Path(folder)), batch)["range"]
                show(row["kind"], before, after, row["peak_bytes"], model)


if __name__ == "__main__":
    main(sys.argv[1:])
