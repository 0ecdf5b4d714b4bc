"""The CRC32 of a file whose pieces are written in any order."""

import functools
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_POLYNOMIAL = 0xEDB88320  # With its bits reversed, as in https://www.rfc-editor.org/rfc/rfc1952#section-8.


def _multiply(left: int, right: int) -> int:
    """The product of two polynomials over GF(2), modulo the CRC's own."""
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@functools.cache
def _shift_factor(power: int) -> int:
    """x to the power of the bits in 2**power bytes."""
    if not power:
        return 1 << 23  # x**8, with the bits reversed.
    root = _shift_factor(power - 1)
    return _multiply(root, root)


def portable_combine(first: int, second: int, second_length: int) -> int:
    """The CRC32 of two pieces end to end, from the CRC32 of each."""
    for power in range(second_length.bit_length()):
        if second_length >> power & 1:
            first = _multiply(_shift_factor(power), first)
    return first ^ second


crc32: Callable[..., int]
combine: Callable[[int, int, int], int]
try:
    from zlib_ng import zlib_ng

    crc32 = zlib_ng.crc32
    combine = zlib_ng.crc32_combine
except ImportError:  # An uninstalled checkout still works, with zlib's slower routine.
    crc32 = zlib.crc32
    combine = portable_combine


class Checksum:
    """The CRC32 of a file of `size` bytes, or the share of it that some of its pieces have.

    A CRC is linear: the whole is the XOR of each piece's, shifted by the bytes that follow the piece.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.value = 0
        self.covered = 0
        """How many bytes have been added."""
        self._lock = threading.Lock()

    def add(self, offset: int, data: Any) -> None:
        self.add_share(combine(crc32(data), 0, self.size - offset - len(data)), len(data))

    def add_share(self, share: int, length: int) -> None:
        with self._lock:
            self.value ^= share
            self.covered += length


def read_in_pieces(source: ByteSource, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
    """Each piece of a range, with its offset. One buffer serves them all."""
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
