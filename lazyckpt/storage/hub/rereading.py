"""Keeps on disk the bytes that a first pass downloads, until the second has read them.

It only saves traffic: whatever is not here, for lack of room or any other reason, is downloaded again.
"""

import bisect
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator

from lazyckpt.storage import scratch, system

_MOST_RANGES = 64


def has_room(length: int) -> bool:
    """Whether the scratch disk has room to cache `length` downloaded bytes: four times as much must be free."""
    return 4 * length <= scratch.free_bytes()


class _CachedRange:
    def __init__(self, start: int, length: int) -> None:
        self.start = start
        self.stop = start + length
        self.unread = 0
        """How many bytes later passes have yet to read."""
        self.file = scratch.scratch_file()
        self.edges: list[int] = []
        """The starts and stops of the runs that are on disk, alternating."""
        self.readers: dict[threading.Lock, tuple[int, int]] = {}
        """The span of each read that may still download, by the lock that it holds meanwhile."""
        weakref.finalize(self, self.file.close)

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The start and stop of each part of a span that is not on disk."""
        first = bisect.bisect_right(self.edges, start)
        edges = [start, *self.edges[first : bisect.bisect_left(self.edges, stop)], stop][first % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def add(self, start: int, stop: int) -> None:
        first = bisect.bisect_left(self.edges, start)
        last = bisect.bisect_right(self.edges, stop)
        # An even position lies between runs. An edge within a run merges into it.
        new_edges = []
        if first % 2 == 0:
            new_edges.append(start)
        if last % 2 == 0:
            new_edges.append(stop)
        self.edges[first:last] = new_edges


class RereadCache:
    """A disk cache of the byte ranges of one repo's files that will be read twice."""

    def __init__(self) -> None:
        self._lock = system.fork_safe_lock()
        self._ranges: deque[tuple[str, _CachedRange]] = deque(maxlen=_MOST_RANGES)

    def expect(self, file: str, offset: int, length: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            cached = self._find(file, offset, offset + length)
            if cached is None and has_room(length):
                cached = _CachedRange(offset, length)
                self._ranges.append((file, cached))
            if cached:
                cached.unread += length

    def read_into(self, file: str, offset: int, buffer: memoryview, fetch: Callable[[int, memoryview], None]) -> None:
        """Fills `buffer`, and fetches only the bytes that are not on disk, since two passes' chunks may differ."""
        stop = offset + len(buffer)
        with self._lock:
            cached = self._find(file, offset, stop)
        if cached is None:
            fetch(offset, buffer)
            return
        repeated = len(buffer)
        with self._after_earlier_reads(cached, offset, stop):
            with self._lock:
                gaps = cached.gaps(offset, stop)
            for start, end in gaps:
                piece = buffer[start - offset : end - offset]
                fetch(start, piece)
                self._write(file, cached, start, piece)
                repeated -= len(piece)
        if repeated and not self._read_back(file, cached, offset, buffer, repeated):
            fetch(offset, buffer)

    @contextlib.contextmanager
    def _after_earlier_reads(self, cached: _CachedRange, start: int, stop: int) -> Iterator[None]:
        """Waits for the downloads that overlap a span. Passes may run at once, as over two deltas from one base."""
        own = system.fork_safe_lock()
        with own:
            try:
                with self._lock:
                    earlier = [lock for lock, (first, end) in cached.readers.items() if first < stop and start < end]
                    cached.readers[own] = start, stop
                for lock in earlier:
                    with lock:
                        pass
                yield
            finally:
                with self._lock:
                    cached.readers.pop(own, None)

    def _write(self, file: str, cached: _CachedRange, offset: int, data: memoryview) -> None:
        try:
            scratch.write_at(cached.file, offset - cached.start, data)
        except OSError:
            self._forget(file, cached)
        else:
            with self._lock:
                cached.add(offset, offset + len(data))

    def _read_back(self, file: str, cached: _CachedRange, offset: int, buffer: memoryview, repeated: int) -> bool:
        """Fills `buffer` from the disk, if all of it is there. `repeated` of its bytes had been read before."""
        with self._lock:
            if cached.gaps(offset, offset + len(buffer)):
                return False
        try:
            scratch.read_at(cached.file, offset - cached.start, buffer)
        except OSError:
            self._forget(file, cached)
            return False
        with self._lock:
            cached.unread -= repeated
        if cached.unread <= 0:
            self._forget(file, cached)
        return True

    def _find(self, file: str, start: int, stop: int) -> _CachedRange | None:
        found = (item for name, item in self._ranges if name == file and item.start <= start and stop <= item.stop)
        return next(found, None)

    def _forget(self, file: str, cached: _CachedRange) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._ranges.remove((file, cached))
