import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floodmark.analyzer.graph.ops import Tensor
from floodmark.analyzer.graph.step import Step
from floodmark.analyzer.hardware.devices import GPU, Card
from floodmark.analyzer.runtimes.xla import Xla
from floodmark.analyzer.runtimes.xla.heap import block_bytes
from floodmark.analyzer.schedule.timeline import Lifetime
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import GIB
from tests.analyzer.test_xla import ONE, Trace


def kept_across_products(op):
    """`kept` is read by the first product and by the last, while two more tensors are alive."""
    trace = Trace()
    x = trace.argument()
    kept = trace.op("Tanh", x) if op == "Tanh" else trace.matmul(x, x)
    y = trace.matmul(trace.matmul(trace.matmul(kept, x), x), x)
    trace.graph.outputs = [trace.op("Sum", trace.matmul(y, kept), trace.constant([0, 1], "int32"), shape=())]
    return Step(trace.graph)


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    """These cards are smaller than a real one's context, and hardly hold cuBLAS's workspace."""
    monkeypatch.setattr("floodmark.analyzer.runtimes.xla.reserve_bytes", lambda card: -GIB)


def execute(op, memory):
    return Xla(kept_across_products(op), Settings(card=Card("card", memory, (7, 5)))).execute()


def run(op, memory):
    execution = execute(op, memory)
    return execution.recomputed_bytes, execution.timeline.steps


def test_with_room_nothing_is_recomputed():
    assert run("Tanh", GIB)[0] == 0


@pytest.mark.parametrize(("op", "twice"), [("Tanh", ONE), ("MatMul", 0)])
def test_short_of_memory_a_fused_kernel_runs_again_and_a_library_call_does_not(op, twice):
    # The limit is 95% of (80% of the card, less the argument): 2.66 tensors, where three are alive.
    recomputed, steps = run(op, int(4.75 * ONE))
    assert recomputed == twice
    assert sum(step.type == "Tanh" for step in steps) == 2 * (op == "Tanh")


def test_where_recomputation_is_too_little_the_figures_are_without_it(monkeypatch):
    roomy = execute("Tanh", GIB).demands[GPU]
    monkeypatch.setattr("floodmark.analyzer.runtimes.xla.reserve_bytes", lambda card: card.memory_bytes)
    short = execute("Tanh", int(4.75 * ONE))
    assert (short.recomputed_bytes, short.demands[GPU].high) == (0, roomy.high)


def test_a_step_that_fits_only_as_it_was_written_does_not_fit(monkeypatch):
    # The last product has three tensors alive either way, so recomputation saves nothing and its margin comes on top.
    written = execute("Tanh", GIB).demands[GPU].allocator
    monkeypatch.setattr("floodmark.analyzer.runtimes.xla.reserve_bytes", lambda card: card.memory_bytes - written)
    short = execute("Tanh", int(4.75 * ONE))
    assert short.recomputed_bytes == ONE
    assert short.demands[GPU].allocator == written + written // 10


def lives(*spans):
    return [
        Lifetime(Tensor("x", (size,), "uint8"), None, n, a, b, size, 1, GPU, "scratch")
        for n, (a, b, size) in enumerate(spans)
    ]


def test_the_block_has_the_holes_that_largest_first_leaves():
    # The two of 4 both lie at 0. Each of 3 meets one of them, and the other of 3: so 4 + 3 + 3, where 7 are alive.
    assert block_bytes(lives((0, 2, 4), (5, 7, 4), (1, 4, 3), (3, 6, 3)), at_worst=True) == 10


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), st.integers(1, 50)), min_size=1, max_size=12))
def test_the_block_lies_between_the_peak_and_the_sum(spans):
    spans = [(start, start + length, size) for start, length, size in spans]
    peak = max(sum(size for a, b, size in spans if a <= at < b) for at in range(10))
    assert peak <= block_bytes(lives(*spans), False) <= block_bytes(lives(*spans), True) <= sum(x[2] for x in spans)
