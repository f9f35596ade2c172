import pytest

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.cards import (
    all_cards,
    card_of_size,
    context_bytes,
    find_card,
    reserve_bytes,
    runtime_reserve_bytes,
)
from floodmark.analyzer.units import GIB, MIB


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("rtx3090", "RTX 3090"),
        ("NVIDIA GeForce RTX 3090", "RTX 3090"),
        ("3090 ti", "RTX 3090 Ti"),
        ("1080Ti", "GTX 1080 Ti"),
        ("Tesla T4", "T4"),
        ("Tesla K80", "K80"),
        ("Tesla V100S-PCIE-32GB", "V100S"),
        ("NVIDIA H100 NVL", "H100 NVL"),
        ("Quadro RTX 6000", "Quadro RTX 6000"),
        ("GeForce GTX 1660 Ti with Max-Q Design", "GTX 1660 Ti Laptop"),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "RTX 3080 Ti Laptop"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA A100 80GB PCIe", "A100 80GB"),
        ("a100 80 GiB", "A100 80GB"),
        ("Tesla V100-SXM2-32GB", "V100 32GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "RTX 3050 Laptop 6GB"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
    ],
)
def test_names_match_loosely(given, name):
    card = find_card(given)
    assert (card.name, card.notes) == (name, ())


def test_every_listed_name_finds_its_own_card():
    assert [find_card(card.name) for card in all_cards()] == all_cards()


def test_a_card_sold_in_several_sizes_says_which_was_taken():
    card = find_card("A100")
    assert card.memory_bytes == 40 * GIB
    assert "A100 40GB was taken" in card.notes[0]
    assert "A100 80GB" in card.notes[0]


@pytest.mark.parametrize(("given", "nearest"), [("RTX 3095", "RTX 3090"), ("H10", "H100"), ("T4 32GB", "T4")])
def test_an_unknown_name_gets_the_nearest(given, nearest):
    with pytest.raises(FloodmarkError, match=f"nearest are [^.]*{nearest}"):
        find_card(given)


@pytest.mark.parametrize("given", ["", "NVIDIA", "GTX 3090 GB", "🙂"])
def test_a_name_with_no_card_in_it_is_refused(given):
    with pytest.raises(FloodmarkError, match="No card is named"):
        find_card(given)


@pytest.mark.parametrize(
    ("name", "mib"), [("M1000M", 225), ("GTX 1080", 500), ("T4", 1050), ("L4", 1536), ("H200", 1800)]
)
def test_tensorflows_reserve_follows_the_generation(name, mib):
    assert runtime_reserve_bytes(find_card(name)) == mib * MIB


@pytest.mark.parametrize(
    ("name", "usable_mib", "tolerance"),
    [
        ("RTX 2080 Ti", 10_188, 0.08),
        ("RTX 3090", 22_429, 0.01),
        ("V100 16GB", 14_927, 0.02),
        ("A100 40GB", 37_599, 0.03),
    ],
)
def test_the_pool_is_near_that_in_lambdas_benchmark_logs(name, usable_mib, tolerance):
    card = find_card(name)
    assert card.memory_bytes - reserve_bytes(card) == pytest.approx(usable_mib * MIB, rel=tolerance)


def test_the_context_of_an_h100_is_near_the_one_measured():
    assert context_bytes(find_card("H100")) == pytest.approx((81_559 - 80_543) * MIB, rel=0.03)


def test_most_of_every_card_is_usable():
    assert all(0 < context_bytes(card) < reserve_bytes(card) < 0.6 * card.memory_bytes for card in all_cards())


def test_a_size_takes_the_reserve_of_cards_sold_in_it():
    card = card_of_size(11 * GIB)
    assert card.memory_bytes == 11 * GIB
    assert reserve_bytes(card) == reserve_bytes(find_card("RTX 2080 Ti"))
    assert "sold with 11 GB" in card.notes[0]


@pytest.mark.parametrize("size", [1, 13 * GIB, 10**400])
def test_any_size_is_a_card(size):
    assert card_of_size(size).memory_bytes == size
