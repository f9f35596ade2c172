from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.frontends.tracing.attribution import inherit


def test_only_an_unnamed_reader_of_a_gradient_changes_phase():
    x, kernel, read, zero, y, padded, gradient, total = (Tensor(name, (4,), "float32") for name in "abcdefgh")
    ops = [
        Op("read", "ReadVariableOp", [kernel], [read], "dense", "update"),  # merged with the forward pass's read
        Op("zero", "Const", [], [zero], "dense", "backward"),  # and with its constant
        Op("dense", "Mul", [x, read], [y], "dense"),
        Op("pad", "Add", [y, zero], [padded]),
        Op("gradient", "Mul", [padded, zero], [gradient], "dense", "backward"),
        Op("sum", "AddN", [gradient, y], [total]),
    ]
    inherit(Graph(ops, [x, kernel], [total]), "model")
    assert [op.phase for op in ops[2:]] == ["forward", "forward", "backward", "backward"]
