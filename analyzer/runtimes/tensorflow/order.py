"""The orders in which TensorFlow's executor may run a graph (common_runtime/executor.cc)."""

import heapq
from collections import deque
from random import Random

from floodmark.analyzer.graph.ops import Graph, Op, Tensor
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.scheduler import Interleaving

# CPU kernels whose IsExpensive() is false, as it is for every GPU kernel: those only queue work on a stream.
_CHEAP = frozenset(
    "Const Identity IdentityN NoOp Reshape Squeeze ExpandDims Shape ShapeN Size Rank StopGradient PreventGradient "
    "EnsureShape BroadcastGradientArgs TemporaryVariable".split()
)
_EDGES_KEPT_IN_ORDER = 8  # graph/edgeset.h holds more than these in a table hashed by address

Node = Op | Tensor | None  # a tensor is an argument, and None the source that every graph starts from


class _Edges:
    """Each node's followers, those that read its outputs first, and how many edges each node waits for."""

    def __init__(self, graph: Graph) -> None:
        roots: list[Node] = [*graph.inputs, *(op for op in graph.ops if not (op.inputs or op.after))]
        self.followers: dict[Node, list[Node]] = {None: roots}
        self.needs: dict[Node, int] = dict.fromkeys(roots, 1)
        self.costly: set[Node] = {op for op in graph.ops if op.plan.device == HOST and op.type not in _CHEAP}
        producers = graph.producers()
        for op in graph.ops:
            self.needs.setdefault(op, len(op.inputs) + len(op.after))
            for tensor in op.inputs:
                self.followers.setdefault(producers.get(tensor, tensor), []).append(op)
        for op in graph.ops:
            for earlier in op.after:
                self.followers.setdefault(earlier, []).append(op)


class ExecutorOrder:
    """Draws orders.

    After an op, a thread goes on with the cheap ops that became ready, or else with the last costly one; the others
    go on a stack. Ops become ready in the order of a node's edges, which for a node with many edges differs from
    one process to the next.
    """

    def __init__(self, seed: int) -> None:
        self._random = Random(seed)
        self._edges: dict[Graph, _Edges] = {}

    def with_random_ties(self, graph: Graph) -> list[Op]:
        """Every tie falls at random, as it may when the same step is wrapped or named differently."""
        return self.on_one_thread(graph, steady_edges=1)

    def on_one_thread(self, graph: Graph, steady_edges: int = _EDGES_KEPT_IN_ORDER) -> list[Op]:
        edges = self._edges_of(graph)
        waiting = dict(edges.needs)
        order: list[Op] = []
        stack: list[Node] = [None]
        while stack:
            inline = deque([stack.pop()])
            while inline:
                if isinstance(node := inline.popleft(), Op):
                    order.append(node)
                costly: list[Node] = []
                for follower in self._released(node, edges, waiting, steady_edges):
                    (costly if follower in edges.costly else inline).append(follower)
                if costly and not inline:
                    inline.append(costly.pop())
                stack += costly
        return order

    def on_threads(self, graph: Graph, threads: int) -> Interleaving:
        """Ops overlap. Each takes a time that goes roughly with its bytes."""
        edges = self._edges_of(graph)
        waiting = dict(edges.needs)
        events = Interleaving()
        ready = deque(self._released(None, edges, waiting, 1))
        running: list[tuple[float, int, Op]] = []
        now = 0.0
        while ready or running:
            if ready and len(running) < threads:
                # A thread takes the newest of its own work, or steals the oldest of another's.
                node = ready.popleft() if running and self._random.random() < 0.5 else ready.pop()
                if isinstance(node, Op):
                    events.append(node)
                    work = 0 if node.plan.views else node.trips * sum(x.nbytes for x in (*node.inputs, *node.outputs))
                    heapq.heappush(running, (now + work * self._random.uniform(1, 4), len(events), node))
                    continue
            else:
                now, _, node = heapq.heappop(running)
                events.append(node)
            ready += self._released(node, edges, waiting, 1)
        return events

    def _edges_of(self, graph: Graph) -> _Edges:
        if graph not in self._edges:
            self._edges[graph] = _Edges(graph)
        return self._edges[graph]

    def _released(self, node: Node, edges: _Edges, waiting: dict[Node, int], steady_edges: int) -> list[Node]:
        """The nodes that waited only for this one."""
        followers, ready = edges.followers.get(node, ()), []
        for follower in followers:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
        if len(ready) > 1 and len(followers) > steady_edges:
            self._random.shuffle(ready)
        return ready
