"""One file on its way into a store, and the receipts for what has arrived."""

import contextlib
import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lazyckpt.errors import JobError

Spans: TypeAlias = Sequence[tuple[int, int]]
"""The start and stop of some runs of a file's bytes, in rising order."""


@dataclass(frozen=True)
class Receipt:
    """Says that a file, or a range of one, is written. It is small and plain, for journals and clusters."""

    path: str
    size: int
    crc32: int | None
    """For a range, its share of the file's CRC32. None for a file that was copied without being read."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What the store or the container needs to find the bytes again, such as an upload's hash."""
    findings: Mapping[str, Any] = field(default_factory=dict)
    """What was noticed while computing them, so that a resumed job still reports it."""
    spans: Spans = ()
    """The bytes of a range: a run of codes and the run of their scales, say. Empty for a whole file."""


class Sink(ABC):
    """One file being written."""

    keeps_ranges = False
    """Whether a later run can carry on from the ranges that this sink has settled."""

    def admit(self, offset: int) -> None:  # noqa: B027
        """Called with a chunk's lowest offset before its writes. A stream waits here to catch up."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Called from many threads, once for each byte, in roughly rising order.

        Scales and other small parts arrive well ahead of their place. `data` is reused once the
        call returns.
        """

    def settle(self, spans: Spans) -> Mapping[str, Any]:
        """Called when all of a range is written. Returns the details of its receipt.

        The bytes need not be durable yet, since a later run reads them back before it trusts them.
        """
        return {}

    def restore(self, receipt: Receipt) -> None:  # noqa: B027
        """Called in place of the writes and the `settle` of a range that an earlier run left intact."""

    def expect_amendment(self, offset: int, length: int) -> None:  # noqa: B027
        """Called before any write, for the bytes that `amend` will replace. It needs `Ability.AMENDS`."""

    def amend(self, offset: int, data: bytes) -> None:
        """Replaces those bytes, after all writes."""
        self.write(offset, memoryview(data))

    def flush(self) -> None:  # noqa: B027
        """Makes the writes durable and ends this sink, but leaves the file for others to finish."""

    @abstractmethod
    def finish(self, crc32: int, /) -> Receipt:
        """Makes the file durable, given the CRC32 of all its bytes."""

    @abstractmethod
    def abort(self) -> None:
        """Gives the file up, and releases any thread that waits in `write`. It does not raise."""


@contextlib.contextmanager
def writing_to(label: object) -> Iterator[None]:
    """Turns an error of the operating system into one that names `label` and the way out."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space and run" if full else "Mend that and run"
        raise JobError(f"Cannot write {label}: {error.strerror}. {remedy} the job again to resume it.") from error
