"""A store that keeps nothing, for computing an output's checksums without writing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.store import Contents, Store


class NullStore(Store):
    """It takes files, and is never staged or published."""

    label = address = "nowhere"

    def create(self, path: str, size: int) -> Sink:
        return _NullSink(path, size)

    def check_access(self, mark: str) -> None:
        """Any machine may write nothing."""

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        """Nothing is in the way."""

    def _not_staged(self, *arguments: object, **named_arguments: object) -> NoReturn:
        raise TypeError("a NullStore holds no output")

    claim = holds = surviving = publish = release = _not_staged


class _NullSink(Sink):
    def __init__(self, path: str, size: int) -> None:
        self._path = path
        self._size = size

    def write(self, offset: int, data: memoryview) -> None:
        """The writer takes the checksum."""

    def finish(self, crc32: int, /) -> Receipt:
        return Receipt(self._path, self._size, crc32)

    def abort(self) -> None:
        """There is nothing to give up."""
