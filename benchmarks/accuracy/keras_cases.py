"""The recorded cases of Keras models, on each backend."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.accuracy.case import Case, Figures, peak
from benchmarks.accuracy.claims import checked_run
from benchmarks.keras_runs import builder
from benchmarks.records import Record, recorded
from floodmark.analysis import run
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.settings import Settings
from floodmark.frontends.source import Source
from floodmark.solution import largest

Predict = Callable[[Source, Settings], Figures]


def cases() -> Iterator[Case]:
    for x in recorded("keras_cases"):
        defaults = int(statistics.median(x["defaults"]))
        measured = {"one thread": int(statistics.median(x["one_thread"])), "defaults": defaults, "usual": defaults}
        yield _case("tensorflow_cpu", x, measured | {"high": max(x["defaults"])}, predict=_on_a_cpu)
    for x in recorded("xla_cases"):
        yield _case("xla", x, {"peak": x["bytes"]}, runtime="xla")
    on_the_card = recorded("gpu_runs")
    for x in on_the_card["steps"]:
        yield _case("h100", x, {"peak": x["bytes"]}, device=on_the_card["card"], runtime="xla")
    for x in on_the_card["pools"]:
        if ran := [pool for pool, taken in x["runs"] if taken]:
            yield _case("h100_pools", x, {"pool": min(ran)}, _pool, device=on_the_card["card"], runtime="xla")
    for x in recorded("stub_keras"):
        runtime = "xla" if x["set"] == "recomputed" else "tensorflow"
        yield _case("stub_keras", x, {"peak": x["bytes"]}, runtime=runtime)
    for x in recorded("stub_verdicts"):
        if "mode" in x:
            yield _case("solve_keras", x, {"batch": x["largest"]}, predict=largest_batch)
    for backend, device in (("jax", "A100 40GB"), ("torch", "cpu")):
        for x in recorded(f"{backend}_cases"):
            if "bytes" in x:  # the meter fails on a few
                yield _case(backend, x, {"peak": x["bytes"]}, backend=backend, device=device)
    for backend in ("tensorflow", "jax", "torch"):
        yield from map(partial(_of_the_hub, backend), recorded(f"hub_{backend}"))


def _case(
    suite: str, record: Record, measured: Figures, predict: Predict = peak, backend: str = "tensorflow", **options: Any
) -> Case:
    given = {key: record[key] for key in ("mode", "batch", "card", "gpus", "runtime", "dataset") if key in record}
    name = " ".join([record["model"], *(f"{key}={value}" for key, value in given.items() if key != "dataset")])
    options |= {"device" if key == "card" else key: value for key, value in given.items()}
    model = partial(_builder, record["model"], backend)
    return Case(
        suite,
        name + " with data" * ("dataset" in record),
        record.get("set", "seen"),
        measured,
        model,
        options,
        predict,
        backend,
        record,
    )


def _builder(target: str, backend: str) -> Callable[[], Any]:
    import keras

    keras.backend.clear_session()  # the layers' names decide the order of ops

    def without_cudnn() -> keras.Model:
        """As the meter of JAX has it."""
        for layer in (model := builder(target)())._flatten_layers():
            layer.use_cudnn = False
        return model

    return without_cudnn if backend == "jax" else builder(target)


def _on_a_cpu(source: Source, settings: Settings) -> Figures:
    """`usual` is the usual estimate: the weights and the layers' outputs."""
    analysis = checked_run(source, settings)
    weights = sum(x.nbytes for x in analysis.step.graph.inputs if x.category == "weights")
    usual = weights + sum(layer.output_bytes for layer in analysis.step.layers)
    high = analysis.execution.demands[analysis.device].high
    return {"one thread": analysis.peak, "defaults": analysis.peak, "usual": usual, "high": high}


def _pool(source: Source, settings: Settings) -> Figures:
    return {"pool": run(source, settings).execution.demands[GPU].allocator}


def largest_batch(source: Source, settings: Settings) -> Figures:
    return {"batch": largest("batch", source, settings).value or 0}


def _of_the_hub(backend: str, record: Record) -> Case:
    def model() -> Any:
        from benchmarks.models import hub

        if backend == "jax":  # the meter has no card, and so no cuDNN
            mock.patch("floodmark.frontends.backends.jax.cudnn.has_flash_attention", return_value=False).start()
        return getattr(hub, record["model"])

    name = " ".join([record["model"], *(f"{key}={value}" for key, value in record["options"].items())])
    options = record["options"] | {"backend": backend, "device": "A100" if backend == "jax" else None}
    return Case(f"hub_{backend}", name, record["set"], {"peak": record["bytes"]}, model, options, peak, backend)
