"""Writes one local file under a name that no loader reads, and renames it when it is whole."""

import contextlib
import os
import threading
from pathlib import Path

from lazyckpt.errors import JobError
from lazyckpt.storage import system
from lazyckpt.storage.sink import Receipt, Sink, writing_to
from lazyckpt.storage.sizes import KIB, MIB

_WRITE_BACK_STEP = 8 * MIB
_MOST_UNFLUSHED = 128 * MIB  # Bounds dirty pages, and with them the time that a stop can take.
_WORTH_WRITING_BACK = 256 * KIB


class FileSink(Sink):
    """Writes one local output file under the temporary name `unfinished`, and renames it to `finished`."""

    def __init__(
        self, path: str, size: int, unfinished: Path, finished: Path, *, keeps_ranges: bool, in_order: bool = True
    ) -> None:
        self.keeps_ranges = keeps_ranges
        self._path = path
        self._size = size
        self._unfinished = unfinished
        self._finished = finished
        self._in_order = in_order
        self._lock = threading.Lock()
        self._aborted = False
        self._written = 0
        self._written_back = 0
        with writing_to(path):
            if keeps_ranges:
                unfinished.touch()
            # Closed only when the last thread lets go, so that a late write cannot reach another file.
            self._file = unfinished.open("r+b" if keeps_ranges else "x+b", buffering=0)
        self._huge_pages = system.huge_pages_for(self._file.fileno(), size)

    def write(self, offset: int, data: memoryview) -> None:
        if self._aborted:
            raise JobError(f"Writing {self._path} was stopped.")
        with writing_to(self._path):
            for start in range(0, len(data), _WRITE_BACK_STEP):
                piece = data[start : start + _WRITE_BACK_STEP]
                if huge_pages := self._huge_pages:
                    huge_pages.allocate(offset + start, len(piece))
                system.write_at(self._file.fileno(), offset + start, piece)
                if self._in_order:
                    self._write_back_settled(len(piece))
                elif len(piece) >= _WORTH_WRITING_BACK:
                    system.write_back(self._file.fileno(), offset + start, len(piece))

    def restore(self, receipt: Receipt) -> None:
        with self._lock:
            self._written += receipt.size

    def flush(self) -> None:
        self._huge_pages = None  # Their mapping holds the file open.
        with writing_to(self._path):
            os.fsync(self._file.fileno())
            with self._lock:  # Not while `abort` works on the descriptor.
                self._file.close()

    def finish(self, crc32: int, /) -> Receipt:
        with writing_to(self._path):
            if os.fstat(self._file.fileno()).st_size > self._size:  # Something added to it between two runs.
                self._file.truncate(self._size)
            self.flush()
            self._finished.parent.mkdir(parents=True, exist_ok=True)
            system.replace(self._unfinished, self._finished)
        return Receipt(self._path, self._size, crc32)

    def abort(self) -> None:
        self._aborted = True
        self._huge_pages = None
        with self._lock:
            system.abandon(self._file)
        if not self.keeps_ranges:
            with contextlib.suppress(OSError):
                self._unfinished.unlink()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _write_back_settled(self, count: int) -> None:
        """Counts `count` written bytes, starts flushing earlier ones to disk, and evicts old ones from the cache."""
        with self._lock:
            # Pieces arrive nearly in order, so the count written says how far the file is settled.
            self._written += count
            start = self._written_back
            stop = (self._written // _WRITE_BACK_STEP - 1) * _WRITE_BACK_STEP
            self._written_back = max(start, stop)
        if stop <= start:
            return
        behind = max(0, start - _MOST_UNFLUSHED)  # From there, since a slow chunk may have left a gap.
        system.write_back(self._file.fileno(), behind, stop - behind)
        if start >= _MOST_UNFLUSHED:
            system.write_back(self._file.fileno(), behind, stop - start, evict=True)
