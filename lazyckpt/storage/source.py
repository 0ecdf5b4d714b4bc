"""A source of bytes, read by range."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from lazyckpt.errors import RefusedError
from lazyckpt.storage import watchdog

reads_are_scattered = ContextVar("reads_are_scattered", default=False)
"""Set in a thread whose small reads lie far apart, so that a remote file fetches nothing beside them."""


class ByteSource(ABC):
    """An immutable file, wherever it lives. Sources are thread-safe and can be pickled."""

    label: str
    """Names the file in messages. It holds no secret."""
    size: int
    remote = False
    """Whether each read costs a network round trip."""
    is_local_file = False
    is_available = True
    """False for the result of a long computation, such as a calibration, until that has run."""
    inputs: Sequence["ByteSource"] = ()
    """The files from which such a result is computed."""
    has_exact_identity = False
    """Whether `identity` is a hash or commit of the content, and not file times, which a chmod changes too."""

    @property
    def repo(self) -> str | None:
        """The Hub repo that the file is from, if that is known."""
        return None

    @property
    def sha256(self) -> str | None:
        """The hash that was recorded as the file was uploaded, if its store keeps one, as the Hub does."""
        return None

    @property
    def links_outside(self) -> bool:
        """Whether a link brings the file into its folder from elsewhere, other than from a Hub cache."""
        return False

    @property
    @abstractmethod
    def identity(self) -> str:
        """A string that changes whenever the file's content may have."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills a flat byte buffer completely, or raises."""

    def read_runs_into(self, offsets: Iterable[int], length: int, buffer: memoryview) -> None:
        """Fills a flat byte buffer with `length` bytes from each offset."""
        for number, offset in enumerate(offsets):
            self.read_into(offset, buffer[number * length : (number + 1) * length])

    @contextmanager
    def window(self, offset: int, length: int) -> Iterator[memoryview | None]:
        """A context manager that memory-maps a byte range of the file, or yields None if that cannot be done safely."""
        yield None

    def can_keep(self, length: int) -> bool:
        """Whether the scratch disk has room to cache `length` bytes of this file for a second read."""
        return False

    def keep(self, offset: int, length: int) -> None:  # noqa: B027
        """Hints that a range will be read twice, so that a remote source can cache it on disk."""

    def holds(self, data: bytes) -> bool:
        """Whether the file's content is exactly `data`."""
        return self.size == len(data) and self.read(0, self.size) == data

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise RefusedError(
                f"{self.label}: expected data up to byte {offset + length}, but the file has {self.size}. "
                "It is truncated or damaged: download or copy it again."
            )
        watchdog.check_allocation(2 * length)
        buffer = bytearray(length)
        if length:
            self.read_into(offset, memoryview(buffer))
        return bytes(buffer)


class MemorySource(ByteSource):
    """A small file that lazyckpt generates, such as a config."""

    has_exact_identity = True

    def __init__(self, data: bytes, label: str = "generated data") -> None:
        self.data = data
        self.label = label
        self.size = len(data)

    @property
    def identity(self) -> str:
        import hashlib

        return hashlib.sha256(self.data).hexdigest()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]
