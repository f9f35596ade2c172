"""What the sessions need of each device: on a card what their arenas reserve, on the host what is resident."""

from __future__ import annotations

from collections import Counter
from math import ceil, prod

from floodmark.analyzer.graph.ops import Graph
from floodmark.analyzer.graph.step import Event, Step
from floodmark.analyzer.hardware.cards import context_bytes
from floodmark.analyzer.hardware.devices import GPU, HOST, Card, Device
from floodmark.analyzer.memory.allocator import spans
from floodmark.analyzer.runtimes.onnxruntime.arena import Reserve, ScratchOf, arena_reserve
from floodmark.analyzer.runtimes.onnxruntime.heap import Heap
from floodmark.analyzer.runtimes.onnxruntime.loading import GATHERS, load
from floodmark.analyzer.runtimes.onnxruntime.session import Session
from floodmark.analyzer.runtimes.onnxruntime.sessions import by_session, runs_in
from floodmark.analyzer.schedule.execution import Execution, Part
from floodmark.analyzer.schedule.timeline import Timeline
from floodmark.analyzer.units import KIB, format_bytes

_WITHOUT_ARENA = (
    "With no arena, glibc keeps the holes that tensors under 32 MiB leave. How many varies, so the figure is for "
    "the worst case, and the real need is often less. MALLOC_MMAP_THRESHOLD_=131072 in the environment prevents them."
)
_PAGE = 4 * KIB
_SMALL = 64 * KIB  # tensors that hardly move a heap
_RUNS = 3  # after which a heap has nearly stopped growing


class Demands:
    """It notes on the execution how the figures come about."""

    def __init__(self, step: Step, session: Session, graph: Graph, execution: Execution, scratch: ScratchOf) -> None:
        self._session, self._graph, self._execution, self._scratch = session, graph, execution, scratch
        self._step, self.shared_bytes = step, 0  # of mapped files, whose pages all workers share
        self._repeats, self._loading = step.mode != "generation", _loading(step)
        self._timelines = by_session(execution.timeline, graph, next(iter(self._loading)))

    def on_card(self, card: Card) -> int:
        room, reserves = card.memory_bytes // self._session.workers - context_bytes(card), {}
        for name in self._loading:
            reserves[name] = self._reserve(name, GPU, max(room, 0))
            room -= reserves[name].later
            weights = _residents(self._timelines[name], GPU, "weights")
            self._note_part(Part(name, weights, weights, reserves[name].later - weights))
        self._note_arenas(list(reserves.values()), GPU)
        return sum(reserve.later for reserve in reserves.values())

    def on_host(self) -> int:
        heap, timeline, loaded = Heap(self._session.tuned_malloc), self._execution.timeline, {}
        for name, events in self._loading.items():
            before = heap.resident
            load(heap, name, events)
            loaded[name] = heap.resident - before
        loading, settled, heap.peak = heap.peak, heap.resident, heap.resident
        callers = self._timelines.get(None, Timeline(timeline.steps, []))
        made = Timeline(callers.steps, [life for life in callers.lifetimes if life.op]).peak(HOST)
        at_once, rows = self._session.concurrency, self._rows_read()
        heap.add(at_once * (_residents(timeline, HOST) - _residents(timeline, HOST, "weights") + made) + rows)
        mapped = (
            size
            for events in self._step.sessions.values()
            for verb, name, size in events
            if verb == "add" and (name or size < 0)
        )
        self.shared_bytes = max(sum(mapped), 0) + rows
        reserves = []
        for name in self._loading:
            before, own = heap.resident, self._timelines[name]
            if self._session.arena:
                reserves.append(self._reserve(name, HOST, None))
                for region, (size, written) in enumerate(reserves[-1].extents):
                    if at_once * self._session.workers > 1:  # a request's thread has its own heap, with no holes yet
                        heap.add(written)
                    else:
                        heap.allocate((name, region), size, written=written)
            else:
                _run_on(heap, own, _RUNS if self._repeats else 1, at_once)
            running = heap.resident - before if self._session.arena else own.peak(HOST) - _residents(own, HOST)
            if not self._session.on_gpu:
                self._note_part(Part(name, _residents(own, HOST, "weights"), loaded[name], running))
        if not self._session.arena and self._execution.parts:  # each was run as if the others held nothing
            heap.add(at_once * sum(y.nbytes for y in self._graph.outputs))
        if not self._session.on_gpu:
            heap.add(at_once * _holes_of_a_growing_cache(self._graph))
            self._note_arenas(reserves, HOST)
            self._note_loading(loading, settled, heap.peak)
        return max(loading, heap.peak)

    def _reserve(self, name: str, device: Device, room: int | None) -> Reserve:
        own, session = self._timelines[name], self._session
        return arena_reserve(own, device, session.pattern, self._scratch, room, self._repeats, session.concurrency)

    def _rows_read(self) -> int:
        """Of a mapped table, only the pages that hold the rows which are looked up."""
        total = 0
        for name, events in self._loading.items():
            tables, read = {table: size for verb, table, size in events if verb == "table"}, Counter[str]()
            runs = [
                (run.body, ceil(run.attrs.get("steps", 1)))
                for run in runs_in(self._graph)
                if run.attrs["session"] == name
            ]
            for body, steps in (runs or [(self._graph, 1)]) if tables else ():
                for op in (op for op in body.walk() if op.type in GATHERS) if body else ():
                    for table in (x for x in op.inputs if x.name in tables):
                        row = table.nbytes // max(table.shape[0], 1)
                        is_by_rows = not op.attrs.get("axis", op.attrs.get("gather_axis"))
                        rows = self._session.concurrency * self._session.workers * steps * prod(op.inputs[1].shape)
                        read[table.name] += rows * (row + _PAGE) if is_by_rows else table.nbytes
            total += sum(min(size, tables[table]) for table, size in read.items())
            if (unread := sum(tables.values()) - total) > 0.1 * _residents(self._timelines[name], HOST, "weights"):
                self._execution.assumptions.append(
                    f"External data is mapped, and {format_bytes(unread)} of tables are not read in this run. Pages "
                    "that later runs read count as resident, but the system takes them back before it kills a process."
                )
        return total

    def _note_part(self, part: Part) -> None:
        self._execution.parts += [part] * (len(self._loading) > 1)

    def _note_arenas(self, reserves: list[Reserve], device: Device) -> None:
        if not reserves:
            self._execution.warnings += [_WITHOUT_ARENA] * (not self._session.tuned_malloc)
            return
        timeline = self._execution.timeline
        activations = self._session.concurrency * (timeline.peak(device) - _residents(timeline, device))
        served = f"{format_bytes(activations)} of activations{' in each worker' * (self._session.workers > 1)}"
        first, later = (
            format_bytes(sum(sizes)) for sizes in zip(*((x.first_run, x.later) for x in reserves), strict=True)
        )
        written = format_bytes(sum(written for reserve in reserves for _, written in reserve.extents))
        when = f"{first} in the first run and {later} from the second on" if self._repeats else later
        self._execution.assumptions.append(
            f"To serve {served}{' and the weights' * device.is_gpu}, ONNX Runtime's arena reserves {when}"
            + ("." if device.is_gpu else f", of which {written} are written and so resident.")
        )

    def _note_loading(self, loading: int, settled: int, running: int) -> None:
        if loading > running:
            self._execution.assumptions.append(
                f"Loading needs more than running: {format_bytes(loading)} while weights are copied and packed, of "
                f"which {format_bytes(settled)} stay."
            )
        elif (kept := settled - _residents(self._execution.timeline, HOST, "weights")) > 0.1 * running:
            self._execution.assumptions.append(
                f"Loading leaves {format_bytes(kept)} beside the weights: packed copies, and holes in the heap."
            )


def _holes_of_a_growing_cache(graph: Graph) -> int:
    """onnxruntime-genai takes past and present from malloc, and each is a little too large for the last one's hole."""
    caches = (op.outputs for op in graph.ops if op.attrs.get("allocator") == "malloc")
    return 2 * max((sum(x.nbytes for x in cache) for cache in caches), default=0)


def _run_on(heap: Heap, timeline: Timeline, runs: int, at_once: int) -> None:
    """With no arena, each tensor is a block of the heap."""
    changes: list[tuple[int, bool, int, int]] = []
    for buffer, (start, end, size, count) in spans([life for life in timeline.lifetimes if life.op], HOST).items():
        changes += [(start, True, buffer, size * count), (end, False, buffer, 0)] * (size * count >= _SMALL)
    before = heap.resident
    for _, is_start, buffer, size in sorted(changes) * runs:
        heap.allocate(buffer, size, "borrow") if is_start else heap.free(buffer)
    heap.peak += (at_once - 1) * (heap.peak - before)  # glibc gives each thread a heap of its own


def _loading(step: Step) -> dict[str, list[Event]]:
    """A graph that was handed back may have been given other weights, or no record of its loading."""
    sessions = step.sessions or {run.attrs["session"]: [] for run in runs_in(step.graph)} or {"the model": []}
    weights = sum(tensor.nbytes for tensor in step.graph.inputs if tensor.category == "weights")
    recorded = sum(size for events in sessions.values() for verb, _, size in events if verb == "weights")
    first = next(iter(sessions))
    return {**sessions, first: [*sessions[first], ("add", "", max(weights - recorded, 0))]}


def _residents(timeline: Timeline, device: Device, category: str | None = None) -> int:
    lives = (life for life in timeline.lifetimes if life.op is None and life.device == device)
    return sum(life.nbytes for life in lives if category in (None, life.category))
