"""Graphs as a caller builds them. Sizes are in bytes."""

import random

import networkx as nx


def tensor(name, size):
    return {"tensor": name, "shape": (size,), "dtype": "uint8"}


def graph_of(inputs, ops, **facts):
    """`inputs` maps names to sizes, and `ops` maps names to (size, inputs, other attributes)."""
    graph = nx.MultiDiGraph(**facts)
    for name, size in inputs.items():
        graph.add_node(name, type="Input", **tensor(name, size))
    for name, (size, sources, *more) in ops.items():
        graph.add_node(name, outputs=[tensor(name, size)], **dict(*more))
        graph.add_edges_from((source, name, {"tensor": source}) for source in sources)
    return graph


def two_branches():
    """Widening both first holds 1 + 100 + 200 + 10. Narrowing the larger first holds 1 + 200 + 20."""
    ops = {"wide": (100, "x"), "wider": (200, "x"), "narrow": (10, ["wide"]), "narrower": (20, ["wider"])}
    return graph_of({"x": 1}, {**ops, "sum": (5, ["narrow", "narrower"])})


def random_graph(seed, count, sharing=False):
    draw = random.Random(seed)
    sizes, ops = {"x": 8}, {}
    for number in range(count):
        sources = draw.choices(list(sizes)[-draw.choice((2, 4, 30)) :], k=draw.choice((0, 1, 1, 1, 2, 2, 3)))
        size, more = draw.choice((8, 8, 40, draw.randrange(100))), {"scratch": draw.choice((0, 0, draw.randrange(90)))}
        if sharing and sources and (kind := draw.choice((None, "views", "forwards", "forwards"))):
            size, more[kind] = sizes[sources[0]], {0: 0 if kind == "views" else tuple(range(len(sources)))}
        ops[f"op{number}"], sizes[f"op{number}"] = (size, sources, more), size
    return graph_of({"x": 8}, ops, outputs=draw.sample(list(ops), min(2, count)))


def op_nodes(graph):
    return [node for node, kind in graph.nodes(data="type") if kind != "Input"]


def plain_peak(graph, order):
    """Liveness by its definition, for a graph with no sharing."""
    size = {node: facts.get("outputs", [facts])[0]["shape"][0] for node, facts in graph.nodes(data=True)}
    kept = {*graph.graph["outputs"], *(set(graph) - set(order))}
    totals = []
    for step, op in enumerate(order):
        needed = {op, *kept, *(source for later in order[step:] for source in graph.pred[later])}
        totals.append(sum(size[node] for node in needed - set(order[step + 1 :])) + graph.nodes[op]["scratch"])
    return max(totals)
