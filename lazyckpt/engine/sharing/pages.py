"""The space in which shared blocks wait: pages of one buffer in memory, and then of one scratch file."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import IO

from lazyckpt.errors import JobError
from lazyckpt.graph.regions import ceil_div
from lazyckpt.storage import scratch, system
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

PAGE = 64 * KIB


class PagePool:
    """Lends out pages, from `memory` bytes while those last, and then from `disk` bytes. It is thread-safe."""

    def __init__(self, memory: int, disk: int) -> None:
        self._most = (memory + disk) // PAGE
        self._in_memory = memory // PAGE
        self._memory_bytes = self._in_memory * PAGE
        self._buffer = system.untouched_buffer(self._memory_bytes).data
        self._free_in_memory = list(reversed(range(self._in_memory)))
        self._free_on_disk: list[int] = []
        self._count = self._in_memory
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._using_file = threading.Lock()

    def keep(self, data: memoryview) -> "KeptBytes | None":
        """Copies bytes into free pages. None if there are too few, or the disk fails."""
        count = ceil_div(len(data), PAGE)
        with self._lock:
            if count > len(self._free_in_memory) + len(self._free_on_disk) + self._most - self._count:
                return None
            pages = [self._free_page() for _ in range(count)]
        kept = KeptBytes(self, pages, len(data))
        try:
            for start, piece in kept.pieces(0, data):
                self._write(start, piece)
        except OSError:
            self.give_back(pages)
            return None
        return kept

    def give_back(self, pages: Sequence[int]) -> None:
        with self._lock:
            for page in reversed(pages):
                (self._free_in_memory if page < self._in_memory else self._free_on_disk).append(page)

    def read_into(self, start: int, buffer: memoryview) -> None:
        if start < self._memory_bytes:
            buffer[:] = self._buffer[start : start + len(buffer)]
            return
        with self._using_file:
            assert self._file
            try:
                scratch.read_at(self._file, start - self._memory_bytes, buffer)
            except OSError as error:
                raise JobError(f"Cannot read a scratch file in {scratch.scratch_root()}: {error.strerror}.") from error

    def adjoin(self, page: int, following: int) -> bool:
        """Whether one read or write can cover both pages."""
        return following == page + 1 != self._in_memory

    def close(self) -> None:
        with self._using_file, contextlib.suppress(OSError):
            if self._file:
                self._file.close()

    def _free_page(self) -> int:
        if free := self._free_in_memory or self._free_on_disk:
            return free.pop()
        self._count += 1
        return self._count - 1

    def _write(self, start: int, data: memoryview) -> None:
        if start < self._memory_bytes:
            self._buffer[start : start + len(data)] = data
            return
        with self._using_file:
            self._file = self._file or scratch.scratch_file()
            scratch.write_at(self._file, start - self._memory_bytes, data)


class KeptBytes(ByteSource):
    """Some bytes that lie in a pool's pages."""

    label = "a shared block"

    def __init__(self, pool: PagePool, pages: Sequence[int], size: int) -> None:
        self._pool = pool
        self._pages = pages
        self.size = size

    @property
    def identity(self) -> str:
        return self.label

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start, piece in self.pieces(offset, buffer):
            self._pool.read_into(start, piece)

    def free(self) -> None:
        self._pool.give_back(self._pages)

    def pieces(self, offset: int, buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Cuts the buffer for the bytes from `offset` on where their pages part. Yields each piece's place too."""
        while buffer:
            first, skip = divmod(offset, PAGE)
            stop = first + 1
            while stop < len(self._pages) and self._pool.adjoin(self._pages[stop - 1], self._pages[stop]):
                stop += 1
            piece = buffer[: (stop - first) * PAGE - skip]
            yield self._pages[first] * PAGE + skip, piece
            offset += len(piece)
            buffer = buffer[len(piece) :]
