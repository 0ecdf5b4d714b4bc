"""Sinks that upload a file to a URL. They keep no local copy, and the file appears only when it is whole."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from lazyckpt.storage.remote.ordering import Reorderer
from lazyckpt.storage.remote.url import UrlClient
from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.sizes import MIB

PART_BYTES = 8 * MIB
"""The smallest part of an upload. A file up to this size goes in one request."""
TAG = "tag"
"""The key of the ETag in a receipt's details, which spares a later run from reading the file back."""


class Upload(NamedTuple):
    """What is needed to upload one file to a URL: the client, the file's names and size, and two callbacks."""

    client: UrlClient
    path: str
    name: str
    """Where the file `path` is stored for now."""
    size: int
    release: Callable[[], None]
    """Frees the upload's slot. It may be called twice."""
    confirm_claim: Callable[[], None]
    """Checks that this run still holds the destination. Called just before the file appears."""


class WholeSink(Sink):
    """Buffers a small output file in memory, and uploads it to a URL in one request."""

    def __init__(self, upload: Upload) -> None:
        self._client, self._path, self._name, size, self._release, self._confirm_claim = upload
        self._data = memoryview(bytearray(size))

    def write(self, offset: int, data: memoryview) -> None:
        self._data[offset : offset + len(data)] = data

    def finish(self, crc32: int, /) -> Receipt:
        try:
            self._confirm_claim()
            self._client.write(self._name, bytes(self._data))
        finally:
            self._release()
        return Receipt(self._path, len(self._data), crc32)

    def abort(self) -> None:
        self._release()


class StreamSink(Sink):
    """Streams a file through fsspec to a `temporary` name, and renames it when it is whole."""

    def __init__(self, upload: Upload, temporary: str) -> None:
        self._client, self._path, self._name, self._size, self._release, self._confirm_claim = upload
        self._temporary = temporary
        self._file = self._client.open_to_write(temporary, PART_BYTES)
        self._order = Reorderer(self._path, self._feed)

    def wait_for_turn(self, offset: int) -> None:
        self._order.wait_for_turn(offset)

    def write(self, offset: int, data: memoryview) -> None:
        self._order.write(offset, data)

    def finish(self, crc32: int, /) -> Receipt:
        try:
            self._order.drain()
            with self._client.trying("write", self._name):
                self._file.close()
            self._confirm_claim()
            self._client.move(self._temporary, self._name)
            return Receipt(self._path, self._size, crc32, {TAG: self._client.tag_of(self._name)})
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
        with self._client.trying("write", self._name):
            self._file.write(data)
