"""Reports on graphs that are small enough to add up on paper."""

from floodmark import Report
from floodmark.analysis import Analysis
from floodmark.analyzer.graph.ops import Graph, Op, Plan, Tensor
from floodmark.analyzer.graph.step import Layer, Origin, Step
from floodmark.analyzer.hardware.devices import GPU, HOST, Card
from floodmark.analyzer.schedule.execution import Demand, Execution
from floodmark.analyzer.schedule.scheduler import simulate
from floodmark.analyzer.settings import Settings
from floodmark.analyzer.units import MIB


def two_layers(unit=MIB, first="encoder", second="head"):
    """On the GPU, in units, with weights 2 and the batch 1 throughout. The host holds the batch alone.

    | op          | also alive                                  | total |
    | encode      | hidden 4                                    |     7 |
    | score       | hidden 4, scores 8                          |    15 |
    | score_grad  | hidden 4, scores 8, d_scores 8, scratch 17  |    40 |
    | encode_grad | hidden 4, d_scores 8, d_kernel 2            |    17 |
    | apply       | d_kernel 2                                  |     5 |
    """

    def tensor(name, units, **more):
        return Tensor(name, (units, unit), "uint8", **more)

    kernel = tensor("kernel", 2, category="weights", layer=first, device=GPU)
    batch, on_host = (tensor("x", 1, category="inputs", layer=first, device=device) for device in (GPU, HOST))
    hidden, scores, d_scores, d_kernel = map(tensor, ("hidden", "scores", "d_scores", "d_kernel"), (4, 8, 8, 2))
    ops = [
        Op(f"{first}/encode", "MatMul", [batch, kernel], [hidden], first, plan=Plan(GPU)),
        Op(f"{second}/score", "Softmax", [hidden], [scores], second, plan=Plan(GPU)),
        Op(f"{second}/score_grad", "Mul", [scores], [d_scores], second, "backward", plan=Plan(GPU, 17 * unit)),
        Op(f"{first}/encode_grad", "MatMul", [hidden, d_scores], [d_kernel], first, "backward", plan=Plan(GPU)),
        Op(f"{first}/apply", "Assign", [kernel, d_kernel], [], first, "update", plan=Plan(GPU)),
    ]
    layers = [Layer(first, "Dense", 4 * unit), Layer(second, "Activation", 8 * unit)]
    return Graph(ops, [kernel, batch, on_host], []), layers


def report_of(graph, layers, capacity=64 * MIB, with_ops=False, notes=()):
    """On each device, the allocator takes 4 MiB more than the peak, and the reserve is 6 MiB."""
    timeline = simulate(graph)
    peaks = {device: timeline.peak(device) for device in (HOST, GPU)}
    demands = {device: Demand(peak, peak, peak + 4 * MIB, 6 * MIB) for device, peak in peaks.items()}
    step = Step(
        graph,
        "training",
        1,
        "tensorflow",
        10,
        layers,
        origin=Origin("keras", None, "2"),
        assumptions=list(notes),
        warnings=list(notes),
    )
    analysis = Analysis(Settings(card=Card("small card", capacity, (7, 5))), step, Execution(timeline, demands))
    return Report(analysis, with_ops)
