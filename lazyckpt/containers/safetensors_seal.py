"""The checksum of a lone safetensors file, which has no manifest beside it.

It lies in the header's metadata, and is the CRC32 of the whole file with its own eight digits as zeros.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import constant, whole_file
from lazyckpt.graph.views import concatenate, sliced
from lazyckpt.storage.checksum import combine, crc32
from lazyckpt.storage.sink import Receipt, Sink, Spans
from lazyckpt.storage.source import ByteSource

SEAL_KEY = "lazyckpt_crc32"
BLANK = "00000000"
# The seal is the first entry of the metadata, which is the first entry of the header.
_PREFIX = f'{{"__metadata__":{{"{SEAL_KEY}":"'.encode()
SEAL_START = 8 + len(_PREFIX)
_STOP = SEAL_START + len(BLANK)

RecordedChecksum: TypeAlias = tuple[Node, str] | ByteSource
"""The bytes that a CRC32 covers and its digits, or else a file that has a recorded `sha256`."""


class SealingSink(Sink):
    """Wraps a file's writer, and at the end writes the file's own CRC32 over the placeholder zeros in its header."""

    def __init__(self, sink: Sink, size: int, start: int) -> None:
        self.keeps_ranges = sink.keeps_ranges
        self._sink = sink
        self._size = size
        self._start = start
        sink.expect_amendment(start, len(BLANK))

    def wait_for_turn(self, offset: int) -> None:
        self._sink.wait_for_turn(offset)

    def write(self, offset: int, data: memoryview) -> None:
        self._sink.write(offset, data)

    def finish_range(self, spans: Spans) -> Mapping[str, Any]:
        return self._sink.finish_range(spans)

    def restore(self, receipt: Receipt) -> None:
        self._sink.restore(receipt)

    def finish(self, checksum: int, /) -> Receipt:
        digits = f"{checksum:08x}".encode()
        self._sink.amend(self._start, digits)
        change = combine(crc32(digits) ^ crc32(BLANK.encode()), 0, self._size - self._start - len(BLANK))
        return self._sink.finish(checksum ^ change)

    def abort(self) -> None:
        self._sink.abort()


def unseal(source: ByteSource) -> tuple[Node, str]:
    """Reads a lone safetensors file's checksum. Returns the bytes that it covers, and the checksum."""
    start = source.read(0, min(source.size, _STOP))
    if len(start) < _STOP or start[8:SEAL_START] != _PREFIX:
        raise RefusedError(f"{source.label} records no checksum of its own. Verify its folder, or name a reference.")
    return with_blank_seal(source, SEAL_START), start[SEAL_START:].decode(errors="replace")


def with_blank_seal(source: ByteSource, start: int) -> Node:
    """A file's bytes, with zeros in place of the checksum digits at `start`."""
    file = whole_file(source)
    blank = constant(np.frombuffer(BLANK.encode(), np.uint8), UINT8)
    pieces = [sliced(file, [range(start)]), blank, sliced(file, [range(start + len(BLANK), source.size)])]
    return concatenate(pieces, 0)
