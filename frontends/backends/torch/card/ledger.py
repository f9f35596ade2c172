"""Notes each block that a run takes from PyTorch's allocator, and each that it gives back, from the run's start."""

import os
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from floodmark.analyzer.graph.ops import Category, Graph, Shape, Tensor
from floodmark.analyzer.graph.step import CardUse, Requests
from floodmark.analyzer.hardware.devices import Card
from floodmark.analyzer.memory.caching import Caching, Options
from floodmark.analyzer.memory.requests import EMPTY_CACHE, Replay, fingerprint, release_of
from floodmark.analyzer.units import KIB, MIB
from floodmark.frontends.backends.torch.card.temporaries import Temporaries
from floodmark.frontends.tracing.specs import dtype_name

_SETTINGS = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_MOST_REPEATS = 3  # the cache has settled by then
_SMALL, _MOST_REGROWN = MIB, 20_000  # a request that has a pool of its own; and how many others are made up


@dataclass(eq=False)
class Block:
    position: int  # of its request
    size: int
    shape: Shape
    dtype: str
    is_sent: bool = False  # it is a copy of something on the host
    category: Category | None = None  # where a library says what it is for

    def tensor(self, name: str) -> Tensor:
        tensor = Tensor(name, self.shape, self.dtype)
        return tensor if tensor.nbytes == self.size else Tensor(name, (self.size,), "uint8")


class Ledger:
    def __init__(self) -> None:
        self.events: list[int] = []  # as in Requests
        self.blocks: dict[int, Block] = {}  # that are alive, by the id of the storage
        self.workspaces: dict[str, int] = {}
        self.live = self.peak = 0
        self.share, self._settings = 0.0, ""
        self.on_free: Callable[[int, Block], None] = lambda key, block: None
        self._optional: list[int] = []
        self._ends: list[tuple[Hashable, int]] = []  # of each step
        self._spare: tuple[Block, Block] | None = None  # a result, and the operand that it may overwrite
        self._replay: Replay | None = None

    def _take(self, size: int) -> int:
        if not self.events:
            self._settings = self._settings or next(filter(None, map(os.environ.get, _SETTINGS)), "")
        self.events.append(size)
        self.live += size
        self.peak = max(self.peak, self.live)
        return len(self.events) - 1

    def _give(self, position: int) -> None:
        self.events.append(release_of(position))
        self.live -= self.events[position]

    def note(self, x: Any, is_sent: bool = False) -> None:
        """A tensor on the card. Its storage may be new, or may have grown."""
        storage = x.untyped_storage()
        key, size = id(storage), storage.nbytes()
        if size and ((old := self.blocks.get(key)) is None or old.size != size):
            self.blocks[key] = Block(self._take(size), size, tuple(x.shape), dtype_name(x.dtype), is_sent)
            if old:
                self._give(old.position)
            else:
                weakref.finalize(storage, self.free, key).atexit = False

    def free(self, key: int) -> None:
        if (block := self.blocks.pop(key, None)) is None:
            return
        self.on_free(key, block)
        if self._spare and self._spare[1] is block:  # the result took its place
            result, self._spare = self._spare[0], None
            self.events[result.position], result.position = 0, block.position
            self.live -= block.size
        else:
            self._give(block.position)

    def note_kernel(self, results: list[Any], temporaries: Temporaries, is_sent: bool, overwritten: Any) -> None:
        self._spare = None
        held: list[int] = []
        self._hold(held, temporaries.before)
        for y in results:
            self.note(y, is_sent)
        self._hold(held, temporaries.after)
        self._hold([], [temporaries.lasting])
        for size in filter(None, temporaries.optional):
            self._optional.append(len(self.events))
            self.events += size, release_of(len(self.events))
        for position in reversed(held):
            self._give(position)
        if overwritten is not None and results:
            result, operand = (self.blocks.get(id(x.untyped_storage())) for x in (results[0], overwritten))
            self._spare = (result, operand) if result and operand and result.size == operand.size else None

    def _hold(self, held: list[int], sizes: Sequence[int]) -> None:
        for size in filter(None, sizes):
            if size > 0:
                held.append(self._take(size))
            else:
                self._give(held.pop([self.events[position] for position in held].index(-size)))

    def new_workspace(self, is_backward: bool, card: Card) -> int:
        """cuBLAS gets a workspace for each thread, and the backward pass has its own (CublasHandlePool.cpp)."""
        if (name := f"cuBLAS's workspace for the {'backward' if is_backward else 'forward'} pass") in self.workspaces:
            return 0
        parts = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        usual = 32 * MIB if card.is_hopper_or_later else 8320 * KIB
        self.workspaces[name] = sum(int(size) * int(count) * KIB for size, count in parts) or usual
        return self.workspaces[name]

    def empty_cache(self) -> None:
        self.events.append(EMPTY_CACHE)

    def configure(self, settings: str) -> None:
        self._settings = settings

    def reserved(self) -> tuple[int, int]:
        """Now, and at most."""
        self._replay = self._replay or Replay(Caching(Options.parse(self._settings)))
        self._replay.run(self.events, set(self._optional), len(self.events))
        return self._replay.pool.reserved, self._replay.pool.most

    def end_step(self, key: Hashable) -> None:
        self._ends.append((key, len(self.events)))

    def repeat(self, start: int, times: int = _MOST_REPEATS) -> None:
        """For rounds of a loop that are skipped. What the last one let go of must be what it made anew."""
        for _ in range(min(times, _MOST_REPEATS)):
            end, events, optional = len(self.events), self.events, set(self._optional)
            made = sorted((x.size, x.position, key) for key, x in list(self.blocks.items()) if x.position >= start)
            released = (release_of(x) for x in events[start:end] if x < EMPTY_CACHE)
            gone = sorted((events[position], position) for position in released if position < start)
            if [size for size, *_ in made] != [size for size, _ in gone]:
                return
            heirs = {old: new for (_, old), (_, new, _) in zip(gone, made, strict=True)}
            for event in events[start:end]:
                position = release_of(event)
                events.append(release_of(heirs.get(position, position + end - start)) if event < EMPTY_CACHE else event)
            self._optional += [position + end - start for position in optional if position >= start]
            self._ends += [(key, at + end - start) for key, at in self._ends if at > start]
            for _, _, key in made:
                self.blocks[key].position += end - start
            start = end

    def regrow(self, before: int, start: int, rounds: int) -> None:
        """For skipped rounds in which tensors grew, which leaves holes. The last two rounds began at these marks.

        From an empty cache, the last one is asked for again at the sizes of earlier ones: a sample, and the latest.
        """
        events, end, optional = self.events, len(self.events), set(self._optional)
        earlier, last = ([at for at in span if events[at] > 0] for span in (range(before, start), range(start, end)))
        if len(earlier) != len(last):
            return
        heirs = dict(zip(earlier, last, strict=True))
        freed = {heirs.get(at, at) for at in (release_of(x) for x in events[start:end] if x < EMPTY_CACHE)} - optional
        own = {new: events[old] for old, new in heirs.items() if new in freed and events[new] > _SMALL}
        count = max(min(rounds, _MOST_REGROWN // max(len(own), 1)) // 2, 1)
        events += [*(release_of(x.position) for x in list(self.blocks.values()) if x.position in own), EMPTY_CACHE]
        places: dict[int, int] = {}  # of the latest request for each
        for back in (*range(rounds, count, -rounds // count), *range(count, -1, -1)):
            previous = dict(places)
            for at, event in enumerate(events[start:end], start):
                if at in own:
                    places[at] = len(events)
                    events.append(max(event - back * max(event - own[at], 0), 1))
                elif event < EMPTY_CACHE:
                    made = release_of(event)
                    if position := previous.get(heirs[made]) if made in heirs else places.get(made):
                        events.append(release_of(position))
        for block in list(self.blocks.values()):
            block.position = places.get(block.position, block.position)

    def card_use(self, key: Hashable = None, graph: Graph | None = None) -> CardUse:
        """With a graph, for the steps under that key. What precedes a step is its own, and the rest the last's."""
        use = CardUse(pool_share=self.share, allocator_settings=self._settings)
        if graph is not None and self._ends:
            ends = [*(at for _, at in self._ends[:-1]), len(self.events)]
            spans = zip((own for own, _ in self._ends), (0, *ends), ends, strict=False)
            own = [(start, end) for own, start, end in spans if own == key]
            use.requests = Requests(list(self.events), sorted(self._optional), own, fingerprint(graph))
        return use
