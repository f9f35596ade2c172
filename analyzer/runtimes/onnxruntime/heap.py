"""What stays resident when large blocks come and go under glibc's malloc (malloc/malloc.c)."""

from collections import Counter
from collections.abc import Hashable

from floodmark.analyzer.memory.allocator import Chunk, Pool
from floodmark.analyzer.units import KIB, MIB

_FIRST_THRESHOLD, HIGHEST_THRESHOLD = 128 * KIB, 32 * MIB
_ALIGNMENT, _HEADER = 64, 16
_CACHED_SPLINTERS = 2 * 7  # of blocks of one size: the thread cache holds seven chunks of each of their two sizes


class _Pages(Pool):
    alignment = _HEADER
    largest_slack = 1

    def has_room(self, size: int) -> bool:
        """Whether it would not have to grow."""
        return any(room >= size and address + size <= self.size for room, address in self._holes)


class Heap:
    """A large block is a mapping of its own, which goes back to the system when it is freed. That raises the size
    from which blocks count as large. The others leave holes, which stay resident.

    Aligning a block cuts a splinter off it. While that is in use or cached, the block's hole does not merge with the
    next, and is too small for an equal block. Beside a lasting block, some lasting object always takes it.
    """

    def __init__(self, is_tuned: bool) -> None:
        """`is_tuned`: the program has set the threshold, which then stays."""
        self.resident = self.peak = 0
        self._threshold, self._highest = _FIRST_THRESHOLD, _FIRST_THRESHOLD if is_tuned else HIGHEST_THRESHOLD
        self._cached = Counter[int]()
        self._pages = _Pages()
        self._blocks: dict[Hashable, Chunk | int] = {}  # for a mapping, its size

    def allocate(self, key: Hashable, size: int, verb: str = "allocate", written: int | None = None) -> None:
        """The verb is as in an Event. `written` is how much of it is ever used, if not all."""
        unused, extent = size - (size if written is None else written), self._pages.size
        padded = size + _HEADER + _ALIGNMENT * (verb != "copy")  # only the runtime's own allocator aligns
        if size > self._threshold and not self._pages.has_room(padded):
            self._blocks[key] = size
            self.add(size - unused)
            return
        ((address, taken),) = self._pages.allocate(padded)
        is_cached = verb == "borrow" and self._pages.size > extent and self._cached[size] < _CACHED_SPLINTERS
        self._cached[size] += is_cached
        self._blocks[key] = address, taken - _ALIGNMENT * (verb == "allocate" or is_cached)
        self.add(max(self._pages.size - extent - unused, 0))

    def free(self, key: Hashable) -> None:
        if not isinstance(block := self._blocks.pop(key), int):
            self._pages.free([block])
            return
        self.resident -= block
        if block <= self._highest:
            self._threshold = max(self._threshold, block)

    def add(self, size: int) -> None:
        """For pages that are no block of the heap, such as those of a mapped file."""
        self.resident += size
        self.peak = max(self.peak, self.resident)
