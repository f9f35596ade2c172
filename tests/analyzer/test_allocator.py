import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.analyzer.memory.allocator import Pool, replay
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.units import KIB, MIB

RECORDED = json.loads((Path(__file__).parents[2] / "benchmarks" / "data" / "bfc_gpu.json").read_text())
REQUESTS = st.lists(
    st.tuples(st.integers(1, 300 * MIB) | st.integers(1, 4 * KIB), st.integers(1, 9), st.integers(0, 9))
)


@pytest.mark.parametrize("mode", ["whole", "growth"])
def test_it_agrees_to_the_byte_with_the_allocator_on_a_gpu(mode):
    pool, chunks = Pool(growth=mode == "growth"), {}
    for index, (action, operand, in_use, regions) in enumerate(RECORDED[mode]):
        if action == "allocate":
            chunks[index] = pool.allocate(operand)
        else:
            pool.free(chunks.pop(operand))
        assert pool.in_use == in_use
        assert mode == "whole" or pool.size == regions


@pytest.mark.parametrize(("hole", "wanted", "taken"), [(10, 5, 5), (10, 6, 10), (400, 273, 400), (400, 272, 272)])
def test_a_hole_is_split_if_twice_the_request_or_128_mib_more(hole, wanted, taken):
    pool = Pool()
    first = pool.allocate(hole * MIB)
    pool.allocate(1)
    pool.free(first)
    assert pool.allocate(wanted * MIB) == [(0, taken * MIB)]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(REQUESTS, st.booleans())
def test_a_count_equals_as_many_requests_and_no_chunks_overlap(requests, growth):
    bulk, single, live = Pool(growth), Pool(growth), []
    for size, count, victim in requests:
        live.append((bulk.allocate(size, count), [chunk for _ in range(count) for chunk in single.allocate(size)]))
        if victim < len(live):
            ours, theirs = live.pop(victim)
            bulk.free(ours)
            single.free(theirs)
        assert (bulk.in_use, bulk.size) == (single.in_use, single.size)
        chunks = sorted(chunk for ours, _ in live for chunk in ours)
        assert all(sum(before) <= after[0] for before, after in pairwise(chunks))


def test_a_hole_that_is_too_small_makes_the_pool_larger_than_the_live_peak():
    a, b, c = (Tensor(name, (size * KIB,), "uint8") for name, size in zip("abc", (4, 1, 5), strict=True))
    timeline = simulate(Graph([Op("a", "A", [], [a]), Op("b", "B", [a], [b]), Op("c", "C", [b], [c])], [], [c]))
    assert timeline.peak(HOST) == (1 + 5) * KIB
    assert replay(timeline, HOST).size == (4 + 1 + 5) * KIB
    assert replay(timeline, GPU).size == 0


def test_a_buffer_that_is_overwritten_in_place_is_allocated_once():
    a, b = Tensor("a", (1000,), "uint8"), Tensor("b", (1000,), "uint8")
    timeline = simulate(
        Graph([Op("a", "A", [], [a]), Op("b", "Relu", [a], [b], plan=Plan(forwards={0: (0,)}))], [], [b])
    )
    assert replay(timeline, HOST).size == 1024


def test_each_timestep_is_rounded_on_its_own():
    pool = Pool()
    pool.allocate(400, count=10**12)
    assert pool.size == 512 * 10**12
