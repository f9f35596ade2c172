"""The wordings of XLA on GPUs, CPUs and TPUs, with its lists of buffers."""

import re
from dataclasses import replace
from itertools import islice

from floodmark.analyzer.hardware.devices import GPU, HOST, Device
from floodmark.frontends.logs.failure import Buffer, Failure, Program, Request, Usage
from floodmark.frontends.logs.figures import SIZE, after, size_in, sized
from floodmark.frontends.logs.wordings.tensorflow import allocator, device_of

_MOST_BUFFERS = 20  # as many as XLA lists
_ENTRY = re.compile(rf"(?:Buffer (\d{{1,3}}):|(?<![\d.])(\d{{1,3}})\.) Size: {SIZE}")
_LONGEST_ENTRY = 4000
_LONGEST_NAME = 60


def on_tpu(flat: str) -> Failure | None:
    if found := re.search(rf"Attempting to (?:allocate|reserve) {SIZE}[^.]{{0,40}}\. That was not possible", flat):
        rest = after(found, 250)
        block = size_in(rest, "contiguous region of free memory is {}", "{} reservable")
        usage = Usage(free=size_in(rest, "There are {} free"), largest_block=block)
        return Failure("xla", sized(found[1], found[2]), GPU, usage=usage, vendor="tpu")
    if found := re.search(rf"Ran out of memory in memory space (\w{{1,20}})\. Used {SIZE}", flat):
        request, rest = sized(found[2], found[3]), after(found)
        program = Program(request.size, size_in(rest, "arguments {}"), None, size_in(rest, "HLO temp {}"))
        space = "" if found[1].lower() == "hbm" else found[1]
        usage, program = Usage(capacity=size_in(rest, "^ of {}")), replace(program, buffers=_buffers(flat))
        return Failure("xla", request, GPU, usage=usage, program=program, vendor="tpu", space=space)
    parts = (
        size_in(flat, "TensorCore Hbm usage:? {}", r"required for HLO temporaries \({}"),
        size_in(flat, "SparseCore Hbm usage:? {}"),
    )
    if need := sum(filter(None, parts)):
        usage = Usage(size_in(flat, "exceeding available bytes: {}", r"exceeds available HBM \({}"))
        return Failure(
            "xla", Request(need), GPU, usage=usage, program=Program(need, buffers=_buffers(flat)), vendor="tpu"
        )
    if found := re.search(r"Allocation \(size=(\d{1,30})\) would exceed memory \(size=(\d{1,30})\)", flat):
        space = "vmem" if "space=vmem" in after(found, 400) else ""
        return Failure("xla", Request(int(found[1])), GPU, usage=Usage(int(found[2])), vendor="tpu", space=space)
    return None


def request(flat: str) -> Failure | None:
    found = re.search(
        rf"(?:Out of memory (?:while trying to allocate|allocating)|Failed to allocate request for) {SIZE}", flat
    )
    if not found:
        return None
    exact = re.match(r" \((\d{1,30})B\)", after(found, 40))
    asked = Request(int(exact[1])) if exact else sized(found[1], found[2])
    refusal = allocator(flat)
    if refusal and refusal.request.slack < asked.slack >= abs((refusal.request.size or 0) - (asked.size or 0)):
        asked = refusal.request  # the same request, to more places
    device: Device | None
    if named := re.match(r" with allocator (\w+)", after(found, 80)):
        device = device_of(named[1])
    elif refusal:
        device = refusal.device
    else:
        device = HOST if "memory allocating" in found[0] else None  # the words of XLA's CPU client
    return Failure("xla", asked, device, program=_program(flat))


def warning(flat: str) -> Failure | None:
    return Failure("warning", Request(), GPU) if compiled_need(flat) else None


def compiled_need(flat: str) -> tuple[int, int] | None:
    """From the warning of XLA's rematerialization pass: what the program still needs, and the limit."""
    exact = r"(?: \((\d{1,30}) bytes\))?"
    found = re.search(
        rf"memory use below {SIZE}{exact} by rematerialization.{{1,3}}only reduced to {SIZE}{exact}", flat
    )
    if not found:
        return None
    limit, need = (int(found[at + 2] or sized(found[at], found[at + 1]).size or 0) for at in (1, 4))
    return need, limit


def _program(flat: str) -> Program | None:
    names = "total", "parameter", "maybe_live_out", "preallocated temp"
    total, arguments, results, temporaries = (size_in(flat, f"{name} allocation: {{}}") for name in names)
    program = Program(total, arguments, results, temporaries, _buffers(flat))
    return None if program == Program() else program


def _buffers(flat: str) -> tuple[Buffer, ...]:
    """Of the first list, where each device printed its own."""
    buffers, last = [], 0
    for entry in islice(_ENTRY.finditer(flat), _MOST_BUFFERS):
        if (number := int(entry[1] or entry[2])) <= last:
            break
        last, rest = number, after(entry, _LONGEST_ENTRY)
        following = _ENTRY.search(rest)
        buffers.append(_buffer(sized(entry[3], entry[4]).size or 0, rest[: following.start()] if following else rest))
    return tuple(sorted(buffers, key=lambda buffer: -buffer.size))


def _buffer(size: int, entry: str) -> Buffer:
    shape = re.search(r"[Ss]hape: (\w{1,16}\[[\d,]{0,100}\])", entry)
    op = re.search(r'op_name="([^"\[;]{1,1000})', entry)
    source = re.search(r'source_file="([^"]{1,500})" source_line=(\d{1,9})', entry)
    line = "{}:{}".format(re.split(r"[/\\]", source[1])[-1][-_LONGEST_NAME:], source[2]) if source else ""
    name = "/".join(op[1].split("/")[-2:]).removeprefix("jit(main)/")[-_LONGEST_NAME:] if op else ""
    padding = size_in(entry, "due to padding: {}")
    return Buffer(size, shape[1] if shape else "", name, line, "Entry Parameter" in entry, padding)
