"""Keeps on disk the bytes that a first pass downloads, until the second has read them.

It only saves traffic: whatever is not here, for lack of room or any other reason, is downloaded again.
"""

import bisect
import contextlib
import weakref
from collections import deque
from collections.abc import Callable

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
        weakref.finalize(self, self.file.close)

    def holds(self, start: int, stop: int) -> bool:
        index = bisect.bisect_right(self.edges, start)
        return index % 2 == 1 and stop <= self.edges[index]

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
        stop = offset + len(buffer)
        with self._lock:
            cached = self._find(file, offset, stop)
            held = cached is not None and cached.holds(offset, stop)
        if cached and held and self._read_back(file, cached, offset, buffer):
            return
        fetch(offset, buffer)
        if cached and not held:
            try:
                scratch.write_at(cached.file, offset - cached.start, buffer)
            except OSError:
                self._forget(file, cached)
            else:
                with self._lock:
                    cached.add(offset, stop)

    def _read_back(self, file: str, cached: _CachedRange, offset: int, buffer: memoryview) -> bool:
        try:
            scratch.read_at(cached.file, offset - cached.start, buffer)
        except OSError:
            self._forget(file, cached)
            return False
        with self._lock:
            cached.unread -= len(buffer)
        if cached.unread <= 0:
            self._forget(file, cached)
        return True

    def _find(self, file: str, start: int, stop: int) -> _CachedRange | None:
        found = (item for name, item in self._ranges if name == file and item.start <= start and stop <= item.stop)
        return next(found, None)

    def _forget(self, file: str, cached: _CachedRange) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._ranges.remove((file, cached))
