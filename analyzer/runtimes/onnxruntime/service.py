"""Several requests at once in one session, and several such processes on one machine."""

from dataclasses import replace

from floodmark.analyzer.runtimes.onnxruntime.session import Session
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline
from floodmark.analyzer.units import MIB, format_bytes

_SHARED_CODE = 38 * MIB  # the pages of Python, NumPy and the runtime that are their files': benchmarks.services


def as_service(one: Execution, session: Session, mapped: int) -> Execution:
    """`one` has the tensors of one request, and the demands of one process with all its requests."""
    at_once, workers = session.concurrency, session.workers
    if at_once == workers == 1:
        return one

    def multiplied(life: Lifetime) -> Lifetime:
        return replace(life, count=life.count * workers * (1 if life.category == "weights" else at_once))

    timeline = Timeline(one.timeline.steps, list(map(multiplied, one.timeline.lifetimes)), one.timeline.orders)
    demands = {}
    for device, own in one.demands.items():
        files, code = (0, 0) if device.is_gpu else (min(mapped, own.allocator), _SHARED_CODE)
        needed, reserve = workers * (own.allocator - files) + files, workers * (own.reserve - code) + code
        demands[device] = Demand(peak := timeline.peak(device), peak, needed, reserve, own.uncertainty)
    said = [f"{at_once:,} requests run at once in each session, and share its weights and its arena."] * (at_once > 1)
    shared = format_bytes(mapped + _SHARED_CODE)
    said += [f"{workers:,} workers each load the model. They share only {shared} of mapped files."] * (workers > 1)
    return replace(one, timeline=timeline, demands=demands, assumptions=[*said, *one.assumptions])
