"""Reads what the Xet client uploads, so that the loopback Hub can put files together again.

A xorb is a run of chunks. A shard lists, for each file, which chunks of which xorbs make it up.
"""

import struct
from typing import NamedTuple

_RECORD = 48
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


class XetFile(NamedTuple):
    hash: str
    sha256: str
    terms: list  # Of (xorb, bytes, first chunk, chunk after the last).


def chunks_of(xorb):
    """Only for uncompressed xorbs, which HF_XET_XORB_COMPRESSION_POLICY=none asks for."""
    chunks, position = [], 0
    while position < len(xorb) and xorb[position] == 0:  # A footer may follow.
        length = int.from_bytes(xorb[position + 1 : position + 4], "little")
        assert xorb[position + 4] == 0, "a compressed chunk"
        chunks.append(xorb[position + 8 : position + 8 + length])
        position += 8 + length
    return chunks


def files_of(shard):
    records = (shard[start : start + _RECORD] for start in range(_RECORD, len(shard), _RECORD))
    for head in records:
        if head[:32] == b"\xff" * 32:
            return
        flags, count = struct.unpack_from("<II", head, 32)
        entries = [next(records) for _ in range(count)]
        for _ in range(count if flags & _HAS_VERIFICATION else 0):
            next(records)
        assert flags & _HAS_SHA256
        terms = [(_hex(entry), *struct.unpack_from("<III", entry, 36)) for entry in entries]
        yield XetFile(_hex(head), _hex(next(records)), terms)


def _hex(record):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", record))
