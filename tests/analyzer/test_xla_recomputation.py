import pytest

from floodmark.analyzer.devices import GPU, Card
from floodmark.analyzer.graph import Graph, Tensor
from floodmark.analyzer.runtime import Demand
from floodmark.analyzer.runtimes.xla.recomputation import recomputation_warnings
from floodmark.analyzer.scheduler import simulate


@pytest.mark.parametrize(
    ("category", "timesteps", "room", "warned"),
    [
        ("activations", 1, 1000, False),  # it fits
        ("activations", 1, 800, True),
        ("activations", 1, 400, False),  # too far
        ("activations", 10, 800, False),  # a loop's stack
        ("weights", 1, 800, False),
    ],
)
def test_a_near_miss_of_activations_may_still_run(category, timesteps, room, warned):
    held = Tensor("held", (1000 // timesteps,), "uint8", category, device=GPU, count=timesteps)
    timeline, demand = simulate(Graph([], [held], [])), Demand(1000, 1000, 1000, reserve=50)
    assert bool(recomputation_warnings(timeline, demand, Card("card", room + 50, (8, 0)))) == warned
