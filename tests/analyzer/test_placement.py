import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.placement import COPIES, Kernel, layer_devices, place, request_devices, transfer_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.analyzer.schedule.scheduler import simulate


def kernel_of(op):
    return {"HostOnly": None, "Reshape": Kernel(frozenset({1})), "Assign": Kernel(variable=0)}.get(op.type, Kernel())


def on_gpu(graph, moved):
    request_devices(graph, moved, GPU)
    return place(graph, GPU, kernel_of)


def tensor(name, size, *rest):
    return Tensor(name, (size,), "uint8", *rest)


def lookup_then_dense():
    ids, table, kernel = (
        tensor("ids", 10, "inputs"),
        tensor("t", 9000, "weights", "emb"),
        tensor("k", 500, "weights", "out"),
    )
    rows, y, change = tensor("rows", 300), tensor("y", 20), tensor("change", 40)
    ops = [
        Op("gather", "Gather", [table, ids], [rows], "emb"),
        Op("dense", "MatMul", [rows, kernel], [y], "out"),
        Op("gradient", "MatMul", [rows, y], [change], "out"),
        Op("update", "Assign", [table, change], []),
    ]
    return Graph(ops, [ids, table, kernel], [y])


def test_only_the_batch_is_copied_and_both_ends_hold_it():
    graph = lookup_then_dense()
    placed = on_gpu(graph, {})
    timeline = simulate(placed)
    assert transfer_bytes(placed) == timeline.peak(HOST) == 10
    assert timeline.peak(GPU) == 9000 + 500 + 10 + 300 + 20 + 40
    assert {op.plan.device for op in graph.ops} == {HOST}, "the original is left alone"


def test_a_moved_layer_takes_its_weights_and_their_update():
    placed = on_gpu(lookup_then_dense(), {"emb": HOST})
    assert [op.type for op in placed.ops] == ["Gather", "CopyToGpu", "MatMul", "MatMul", "CopyToHost", "Assign"]
    assert transfer_bytes(placed) == 300 + 40
    assert simulate(placed).peak(GPU) == 500 + 300 + 20 + 40


def test_an_argument_kept_on_the_host_is_not_copied():
    x, shape, y = tensor("x", 100, "weights"), tensor("shape", 8), tensor("y", 100)
    ops = [Op("shape", "HostOnly", [], [shape]), Op("reshape", "Reshape", [x, shape], [y], plan=Plan(views={0: 0}))]
    placed = on_gpu(Graph(ops, [x], [y]), {})
    assert ([op.plan.device for op in placed.ops], transfer_bytes(placed)) == ([HOST, GPU], 0)


def test_copies_in_a_loop_count_for_each_trip_and_its_constants_once():
    state, constant, made, after = tensor("state", 7), tensor("constant", 1000), tensor("made", 30), tensor("after", 7)
    body_ops = [Op("host", "HostOnly", [state], [made]), Op("card", "Add", [made, constant], [after])]
    start, fed, end = tensor("start", 7, "inputs"), tensor("fed", 1000, "inputs"), tensor("end", 7)
    loop = Op(
        "loop", "While", [start, fed], [end], body=Graph(body_ops, [state, constant], [after]), trips=50, carried=1
    )
    assert transfer_bytes(on_gpu(Graph([loop], [start, fed], [end]), {})) == 1000 + 50 * (30 + 7)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["Add", "HostOnly"]), st.sampled_from("ab"), st.lists(st.integers(0, 99)))))
def test_every_op_reads_from_its_own_device_and_nothing_is_copied_twice(recipe):
    tensors, ops = [tensor("x", 1, "inputs"), tensor("w", 2, "weights", "a")], []
    for op_type, layer, picks in recipe:
        ops.append(Op("op", op_type, [tensors[pick % len(tensors)] for pick in picks], [tensor("y", 3)], layer))
        tensors += ops[-1].outputs
    placed = on_gpu(Graph(ops, tensors[:2], tensors[-1:]), {"b": HOST})
    copied = [op.inputs[0] for op in placed.ops if op.type in COPIES]
    assert len(copied) == len(set(copied))
    for op in placed.ops:
        assert all((x.device == op.plan.device) != (op.type in COPIES) for x in op.inputs)


def test_patterns_are_globs_and_the_last_wins():
    layers = ["embedding", "embedding_1", "tower/dense", "a[0]", "out"]
    patterns = [("embedding*", HOST), ("embedding_1", GPU), ("tower", HOST), ("a[0]", HOST)]
    assert layer_devices(layers, patterns) == {
        "embedding": HOST,
        "embedding_1": GPU,
        "tower/dense": HOST,
        "a[0]": HOST,
    }


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(FloodmarkError, match=r"No layer matches 'embeding\*'.*nearest names are embedding"):
        layer_devices(["out", "embedding"], [("embeding*", HOST)])


def test_a_second_card_is_one_more_device():
    second, graph = Device("gpu", 1), lookup_then_dense()
    placed = on_gpu(graph, {"emb": second})
    timeline = simulate(placed)
    assert timeline.peak(second) == 9000 + 10 + 300
    assert timeline.peak(GPU) == 500 + 300 + 20 + 40
