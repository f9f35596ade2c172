"""Real runs of ONNX Runtime under the allocation counter, for the ONNX benchmarks."""

import contextlib
import gc
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from benchmarks.accuracy.onnx_cases import without_inputs
from benchmarks.meters.counter import Counter
from benchmarks.records import Record
from floodmark.advice.onnx import changes
from floodmark.analysis import run
from floodmark.model import prepare


@cache
def start_counter() -> Counter:
    """The counter starts this program again, by its path: the checkout has to stay importable."""
    paths = [str(Path(__file__).parents[1]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    return Counter()


def one_thread():
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return options


def open_dims(path: Path, sequence: int) -> dict[str, int]:
    """The one dimension beside the batch that the generated exports leave open."""
    inputs = onnx.load(path, load_external_data=False).graph.input
    names = {dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim[1:] if dim.dim_param}
    return dict.fromkeys(names, sequence)


def ones(session, batch: int, dims: dict[str, int]) -> dict[str, np.ndarray]:
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    return {
        x.name: np.ones([dim if isinstance(dim, int) else dims.get(dim, batch) for dim in x.shape], types[x.type])
        for x in session.get_inputs()
    }


def added_by_runs(counter: Counter, session, feed: dict[str, np.ndarray], runs: int = 1) -> int:
    """The most that the runtime held beyond what it held after loading. With the arena on, its reserve."""
    before = counter.live
    counter.reset_peak()
    for _ in range(runs):
        session.run(None, feed)
    return counter.peak - before


def one_run(path: Path, batch: int, dims: dict[str, int]) -> dict[str, int]:
    """Without the weights and inputs: live bytes at two levels of optimisation, and the arena after three runs."""
    import onnxruntime as ort

    counter, found = start_counter(), {}
    for kind in ("none", "all", "arena"):
        options = one_thread()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = kind == "arena"
        if kind == "none":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(path, options)
        found[kind] = added_by_runs(counter, session, ones(session, batch, dims), 3 if kind == "arena" else 1)
        del session
    return found


def advised(path: Path, case: Record) -> dict[str, tuple[bool, int]]:
    """Runs the code of each change that should save a twentieth. By its title: whether with the arena, and the bytes.

    A change that lowers the live peak is measured without the arena; the rest, by the most that loading and three runs
    hold. The weights count, and the inputs do not.
    """
    source, settings, _ = prepare(
        path, {key: case[key] for key in ("batch", "dims")} | {"ort_optimization": case["level"]}
    )
    plain, found = run(source, settings), {}
    for change in changes(source, plain):
        changed = run(source, change.apply(plain.settings))
        for arena in (False, True):
            if without_inputs(changed, arena) < 0.95 * without_inputs(plain, arena):
                found[change.title] = arena, _after_change(path, change.code, arena, case)
                break
    return found


def _after_change(path: Path, code: str, arena: bool, case: Record) -> int:
    import onnxruntime

    counter, options = start_counter(), one_thread()
    if case["level"] == "none":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copyfile(path, "model.onnx")
        exec(code, {"onnxruntime": onnxruntime, "options": options})
        gc.collect()
        before = counter.live
        counter.reset_peak()
        session = onnxruntime.InferenceSession(max(Path().glob("*.onnx")), options)  # smaller.onnx, if it was made
        weights, loading = counter.live - before, counter.peak - before
        running = weights + added_by_runs(counter, session, ones(session, case["batch"], case["dims"]), 3)
        return max(running, loading) if arena else running


def trained(name: str, batch: int, dims: dict[str, int], loss: str) -> int:
    """A step of PyTorch on the network that was exported, with its weights, Adam's slots and the batch."""
    import torch
    from torch.nn import functional

    from benchmarks.models.torch_networks import NETWORKS as BUILDERS

    torch.set_num_threads(1)
    gc.collect()
    before = (counter := start_counter()).live
    model, x = BUILDERS[name].build().train(), BUILDERS[name].example({"batch": batch, **dims})
    optimizer, shape = torch.optim.Adam(model.parameters()), model(x).shape
    labels = torch.zeros(shape[:-1].numel(), dtype=torch.int64) if loss != "mse" else torch.zeros(shape)
    for _ in range(2):  # the first step makes the slots
        optimizer.zero_grad()
        counter.reset_peak()
        if loss != "mse":
            functional.cross_entropy(model(x).flatten(0, -2), labels).backward()
        else:
            functional.mse_loss(model(x), labels).backward()
        optimizer.step()
    return counter.peak - before
