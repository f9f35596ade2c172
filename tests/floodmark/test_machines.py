"""Machines by name, boards with one memory, and the table of cards."""

import pytest

import floodmark
from floodmark.analyzer.hardware.cards import common_cards
from floodmark.analyzer.units import GIB
from tests.floodmark.schemas import validate
from tests.frontends.onnx_models import model

WIDE = floodmark.load(model("(float[batch, 262144] x) => (float[] y) { y = Tanh(x) }"))  # 1 MiB a row


def devices(**options):
    return floodmark.analyze(WIDE, **options).to_dict()["devices"]


@pytest.mark.parametrize("name", ["g5.xlarge", "ml.g5.xlarge", "G5.XLARGE"])
def test_a_machine_is_its_card_and_its_ram(name):
    found = devices(device=name)
    assert (found["gpu"]["name"], found["cpu"]["capacity_bytes"]) == ("A10G", 16 * GIB)
    assert devices(device=name, host_memory="3GiB")["cpu"]["capacity_bytes"] == 3 * GIB


def test_a_machine_may_fail_by_its_ram_alone():
    found = devices(device="colab", dataset=["16x1024x1024x1024:uint8"])
    assert (found["gpu"]["fits"], found["cpu"]["fits"]) == (True, False)


def test_one_memory_holds_the_needs_of_card_and_host():
    found = floodmark.analyze(WIDE, device="GB10", dataset=["8x1024x1024x1024:uint8"]).to_dict()
    gpu, cpu = found["devices"]["gpu"], found["devices"]["cpu"]
    assert found["unified_memory"]
    assert gpu["required_bytes"] > gpu["allocator_bytes"] + cpu["required_bytes"] > 8 * GIB


@pytest.mark.parametrize(
    ("name", "maker"), [("MI300X", "AMD"), ("Radeon RX 7900 XTX", "AMD"), ("M3 Max", "Apple"), ("TPU v5e", "TPU")]
)
def test_another_makers_device_is_not_taken_for_a_card(name, maker):
    with pytest.raises(floodmark.FloodmarkError, match=f"{maker}.* not modelled.*--device 24GiB"):
        devices(device=name)


def test_the_table_of_cards_agrees_with_each_cards_own_answers():
    solution = floodmark.solve(WIDE, "device", batch=9000)
    rows = solution.to_dict()["cards"]
    validate(solution.to_dict(), "solve")
    assert [row["name"] for row in rows] == [card.name for card in common_cards()]
    assert [row["fits"] for row in rows] == [floodmark.analyze(WIDE, device=x["name"], batch=9000).fits for x in rows]
    assert solution.value == next(row["name"] for row in rows if row["fits"]) != rows[0]["name"]
    for row in rows:  # an input and an output of 1 MiB for each sample
        assert 0.5 * row["capacity_bytes"] < row["largest_batch"] * 2 * 2**20 < row["capacity_bytes"]
