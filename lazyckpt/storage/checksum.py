"""The CRC32 of a file whose pieces are written in any order."""

import functools
import threading
import zlib
from collections.abc import Callable
from typing import Any

from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_POLYNOMIAL = 0xEDB88320


def _multiply(left: int, right: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@functools.cache
def _shift_factor(power: int) -> int:
    """x to the power of the bits in 2**power bytes."""
    return _multiply(_shift_factor(power - 1), _shift_factor(power - 1)) if power else 1 << 23


def portable_combine(first: int, second: int, second_length: int) -> int:
    for power in range(second_length.bit_length()):
        if second_length >> power & 1:
            first = _multiply(_shift_factor(power), first)
    return first ^ second


crc32: Callable[..., int]
combine: Callable[[int, int, int], int]
try:
    from zlib_ng import zlib_ng

    crc32, combine = zlib_ng.crc32, zlib_ng.crc32_combine
except ImportError:  # An uninstalled checkout still works, with zlib's slower routine.
    crc32, combine = zlib.crc32, portable_combine


class Checksum:
    """A CRC is linear: the whole is the XOR of each piece's, shifted by the bytes that follow the piece."""

    def __init__(self, size: int) -> None:
        self.size, self.value, self.covered = size, 0, 0
        self._lock = threading.Lock()

    def add(self, offset: int, data: Any) -> None:
        shifted = combine(crc32(data), 0, self.size - offset - len(data))
        with self._lock:
            self.value ^= shifted
            self.covered += len(data)


def crc32_of(source: ByteSource) -> int:
    buffer = memoryview(bytearray(min(source.size, (8 if source.remote else 1) * MIB) or 1))
    value = 0
    for offset in range(0, source.size, len(buffer)):
        piece = buffer[: source.size - offset]
        source.read_into(offset, piece)
        value = crc32(piece, value)
    return value
