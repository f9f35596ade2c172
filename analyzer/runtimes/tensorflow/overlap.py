"""Trips of a loop that are in flight together.

The executor starts a trip as soon as the counters allow, up to `parallel_iterations` ahead of the slowest. Only a
recurrence must wait for the trip before: the state of an RNN, or a running sum of gradients. What feeds one from
outside queues up in front of it, a copy for each trip in flight.
"""

from dataclasses import replace

import networkx as nx

from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.schedule.timeline import IN_FLIGHT


def add_trips_in_flight(graph: Graph) -> dict[Tensor, int]:
    """Adds the queues as they typically stand, and returns each with its greatest length.

    Work that needs no state always runs ahead. Which of the sums falls behind is a matter of timing: typically one
    on a CPU, and none on a GPU.
    """
    ops, longest = [], {}
    for op in graph.ops:
        window = min(op.attrs.get("parallel_iterations", 1), op.trips)
        if op.body and window > 1 and (queued := _queued(op.body, op.carried)):
            behind = [tensor for tensor, is_ahead in queued.items() if not is_ahead and op.plan.device == HOST]
            slowest = max(behind, key=lambda tensor: tensor.nbytes, default=None)
            copies = []
            for tensor, is_ahead in queued.items():
                length = tensor.count * window
                copies.append(
                    replace(tensor, name=f"{tensor.name} (in flight)", count=length * (is_ahead or tensor is slowest))
                )
                # Packed weights are unpacked anew in each trip, and one that is still at it holds two such tensors.
                longest[copies[-1]] = length * (2 if is_ahead and tensor.dtype == "int8" else 1)
            queue = Op(
                f"{op.name}/in_flight", IN_FLIGHT, op.inputs[:], copies, op.layer, op.phase, plan=Plan(op.plan.device)
            )
            queue.role = op.role
            op.after += (queue,)
            if op.trips > 2 * window:  # a short loop drains its queue as fast as it fills its lists
                op.plan.holds += tuple(copies)
            ops.append(queue)
        ops.append(op)
    graph.ops = ops
    return longest


def _queued(body: Graph, carried: int) -> dict[Tensor, bool]:
    """What enters a recurrence from outside, and whether it is ahead of every recurrence."""
    flow: nx.DiGraph[Op | Tensor] = nx.DiGraph()
    for op in body.ops:
        flow.add_node(op)
        flow.add_edges_from([*((tensor, op) for tensor in op.inputs), *((op, tensor) for tensor in op.outputs)])
    flow.add_edges_from(zip(body.outputs[:carried], body.inputs, strict=False))
    recurrence = {node: number for number, nodes in enumerate(nx.strongly_connected_components(flow)) for node in nodes}
    computing = {
        recurrence[op]
        for op in body.ops
        if _allocates(op) and op.outputs[0].shape and recurrence[op] == recurrence[op.outputs[0]]
    }
    producers = body.producers()
    stateful: set[Op | None] = set()
    queued: dict[Tensor, bool] = {}
    for op in body.ops:
        if recurrence[op] in computing or any(producers.get(tensor) in stateful for tensor in op.inputs):
            stateful.add(op)
        for tensor in op.inputs if recurrence[op] in computing else ():
            while (maker := producers.get(tensor)) and maker.plan.views:
                tensor = maker.inputs[maker.plan.views.get(maker.outputs.index(tensor), 0)]
            if maker and _allocates(maker) and recurrence[maker] != recurrence[op]:
                queued[tensor] = maker not in stateful
    return queued


def _allocates(op: Op) -> bool:
    return any(tensor.nbytes for tensor in op.outputs) and not (op.plan.views or op.plan.unpacks or op.type == "Const")
