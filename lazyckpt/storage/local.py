"""A file on a local or mounted disk."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

_SMALLEST_WINDOW = 256 * KIB  # Below this, copying is cheaper than mapping.


class LocalFile(ByteSource):
    """Opens the file for each read, so that thousands of shards need no more descriptors than one."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.label = str(path)
        try:
            status = path.stat()
        except OSError as error:
            cause = "it is a link to a missing file" if os.path.islink(path) else error.strerror
            raise RefusedError(f"Cannot read {path}: {cause}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise RefusedError(f"{path}: expected a regular file, found a folder, pipe or device.")
        self.size = status.st_size
        self._stamp = _stamp(status)

    @property
    def identity(self) -> str:
        return f"{self.path.name}:{self._stamp}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._opened() as descriptor:
            if not system.read_at(descriptor, offset, buffer):
                raise self._changed()

    def read_runs_into(self, offsets: Iterable[int], length: int, buffer: memoryview) -> None:
        with self._opened() as descriptor:
            for number, offset in enumerate(offsets):
                if not system.read_at(descriptor, offset, buffer[number * length : (number + 1) * length]):
                    raise self._changed()

    @contextmanager
    def window(self, offset: int, length: int) -> Iterator[memoryview | None]:
        with ExitStack() as held:
            view = None
            if length >= _SMALLEST_WINDOW:
                descriptor = held.enter_context(self._opened())
                view = held.enter_context(system.mapped(descriptor, offset, length))
                # Before the caller delivers anything: a later run may reuse that.
                self._refuse_changed(descriptor)
            try:
                yield view
            except BaseException:
                held.close()  # Without the error: it is the caller's, not a failure to read.
                raise

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                yield file.fileno()
                self._refuse_changed(file.fileno())
        except OSError as error:
            raise JobError(f"Cannot read {self.label}: {error.strerror}.") from error

    def _refuse_changed(self, descriptor: int) -> None:
        if _stamp(os.fstat(descriptor)) != self._stamp:
            raise self._changed()

    def _changed(self) -> JobError:
        return JobError(
            f"{self.label} changed after it was opened, in its content, its permissions or its links. "
            "Run again once nothing is writing to it: the job resumes if the content is the same."
        )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    # The change time catches a replacement that keeps the size and restores the modification time.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
