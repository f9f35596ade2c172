"""The devices that a graph names, under its attribute `devices`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from floodmark.analyzer.dataflow.fields import natural
from floodmark.analyzer.errors import InvalidGraphError
from floodmark.analyzer.hardware.devices import GPU, HOST, Card

if TYPE_CHECKING:
    import networkx as nx


def write_machine(graph: nx.DiGraph[Any], card: Card | None, host_memory: int | None) -> None:
    devices: dict[str, dict[str, Any]] = {HOST.name: {"capacity_bytes": host_memory}}
    if card:
        devices[GPU.name] = {
            "name": card.name,
            "capacity_bytes": card.memory_bytes,
            "compute_capability": card.compute_capability,
            "notes": list(card.notes),
        }
    graph.graph["devices"] = devices


def read_machine(graph: nx.DiGraph[Any]) -> tuple[Card | None, int | None]:
    """The card, and the host's memory."""
    try:
        devices = graph.graph.get("devices", {})
        host, gpu, card = devices.get(HOST.name, {}), devices.get(GPU.name), None
        if gpu is not None:
            major, minor = gpu["compute_capability"]
            size, notes = max(natural(gpu, "capacity_bytes", -1), 1), tuple(map(str, gpu.get("notes", ())))
            card = Card(str(gpu.get("name", "GPU")), size, (int(major), int(minor)), notes)
        return card, None if host.get("capacity_bytes") is None else natural(host, "capacity_bytes", 0)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise InvalidGraphError(
            "The graph's `devices` is not as to_networkx writes it. Delete it, and pass device= and host_memory=."
        ) from error
