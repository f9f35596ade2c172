"""TensorFlow's CPU profile on small graphs of its ops."""

import random

import numpy as np
import pytest

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.runtimes.tensorflow import TensorFlow
from floodmark.analyzer.runtimes.tensorflow.cpu_scratch import scratch_bytes
from floodmark.analyzer.runtimes.tensorflow.order import ExecutorOrder
from floodmark.analyzer.settings import Settings

MIB = 2**20


def floats(*shape, dtype="float32"):
    return Tensor("x", shape, dtype)


def run(ops, inputs):
    return TensorFlow(Step(Graph(ops, inputs, ops[-1].outputs)), Settings()).execute()


def test_activations_run_in_place_and_casts_do_not():
    x, a, b, c = floats(100), floats(100), floats(100), floats(100, dtype="int32")
    ops = [Op("a", "Exp", [x], [a]), Op("b", "Relu", [a], [b]), Op("c", "Cast", [b], [c])]
    assert run(ops, [x]).timeline.live_bytes(HOST) == [800, 800, 1200]


@pytest.mark.parametrize(("shape", "copied"), [((1, 8, 4), 0), ((2, 8, 4), 2 * 8 * 4 * 4)])
def test_a_transpose_of_axes_of_size_one_is_free(shape, copied):
    x, order = floats(*shape), Tensor("order", (0,), "int32", value=np.array([1, 0, 2]))
    transpose = Op("t", "Transpose", [x, order], [floats(shape[1], shape[0], shape[2])])
    assert run([transpose], [x, order]).timeline.peak(HOST) == x.nbytes + copied


def test_the_filter_gradient_fills_its_working_set_with_patches():
    pixels, patch, filters = 28 * 28, 3 * 3 * 32, 32
    images = -(-30 * MIB // (4 * (pixels * patch + pixels * filters + patch * filters)))
    inputs = [floats(256, 30, 30, 32), floats(4), floats(256, 28, 28, 32)]
    gradient = Op("g", "Conv2DBackpropFilter", inputs, [floats(3, 3, 32, 32)])
    assert scratch_bytes(gradient) == 4 * images * pixels * patch


def test_the_range_of_a_large_sum_reaches_all_of_its_terms():
    x, terms, total = floats(1), [floats(4 * MIB) for _ in range(20)], floats(4 * MIB)
    ops = [*(Op("term", "StridedSliceGrad", [x], [term]) for term in terms), Op("sum", "AddN", terms, [total])]
    demand = run(ops, [x]).demands[HOST]
    zeros_and_total = 2 * 16 * MIB
    assert demand.low == 4 + zeros_and_total + 16 * MIB
    assert demand.high == 4 + zeros_and_total + 20 * 16 * MIB


@pytest.mark.parametrize("seed", range(20))
def test_every_drawn_order_respects_the_graph(seed):
    draw = random.Random(seed)
    made, ops = [floats(1)], []
    for _ in range(50):
        after = tuple(draw.sample(ops, min(len(ops), draw.randrange(2))))
        inputs = draw.choices(made, k=draw.randrange(3))
        made.append(floats(draw.randint(1, 99)))
        ops.append(Op("op", draw.choice(["Mul", "Identity"]), inputs, made[-1:], after=after))
    graph, orders = Graph(ops, made[:1], []), ExecutorOrder(seed)
    producers = graph.producers()
    for events in (orders.on_one_thread(graph), orders.with_random_ties(graph), orders.on_threads(graph, 3)):
        ends = {op: index for index, op in enumerate(events)}
        assert set(ends) == set(ops)
        for op in ops:
            earlier = [*op.after, *(producers[x] for x in op.inputs if x in producers)]
            assert all(ends[other] < events.index(op) for other in earlier)


@pytest.mark.parametrize(("equation", "copies"), [("bij,bjk->bik", 0), ("bij,bjk->bki", 1), ("ibj,jbk->bik", 2)])
def test_einsum_copies_what_it_must_transpose(equation, copies):
    einsum = Op("e", "Einsum", [floats(4, 4, 4), floats(4, 4, 4)], [floats(4, 4, 4)], attrs={"equation": equation})
    assert scratch_bytes(einsum) == copies * 4 * 4**3
