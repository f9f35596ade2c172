"""How fast ONNX models are analysed. Times are CPU seconds, the least of a few runs.

Usage: python -m benchmarks.onnx_speed FOLDER [load|chain|chain_again|again|peer ...]

FOLDER is that of benchmarks.onnx_exports.

`peer` needs onnx-tool.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import floodmark
from benchmarks.onnx_runs import added_by_runs, one_thread, ones, open_dims, start_counter

BATCH, SEQUENCE = 2, 128

# The high-water mark of this process alone: a child's ru_maxrss starts from its parent's.
REPORT_MEMORY = (
    "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
)
COMMAND = "import sys; from floodmark.cli import main; sys.argv[:1] = ['floodmark', 'analyze', '--no-cache']; main()"
TWICE = """\
import sys, time, floodmark
dims, start = eval(sys.argv[2]), time.process_time()
model = floodmark.load(sys.argv[1])
floodmark.analyze(model, batch=2, dims=dims).peak_bytes
middle = time.process_time()
floodmark.analyze(model, batch=3, dims={name: 2 * size for name, size in dims.items()}).peak_bytes
print((time.process_time() - middle) / (middle - start))
"""


def python(code: str, *words: object) -> list[str]:
    """Its output's words. The allocation counter stays out of it, and bytecode is cached as in an installed package."""
    environment = {
        key: value for key, value in os.environ.items() if key not in ("LD_PRELOAD", "PYTHONDONTWRITEBYTECODE")
    }
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.split()


def process(code: str, path: Path, runs: int = 3) -> tuple[float, float]:
    """Seconds and MiB."""
    found = []
    for _ in range(runs):
        before = sum(os.times()[2:4])
        kibibytes = int(python(f"{REPORT_MEMORY}\n{code}", path)[-1])
        found.append((sum(os.times()[2:4]) - before, kibibytes / 1024))
    return min(found)


def seconds(action: Callable[[], object]) -> float:
    found = []
    for _ in range(3):
        start = time.process_time()
        action()
        found.append(time.process_time() - start)
    return min(found)


def write_chain(path: Path, length: int, width: int = 0) -> None:
    """With a width, each node is a MatMul with weights of its own."""
    ops = ("MatMul",) if width else ("Relu", "Neg", "Sigmoid", "Abs")
    nodes = [
        helper.make_node(ops[i % len(ops)], [f"x{i}", *[f"w{i}"] * bool(width)], [f"x{i + 1}"], f"node{i}")
        for i in range(length)
    ]
    weights = [
        onnx.numpy_helper.from_array(np.ones((width, width), np.float32), f"w{i}") for i in range(length) if width
    ]
    ends = [[helper.make_tensor_value_info(f"x{i}", 1, ["batch", width or 64])] for i in (0, length)]
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", *ends, weights)), path)


def load(folder: Path, scratch: Path) -> None:
    write_chain(scratch, 150, 1000)
    for name, code in (("floodmark analyze", COMMAND), ("onnx.load", "import sys, onnx; onnx.load(sys.argv[1])")):
        print("600 MB of weights, {}: {:.2f} s, {:.0f} MiB".format(name, *process(code, scratch)))


def chain(folder: Path, scratch: Path) -> None:
    found = []
    for length in (10_000, 100_000):
        write_chain(scratch, length)
        found.append(process(COMMAND, scratch, 2))
        print("A chain of {:,} nodes: {:.2f} s, {:.0f} MiB".format(length, *found[-1]))
    print(f"Ratios: {found[1][0] / found[0][0]:.1f} in time, {found[1][1] / found[0][1]:.1f} in memory")


def chain_again(folder: Path, scratch: Path) -> None:
    write_chain(scratch, 10_000)
    loaded, times = floodmark.load(scratch), []
    for batch in range(2, 10):
        start = time.process_time()
        floodmark.analyze(loaded, batch=batch)
        times.append(time.process_time() - start)
    print(f"A chain of 10,000 nodes at another batch: {min(times):.2f} s")


def again(folder: Path, scratch: Path) -> None:
    for path in sorted((folder / "full_size").glob("*.onnx")):
        dims = open_dims(path, SEQUENCE)
        cold, warm = (min(float(python(start + TWICE, path, dims)[0]) for _ in range(3)) for start in ("", WARM_UP))
        print(f"{path.stem}: another size takes {cold:.0%} of the first analysis; {warm:.0%} not counting imports")


WARM_UP = "import sys, floodmark; floodmark.analyze(sys.argv[1], dims=eval(sys.argv[2]), no_cache=True)\n"


def peer(folder: Path, scratch: Path) -> None:
    for group in ("full_size", "seen"):
        # The light models make their weights with ops, which onnx-tool counts as activations.
        ratios = list(beside_peer(sorted(path for path in (folder / group).glob("*.onnx") if "light" not in path.stem)))
        print(f"{group}: {len(ratios)} models, a median {np.median(ratios):.1f} times as fast, least {min(ratios):.1f}")


def beside_peer(paths: list[Path]) -> Iterator[float]:
    import onnx_tool
    import onnxruntime as ort

    for path in paths:
        dims, options = open_dims(path, SEQUENCE), one_thread()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        session = ort.InferenceSession(path, options)
        feed = ones(session, BATCH, dims)
        measured = added_by_runs(counter, session, feed)

        def theirs(path=path, feed=feed) -> int:
            graph = onnx_tool.Model(str(path)).graph
            graph.graph_reorder_nodes()
            graph.shape_infer(feed)
            return graph.compress_memory()[1]

        def ours(path=path, dims=dims) -> int:
            parts = floodmark.analyze(path, batch=BATCH, dims=dims, no_cache=True).to_dict()["breakdown"]
            return parts["activations"] + parts["scratch"]

        try:
            with contextlib.redirect_stdout(io.StringIO()):
                results = [(seconds(tool), tool() / measured - 1) for tool in (ours, theirs)]
        except Exception as error:
            print(f"{path.stem}: not read ({error!r:.60})")
            continue
        print(
            "{}: floodmark {:.3f} s, error {:+.1%}; onnx-tool {:.3f} s, error {:+.1%}".format(
                path.stem, *results[0], *results[1]
            )
        )
        yield results[1][0] / results[0][0]


if __name__ == "__main__":
    counter = start_counter()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["PYTHONPYCACHEPREFIX"] = temporary
        for part in (load, chain, chain_again, again, peer):
            if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
                part(Path(sys.argv[1]), Path(temporary, "model.onnx"))
