"""A store that keeps nothing, for computing an output's checksums without writing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.store import Contents, Store


class NullStore(Store):
    """An output destination that discards all bytes, like /dev/null, for computing checksums without writing."""

    label = address = "nowhere"

    def create(self, path: str, size: int) -> Sink:
        return _NullSink(path, size)

    def check_access(self, mark: str) -> None:
        """Skips the check that a cluster worker can write to the destination, since nothing is written."""

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        """Skips the checks of the destination, since this store writes nothing."""

    def _not_staged(self, *arguments: object, **named_arguments: object) -> NoReturn:
        raise TypeError("a NullStore holds no output")

    claim = holds = surviving = publish = release = _not_staged


class _NullSink(Sink):
    def __init__(self, path: str, size: int) -> None:
        self._path = path
        self._size = size

    def write(self, offset: int, data: memoryview) -> None:
        """Discards the bytes. The caller computes their checksum."""

    def finish(self, crc32: int, /) -> Receipt:
        return Receipt(self._path, self._size, crc32)

    def abort(self) -> None:
        """Abandons the file, which needs no cleanup since nothing was written."""
