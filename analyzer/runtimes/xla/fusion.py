"""Fuses each producer into all of its consumers, greatest gain in time first (priority_fusion.cc)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from functools import reduce as fold
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf, isqrt
from operator import add

from floodmark.analyzer.runtimes.xla.hlo import Instruction, storage
from floodmark.analyzer.runtimes.xla.kernels import WARP, Kernel, Program, Read, fused, reduction_pattern

MAX_OPERANDS = 96
_MAX_INSTRUCTIONS = 10_000

# The compiler's picture of an A100, in bytes, cycles and nanoseconds. Only their ratios matter, and those vary
# little from card to card.
_BANDWIDTH, _BLOCK_BANDWIDTH = 1555.2, 1.41 * 32
_CORES, _CORE_SPEED = 108, 64 * 1.41 * 2
_L1_BYTES, _L2_BYTES = 108 * 2048, 40 * 2**20
_L1_SPEEDUP, _L2_SPEEDUP = 8, 2.5
_CACHE_LINE, _BLOCK_THREADS = 64, 128
_LAUNCH = 1000
_BRIEF = 4096  # threads
_OVERLAP = 0.95  # of computing with reading
# What one pass of a reduction takes on.
_LONGEST_COLUMN, _LONGEST_ROW, _LARGEST_BATCH = 4096, 16384, 8
_ELEMENTS_PER_THREAD, _WARPS_PER_BLOCK = 16, 8


def fuse_by_priority(program: Program) -> None:
    read_times = cache(_read_times)
    time = cache(lambda kernel: _run_time(kernel, read_times(kernel, _ceiling(kernel))))
    queue: list[tuple[float, int, Kernel]] = []
    latest: dict[Kernel, int] = {}
    tickets = count()

    added_times: dict[Kernel, dict[Kernel, float]] = defaultdict(dict)  # by producer, and then consumer

    def added_time(producer: Kernel, consumer: Kernel) -> float:
        if not _can_fuse(producer, consumer):
            return inf
        if max(producer.threads, consumer.threads) <= _BRIEF and not producer.reduces:
            return 0  # far less than the launch that it saves, and not worth working out
        # The fusion reads the consumer's other operands as before.
        ceiling = _ceiling(kernel := fused(producer, consumer))
        times = read_times(consumer, ceiling).copy()
        del times[producer.results[0]]
        for operand in producer.reads:
            times[operand] = _read_time(operand, kernel.reads[operand].values(), ceiling)
        return _run_time(kernel, times) - time(consumer)

    def enqueue(producer: Kernel) -> None:
        latest[producer] = ticket = next(tickets)
        value = producer.results[0]
        # Scalars take no room, and some have thousands of readers.
        if producer.emitter in ("call", "in_place") or value in program.returned or value.sealed or value.elements <= 1:
            return
        consumers = _consumers(program, producer)
        known = added_times[producer]
        for user in consumers:
            if user not in known:
                known[user] = added_time(producer, user)
            if known[user] == inf:
                return
        gain = _LAUNCH + time(producer) - sum(map(known.__getitem__, consumers))
        if consumers and gain >= 0:
            heappush(queue, (-gain, -ticket, producer))

    for kernel in program.kernels():
        enqueue(kernel)
    while queue:
        _, ticket, producer = heappop(queue)
        if latest[producer] == -ticket and producer in program:
            merged = [program.fuse(producer, user) for user in _consumers(program, producer)]
            for kernel in dict.fromkeys([*merged, *(source for each in merged for source in program.sources(each))]):
                enqueue(kernel)


def _consumers(program: Program, producer: Kernel) -> list[Kernel]:
    """XLA overlooks a reshape that a product does not take in: others get a copy and the producer stays."""
    value = producer.results[0]

    def overlooked(user: Kernel) -> bool:
        xs = user.hero.operands
        is_left_out = program.cublas or all(len(x.shape) == 2 for x in xs) or len(value.shape) == 2
        return is_left_out and any(x.opcode == "reshape" and storage(x) is value for x in xs)

    return [user for user in program.users(producer) if user.hero.opcode != "dot" or not overlooked(user)]


def _can_fuse(producer: Kernel, consumer: Kernel) -> bool:
    value = producer.results[0]
    if consumer.emitter == "call" or value.opcode == "argwindow" or value in consumer.overwritten().values():
        return False
    may_be_too_many = len(producer.reads) + len(consumer.reads) > MAX_OPERANDS
    if may_be_too_many and len(producer.reads.keys() | consumer.reads.keys()) > MAX_OPERANDS:
        return False
    if consumer.instructions + producer.instructions * len(consumer.reads[value]) > _MAX_INSTRUCTIONS:
        return False
    if consumer.hero.opcode == "scatter" and not producer.reads.keys().isdisjoint(consumer.overwritten().values()):
        return False
    if "rows" in (producer.emitter, consumer.emitter):
        return producer.tileable and consumer.tileable
    if producer.reduces and consumer.reduces:
        return False
    if producer.emitter == "reduction":  # it can only pass its result through functions of one operand
        return consumer.emitter == "loop" and len(consumer.reads) == 1 and consumer.reads_in_step(value)
    return True


def _run_time(kernel: Kernel, read_times: dict[Instruction, float]) -> float:
    """After gpu_performance_model.cc and gpu_performance_model_base.cc."""
    compute = kernel.cycles / (_CORE_SPEED * min(_blocks(kernel), _CORES))
    written = kernel.hero.operands[1] if kernel.emitter == "in_place" else kernel.results[0]
    memory = fold(add, read_times.values(), written.nbytes / _BANDWIDTH)
    return compute + memory - _OVERLAP * min(compute, memory)


def _ceiling(kernel: Kernel) -> float:
    """On the speed at which its blocks can read."""
    return _blocks(kernel) * _BLOCK_BANDWIDTH


def _read_times(kernel: Kernel, ceiling: float) -> dict[Instruction, float]:
    return {operand: _read_time(operand, paths.values(), ceiling) for operand, paths in kernel.reads.items()}


def _read_time(operand: Instruction, reads: Iterable[Read], ceiling: float) -> float:
    size = operand.nbytes
    width = size / max(operand.elements, 1)
    total, scattered = 0.0, False
    for elements, transposed, staged in reads:
        total += width * elements
        scattered |= transposed and not staged
    first = min(size, total)
    speed = again = _BANDWIDTH * (width / _CACHE_LINE if scattered and width else 1)
    if first < _L2_BYTES:
        again = _BANDWIDTH * _L2_SPEEDUP * (_L1_SPEEDUP if first < _L1_BYTES else 1)
    return first / min(speed, ceiling) + (total - first) / min(again, ceiling)


def _blocks(kernel: Kernel) -> int:
    blocks = _reduction_blocks(kernel.hero) if kernel.emitter == "reduction" else ceil(kernel.threads / _BLOCK_THREADS)
    return max(blocks, 1)


def _reduction_blocks(reduce: Instruction) -> int:
    """As XLA launches a reduction, after splitting a long one. Few blocks make even a cached read slow."""
    *outer, (rows, minor) = reduction_pattern(reduce)
    if not rows:
        height = outer[-1][1]
        return ceil(reduce.elements / WARP) * (isqrt(height) if height > _LONGEST_COLUMN else 1)
    batch = outer[0][1] if len(outer) == 2 else 1
    results = reduce.elements * (batch if batch > _LARGEST_BATCH else 1)
    if minor > _LONGEST_ROW:
        results, minor = results * isqrt(minor), isqrt(minor)
    warps = ceil(minor / _ELEMENTS_PER_THREAD / WARP)
    return ceil(results / max(_WARPS_PER_BLOCK // warps, 1))
