"""Patterns of nodes that ONNX Runtime runs as one kernel, so that the tensors between them never exist."""

from __future__ import annotations

from math import pi, prod, sqrt

from floodmark.analyzer.onnx_ir.net import Node, integers
from floodmark.analyzer.onnx_ir.operators import MS
from floodmark.analyzer.runtimes.onnxruntime.optimizer.editor import Editor, other_input

ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")
_GEMM_ACTIVATIONS = (*ACTIVATIONS[:-1], "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")
_PRODUCTS = ("MatMul", f"{MS}FusedMatMul")


def _is_float(graph: Editor, name: str) -> bool:
    return graph.fact(name).dtype in ("float32", "float16")


def _operand(graph: Editor, node: Node | None, constant: float) -> str:
    """The other input of a node with two, one of which is `constant`; else nothing."""
    found = [name for name in node.inputs if graph.is_near(name, constant)] if node else []
    return other_input(node, found[0]) if node and found else ""


def gemm(graph: Editor, node: Node) -> None:
    """MatMul and Add. With more than two axes it takes static shapes, and goes between two Reshapes."""
    add = graph.sole_reader(node, "Add")
    left, right = (graph.fact(name) for name in node.inputs)
    if not add or not _is_float(graph, node.inputs[0]) or right.rank != 2 or left.rank < 2:
        return
    bias = other_input(add, node.outputs[0])
    rows, columns = (left.sizes[0] if left.rank == 2 else 1), right.sizes[1]
    if graph.fact(bias).shape not in ((columns,), (1, columns), (rows, 1), (rows, columns)) or columns is None:
        return
    if left.rank == 2:
        graph.fuse(add, "Gemm", [*node.inputs, bias], node)
    elif left.resolved and right.resolved and left.size < 2**63:
        flat = graph.constant(integers(prod(left.sizes[:-1]), left.sizes[-1]), node)
        matrix = graph.add("Reshape", [node.inputs[0], flat], node)
        product = graph.add("Gemm", [matrix.outputs[0], node.inputs[1], bias], node)
        graph.fuse(add, "Reshape", [product.outputs[0], graph.constant(integers(*left.sizes[:-1], columns), node)])


def gemm_transposes(graph: Editor, node: Node) -> None:
    for slot, flag in enumerate(("transA", "transB")):
        transpose = graph.maker(node.inputs[slot], "Transpose")
        swaps = transpose and transpose.attrs.get("perm") != (0, 1)
        if transpose and swaps and all(reader.op == "Gemm" for reader in graph.readers[node.inputs[slot]]):
            node.attrs = node.attrs | {flag: 1 - node.attrs.get(flag, 0)}
            graph.rewire(node, [*node.inputs[:slot], transpose.inputs[0], *node.inputs[slot + 1 :]])


def _half_product(graph: Editor, one_plus: Node | None, x: str) -> Node | None:
    """The last node of 0.5 * x * one_plus, however the three are grouped."""
    first = graph.sole_reader(one_plus, "Mul") if _operand(graph, one_plus, 1) else None
    if not first or not one_plus:
        return None
    factor, second = other_input(first, one_plus.outputs[0]), graph.sole_reader(first, "Mul")
    if factor == x:
        return second if _operand(graph, second, 0.5) else None
    return first if _operand(graph, graph.private_maker(factor, "Mul"), 0.5) == x else None


def gelu(graph: Editor, erf: Node) -> None:
    scaled = graph.private_maker(erf.inputs[0], "Div")
    x = scaled.inputs[0] if scaled and graph.is_near(scaled.inputs[1], sqrt(2)) else ""
    if x and (last := _half_product(graph, graph.sole_reader(erf, "Add"), x)):
        graph.fuse(last, "Gelu" if graph.opset >= 20 else f"{MS}Gelu", [x], erf)


def fast_gelu(graph: Editor, tanh: Node) -> None:
    """0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3)))"""
    inner = graph.private_maker(_operand(graph, graph.private_maker(tanh.inputs[0], "Mul"), sqrt(2 / pi)), "Add")
    for x in inner.inputs if inner else ():
        cubic = inner and graph.private_maker(other_input(inner, x), "Mul")
        cube = graph.private_maker(_operand(graph, cubic, 0.044715), "Pow")
        if _operand(graph, cube, 3) == x and (last := _half_product(graph, graph.sole_reader(tanh, "Add"), x)):
            graph.fuse(last, f"{MS}FastGelu", [x], tanh)
            return


def quick_gelu(graph: Editor, sigmoid: Node) -> None:
    """x sigmoid(a x), which covers SiLU."""
    if product := graph.sole_reader(sigmoid, "Mul"):
        x, scaled = other_input(product, sigmoid.outputs[0]), graph.private_maker(sigmoid.inputs[0], "Mul")
        if sigmoid.inputs[0] == x or (scaled and x in scaled.inputs and graph.scalar(other_input(scaled, x))):
            graph.fuse(product, f"{MS}QuickGelu", [x], sigmoid)


def bias_gelu(graph: Editor, node: Node) -> None:
    add = graph.private_maker(node.inputs[0], "Add")
    if add is None or len(node.inputs) > 1:
        return
    data, bias = sorted(add.inputs, key=lambda name: graph.fact(name).rank == 1)
    shape = graph.fact(data).shape
    if shape and isinstance(shape[-1], int) and graph.fact(bias).shape == shape[-1:]:
        fast = node.op == f"{MS}FastGelu" or node.attrs.get("approximate") == "tanh"
        graph.fuse(node, f"{MS}FastGelu" if fast else f"{MS}BiasGelu", [data, bias])


def _root_mean_square(graph: Editor, power: Node) -> tuple[Node, Node] | None:
    """The mean and the division in x / sqrt(mean(x^2) + epsilon)."""
    mean = graph.sole_reader(power, "ReduceMean") if graph.is_near(power.inputs[1], 2) else None
    division = graph.sole_reader(graph.sole_reader(graph.sole_reader(mean, "Add"), "Sqrt"), "Div")
    return (mean, division) if mean and division else None


def _trailing_axis(graph: Editor, mean: Node) -> int | None:
    """The first of the reduced axes, from the end, if they are the last ones."""
    axes, rank = graph.integers(mean, "axes", 1) or (), graph.fact(mean.inputs[0]).rank
    from_end = sorted(axis - rank if axis >= 0 else axis for axis in axes)
    return -len(axes) if axes and from_end == list(range(-len(axes), 0)) else None


def layer_norm(graph: Editor, power: Node) -> None:
    found = _root_mean_square(graph, power)
    centre = graph.maker(power.inputs[0], "Sub")
    mean = centre and graph.maker(centre.inputs[1], "ReduceMean")
    if not found or not centre or not mean or mean.inputs[0] != centre.inputs[0]:
        return
    division, axis = found[1], _trailing_axis(graph, mean)
    scale = graph.sole_reader(division, "Mul")
    shift = graph.sole_reader(scale, "Add")
    if not scale or not shift or axis is None or division.inputs[0] != centre.outputs[0]:
        return
    weights = [other_input(scale, division.outputs[0]), other_input(shift, scale.outputs[0])]
    if all(graph.fact(name).rank == -axis for name in weights) and len(graph.readers[centre.outputs[0]]) == 2:
        graph.fuse(shift, "LayerNormalization", [mean.inputs[0], *weights], axis=axis)


def rms_norm(graph: Editor, power: Node) -> None:
    found = _root_mean_square(graph, power)
    scale = found and graph.sole_reader(found[1], "Mul")
    if found and scale and found[1].inputs[0] == power.inputs[0] and _is_float(graph, power.inputs[0]):
        weight = other_input(scale, found[1].outputs[0])
        if graph.is_constant(weight) and (axis := _trailing_axis(graph, found[0])):
            graph.fuse(scale, "SimplifiedLayerNormalization", [power.inputs[0], weight], axis=axis)


def skip_layer_norm(graph: Editor, node: Node) -> None:
    """A residual sum, and the bias before it, go into the normalisation; but only with equal static shapes."""
    add = graph.private_maker(node.inputs[0], "Add")
    if add is None or len(node.outputs) > 1 or node.attrs.get("axis", -1) not in (-1, 2):
        return
    first, second = (graph.fact(name).shape for name in add.inputs)
    if first is None or len(first) != 3 or first != second or None in first:
        return
    weights = [node.inputs[1], node.input(2)]
    for name in add.inputs:
        biased = graph.private_maker(name, "Add")
        if biased and graph.is_constant(biased.inputs[1]) and graph.fact(biased.inputs[1]).shape == first[2:]:
            inputs = [biased.inputs[0], other_input(add, name), *weights, biased.inputs[1]]
            graph.fuse(node, f"{MS}SkipLayerNormalization", inputs)
            return
    graph.fuse(node, f"{MS}SkipLayerNormalization", [*add.inputs, *weights])


def gemm_activation(graph: Editor, node: Node) -> None:
    activation = graph.sole_reader(node, *_GEMM_ACTIVATIONS)
    if activation and graph.fact(node.inputs[0]).dtype == "float32":
        graph.fuse(activation, f"{MS}FusedGemm", node.inputs, node, **node.attrs)


def _activation_after(graph: Editor, node: Node) -> Node | None:
    activation = graph.sole_reader(node, *ACTIVATIONS)
    return activation if activation and all(graph.is_constant(n) for n in activation.inputs[1:] if n) else None


def conv_activation(graph: Editor, node: Node) -> None:
    if graph.fact(node.inputs[0]).dtype == "float32" and (activation := _activation_after(graph, node)):
        graph.fuse(activation, f"{MS}FusedConv", node.inputs, node, **node.attrs, activation=activation.op)


def conv_sum(graph: Editor, node: Node) -> None:
    add = graph.sole_reader(node, "Add")
    if add and len(node.inputs) == 3 and graph.fact(node.inputs[0]).dtype == "float32":
        first, second = (graph.fact(name).shape for name in add.inputs)
        if first is not None and first == second and None not in first:
            inputs = [*node.inputs, other_input(add, node.outputs[0])]
            graph.fuse(_activation_after(graph, add) or add, f"{MS}FusedConv", inputs, node, **node.attrs)


def matmul_transposes(graph: Editor, node: Node) -> None:
    """The kernel can swap the last two axes, and take the first for the rows' neighbour."""
    inputs, attrs = node.inputs[:], dict(node.attrs)
    for slot, side in enumerate("AB"):
        transpose = graph.maker(inputs[slot], "Transpose")
        if not transpose or inputs[slot] in graph.pinned or attrs.get(f"trans{side}") or attrs.get(f"transBatch{side}"):
            continue
        perm = transpose.attrs.get("perm", ())
        *batch, rows, columns = range(max(len(perm), 2))
        same_rank = graph.fact(node.inputs[0]).rank == graph.fact(node.inputs[1]).rank > 2
        forms = {(*batch, columns, rows): (1, 0)}
        if same_rank:
            forms |= {(*batch[1:], rows, 0, columns): (0, 1), (*batch[1:], rows, columns, 0): (1, 1)}
        if perm in forms:
            inputs[slot] = transpose.inputs[0]
            attrs[f"trans{side}"], attrs[f"transBatch{side}"] = forms[perm]
    if inputs != node.inputs and _is_float(graph, inputs[0]):
        graph.fuse(node, f"{MS}FusedMatMul", inputs, **attrs)


def _unscaled(graph: Editor, node: Node | None) -> str:
    """What a node multiplies or divides by a constant scalar."""
    scales = [name for name in node.inputs[node.op == "Div" :] if graph.scalar(name) is not None] if node else []
    return other_input(node, scales[0]) if node and scales else ""


def matmul_scale(graph: Editor, node: Node) -> None:
    inputs = [_unscaled(graph, graph.private_maker(name, "Mul", "Div")) or name for name in node.inputs]
    after = graph.sole_reader(node, "Mul", "Div")
    last = after if after and _unscaled(graph, after) == node.outputs[0] else node
    if (inputs != node.inputs or last is not node) and _is_float(graph, inputs[0]):
        graph.fuse(last, _PRODUCTS[1], inputs, node, **node.attrs)


def split_instead_of_slices(graph: Editor, node: Node) -> None:
    """Slices or single Gathers that tile one static axis are made all at once."""
    source = node.inputs[0]
    shape, own = graph.fact(source).shape, _piece(graph, node)
    if not own or not shape or len(shape) < 2 or graph.is_constant(source) or not 1 < len(graph.readers[source]) <= 64:
        return
    pieces = [(piece, reader) for reader in graph.readers[source] if (piece := _piece(graph, reader))]
    pieces = sorted(
        (pair for pair in pieces if pair[0][0] == own[0] and pair[1].inputs[0] == source), key=lambda p: p[0]
    )
    if [0, *(piece[2] for piece, _ in pieces)] != [*(piece[1] for piece, _ in pieces), shape[own[0]]] or not pieces[1:]:
        return
    squeezed = [reader for _, reader in pieces if graph.fact(reader.outputs[0]).rank < len(shape)]
    outputs = [graph.fresh(reader.name) if reader in squeezed else reader.outputs[0] for _, reader in pieces]
    lengths = [end - start for (_, start, end), _ in pieces]
    graph.add_with_integers("Split", source, "split", lengths, node, outputs, axis=own[0])
    for (_, reader), name in zip(pieces, outputs, strict=True):
        if reader in squeezed:
            graph.add_with_integers("Squeeze", name, "axes", own[:1], reader, reader.outputs)
    for _, reader in pieces:
        graph.discard(reader)


def _piece(graph: Editor, node: Node) -> tuple[int, int, int] | None:
    """The axis, start and end that a node cuts."""
    shape = graph.fact(node.inputs[0]).shape
    if node.op == "Gather" and shape and (index := graph.scalar(node.inputs[1])) is not None:
        axes, starts, ends = (node.attrs.get("axis", 0),), (int(index),), (int(index) + 1 or 2**62,)
        arguments: list[tuple[int, ...] | None] = [axes, starts, ends]
    elif node.op == "Slice" and shape and graph.integers(node, "", 4) in ((), (1,)):
        arguments = [graph.integers(node, key, slot) for key, slot in (("axes", 3), ("starts", 1), ("ends", 2))]
    else:
        return None
    numbers = [values[0] for values in arguments if values and len(values) == 1]
    if len(numbers) < 3 or not isinstance(size := shape[numbers[0]], int):
        return None
    return numbers[0] % len(shape), *slice(numbers[1], numbers[2]).indices(size)[:2]
