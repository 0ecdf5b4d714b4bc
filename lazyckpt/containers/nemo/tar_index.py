"""Indexes an uncompressed tar, so that its files can be read in place.

`tarfile` decodes each header. Its own walk would trust a header's sizes, and take a truncated archive for a whole one.
The format: https://pubs.opengroup.org/onlinepubs/9699919799/utilities/pax.html
"""

import tarfile
from dataclasses import dataclass, field

from lazyckpt.containers.checks import refuse_broken_text
from lazyckpt.containers.members import Member, ReadAhead, inner_path
from lazyckpt.errors import RefusedError
from lazyckpt.storage.folder import MAX_FILES, is_clutter
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.source import ByteSource

BLOCK = tarfile.BLOCKSIZE
MAX_EXTENDED_HEADER = MIB
_MOST_HEADERS = 3 * MAX_FILES  # An entry may take three.
# Headers that only say more about the entry after them.
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


@dataclass
class TarIndex:
    """The files and links in a tar archive by path, and where the archive ends."""

    files: dict[str, Member] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    """The names that occur more than once. The last entry counts, as it does when the archive is unpacked."""
    last: tuple[str, int] = ("", 0)
    """The last entry's path, and where its headers start."""
    end: int = 0
    """The offset of the tar's closing blocks."""


def read_tar(source: ByteSource) -> TarIndex:
    """Indexes a tar by its headers. Refuses an archive that ends before its closing blocks."""
    reader = ReadAhead(source, 64 * KIB if source.remote else 4 * KIB)
    index = TarIndex()
    extended: dict[str, str] = {}  # What extension headers have said of the next entry.
    position = 0
    for _ in range(_MOST_HEADERS):
        block = reader.read(position, BLOCK)
        if not any(block):
            if any(reader.read(position, min(2 * BLOCK, source.size - position))):
                raise _damaged(source, position)
            return index
        start = position + BLOCK
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            size = _data_size(header, extended)
            if header.type in _EXTENSIONS:
                extended |= _extension(header.type, reader.read(start, size))
        except (tarfile.HeaderError, ValueError):
            raise _damaged(source, position) from None
        padding = -size % BLOCK
        position = start + size + padding
        if header.type not in _EXTENSIONS:
            _add(index, source, header, extended, start, size)
            index.end = position
            extended = {}
    raise RefusedError(f"{source.label} has more than {_MOST_HEADERS} headers, which is the limit.")


def _data_size(header: tarfile.TarInfo, extended: dict[str, str]) -> int:
    """The bytes that follow a header, before padding. Raises ValueError for a size that cannot be."""
    if header.type in _EXTENSIONS:
        if not 0 <= header.size <= MAX_EXTENDED_HEADER:
            raise ValueError
        return header.size
    size = int(extended.get("size", header.size))
    if size < 0:
        raise ValueError
    if header.isdir() or header.islnk() or header.issym():
        return 0
    return size


def _add(
    index: TarIndex, source: ByteSource, header: tarfile.TarInfo, extended: dict[str, str], start: int, size: int
) -> None:
    path = inner_path(extended.get("path", header.name), source.label)
    refuse_broken_text(path, source.label)
    index.last = path, index.end
    if header.type == tarfile.GNUTYPE_SPARSE or any(key.startswith("GNU.sparse") for key in extended):
        raise RefusedError(f"{source.label} holds {path} as a sparse file. Unpack it, and open the folder.")
    if start + size > source.size:
        raise RefusedError(
            f"{source.label} is truncated: {path} ends at byte {start + size}, and the file has {source.size}. "
            "Download or copy it again."
        )
    if header.isdir() or path == "." or any(map(is_clutter, path.split("/"))):
        return
    if index.files.pop(path, None):
        index.replaced.append(path)
    if header.isreg():
        index.files[path] = Member(source, start, size, f"{source.label}:{path}")
    else:
        index.links.append(path)


def _extension(kind: bytes, data: bytes) -> dict[str, str]:
    """Parses a tar's PAX or GNU long-name header into the fields, such as `path`, that it sets for the next file."""
    if kind == tarfile.GNUTYPE_LONGNAME:
        return {"path": data.partition(b"\0")[0].decode(errors="surrogateescape")}
    if kind != tarfile.XHDTYPE:
        return {}
    records = {}
    position = 0
    while position < len(data):  # Each is "LENGTH KEY=VALUE\n".
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if not space < end <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : end - 1].decode(errors="surrogateescape").partition("=")
        records[key] = value
        position = end
    return records


def _damaged(source: ByteSource, position: int) -> RefusedError:
    return RefusedError(f"{source.label} is damaged: byte {position} starts no tar header. Download or copy it again.")
