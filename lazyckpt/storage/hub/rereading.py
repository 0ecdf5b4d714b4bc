"""Keeps on disk the bytes that a first pass downloads, until the second has read them.

It only saves traffic: whatever is not here, for lack of room or any other reason, is downloaded again.
"""

import bisect
import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from lazyckpt.storage import scratch, system

_MOST_STRETCHES = 64


def has_room(length: int) -> bool:
    """One group is still being read back while the next arrives, and others need the disk too."""
    return 4 * length <= scratch.free_bytes()


class _Stretch:
    def __init__(self, start: int, length: int) -> None:
        self.start = start
        self.stop = start + length
        self.unread = 0
        """What later passes have yet to read."""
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


class Rereader:
    """The stretches of one repo's files that will be read again."""

    def __init__(self) -> None:
        self._lock = system.fork_safe_lock()
        self._stretches: deque[tuple[str, _Stretch]] = deque(maxlen=_MOST_STRETCHES)

    def expect(self, file: str, offset: int, length: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            stretch = self._find(file, offset, offset + length)
            if stretch is None and has_room(length):
                stretch = _Stretch(offset, length)
                self._stretches.append((file, stretch))
            if stretch:
                stretch.unread += length

    def read_into(self, file: str, offset: int, buffer: memoryview, fetch: Callable[[int, memoryview], None]) -> None:
        stop = offset + len(buffer)
        with self._lock:
            stretch = self._find(file, offset, stop)
            held = stretch is not None and stretch.holds(offset, stop)
        if stretch and held and self._read_back(file, stretch, offset, buffer):
            return
        fetch(offset, buffer)
        if stretch and not held:
            try:
                scratch.write_at(stretch.file, offset - stretch.start, buffer)
            except OSError:
                self._forget(file, stretch)
            else:
                with self._lock:
                    stretch.add(offset, stop)

    def _read_back(self, file: str, stretch: _Stretch, offset: int, buffer: memoryview) -> bool:
        try:
            scratch.read_at(stretch.file, offset - stretch.start, buffer)
        except OSError:
            self._forget(file, stretch)
            return False
        with self._lock:
            stretch.unread -= len(buffer)
        if stretch.unread <= 0:
            self._forget(file, stretch)
        return True

    def _find(self, file: str, start: int, stop: int) -> _Stretch | None:
        found = (item for name, item in self._stretches if name == file and item.start <= start and stop <= item.stop)
        return next(found, None)

    def _forget(self, file: str, stretch: _Stretch) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._stretches.remove((file, stretch))
