"""Writes one local file under a temporary name."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from lazyckpt.errors import JobError
from lazyckpt.storage import system
from lazyckpt.storage.destination import Receipt, Sink
from lazyckpt.storage.sizes import MIB

_WRITE_BACK_STEP = 8 * MIB
_MOST_UNFLUSHED = 128 * MIB  # Bounds dirty pages, and with them the time that a stop can take.


@contextlib.contextmanager
def writing_to(label: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space and run" if full else "Mend that and run"
        raise JobError(f"Cannot write {label}: {error.strerror}. {remedy} the job again to resume it.") from error


class FileSink(Sink):
    """The name is unique, so that two workers which repeat the same file do not disturb each other."""

    def __init__(self, path: str, size: int, scratch: Path, target: Path) -> None:
        self._path, self._size, self._target = path, size, target
        self._partial = scratch / f"{os.urandom(8).hex()}.part"
        self._lock = threading.Lock()
        self._written = self._flushed = 0
        with writing_to(path):
            # Closed only when the last thread lets go, so that a late write cannot reach another file.
            self._file = self._partial.open("xb", buffering=0)

    def write(self, offset: int, data: memoryview) -> None:
        with writing_to(self._path):
            for start in range(0, len(data), _WRITE_BACK_STEP):
                step = data[start : start + _WRITE_BACK_STEP]
                system.write_at(self._file.fileno(), offset + start, step)
                self._write_back(len(step))

    def _write_back(self, count: int) -> None:
        with self._lock:
            # Pieces arrive nearly in order, so the count written says how far the file is settled.
            self._written += count
            start, stop = self._flushed, (self._written // _WRITE_BACK_STEP - 1) * _WRITE_BACK_STEP
            self._flushed = max(start, stop)
        if stop > start:
            behind = max(0, start - _MOST_UNFLUSHED)  # From there, since a slow chunk may have left a gap.
            system.write_back(self._file.fileno(), behind, stop - behind)
            if start >= _MOST_UNFLUSHED:
                system.write_back(self._file.fileno(), behind, stop - start, evict=True)

    def finish(self, crc32: int) -> Receipt:
        with writing_to(self._path):
            os.fsync(self._file.fileno())
            self._file.close()
            self._target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._partial, self._target)
        return Receipt(self._path, self._size, crc32)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._partial.unlink()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
