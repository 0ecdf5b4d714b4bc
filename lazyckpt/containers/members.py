"""Reads the members of an archive, such as a zip or a tar, in place."""

import re
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from posixpath import normpath

from lazyckpt.errors import RefusedError
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.source import ByteSource


class Member(ByteSource):
    """A byte range of a larger file, such as one member of a tar or zip, read as a file of its own."""

    def __init__(self, parent: ByteSource, start: int, size: int, label: str) -> None:
        self.parent = parent
        self.size = size
        self.label = label
        self.remote = parent.remote
        self._start = start

    @property
    def start(self) -> int:
        """The offset of the member's first byte in `parent`."""
        return self._start

    @property
    def repo(self) -> str | None:
        return self.parent.repo

    @property
    def identity(self) -> str:
        return f"{self.parent.identity}[{self._start}+{self.size}]"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.parent.read_into(self.start + offset, buffer)

    def window(self, offset: int, length: int) -> AbstractContextManager[memoryview | None]:  # type: ignore[override]
        return self.parent.window(self.start + offset, length)

    def can_keep(self, length: int) -> bool:
        return self.parent.can_keep(length)

    def keep(self, offset: int, length: int) -> None:
        self.parent.keep(self.start + offset, length)


class MemberFolder(Folder):
    """A virtual folder made from a dict of open files, such as the members of a tar archive."""

    def __init__(self, label: str, origin: Mapping[str, str], files: Mapping[str, ByteSource]) -> None:
        self.label = label
        self.origin = origin
        self.names = sorted(files)
        self._files = files

    def file(self, name: str) -> ByteSource:
        return self._files[name]


class ReadAhead:
    """Serves a parser's many small reads from a few larger ones, since each may be a network request."""

    def __init__(self, source: ByteSource, ahead: int) -> None:
        self.source = source
        self._ahead = ahead
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=4)

    def held(self, offset: int, length: int) -> bytes | None:
        """Returns a byte range from the read-ahead buffer, or None if it is not buffered."""
        for start, block in self._blocks:
            if start <= offset and offset + length <= start + len(block):
                return block[offset - start : offset - start + length]
        return None

    def read(self, offset: int, length: int) -> bytes:
        if (data := self.held(offset, length)) is not None:
            return data
        ahead = min(self._ahead, self.source.size - offset)
        block = self.source.read(offset, max(length, ahead))
        if length <= self._ahead:
            self._blocks.append((offset, block))
        return block[:length]


def inner_path(written: str, label: str) -> str:
    """Normalizes a relative path found in an index or archive. Refuses a path that leads outside its folder."""
    path = normpath(written.replace("\\", "/"))
    is_absolute = re.match(r"([A-Za-z]:)?/", path)
    if is_absolute or path.split("/")[0] == ".." or "\0" in path:
        raise RefusedError(f"{label} names {written}, which is outside its folder.")
    return path
