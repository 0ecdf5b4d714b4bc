"""Files on their way to a URL. None has a copy on this machine, and none shows under its name before it is whole."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from lazyckpt.storage.remote.ordering import Reorderer
from lazyckpt.storage.remote.url import UrlClient
from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.sizes import MIB

PART_BYTES = 8 * MIB
"""A larger file goes in parts, which are at least this large."""
TAG = "tag"
"""Under this, a receipt has the server's name for the content, which spares a later run reading it back."""


class Upload(NamedTuple):
    """What a store tells the sink of one file."""

    place: UrlClient
    path: str
    name: str
    """Where the file `path` is stored for now."""
    size: int
    release: Callable[[], None]
    """To be called at the end, perhaps twice."""
    confirm_claim: Callable[[], None]
    """To be called just before the file shows under its name."""


class WholeSink(Sink):
    """Gathers a small file, and sends it in one request."""

    def __init__(self, upload: Upload) -> None:
        self._place, self._path, self._name, size, self._release, self._confirm_claim = upload
        self._data = memoryview(bytearray(size))

    def write(self, offset: int, data: memoryview) -> None:
        self._data[offset : offset + len(data)] = data

    def finish(self, crc32: int, /) -> Receipt:
        try:
            self._confirm_claim()
            self._place.write(self._name, bytes(self._data))
        finally:
            self._release()
        return Receipt(self._path, len(self._data), crc32)

    def abort(self) -> None:
        self._release()


class StreamSink(Sink):
    """Streams through fsspec's file object to a `temporary` name, since closing one keeps even half a file."""

    def __init__(self, upload: Upload, temporary: str) -> None:
        self._place, self._path, self._name, self._size, self._release, self._confirm_claim = upload
        self._temporary = temporary
        self._file = self._place.open_to_write(temporary, PART_BYTES)
        self._order = Reorderer(self._path, self._feed)

    def admit(self, offset: int) -> None:
        self._order.admit(offset)

    def write(self, offset: int, data: memoryview) -> None:
        self._order.write(offset, data)

    def finish(self, crc32: int, /) -> Receipt:
        try:
            self._order.drain()
            with self._place.trying("write", self._name):
                self._file.close()
            self._confirm_claim()
            self._place.move(self._temporary, self._name)
            return Receipt(self._path, self._size, crc32, {TAG: self._place.tag_of(self._name)})
        finally:
            self._order.close()
            self._release()

    def abort(self) -> None:
        self._order.close()
        with contextlib.suppress(Exception):  # Or it would be closed, and so stored, when it is collected.
            self._file.discard()
            self._file.closed = True
        self._release()

    def _feed(self, data: bytes) -> None:
        with self._place.trying("write", self._name):
            self._file.write(data)
