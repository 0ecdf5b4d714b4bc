"""What the engine needs from the place that receives an output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lazyckpt.storage import checksum
from lazyckpt.storage.source import ByteSource


@dataclass(frozen=True)
class Receipt:
    """Proof that one file is complete and durable. It is small and plain, for journals and clusters."""

    path: str
    size: int
    crc32: int | None
    """None for a file that was copied without being read."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What the destination needs to publish the file, such as an upload's hash."""
    findings: Mapping[str, Any] = field(default_factory=dict)
    """What was noticed while computing the file, so that a resumed job still reports it."""


class Sink(ABC):
    """One file being written."""

    def admit(self, offset: int) -> None:  # noqa: B027
        """Called with a chunk's lowest offset before its writes. A stream waits here until it has nearly caught up."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Called from many threads, once for each byte, in roughly rising order.

        `data` is reused once the call returns. Scales and other small parts arrive well ahead of their place.
        """

    @abstractmethod
    def finish(self, crc32: int, /) -> Receipt:
        """Makes the file durable, given the CRC32 of all that was written."""

    @abstractmethod
    def abort(self) -> None:
        """Discards the file, and releases any thread that waits in `write`. It does not raise."""


@dataclass(frozen=True)
class Demand:
    """What a destination itself takes from this machine, in bytes."""

    memory: int = 0
    disk: int = 0
    spare: int = 0
    """The part of `memory` that it would do without under a smaller cap."""


class Destination(ABC):
    """Receives files one by one, and makes them visible all at once.

    The order of calls is `check`, `begin`, then `create` and `record` for each file, `publish` and `close`.
    A pickled copy can `create` files on another machine; only the original records and publishes.
    """

    label: str

    def protect(self, sources: Iterable[ByteSource]) -> None:  # noqa: B027
        """Names every file that the job reads, for a destination that could replace a remote one."""

    def side_files(self, files: Mapping[str, ByteSource], origin: Mapping[str, str]) -> Mapping[str, ByteSource]:
        """The side files as this destination wants them."""
        return files

    def scale_to(self, memory: int) -> None:  # noqa: B027
        """Called before `demand` with the job's likely cap, for a destination that goes faster with more."""

    @abstractmethod
    def demand(self, sizes: Mapping[str, int]) -> Demand: ...

    @abstractmethod
    def check(self, inputs: Sequence[Path]) -> None:
        """Refuses a destination that cannot be written, or that overlaps the local `inputs`. Changes nothing."""

    def check_access(self) -> None:  # noqa: B027
        """On a cluster's worker, after `begin`: refuses if this machine cannot write here."""

    @abstractmethod
    def begin(self, job: str | None, sizes: Mapping[str, int]) -> dict[str, Receipt]:
        """Claims the destination, and returns the files that an earlier run of the same `job` left intact.

        `job` is None for a job that cannot be identified, and therefore not resumed.
        """

    def adopt(self, path: str, source: ByteSource) -> Receipt | None:
        """Copies an unchanged file without moving its bytes through this machine, if that is possible."""
        return None

    @abstractmethod
    def create(self, path: str, size: int) -> Sink: ...

    def put(self, path: str, data: bytes | memoryview) -> Receipt:
        """Writes a whole file that is already in memory."""
        sink = self.create(path, len(data))
        try:
            sink.write(0, memoryview(data))
            return sink.finish(checksum.crc32(data))
        except BaseException:
            sink.abort()
            raise

    @abstractmethod
    def record(self, receipt: Receipt) -> None:
        """Remembers a finished file for a later run."""

    @abstractmethod
    def publish(self, receipts: Sequence[Receipt]) -> str:
        """Makes exactly these files the output, and returns where it is."""

    @abstractmethod
    def close(self, keep_progress: bool) -> None:
        """Gives up the claim. Unpublished files stay for a later run only if `keep_progress`."""
