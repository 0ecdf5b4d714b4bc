"""Turns writes that arrive in roughly rising order into one stream.

Bytes near the stream wait in a ring, and one thread feeds them on. Were each writer to allocate its own copies,
the allocator would keep a heap for every thread, and together those outgrow the cap.
"""

import heapq
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO, NamedTuple

import numpy as np

from lazyckpt.errors import JobError
from lazyckpt.storage import scratch, system
from lazyckpt.storage.sink import writing_to
from lazyckpt.storage.sizes import MIB

RING = 24 * MIB
ASIDE = 8 * MIB
"""The memory for writes that arrive far ahead of the stream, such as scales. Any more wait on disk."""
PIECE = 2 * MIB
MEMORY = RING + ASIDE + 2 * PIECE
_PIECE_OVERHEAD = 256
_STALL_SECONDS = 300.0


class _Piece(NamedTuple):
    length: int
    place: bytes | int | None = None
    """The bytes, their offset in the overflow file, or None for the ring."""


class Reorderer:
    """Buffers writes that arrive out of order, and passes them to `feed` in order, on a thread of its own."""

    def __init__(self, label: str, feed: Callable[[bytes], None], start: int = 0) -> None:
        """Starts the thread that calls `feed` with the file's bytes in order, from offset `start` on."""
        self._label = label
        self._feed = feed
        self._ring = system.untouched_buffer(RING)
        self._lock = threading.RLock()
        self._arrival = threading.Condition(self._lock)
        self.position = start
        """The offset up to which the stream has been fed."""
        self._gapless = start
        """The offset up to which every byte has arrived, and is queued in `_due`."""
        self._due: deque[_Piece] = deque()
        self._early: dict[int, _Piece] = {}
        self._waiters: list[tuple[int, int, threading.Event]] = []
        self._aside = 0
        """The bytes of early pieces that wait in memory."""
        self._overflow_end = 0
        self._overflow_count = 0
        self._overflow: IO[bytes] | None = None
        self._failure: BaseException | None = None
        self._moved = time.monotonic()
        threading.Thread(target=self._run, name="lazyckpt-upload", daemon=True).start()

    def wait_for_turn(self, offset: int) -> None:
        """Blocks a writing thread until the upload is close enough to `offset` for those bytes to fit in the buffer."""
        self._wait_for(offset - RING // 2, may_wait_forever=False)

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            at = offset % RING
            piece = data[: min(PIECE, RING - at)]
            stop = offset + len(piece)
            # What has arrived will be fed whatever else happens, so waiting for that much room is safe.
            in_ring = stop <= self._gapless + RING
            self._wait_for(stop - RING if in_ring else 0)
            if in_ring:
                np.copyto(self._ring[at : at + len(piece)], np.frombuffer(piece, np.uint8))
            with self._lock:
                self._early[offset] = _Piece(len(piece)) if in_ring else self._set_aside(piece)
                if offset == self._gapless:
                    while following := self._early.pop(self._gapless, None):
                        self._due.append(following)
                        self._gapless += following.length
                    self._arrival.notify()
            offset = stop
            data = data[len(piece) :]

    def drain(self) -> None:
        """Waits until every byte that was written, up to the first gap, has been passed to `feed`."""
        self._wait_for(self._gapless)

    def free_ring(self) -> None:
        """Gives back the ring's memory, once the whole file has been written and drained."""
        self._ring = np.empty(0, np.uint8)

    def close(self, failure: BaseException | None = None) -> None:
        with self._lock:
            self._failure = self._failure or failure or JobError(f"The upload of {self._label} was stopped.")
            self._early.clear()
            if self._overflow:
                self._overflow.close()
            self._arrival.notify()
            self._wake()

    def _wait_for(self, position: int, *, may_wait_forever: bool = True) -> None:
        if self.position < position:
            # An event each, since waking every thread for every piece costs more than computing it.
            reached = threading.Event()
            with self._lock:
                heapq.heappush(self._waiters, (position, id(reached), reached))
                self._wake()
            while not reached.wait(1):
                idle = self.position == self._gapless and time.monotonic() - self._moved > _STALL_SECONDS
                if idle and not may_wait_forever:
                    break  # Overflowing is better than hanging, should the oldest chunk be queued behind this one.
        if self._failure:
            raise self._failure

    def _wake(self) -> None:
        while self._waiters and (self._failure or self._waiters[0][0] <= self.position):
            heapq.heappop(self._waiters)[2].set()

    def _set_aside(self, data: memoryview) -> _Piece:
        if self._failure:
            raise self._failure
        if self._aside + len(data) + _PIECE_OVERHEAD <= ASIDE:
            self._aside += len(data) + _PIECE_OVERHEAD
            return _Piece(len(data), bytes(data))
        place = self._overflow_end if self._overflow_count else 0
        with writing_to(scratch.scratch_root()):
            self._overflow = self._overflow or scratch.scratch_file()
            scratch.write_at(self._overflow, place, data)
        self._overflow_end = place + len(data)
        self._overflow_count = self._overflow_count + 1
        return _Piece(len(data), place)

    def _run(self) -> None:
        try:
            while data := self._take():
                self._feed(data)
                with self._lock:
                    self.position = self.position + len(data)
                    self._moved = time.monotonic()
                    self._wake()
        except BaseException as error:
            self.close(error)

    def _take(self) -> bytes | None:
        """Waits for the next in-order bytes of the upload, and returns them. None once closed or failed."""
        with self._lock:
            self._arrival.wait_for(lambda: self._due or self._failure)
            if self._failure:
                return None
            length, place = self._due.popleft()
            if isinstance(place, bytes):
                self._aside -= length + _PIECE_OVERHEAD
                return place
            if place is not None:
                assert self._overflow is not None
                buffer = memoryview(bytearray(length))
                with writing_to(scratch.scratch_root()):
                    scratch.read_at(self._overflow, place, buffer)
                self._overflow_count -= 1
                return bytes(buffer)
            at = self.position % RING
            while self._due and self._due[0].place is None and length + self._due[0].length <= min(PIECE, RING - at):
                length += self._due.popleft().length
        return self._ring[at : at + length].tobytes()
