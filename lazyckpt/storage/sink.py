"""One file on its way into a store, and the receipts for what has arrived."""

import contextlib
import errno
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lazyckpt.errors import JobError
from lazyckpt.storage import checksum

Spans: TypeAlias = Sequence[tuple[int, int]]
"""Byte ranges of a file, as `(start, stop)` in rising order."""


@dataclass(frozen=True)
class Receipt:
    """The record that an output file, or a byte range of one, has been written: its path, size and CRC32."""

    path: str
    size: int
    crc32: int | None
    """The file's CRC32, or a range's share of it. None for a file that was copied without being read."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What the store or the container needs to find the bytes again, such as an upload's hash."""
    findings: Mapping[str, Any] = field(default_factory=dict)
    """The hazards, warnings and sums found while computing the bytes, so that a resumed job still reports them."""
    spans: Spans = ()
    """Which bytes a range covers, such as some codes and their scales. Empty for a whole file."""


class Sink(ABC):
    """An output file that is open for writing, on disk or remotely, at any offset and from many threads."""

    keeps_ranges = False
    """Whether a later run can resume from the ranges that this sink has finished."""

    def wait_for_turn(self, offset: int) -> None:  # noqa: B027
        """Blocks until a streaming upload has nearly reached `offset`. Called before each chunk's writes."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Writes bytes at an offset. Many threads call it, once for each byte, in roughly rising order.

        Scales and other small parts arrive well ahead of their place. `data` is reused once the
        call returns.
        """

    def finish_range(self, spans: Spans) -> Mapping[str, Any]:
        """Marks byte ranges of the file as written, and returns what a resumed job needs to find them again.

        The bytes need not be durable yet, since a later run reads them back before it trusts them.
        """
        return {}

    def restore(self, receipt: Receipt) -> None:  # noqa: B027
        """Tells the sink that an earlier run already wrote the range in `receipt`, which is not written again."""

    def expect_amendment(self, offset: int, length: int) -> None:  # noqa: B027
        """Declares, before any write, a byte range that `amend` will overwrite at the end, such as a checksum."""

    def amend(self, offset: int, data: bytes) -> None:
        """Overwrites the bytes announced by `expect_amendment`, after all other writes."""
        self.write(offset, memoryview(data))

    def flush(self) -> None:  # noqa: B027
        """Flushes this writer's bytes to disk and closes it, leaving the file unfinished for other writers."""

    @abstractmethod
    def finish(self, crc32: int, /) -> Receipt:
        """Makes the file durable, given the CRC32 of all its bytes."""

    @abstractmethod
    def abort(self) -> None:
        """Abandons the file, and wakes any thread that waits in `write`. It does not raise."""


class UploadSlots(threading.Semaphore):
    """A semaphore that limits how many files are uploaded at once, since each holds buffers in memory."""

    def open_sink(self, make_sink: Callable[[Callable[[], None]], Sink]) -> Sink:
        """Waits until another upload may start, then opens it with `make_sink`, passing a callback to end its turn."""
        slot = contextlib.ExitStack()
        slot.enter_context(self)
        try:
            return make_sink(slot.close)
        except BaseException:
            slot.close()
            raise


@contextlib.contextmanager
def writing_to(label: object) -> Iterator[None]:
    """Turns an OSError within the block into a JobError that names `label` and says how to resume."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space and run" if full else "Mend that and run"
        raise JobError(f"Cannot write {label}: {error.strerror}. {remedy} the job again to resume it.") from error


def write_whole(sink: Sink, data: bytes | memoryview) -> Receipt:
    """Writes and finishes a file that is already in memory."""
    try:
        sink.write(0, memoryview(data))
        return sink.finish(checksum.crc32(data))
    except BaseException:
        sink.abort()
        raise
