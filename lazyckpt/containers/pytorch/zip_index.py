"""Finds the members of a zip, so that each can be read in place.

`zipfile` parses the central directory. It does not say where a member's data and checksums lie, so
those follow from section 4.3 of https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT
"""

import os
import struct
import zipfile
from itertools import pairwise
from typing import NamedTuple

from lazyckpt.containers.checks import MAX_TENSORS
from lazyckpt.containers.members import Member, ReadAhead
from lazyckpt.errors import RefusedError
from lazyckpt.storage.checksum import crc32
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.source import ByteSource

MAX_DIRECTORY_BYTES = 512 * MIB
_TAIL_BYTES = 4 * KIB  # Holds the end records, and the whole directory of a small zip.

# A local header: its signature, then the lengths of the name and the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_SIGNATURE = b"PK\x03\x04"
_LOCAL_CRC_OFFSET = 14
# A listing in the central directory, which its name, extra field and comment follow.
_LISTING_BYTES = 46
_LISTING_CRC_OFFSET = 16
# A data descriptor follows the data. It starts with the CRC32, or with a signature and then that.
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_LEAST_DESCRIPTOR_BYTES = 12

# Bits of a listing's flags.
_ENCRYPTED = 1 << 0
_HAS_DESCRIPTOR = 1 << 3
_UTF8_NAME = 1 << 11


class ZipEntry(NamedTuple):
    """One member's offsets, size and CRC32, from a zip's central directory."""

    header_offset: int
    listing_offset: int
    limit: int
    """The offset at which the next member, or the central directory, starts."""
    size: int
    crc: int
    has_descriptor: bool
    is_plain: bool
    """Whether the member is neither compressed nor encrypted."""

    @property
    def overlaps_next(self) -> bool:
        return self.header_offset + _LOCAL_HEADER.size + self.size > self.limit


class ZipMember(Member):
    """A zip member as a byte source. Its start is read from its local header on first use, unless given."""

    def __init__(self, parent: ByteSource, name: str, entry: ZipEntry, header: bytes | None) -> None:
        super().__init__(parent, entry.header_offset, entry.size, f"{parent.label}:{name}")
        self._entry = entry
        self._data_start = None if header is None else self._start_after(header)

    @property
    def start(self) -> int:
        if self._data_start is None:
            header = self.parent.read(self._entry.header_offset, _LOCAL_HEADER.size)
            self._data_start = self._start_after(header)
        return self._data_start

    def checksum_fields(self) -> list[tuple[int, bytes]]:
        """The two offsets at which the zip records this member's CRC32, each with its present bytes."""
        entry = self._entry
        in_directory = entry.listing_offset + _LISTING_CRC_OFFSET, entry.crc.to_bytes(4, "little")
        return [in_directory, self._local_checksum_field()]

    def _local_checksum_field(self) -> tuple[int, bytes]:
        end = self.start + self.size
        if not self._entry.has_descriptor:
            offset = self._entry.header_offset + _LOCAL_CRC_OFFSET
            return offset, self.parent.read(offset, 4)
        if end + _LEAST_DESCRIPTOR_BYTES > self._entry.limit:
            raise RefusedError(f"{self.label} is damaged: it lacks its data descriptor.")
        descriptor = self.parent.read(end, 8)
        if descriptor.startswith(_DESCRIPTOR_SIGNATURE):
            return end + 4, descriptor[4:]
        return end, descriptor[:4]

    def _start_after(self, header: bytes) -> int:
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start: int = self._entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if signature != _LOCAL_SIGNATURE or start + self.size > self._entry.limit:
            raise _damaged(self, "it is not where the zip says")
        return start


class ZipIndex:
    """A zip's members by name. Refuses a directory whose members repeat or overlap."""

    def __init__(self, reader: ReadAhead) -> None:
        self._reader = reader
        self._source = reader.source
        self.entries = _checked_entries(reader.source, *_read_directory(reader))

    def member(self, name: str) -> ZipMember:
        """Opens the zip member `name` as a byte source, without reading its data."""
        entry = self.entries.get(name)
        if entry is None:
            raise _damaged(self._source, f"it lacks {name}")
        if not entry.is_plain:
            raise RefusedError(
                f"{self._source.label}: {name} is compressed or encrypted, so it cannot be read in place. "
                "Unzip the file, and pack it again with `zip -0 -r`."
            )
        if entry.overlaps_next:
            raise _damaged(self._source, f"{name} overlaps what follows it")
        header = self._reader.held(entry.header_offset, _LOCAL_HEADER.size)
        return ZipMember(self._source, name, entry, header)

    def readable_sizes(self, folder: str) -> dict[str, int]:
        """The size of each member in `folder` that can be read in place, by its name there."""
        return {
            name.removeprefix(folder): entry.size
            for name, entry in self.entries.items()
            if name.startswith(folder) and entry.is_plain and not entry.overlaps_next
        }

    def read(self, name: str) -> bytes:
        """Reads a whole zip member, and checks it against its CRC32."""
        if entry := self.entries.get(name):
            # Reading ahead from the header brings a small member along in the same request.
            self._reader.read(entry.header_offset, _LOCAL_HEADER.size)
        member = self.member(name)
        data = self._reader.read(member.start, member.size)
        if self.entries[name].crc not in (0, crc32(data)):  # torch can be told to leave checksums out.
            raise _damaged(self._source, f"{name} fails its checksum")
        return data


class _DirectoryFile:
    """The file object from which `zipfile` reads a directory. It bounds what a damaged one can ask for."""

    def __init__(self, reader: ReadAhead) -> None:
        self._reader = reader
        self._size = reader.source.size
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise OSError("cannot seek before the start")
        self._position = origins[whence] + offset
        return self._position

    def read(self, length: int = -1) -> bytes:
        remaining = max(0, self._size - self._position)
        if not 0 <= length <= remaining:
            length = remaining
        if length > MAX_DIRECTORY_BYTES:
            raise RefusedError(
                f"{self._reader.source.label} lists its members in {length} bytes; the limit is {MAX_DIRECTORY_BYTES}."
            )
        data = self._reader.read(self._position, length) if length else b""
        self._position += length
        return data


def _read_directory(reader: ReadAhead) -> tuple[list[zipfile.ZipInfo], int]:
    """Reads the central directory. Returns its entries in stored order, and the offset of the first."""
    source = reader.source
    # `zipfile` walks backwards from the end in small reads, each of which could be a request.
    tail_bytes = min(source.size, _TAIL_BYTES)
    reader.read(source.size - tail_bytes, tail_bytes)
    file = _DirectoryFile(reader)
    try:
        if not zipfile.is_zipfile(file):
            raise RefusedError(
                f"{source.label} is truncated: the zip's list of members is missing. Download or copy it again."
            )
        with zipfile.ZipFile(file) as archive:
            return archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise _damaged(source, f"its list of members is unreadable ({error})") from error


def _checked_entries(source: ByteSource, listings: list[zipfile.ZipInfo], directory_offset: int) -> dict[str, ZipEntry]:
    if len(listings) > MAX_TENSORS:
        raise RefusedError(f"{source.label} lists {len(listings)} members; the limit is {MAX_TENSORS}.")
    headers = sorted(listing.header_offset for listing in listings)
    # `zipfile` takes a misplaced directory to mean that bytes precede the zip, and shifts every offset.
    if headers and headers[0] != 0:
        raise _damaged(source, "its list of members is not where it should be")
    limits = dict(pairwise([*headers, directory_offset]))
    if len(limits) < len(headers) or (headers and headers[-1] > directory_offset):
        raise _damaged(source, "its members overlap")

    entries = {}
    listing_offset = directory_offset
    for listing in listings:
        if listing.orig_filename in entries:
            raise _damaged(source, f"it lists {listing.orig_filename} twice")
        is_stored = listing.compress_type == zipfile.ZIP_STORED and listing.compress_size == listing.file_size
        entries[listing.orig_filename] = ZipEntry(
            header_offset=listing.header_offset,
            listing_offset=listing_offset,
            limit=limits[listing.header_offset],
            size=listing.file_size,
            crc=listing.CRC,
            has_descriptor=bool(listing.flag_bits & _HAS_DESCRIPTOR),
            is_plain=is_stored and not listing.flag_bits & _ENCRYPTED,
        )
        listing_offset += _listing_bytes(listing)
    return entries


def _listing_bytes(listing: zipfile.ZipInfo) -> int:
    encoding = "utf-8" if listing.flag_bits & _UTF8_NAME else "cp437"
    name = listing.orig_filename.encode(encoding)
    return _LISTING_BYTES + len(name) + len(listing.extra) + len(listing.comment)


def _damaged(source: ByteSource, problem: str) -> RefusedError:
    return RefusedError(f"{source.label} is damaged: {problem}. Download or copy it again.")
