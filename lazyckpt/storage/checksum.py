"""The CRC32 of a file whose pieces are written in any order."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from zlib_ng import zlib_ng

from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

crc32: Callable[..., int] = zlib_ng.crc32
combine: Callable[[int, int, int], int] = zlib_ng.crc32_combine


class Checksum:
    """Accumulates the CRC32 of a file of `size` bytes, from pieces that arrive in any order.

    A CRC is linear: the whole is the XOR of each piece's, shifted by the bytes that follow the piece.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.value = 0
        self.covered = 0
        """How many bytes have been added to the checksum."""
        self._lock = threading.Lock()

    def add(self, offset: int, data: Any) -> None:
        self.add_share(combine(crc32(data), 0, self.size - offset - len(data)), len(data))

    def add_share(self, share: int, length: int) -> None:
        with self._lock:
            self.value ^= share
            self.covered += length


def read_in_pieces(source: ByteSource, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
    """Reads bytes `start` to `stop` of a file in pieces, and yields each with its offset. They reuse one buffer."""
    step = 8 * MIB if source.remote else MIB
    buffer = memoryview(bytearray(min(step, stop - start)))
    for offset in range(start, stop, step):
        piece = buffer[: stop - offset]
        source.read_into(offset, piece)
        yield offset, piece


def crc32_of(source: ByteSource) -> int:
    value = 0
    for _, piece in read_in_pieces(source, 0, source.size):
        value = crc32(piece, value)
    return value
