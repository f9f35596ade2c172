"""A large file that is changed without being copied: the blocks that were written are kept in scratch."""

import contextlib
import errno
import io
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

from floodmark.analyzer.units import KIB

NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE
_BLOCK = 256 * KIB


class Patch:
    def __init__(self, folder: str, descriptor: int, real_size: int) -> None:
        """`descriptor` is open on the real file, to read."""
        self._folder, self._real, self._real_size = folder, io.FileIO(os.dup(descriptor)), real_size
        self.mapping: _Mapping | None = None  # once there is one, it holds the truth for its range

    def sizes(self) -> tuple[int, int]:
        """That of the file as the program sees it, and how much of the real one is left after its truncations."""
        with contextlib.suppress(FileNotFoundError, ValueError), io.FileIO(self._path("sizes")) as file:
            size, left = map(int, file.readall().split())
            return size, left
        return self._real_size, self._real_size

    def read(self, start: int, length: int) -> bytes:
        size, left = self.sizes()
        end = min(start + length, size)
        mapped = self.mapping[start:end] if self.mapping else b""
        return mapped + b"".join(self._read(*piece, left) for piece in _pieces(start + len(mapped), end))

    def write(self, start: int, given: Any) -> int:
        data, (size, left) = memoryview(given).cast("B"), self.sizes()
        end = start + len(data)
        for block, offset, length in _pieces(start, end):
            if not os.path.exists(self._path(block)):
                self._store(block, self._read(block, 0, _BLOCK, left))
            with io.FileIO(self._path(block), "r+") as file:
                file.seek(offset)
                file.write(data[block * _BLOCK + offset - start :][:length])
        if self.mapping and start < len(self.mapping):
            self.mapping[start:end] = data[: len(self.mapping) - start]
        if end > size:
            self._store("sizes", f"{end} {left}".encode())
        return len(data)

    def truncate(self, size: int) -> None:
        for block in self._blocks():
            if (kept := size - block * _BLOCK) < _BLOCK:
                os.truncate(self._path(block), max(kept, 0))
        self._store("sizes", f"{size} {min(size, self.sizes()[1])}".encode())

    def map(self, start: int, length: int) -> Any:
        """All mappings are parts of one private mapping, whose pages the kernel copies when they are written."""
        if self.mapping is None:
            mapping = _Mapping.of(self._real.fileno(), self._real_size)
            for block in self._blocks():
                if (end := min((block + 1) * _BLOCK, len(mapping))) > block * _BLOCK:
                    mapping[block * _BLOCK : end] = self._read(block, 0, end - block * _BLOCK, 0)
            self.mapping = mapping
        length = length or self.sizes()[0] - start
        if start + length > len(self.mapping):
            raise OSError(errno.EFBIG, "floodmark cannot map what a program has added to a large file")
        self.mapping.seek(0)
        return self.mapping if length == len(self.mapping) else memoryview(self.mapping)[start : start + length]

    def _read(self, block: int, offset: int, length: int, left: int) -> bytes:
        try:
            with io.FileIO(self._path(block)) as file:
                file.seek(offset)
                return file.read(length).ljust(length, b"\0")
        except FileNotFoundError:
            start = block * _BLOCK + offset
            return _read_at(self._real, start, max(min(length, left - start), 0)).ljust(length, b"\0")

    def _store(self, name: int | str, content: bytes) -> None:
        with io.FileIO(self._path(name), "w") as file:
            file.write(content)

    def _blocks(self) -> list[int]:
        return [int(name) for name in os.listdir(self._folder) if name.isdigit()]

    def _path(self, name: int | str) -> str:
        return os.path.join(self._folder, str(name))


def _pieces(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """For each block in a range of bytes: its number, and the offset and length of the part that is in the range."""
    while start < end:
        block, offset = divmod(start, _BLOCK)
        yield block, offset, (length := min(_BLOCK - offset, end - start))
        start += length


def _read_at(file: io.FileIO, start: int, length: int) -> bytes:
    """It leaves the position alone, which the program's own descriptor shares."""
    if not length:
        return b""
    first = start - start % mmap.ALLOCATIONGRANULARITY
    with _Mmap(file.fileno(), start + length - first, access=mmap.ACCESS_READ, offset=first) as pages:
        return pages[start - first :]


_Mmap = mmap.mmap  # before it is replaced


class _Mapping(_Mmap):
    """It outlives each of its users, as the file's content would."""

    @classmethod
    def of(cls, descriptor: int, size: int) -> "_Mapping":
        if os.name != "posix":
            return cls(descriptor, size, access=mmap.ACCESS_COPY)
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft != resource.RLIM_INFINITY:  # a private mapping counts as memory, and the shared one would not
            resource.setrlimit(resource.RLIMIT_DATA, (soft + size if hard < 0 else min(soft + size, hard), hard))
        return cls(descriptor, size, mmap.MAP_PRIVATE | NO_RESERVE)

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


class PatchedFile(io.RawIOBase):
    """An open file whose descriptor can only read. Its position is that of the descriptor."""

    def __init__(self, patch: Patch, descriptor: int, name: object, mode: str) -> None:
        self._patch, self._file = patch, io.FileIO(descriptor)
        self.name, self.mode = name, mode
        if "a" in mode:
            self.seek(0, os.SEEK_END)

    def fileno(self) -> int:
        return self._file.fileno()

    def readable(self) -> bool:
        return "r" in self.mode or "+" in self.mode

    def writable(self) -> bool:
        return "r" not in self.mode or "+" in self.mode

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return self._file.seek(self._patch.sizes()[0] + offset)
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._patch.read(self.tell(), min(len(target), 2**26))
        target[: len(data)] = data
        self.seek(len(data), os.SEEK_CUR)
        return len(data)

    def write(self, data: object) -> int:
        if not self.writable():
            raise io.UnsupportedOperation("File not open for writing")
        start = self.seek(0, os.SEEK_END if "a" in self.mode else os.SEEK_CUR)
        return self.seek(self._patch.write(start, data), os.SEEK_CUR) - start

    def truncate(self, size: int | None = None) -> int:
        self._patch.truncate(size := self.tell() if size is None else size)
        return size

    def close(self) -> None:
        self._file.close()
        super().close()
