"""How often --order minimal proves its order the best, what it leaves, and how long it takes.

Usage: python -m benchmarks.minimal_order
"""

import random
import statistics
import time
from functools import partial

import floodmark
from benchmarks.keras_runs import MODELS
from tests.floodmark.graphs import graph_of, random_graph

SEEDS = 20


def two_layers(seed: int):
    """15 ops make tensors, and 15 others each read a few: nothing can be contracted or cut."""
    draw = random.Random(seed)
    first = {f"a{i}": (draw.randrange(1, 100), "x", {"scratch": draw.randrange(200)}) for i in range(15)}
    second = {
        f"b{i}": (draw.randrange(1, 100), draw.sample(list(first), 3), {"scratch": draw.randrange(200)})
        for i in range(15)
    }
    return graph_of({"x": 1}, first | second)


def chains(seed: int):
    """A random graph of 30 ops, each drawn out into a chain of 10."""
    draw, ops = random.Random(seed), {}
    for chain in range(30):
        sources = [f"{other}.9" for other in draw.sample(range(chain), min(chain, draw.randint(1, 2)))]
        for link in range(10):
            ops[f"{chain}.{link}"] = draw.randrange(1, 100), [f"{chain}.{link - 1}"] if link else sources
    return graph_of({}, ops)


def report(title: str, models: list[object]) -> None:
    rows = []
    for model in models:
        start = time.process_time()
        result = floodmark.analyze(model, order="minimal").to_dict()
        order, peak = result["order"], result["peak_bytes"]
        gap, saved = peak / order["lower_bound_bytes"] - 1, 1 - peak / order["runtime_peak_bytes"]
        rows.append((order["exact"], gap, saved, time.process_time() - start))
    exact, gaps, savings, seconds = zip(*rows, strict=True)
    figures = f"{max(gaps):.1%} | {statistics.median(savings):.0%} | {max(seconds):.1f} s"
    print(f"| {title} | {sum(exact)} of {len(rows)} | {figures} |", flush=True)


if __name__ == "__main__":
    print("| Graphs | Proven | Most above the bound | Median saving | Slowest |\n| --- | --- | --- | --- | --- |")
    for title, build, count in (
        ("Random, 30 ops", partial(random_graph, count=30, sharing=True), SEEDS),
        ("Two layers of 15 ops", two_layers, SEEDS),
        ("30 chains of 10 ops", chains, SEEDS),
        ("Random, 1,000 ops", partial(random_graph, count=1000, sharing=True), 3),
    ):
        report(title, [build(seed) for seed in range(count)])
    names = ("small_cnn", "transformer", "unet", "bidirectional_gru", "resnet50")
    for device in ("cpu", "T4"):
        graphs = [floodmark.load(f"{MODELS / 'reference.py'}:{name}", device=device).to_networkx() for name in names]
        report(f"Keras training, `--device {device}`", graphs)
