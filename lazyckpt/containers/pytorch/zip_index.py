"""Indexes a zip from its central directory, so that a member can be read in place."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from lazyckpt.containers.members import Member, ReadAhead
from lazyckpt.containers.safetensors_header import MAX_TENSORS
from lazyckpt.errors import RefusedError
from lazyckpt.storage.checksum import crc32
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.source import ByteSource

MAX_DIRECTORY_BYTES = 512 * MIB

# Each gives the signature and the fields that are used, after PKWARE's APPNOTE.TXT, section 4.3.
_LOCAL = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s6xHIIH")
_END_64 = struct.Struct("<4s28xQQQ")
_LOCATOR_BYTES = 20
_LOCAL_CRC, _CENTRAL_CRC = 14, 16
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_IN_EXTRA = 0xFFFFFFFF
_TAIL, _LONGEST_TAIL = 4 * KIB, 65 * KIB


class Entry(NamedTuple):
    header: int
    """Where the local header lies."""
    listing: int
    """Where the entry lies in the central directory."""
    size: int
    crc: int
    flags: int
    compressed: bool


class ZipMember(Member):
    """Only its local header says where a member starts, so that is read when first needed, and not on opening."""

    def __init__(self, parent: ByteSource, name: str, entry: Entry, limit: int, header: bytes | None) -> None:
        super().__init__(parent, entry.header, entry.size, f"{parent.label}:{name}")
        self._entry, self._limit = entry, limit
        self._data_start = None if header is None else self._after(header)

    @property
    def start(self) -> int:
        if self._data_start is None:
            self._data_start = self._after(self.parent.read(self._entry.header, _LOCAL.size))
        return self._data_start

    def checksum_fields(self) -> list[tuple[int, bytes]]:
        """Where the zip repeats this member's CRC32, and what each place holds now."""
        entry, end = self._entry, self.start + self.size
        listed = entry.listing + _CENTRAL_CRC, entry.crc.to_bytes(4, "little")
        if not entry.flags & _HAS_DESCRIPTOR:
            return [listed, (entry.header + _LOCAL_CRC, self.parent.read(entry.header + _LOCAL_CRC, 4))]
        if end + 12 > self._limit:
            raise RefusedError(f"{self.label} is damaged: it lacks its data descriptor.")
        descriptor = self.parent.read(end, 8)
        return [listed, (end + 4, descriptor[4:]) if descriptor[:4] == b"PK\x07\x08" else (end, descriptor[:4])]

    def _after(self, header: bytes) -> int:
        signature, name_length, extra_length = _LOCAL.unpack(header)
        start: int = self._entry.header + _LOCAL.size + name_length + extra_length
        if signature != b"PK\x03\x04" or start + self.size > self._limit:
            raise RefusedError(f"{self.label} is damaged: it is not where the zip says. Download or copy it again.")
        return start


class ZipIndex:
    def __init__(self, reader: ReadAhead) -> None:
        self._reader, self._source = reader, reader.source
        start, size, count = self._find_directory()
        if size > MAX_DIRECTORY_BYTES or count > MAX_TENSORS:
            raise RefusedError(
                f"{self._source.label} lists {count} members in {size} bytes; "
                f"the limits are {MAX_TENSORS} and {MAX_DIRECTORY_BYTES}."
            )
        self.entries: dict[str, Entry] = {}
        try:
            for name, entry in _entries(reader.read(start, size), start):
                if self.entries.setdefault(name, entry) is not entry:
                    raise self._damaged(f"it lists {name} twice")
        except (struct.error, ValueError):
            raise self._damaged("its list of members is unreadable") from None
        headers = sorted(entry.header for entry in self.entries.values())
        self._limits = dict(zip(headers, [*headers[1:], start], strict=False))
        if len(self._limits) < len(headers) or (headers and headers[-1] > start):
            raise self._damaged("its members overlap")

    def member(self, name: str) -> ZipMember:
        if (entry := self.entries.get(name)) is None:
            raise self._damaged(f"it lacks {name}")
        if entry.compressed or entry.flags & _ENCRYPTED:
            raise RefusedError(
                f"{self._source.label}: {name} is compressed or encrypted, so it cannot be read in place. "
                "Unzip the file, and pack it again with `zip -0 -r`."
            )
        if entry.header + _LOCAL.size + entry.size > self._limits[entry.header]:
            raise self._damaged(f"{name} overlaps what follows it")
        header = self._reader.held(entry.header, _LOCAL.size)
        return ZipMember(self._source, name, entry, self._limits[entry.header], header)

    def read(self, name: str) -> bytes:
        if name in self.entries:
            self._reader.read(self.entries[name].header, _LOCAL.size)  # Brings a small member along.
        member = self.member(name)
        data = self._reader.read(member.start, member.size)
        if self.entries[name].crc not in (0, crc32(data)):  # torch can be told to leave checksums out.
            raise self._damaged(f"{name} fails its checksum")
        return data

    def _find_directory(self) -> tuple[int, int, int]:
        total = self._source.size
        for length in (min(total, _TAIL), min(total, _LONGEST_TAIL)):
            tail = self._reader.read(total - length, length)
            if (found := tail.rfind(b"PK\x05\x06", 0, max(0, length - _END.size + 4))) >= 0:
                break
        else:
            raise RefusedError(
                f"{self._source.label} is truncated: the zip's list of members is missing. Download or copy it again."
            )
        end = total - length + found
        _, count, size, start, _ = _END.unpack_from(tail, found)
        if (wide := end - _LOCATOR_BYTES - _END_64.size) >= 0:
            signature, *fields = _END_64.unpack(self._reader.read(wide, _END_64.size))
            if signature == b"PK\x06\x06":
                end, (count, size, start) = wide, fields
        if start + size != end:
            raise self._damaged("its list of members is not where it should be")
        return start, size, count

    def _damaged(self, problem: str) -> RefusedError:
        return RefusedError(f"{self._source.label} is damaged: {problem}. Download or copy it again.")


def _entries(directory: bytes, start: int) -> Iterator[tuple[str, Entry]]:
    position = 0
    while position < len(directory):
        signature, flags, method, crc, packed, size, *lengths, header = _CENTRAL.unpack_from(directory, position)
        if signature != b"PK\x01\x02":
            raise ValueError
        name_end = position + _CENTRAL.size + lengths[0]
        if _IN_EXTRA in (size, packed, header):
            size, packed, header = _widened(directory[name_end : name_end + lengths[1]], [size, packed, header])
        name = directory[position + _CENTRAL.size : name_end].decode(errors="replace")
        yield name, Entry(header, start + position, size, crc, flags, method != 0 or packed != size)
        position += _CENTRAL.size + sum(lengths)


def _widened(extra: bytes, values: list[int]) -> list[int]:
    """The zip64 field holds, in order, just those values that did not fit."""
    position = 0
    while True:
        kind, length = struct.unpack_from("<HH", extra, position)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{values.count(_IN_EXTRA)}Q", extra, position + 4))
            return [next(wide) if value == _IN_EXTRA else value for value in values]
        position += 4 + length
