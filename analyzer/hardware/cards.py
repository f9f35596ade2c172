"""The known GPUs, and how much of each a model cannot use."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from math import log

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.units import GIB, MIB, format_bytes

# Words in a driver's name for a card that do not bear on its memory.
_WORDS = "nvidia|geforce|tesla|quadro|generation|blackwell|(workstation|server)? ?edition|gpu|pcie"
_NOISE = re.compile(_WORDS + r"|sxm[2-6]?(?!\d)|hbm[23]e?|[^a-z0-9]")
_LAPTOP = re.compile(r"laptop|mobile|(with )?max-q( design)?")
_NOT_MODELLED = {
    "AMD's cards are": r"\bamd|radeon|instinct|rocm|\bmi ?\d{2,3}|\brx ?\d{3}|ryzen",
    "Apple's chips are": r"apple|\bmac|\bmps\b|\bm\d( ?(pro|max|ultra))?\b",
    "TPUs are": r"tpu|trillium|\bv[2-7][ep]?(-\d+)?$",
    "Intel's cards are": r"intel|\barc\b|gaudi|\bxpu",
}
_AMPERE = 8
# A line through 76 of PyTorch's public errors, with a median distance of 16 MiB: benchmarks/data/torch_contexts.json.
_CONTEXT, _CONTEXT_PER_THREAD = 45 * MIB, 2240
_TYPICAL_PROCESSORS = {(7, 5): 40, (8, 0): 108, (8, 9): 128, (9, 0): 132, (10, 0): 148, (12, 0): 170}


@dataclass(frozen=True)
class _Entry:
    card: Card
    model: str
    sold_bytes: int
    logged_pool: int | None
    is_typical: bool
    cuda_total: int
    is_common: bool


def all_cards() -> list[Card]:
    return [entry.card for entry in _entries()]


def common_cards() -> list[Card]:
    """Those that people rent or buy today, the smallest first."""
    return sorted((entry.card for entry in _entries() if entry.is_common), key=lambda card: card.memory_bytes)


def find_card(name: str) -> Card:
    """The card of that name, however it is spaced or prefixed."""
    wanted = _key(name)
    for entry in _entries():
        if wanted in _spellings(f"{entry.model} {entry.sold_bytes // GIB}GB"):
            return entry.card
    sizes = [entry.card for entry in _entries() if wanted in _spellings(entry.model)]
    if not sizes and (maker := next((x for x, words in _NOT_MODELLED.items() if re.search(words, name.lower())), "")):
        raise FloodmarkError(
            f"{maker} not modelled: kernels, allocator and reserve differ from NVIDIA's. For a rough answer, give the "
            "size of its memory, as in --device 24GiB; or the CPU with --host-memory."
        )
    if not sizes:
        raise FloodmarkError(
            f"No card is named {name!r}; the nearest are {', '.join(_nearest_names(wanted))}. "
            "Give its size instead, such as 12GiB, or see `floodmark devices`."
        )
    taken, *others = sizes
    others += [
        x.card
        for x in _entries()
        if "quadro" not in name.lower()
        and taken.name.startswith("Quadro RTX")
        and re.fullmatch(rf"RTX (PRO )?{taken.name.split()[-1]}( Ada)?", x.model)
    ]
    if not others:
        return taken
    names = " or ".join(f'"{card.name}"' for card in others)
    return replace(taken, notes=(f"Several cards have this name: the {taken.name} was taken, not the {names}.",))


def card_of_size(size: int) -> Card:
    """A GPU of `size` bytes, of the generation of a typical card among those sold in the nearest size."""
    if size <= 0:
        raise FloodmarkError("A GPU's size must be above zero, such as 12GiB.")
    like = min((entry for entry in _entries() if entry.is_typical), key=lambda x: _distance(x.sold_bytes, size))
    sold, middle = like.sold_bytes, like.card
    peers = sorted((entry.card for entry in _entries() if entry.sold_bytes == sold), key=reserve_bytes)
    card = Card(f"{format_bytes(size)} GPU", size, middle.compute_capability, processors=middle.processors)
    note = (
        f"A size names no card, so the context and reserve ({format_bytes(reserve_bytes(card))}) are those of cards "
        f"sold with {sold // GIB} GB, such as the {middle.name}."
    )
    least, most = reserve_bytes(peers[0]), reserve_bytes(peers[-1])
    if least != most:
        note += f" They range from {format_bytes(least)} to {format_bytes(most)}: name the card for its own."
    return replace(card, notes=(note,))


def context_bytes(card: Card) -> int:
    """What the driver and the CUDA context take: from this card's logs, or the nearest card's that has some."""
    pools = {entry: entry.logged_pool for entry in _entries() if entry.logged_pool}
    like = _nearest(card, pools)
    return like.card.memory_bytes - pools[like] - _unused(pools[like], like.card)


def cuda_total_bytes(card: Card) -> int:
    """What the driver leaves of the card: from this card's logs, or the nearest card's that has some."""
    totals = {entry: entry.cuda_total for entry in _entries() if entry.cuda_total}
    like = _nearest(card, totals)
    return max(card.memory_bytes - (like.card.memory_bytes - totals[like]), 0)


def process_context_bytes(card: Card) -> int:
    """What a process takes of CUDA's total beside its allocator, mostly a stack for each thread that the card holds."""
    threads = card.processors * threads_per_processor(card) or typical_threads(card)
    return (_CONTEXT + threads * _CONTEXT_PER_THREAD) // MIB * MIB


def free_bytes(card: Card) -> int:
    """What is left for PyTorch's allocator."""
    return cuda_total_bytes(card) - process_context_bytes(card)


def threads_per_processor(card: Card) -> int:
    major, minor = card.compute_capability
    return 1024 if (major, minor) == (7, 5) else 1536 if major == 12 or (major == 8 and minor) else 2048


def typical_threads(card: Card) -> int:
    """Of a common card with its compute capability, so that one trace serves for all such cards."""
    return _TYPICAL_PROCESSORS.get(card.compute_capability, 80) * threads_per_processor(card)


def _nearest(card: Card, entries: Iterable[_Entry]) -> _Entry:
    def unlikeness(entry: _Entry) -> tuple[bool, int, float]:
        ours, theirs = (min(each.compute_capability[0], _AMPERE) for each in (card, entry.card))
        return entry.card.name != card.name, abs(ours - theirs), _distance(entry.card.memory_bytes, card.memory_bytes)

    return min(entries, key=unlikeness)


def runtime_reserve_bytes(card: Card) -> int:
    """What TensorFlow leaves outside its pool, for cuDNN, cuBLAS and kernels."""
    return _unused(card.memory_bytes - context_bytes(card), card)


def reserve_bytes(card: Card) -> int:
    """All of the card that TensorFlow's allocator never gets."""
    return context_bytes(card) + runtime_reserve_bytes(card)


def _unused(free: int, card: Card) -> int:
    """MinSystemMemory in tensorflow/core/common_runtime/gpu/gpu_device.cc."""
    if free < 2 * GIB:
        return 225 * MIB
    major = card.compute_capability[0]
    return MIB * (500 if major <= 6 else 1050 if major == 7 else 1536 if major == 8 else 1800)


def _distance(size: int, other: int) -> float:
    return abs(log(size) - log(other))


def _key(name: str) -> str:
    text, laptop = _LAPTOP.subn("", name.lower())
    return re.sub(r"(?<=\d)gi?b?$", "gb", _NOISE.sub("", text)) + ("laptop" if laptop else "")


def _spellings(name: str) -> tuple[str, str]:
    key = _key(name)
    return key, key.removeprefix("rtx").removeprefix("gtx")


def _nearest_names(wanted: str) -> list[str]:
    names = {spelling: entry.card.name for entry in reversed(_entries()) for spelling in _spellings(entry.model)}
    return list(dict.fromkeys(names[key] for key in get_close_matches(wanted, names, n=6, cutoff=0)))[:3]


@cache
def _entries() -> tuple[_Entry, ...]:
    rows = tomllib.loads(files(__package__).joinpath("cards.toml").read_text(encoding="utf-8"))["cards"]
    models = [row["model"] for row in rows]
    entries = []
    for row in rows:
        name = row["model"] if models.count(row["model"]) == 1 else f"{row['model']} {row['gb']}GB"
        card = Card(
            name,
            row.get("total_mib", row["gb"] * 1024) * MIB,
            tuple(row["capability"]),
            (),
            row["sms"],
            "unified" in row,
        )
        total = int(row.get("cuda_gib", 0) * 1024) * MIB
        pool = row["pool_mib"] * MIB if "pool_mib" in row else None
        entries.append(_Entry(card, row["model"], row["gb"] * GIB, pool, "typical" in row, total, "common" in row))
    return tuple(entries)
