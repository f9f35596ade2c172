"""--order minimal, against trying every order."""

import random

import keras
import networkx as nx
import pytest
from keras import layers as L

import floodmark
from floodmark import analyze
from floodmark.analyzer.dataflow.read import read_step
from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.orders.blocks import problem_of
from floodmark.analyzer.orders.bound import cheapest_moment
from floodmark.analyzer.orders.minimal import minimal_order
from floodmark.analyzer.schedule.scheduler import simulate
from tests.floodmark.graphs import graph_of, op_nodes, plain_peak, random_graph, two_branches
from tests.floodmark.schemas import validate
from tests.frontends.onnx_models import model


def every_order(graph):
    return nx.all_topological_sorts(nx.DiGraph(graph.subgraph(op_nodes(graph))))


def minimal(graph, **options):
    report = analyze(graph, order="minimal", **options).to_dict()
    return report["peak_bytes"], report["order"]


def test_the_larger_branch_is_finished_first():
    report = analyze(two_branches(), order="minimal")
    validate(report.to_dict())
    assert report.peak_bytes == 1 + 200 + 20
    assert report.to_dict()["order"] == {
        "kind": "minimal",
        "exact": True,
        "lower_bound_bytes": 221,
        "runtime_peak_bytes": 311,
        "nodes": ["wider", "narrower", "wide", "narrow", "sum"],
    }
    assert "the order with the lowest peak" in str(report)


@pytest.mark.parametrize("seed", range(60))
def test_no_order_is_lower(seed):
    graph = random_graph(seed, 7)
    peak, order = minimal(graph)
    assert peak == plain_peak(graph, order["nodes"]) == min(plain_peak(graph, each) for each in every_order(graph))
    assert order["exact"]


@pytest.mark.parametrize("seed", range(60))
def test_the_problem_counts_sharing_as_the_scheduler_does(seed):
    dataflow = random_graph(seed, 7, sharing=True)
    graph, positions = read_step(dataflow).graph, {node: at for at, node in enumerate(op_nodes(dataflow))}
    problem, peaks = problem_of(graph, HOST), []
    for order in ([positions[node] for node in each] for each in every_order(dataflow)):
        peaks.append(simulate(Graph([graph.ops[at] for at in order], graph.inputs, graph.outputs)).peak(HOST))
        assert problem.peak(order) == peaks[-1]
    found = minimal_order(problem)
    assert problem.peak(found.order) == found.lower_bound == min(peaks)
    assert all(cheapest_moment(problem, at)[0] <= min(peaks) for at in range(7))


@pytest.mark.parametrize("seed", range(10))
def test_thirty_ops_are_exact(seed):
    graph = random_graph(seed, 30)
    peak, order = minimal(graph)
    assert order["exact"]
    assert peak == plain_peak(graph, order["nodes"])


def test_long_chains_count_as_one_op():
    draw, ops = random.Random(0), {}
    summits = [draw.randrange(1000, 2000) for _ in range(28)]
    for chain, summit in enumerate(summits):
        for link, size in enumerate([*(draw.randrange(50, 400) for _ in range(40)), 50, summit, 10]):
            ops[f"{chain}.{link}"] = size, [f"{chain}.{link - 1}" if link else "x"]
    peak, order = minimal(graph_of({"x": 1}, {**ops, "end": (1, [f"{chain}.42" for chain in range(28)])}))
    # The highest chain goes first, and each leaves 10 bytes for the next to carry.
    assert peak == 1 + max(50 + summit + 10 * done for done, summit in enumerate(sorted(summits, reverse=True)))
    assert order["exact"]


def test_a_large_graph_gets_a_better_order_and_a_bound():
    graph = random_graph(1, 600)
    peak, order = minimal(graph)
    assert 0 < order["lower_bound_bytes"] <= peak == analyze(graph, order=order["nodes"]).peak_bytes
    assert peak < order["runtime_peak_bytes"]


def test_onnx_runtimes_reuse_of_buffers_is_part_of_the_search():
    proto = model(
        """(float[1, 256] x) => (float[1, 1] y) { a = Concat<axis = 1>(x, x, x)   b = Concat<axis = 1>(x, x, x)
        c = Concat<axis = 1>(x, x)   r = ReduceMax(a)   s = ReduceMin(b)   t = ReduceSum(c)   y = Sum(r, s, t) }"""
    )
    graph = floodmark.load(proto, ort_optimization="none").to_networkx()
    peak, order = minimal(graph)
    assert peak == min(analyze(graph, order=each).peak_bytes for each in every_order(graph))
    assert order["exact"]


@pytest.mark.parametrize("options", [{}, {"device": "T4"}, {"device": "T4", "runtime": "tensorflow"}])
def test_a_training_step_is_no_worse_than_in_the_runtimes_order(options):
    layers = [L.GRU(32, activation="relu", return_sequences=True), L.Dense(300, activation="relu"), L.Dense(300)]
    peak, order = minimal(keras.Sequential([keras.Input((40, 8)), *layers]), **options)
    assert 0 < order["lower_bound_bytes"] <= peak <= order["runtime_peak_bytes"]
