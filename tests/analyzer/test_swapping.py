from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.hardware.devices import GPU
from floodmark.analyzer.runtimes.tensorflow.swapping import swapped
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.units import KIB


def test_the_tensor_that_idles_longest_is_away_between_its_uses():
    skip, a, b, c, joined = (
        Tensor(str(n), (size * KIB,), "uint8", device=GPU) for n, size in enumerate((1, 2, 2, 2, 3))
    )
    flow = [([], skip), ([skip], a), ([a], b), ([b], c), ([c, skip], joined)]
    ops = [Op(y.name, "Op", xs, [y], plan=Plan(GPU)) for xs, y in flow]
    timeline = simulate(Graph(ops, [], [joined]))
    first = next(swapped(timeline))
    assert [x // KIB for x in timeline.live_bytes(GPU)] == [1, 3, 5, 5, 6]
    assert [x // KIB for x in first.live_bytes(GPU)] == [1, 3, 4, 4, 6]
