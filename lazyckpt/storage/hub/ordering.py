"""Turns writes that arrive in roughly rising order into one stream."""

import heapq
import threading
import time
from collections.abc import Callable
from typing import IO

from lazyckpt.errors import JobError
from lazyckpt.storage.file_sink import writing_to
from lazyckpt.storage.hub import scratch
from lazyckpt.storage.sizes import MIB

WINDOW = 12 * MIB
"""How far ahead of the stream a chunk may start."""
MEMORY = 32 * MIB
"""For all that waits. Beyond it, the scales of a very large weight wait on disk."""
_PIECE = 4 * MIB
_PIECE_OVERHEAD = 128
_PATIENCE_SECONDS = 300.0


class Reorderer:
    """The thread that brings the next bytes feeds them, and then whatever was waiting behind them."""

    def __init__(self, label: str, feed: Callable[[bytes], None]) -> None:
        self._label, self._feed = label, feed
        self._changed = threading.Condition()
        self.position = 0
        self._waiting: dict[int, bytes | tuple[int, int]] = {}
        """By offset: the bytes, or their place and length in the overflow file."""
        self._queue: list[tuple[int, int, threading.Event]] = []
        self._held = self._overflowed = 0
        self._overflow: IO[bytes] | None = None
        self._feeding = self._closed = False
        self._moved = time.monotonic()

    def admit(self, offset: int) -> None:
        """Holds a chunk back until the stream is near. The oldest chunk always is, so some thread can go on."""
        with self._changed:
            if offset <= self.position + WINDOW or self._closed:
                return
            # An event each, since waking every thread for every piece costs more than computing it.
            admitted = threading.Event()
            heapq.heappush(self._queue, (offset, id(admitted), admitted))
        while not admitted.wait(1):
            if not self._feeding and time.monotonic() - self._moved > _PATIENCE_SECONDS:
                return  # Overflowing is better than hanging, should the oldest chunk be queued behind this one.

    def write(self, offset: int, data: memoryview) -> None:
        for start in range(0, len(data), _PIECE):
            self._write_piece(offset + start, data[start : start + _PIECE])

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            if self._overflow:
                self._overflow.close()
            self._wake()

    def _wake(self) -> None:
        while self._queue and (self._closed or self._queue[0][0] <= self.position + WINDOW):
            heapq.heappop(self._queue)[2].set()
        self._changed.notify_all()

    def _write_piece(self, offset: int, view: memoryview) -> None:
        data: bytes | None = bytes(view)
        with self._changed:
            # While the stream moves, waiting for memory to come free is safe.
            self._changed.wait_for(lambda: self._closed or not self._feeding or self._fits(len(view)))
            if self._closed:
                raise JobError(f"The upload of {self._label} was stopped.")
            if self._feeding or offset != self.position:
                assert data is not None
                self._set_aside(offset, data)
                return
            self._feeding = True
        while data is not None:
            self._feed(data)
            with self._changed:
                self.position, self._moved = self.position + len(data), time.monotonic()
                data = self._take()
                self._feeding = data is not None
                self._wake()

    def _fits(self, length: int) -> bool:
        return self._held + length + _PIECE_OVERHEAD <= MEMORY

    def _set_aside(self, offset: int, data: bytes) -> None:
        if self._fits(len(data)):
            self._waiting[offset] = data
            self._held += len(data) + _PIECE_OVERHEAD
            return
        with writing_to(scratch.scratch_root()):
            self._overflow = self._overflow or scratch.scratch_file()
            scratch.write_at(self._overflow, self._overflowed, memoryview(data))
        self._waiting[offset] = self._overflowed, len(data)
        self._overflowed += len(data)

    def _take(self) -> bytes | None:
        item = self._waiting.pop(self.position, None)
        if isinstance(item, tuple):
            assert self._overflow is not None
            buffer = bytearray(item[1])
            with writing_to(scratch.scratch_root()):
                scratch.read_at(self._overflow, item[0], memoryview(buffer))
            if not any(isinstance(other, tuple) for other in reversed(self._waiting.values())):
                self._overflowed = 0
            return bytes(buffer)
        if item is not None:
            self._held -= len(item) + _PIECE_OVERHEAD
        return item
