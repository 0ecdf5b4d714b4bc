"""The scratch folder of a calibration or GPTQ run.

values        the result tensors, and then one byte for each: 1 if its disk space has been freed
record.json   how many layers are finished, and from which inputs
written       a digest of each piece of output that was written from these values, one a line
"""

import bisect
import contextlib
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import scratch, system
from lazyckpt.storage.journal import FileLog
from lazyckpt.storage.lock import FolderLock

_VERSION = 2
_VALUES = "values"
_RECORD = "record.json"
_WRITTEN = "written"


def results_within(bounds: Sequence[int], start: int, stop: int) -> range:
    """The numbers of the result tensors that overlap a byte range, where tensor `i` ends at `bounds[i + 1]`."""
    return range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, stop))


class ValuesFile:
    """The open file of one run's result tensors, where tensor `i` lies from byte `bounds[i]` to `bounds[i + 1]`.

    Which tensors are freed is kept in the file itself, so that forked and later processes know it too.
    """

    def __init__(self, path: Path, bounds: Sequence[int]) -> None:
        path.touch(0o600)
        # Closed only when the last thread lets go, so that a late read cannot reach another file.
        self._file = system.open_deletable(path)
        self.descriptor = self._file.fileno()
        self._bounds = bounds

    @property
    def full_size(self) -> int:
        return self._bounds[-1] + len(self._bounds) - 1

    def extend(self) -> None:
        """Gives a new file its full size. It reads as zeros, and takes no disk until it is written."""
        self._file.truncate(self.full_size)

    def freed(self, among: range | None = None) -> set[int]:
        """The numbers of the tensors whose space has been freed, and which would now read as zeros."""
        among = range(len(self._bounds) - 1) if among is None else among
        marks = bytearray(len(among))
        system.read_at(self.descriptor, self._bounds[-1] + among.start, memoryview(marks))
        return {number for number, mark in zip(among, marks, strict=True) if mark}

    def free(self, numbers: Collection[int]) -> None:
        """Returns the disk space of some tensors to the file system, after durably marking them as freed."""
        for number in numbers:
            system.write_at(self.descriptor, self._bounds[-1] + number, memoryview(b"\1"))
        os.fsync(self.descriptor)
        for number in numbers:
            system.punch_hole(self.descriptor, self._bounds[number], self._bounds[number + 1] - self._bounds[number])

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class WorkFolder:
    """The scratch folder of a calibration or GPTQ run: its results, and the record from which it resumes.

    With a `key`, it is named so, and outlasts the process until `is_wanted_again` is set to False.
    """

    def __init__(self, key: str | None, bounds: Sequence[int]) -> None:
        root = works_folder()
        root.mkdir(parents=True, exist_ok=True)
        self._lock: FolderLock | None = None
        if key is not None:
            self.path = root / key
            with contextlib.suppress(RefusedError):  # Another job does the same work, so this one does its own.
                self._lock = FolderLock(self.path, key)
        if self._lock is None:
            self.path = Path(tempfile.mkdtemp(dir=root))
        self.is_wanted_again = True
        self._bounds = bounds
        self.values = ValuesFile(self.path / _VALUES, bounds)
        self._written = FileLog(self.path, _WRITTEN)
        self._owner = os.getpid()

    def read_record(self) -> dict[str, Any]:
        return record_in(self.path) if os.fstat(self.values.descriptor).st_size == self.values.full_size else {}

    def clear(self) -> None:
        """Starts an empty file of values. It is a new file, so a reader of the last run never sees this one's."""
        for name in (_RECORD, _WRITTEN, _VALUES):
            system.unlink_open(self.path / name)
        system.sync_folder(self.path)
        self.values = ValuesFile(self.path / _VALUES, self._bounds)
        self.values.extend()
        self.is_wanted_again = True

    def write_record(self, record: dict[str, Any]) -> None:
        if self._lock:
            os.fsync(self.values.descriptor)
        draft = self.path / f"{_RECORD}.new"
        draft.write_text(json.dumps({"version": _VERSION, **record}), encoding="utf-8")
        system.replace(draft, self.path / _RECORD)

    def written(self) -> set[str]:
        """The digests of the pieces of output that are known to come from the present values."""
        return set(self._written.read().decode(errors="replace").split())

    def add_written(self, digests: Iterable[str]) -> None:
        # The line break comes first, to end a line that a kill has torn.
        self._written.append("".join(f"\n{digest}" for digest in digests).encode(), durable=True)

    def close(self) -> None:
        del self.values
        if self._owner == os.getpid() and not (self._lock and self.is_wanted_again):
            if self._lock:
                self._lock.delete_folder()
            else:
                system.remove_tree(self.path)
        if self._lock:
            self._lock.release()


def works_folder() -> Path:
    return scratch.scratch_root() / "work"


def record_in(folder: Path) -> dict[str, Any]:
    """Reads the progress that a calibration or GPTQ run recorded in its folder. Empty if there is none to use."""
    with contextlib.suppress(OSError, ValueError):
        record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
        if record.get("version") == _VERSION:
            return record
    return {}


def allocated_in(folder: Path) -> int:
    """The bytes of disk that the results in a calibration or GPTQ run's folder take now."""
    try:
        return system.allocated_bytes((folder / _VALUES).stat())
    except OSError:
        return 0
