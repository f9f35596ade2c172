"""The scheduler on graphs whose bytes can be worked out by hand, and against two independent oracles."""

import random
from itertools import combinations

import networkx as nx
import pytest

from floodmark import FloodmarkError
from floodmark.analyzer.dataflow.write import write_graph
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.pruning import prune
from floodmark.analyzer.graph.unroll import unroll
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.scheduler import Interleaving, simulate


def tensor(size, category=None):
    return Tensor(f"t{size}", (size,), "uint8", category)


def handle():
    return Tensor("list", (), "handle")


def op(inputs, outputs, phase="forward", body=None, trips=1, carried=0, after=(), **memory):
    return Op(
        "op",
        "Op",
        list(inputs),
        list(outputs),
        phase=phase,
        after=after,
        body=body,
        trips=trips,
        carried=carried,
        plan=Plan(**memory),
    )


def live(graph, *order):
    return simulate(graph, *order).live_bytes(HOST)


def test_a_tensor_lives_from_its_maker_to_its_last_reader():
    x, a, b, c, d = tensor(1, "inputs"), tensor(10), tensor(100), tensor(1000), tensor(10000)
    graph = Graph([op([x], [a]), op([a], [b]), op([b], [c]), op([a, c], [d])], [x], [d])
    assert live(graph) == [1 + 10, 1 + 10 + 100, 1 + 10 + 100 + 1000, 1 + 10 + 1000 + 10000]


def test_a_view_keeps_its_source_alive_and_adds_nothing():
    x, a, part, b = tensor(1), tensor(100), tensor(5), tensor(7)
    graph = Graph([op([x], [a]), op([a], [part], views={0: 0}), op([part], [b])], [x], [b])
    assert live(graph) == [101, 101, 108]


@pytest.mark.parametrize(("read_again", "expected"), [(False, 1 + 100), (True, 1 + 100 + 100)])
def test_an_output_overwrites_only_an_input_that_nothing_else_holds(read_again, expected):
    x, a, b = tensor(1), tensor(100), tensor(100)
    graph = Graph([op([x], [a]), op([a], [b], forwards={0: (0,)})], [x], [a, b] if read_again else [b])
    assert live(graph)[1] == expected


def test_the_batch_is_never_overwritten():
    x, y = tensor(100), tensor(100)
    assert live(Graph([op([x], [y], forwards={0: (0,)})], [x], [y])) == [200]


def test_scratch_lasts_for_its_op():
    x, a, b = tensor(1), tensor(10), tensor(20)
    assert live(Graph([op([x], [a], scratch=500), op([a], [b])], [x], [b])) == [511, 31]


def test_a_buffer_planned_for_reuse_stays_allocated_in_between():
    x, a, b, c, d = tensor(1), tensor(100), tensor(2), tensor(3), tensor(100)
    graph = Graph([op([x], [a]), op([a], [b]), op([b], [c]), op([c], [d], reuses={0: a})], [x], [d])
    assert live(graph) == [101, 103, 1 + 100 + 2 + 3, 104]


@pytest.mark.parametrize(("update_first", "peak"), [(False, 1000 + 5), (True, 1000 + 1000 + 5)])
def test_an_update_copies_a_variable_that_is_still_to_be_read(update_first, peak):
    weights, value, y = tensor(1000, "weights"), tensor(1000), tensor(5)
    read, use, update = op([weights], [value], access="read"), op([value], [y]), op([weights], [], access="update")
    assert max(live(Graph([read, update, use] if update_first else [read, use, update], [weights], [y]))) == peak


def test_ops_that_run_at_once_hold_their_scratch_together():
    x, a, b = tensor(1), tensor(10), tensor(20)
    left, right = op([x], [a], scratch=100), op([x], [b], scratch=200)
    graph = Graph([left, right], [x], [a, b])
    assert max(live(graph)) == 1 + 10 + 20 + 200
    assert max(live(graph, lambda _: Interleaving([left, right, left, right]))) == 1 + 10 + 20 + 100 + 200


def test_sizes_beyond_64_bits_stay_exact():
    x, y = tensor(1), Tensor("huge", (2**40, 2**40), "float32")
    assert live(Graph([op([x], [y])], [x], [y])) == [4 * 2**80 + 1]


def recurrent_graph(trips, forward_sizes, backward_sizes, overwrites=False, shifted=False):
    """A loop that pushes one tensor of each size on a list per trip, and a loop that pops them and pushes its own."""

    def loop(arguments, make_ops):
        formals = [handle() if x.dtype == "handle" else tensor(x.nbytes) for x in arguments]
        ops, results = make_ops(*formals)
        outputs = [handle() if x.dtype == "handle" else tensor(x.nbytes) for x in arguments]
        return op(arguments, outputs, body=Graph(ops, formals, results), trips=trips, carried=len(arguments))

    def pushes(stack, source, sizes, ops):
        for size in sizes:
            item, longer = tensor(size), handle()
            ops += [
                op([source], [item], forwards={0: (0,)} if overwrites else {}),
                op([stack, item], [longer], packs=(0, 1)),
            ]
            stack, source = longer, item
        return stack

    def forward(state, older, stack):
        ops, kept, new = [], handle(), tensor(8)
        ops.append(op([stack, older if shifted else state], [kept], packs=(0, 1)))
        stack = pushes(kept, state, forward_sizes, ops)
        return [*ops, op([state], [new], scratch=3)], [new, state if shifted else older, stack]

    def backward(stack, gradients):
        ops = []
        for size in (*reversed(forward_sizes), 8):
            shorter, item = handle(), tensor(size)
            ops.append(op([stack], [shorter, item], unpacks=True, phase="backward"))
            stack = shorter
        return ops, [stack, pushes(gradients, item, backward_sizes, ops)]

    x, start, result = tensor(1), [tensor(8), tensor(8), handle(), handle()], tensor(2)
    first = loop(start[:3], forward)
    second = loop([first.outputs[2], start[3]], backward)
    return Graph([op([x], start), first, second, op([second.outputs[1]], [result])], [x], [result])


def test_a_loop_keeps_what_each_trip_pushes():
    timeline = simulate(recurrent_graph(20_000, [100, 30], []))
    batch, each_trip, next_state, spare_state, scratch = 1, 8 + 100 + 30, 8, 8, 3
    assert timeline.peak(HOST) == batch + 20_000 * each_trip + next_state + spare_state + scratch
    assert len(timeline.steps) == len(simulate(recurrent_graph(20, [100, 30], [])).steps)


@pytest.mark.parametrize("seed", range(150))
def test_a_folded_loop_equals_its_unrolling(seed):
    draw = random.Random(seed)
    forward, backward = ([draw.choice([8, 8, 20, 300]) for _ in range(draw.randrange(4))] for _ in range(2))
    graph = recurrent_graph(draw.randrange(1, 30), forward, backward, draw.random() < 0.5, draw.random() < 0.5)
    folded, literal = simulate(graph), simulate(unroll(graph))
    assert folded.peak(HOST) == literal.peak(HOST)
    assert folded.live_bytes(HOST)[-1] == literal.live_bytes(HOST)[-1]


def test_nested_loops_equal_their_unrolling():
    inner = recurrent_graph(11, [50], [70])
    stack, longer, empty, x = handle(), handle(), handle(), tensor(1)
    kept = inner.ops[2].outputs[1]
    body = Graph([*inner.ops, op([stack, kept], [longer], packs=(0, 1))], [stack, *inner.inputs], [longer])
    outer = op([empty, x], [handle()], body=body, trips=13, carried=1)
    graph = Graph([op([], [empty]), outer], [x], outer.outputs)
    assert simulate(graph).peak(HOST) == simulate(unroll(graph)).peak(HOST) > 13 * 11 * 70


@pytest.mark.parametrize("seed", range(30))
def test_nested_loops_without_lists_equal_their_unrolling(seed):
    draw = random.Random(seed)

    def body(depth):
        state, older, wide, new = tensor(8), tensor(8), tensor(draw.choice([8, 20, 300])), tensor(8)
        ops = [op([state], [wide], forwards={0: (0,)}), op([wide, older], [new], scratch=draw.randrange(50))]
        results = [new, draw.choice([state, older])]
        if depth:
            ops.append(
                op(results, [tensor(8), tensor(8)], body=body(depth - 1), trips=draw.randrange(1, 12), carried=2)
            )
            results = ops[-1].outputs
        return Graph(ops, [state, older], results)

    graph = body(3)
    folded, literal = simulate(graph), simulate(unroll(graph))
    assert folded.peak(HOST) == literal.peak(HOST)


def test_unrolling_refuses_a_graph_too_large_to_hold():
    with pytest.raises(FloodmarkError, match="Leave it folded"):
        unroll(recurrent_graph(10**9, [1], []))


def test_to_networkx_has_tensors_on_its_edges():
    graph = recurrent_graph(4, [100], [])
    folded, literal = write_graph(graph), write_graph(unroll(graph))
    assert nx.is_directed_acyclic_graph(literal)
    assert [facts["trips"] for _, facts in folded.nodes(data=True) if "body" in facts] == [4, 4]
    assert sum(facts["bytes"] == 100 for *_, facts in literal.edges(data=True)) == 4  # each trip's push


def test_pruning_drops_a_list_that_nothing_pops():
    graph = recurrent_graph(50, [1000], [])
    graph.outputs = [graph.ops[1].outputs[0]]
    prune(graph, lambda _: False)
    assert simulate(graph).peak(HOST) == 1 + 8 + 8 + 3  # the batch, two states and the scratch


def random_graph(draw):
    x = tensor(16, "inputs")
    made, ops = [x], []
    for _ in range(40):
        inputs = [draw.choice(made[-6:]) for _ in range(draw.randint(1, 3))]
        memory = draw.choice([{}, {"views": {0: 0}}, {"forwards": {0: tuple(range(len(inputs)))}}, {"scratch": 7}])
        made.append(tensor(draw.choice([16, 16, 64])))
        ops.append(op(inputs, made[-1:], phase=draw.choice(["forward", "backward", "update"]), **memory))
    return Graph(ops, [x], made[-2:])


@pytest.mark.parametrize("seed", range(60))
def test_no_two_live_tensors_share_storage_and_the_breakdown_adds_up(seed):
    """Checked from the graph alone: a tensor is needed until the last op that reads it or a view of it."""
    graph = random_graph(random.Random(seed))
    timeline = simulate(graph)
    owner, born, needed = {graph.inputs[0]: graph.inputs[0]}, {graph.inputs[0]: 0}, {}
    for step, each in enumerate(graph.ops):
        owner[each.outputs[0]] = owner[each.inputs[0]] if each.plan.views else each.outputs[0]
        born.setdefault(owner[each.outputs[0]], step)
        needed.update({owner[t]: step for t in (*each.inputs, *each.outputs)})
    needed.update({owner[t]: len(graph.ops) for t in (*graph.inputs, *graph.outputs)})

    stays = {life.tensor: life for life in timeline.lifetimes}
    for one, other in combinations(born, 2):
        if stays[one].buffer == stays[other].buffer:
            assert needed[one] <= born[other]
            assert needed[one] < born[other] or graph.ops[born[other]].plan.forwards
    for step, each in enumerate(graph.ops):
        buffers = {stays[t].buffer: t.nbytes for t in born if born[t] <= step <= needed[t]}
        assert timeline.live_bytes(HOST)[step] == sum(buffers.values()) + each.plan.scratch
    assert sum(timeline.breakdown(timeline.peak_step(HOST), HOST).values()) == timeline.peak(HOST)
