"""A folder at an fsspec URL, written in place.

Nothing there can be staged or renamed, so readers go by the container's own mark of completion. Until
the output is whole, the folder `.lazyckpt-partial` within it holds the journal.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from lazyckpt.errors import LazyCkptError, RefusedError, some
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.folder import STAGING_SUFFIX
from lazyckpt.storage.journal import Journal, Log
from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.source import ByteSource
from lazyckpt.storage.store import Ability, Contents, Leftovers, OccupiedError, Store, covers
from lazyckpt.storage.url import UrlFolder, UrlPlace

_JOURNAL_HEAD = f"{STAGING_SUFFIX}/job"
_JOURNAL_LINE = f"{STAGING_SUFFIX}/line-"
_ONLY_ZARR = "Only a zarr store can be written to a URL. End it in .zarr, or name a local path."


class UrlStore(Store):
    lacks: ClassVar[Mapping[Ability, str]] = {Ability.LARGE_FILES: _ONLY_ZARR, Ability.IN_PLACE: _ONLY_ZARR}

    def __init__(self, destination: Destination, single_file: bool) -> None:
        self._place = UrlPlace(str(destination.location))
        self._place.refuse_wildcards()
        self.label = self.address = self._place.label
        self._writing = False
        """Whether all that lies at the URL is this run's."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_journal"}

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        names = self._place.listing()
        if names and _JOURNAL_HEAD not in names:
            raise self._occupied(names)

    def holds(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        if not receipts or len(self.surviving(receipts, contents)) < len(receipts):
            return None
        return self.label

    def claim(self, job: str | None, contents: Contents) -> Journal:
        self.check([], contents)
        self._journal = Journal(_ObjectLog(self._place))
        if job is None or self._journal.job != job:
            self._refuse_complete(contents.placeholders)
        return self._journal

    def recover(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        location = self.holds(receipts, contents)
        if location:
            self._remove_journal()
        return location

    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        if not receipts:
            return []
        folder = UrlFolder(self._place, self._place.listing())
        leftovers = Leftovers(folder, folder.file)
        return [receipt for receipt in receipts if contents.is_intact(receipt, leftovers)]

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:
        self._writing = True
        # First, so that no reader trusts a mark of completion while objects go.
        for path, data in contents.placeholders.items():
            self._place.write(path, data)
        wanted = {_JOURNAL_HEAD, *contents.placeholders}
        for receipt in kept:
            wanted.update(contents.stored_paths(receipt))
        self._place.remove([name for name in self._place.listing() if not covers(wanted, name)])

    def publish(self, receipts: Sequence[Receipt]) -> str:
        self._writing = False
        self._journal.mark_publishing()
        self._remove_journal()
        return self.label

    def release(self, published: bool, keep_progress: bool) -> None:
        if self._writing and not keep_progress:
            with contextlib.suppress(LazyCkptError):
                self._place.remove(self._place.listing().keys() - {_JOURNAL_HEAD})
                self._place.remove([STAGING_SUFFIX])

    def create(self, path: str, size: int) -> Sink:
        return _ObjectSink(self._place, path, size)

    def leave_mark(self, mark: str) -> None:
        self._place.write(f"{STAGING_SUFFIX}/{mark}", b"")

    def check_access(self, mark: str) -> None:
        if f"{STAGING_SUFFIX}/{mark}" not in self._place.listing(STAGING_SUFFIX):
            raise RefusedError(f"it cannot write to {self.label}. Use a URL that names one place for all machines.")

    def _remove_journal(self) -> None:
        """The head goes last: until then, a rerun can tell that this output is its own."""
        self._place.remove(self._place.listing(STAGING_SUFFIX).keys() - {_JOURNAL_HEAD})
        self._place.remove([STAGING_SUFFIX])

    def _refuse_complete(self, placeholders: Mapping[str, bytes]) -> None:
        """Another job that has replaced its placeholders is complete, even if its journal is still there."""
        listing = self._place.listing()
        folder = UrlFolder(self._place, listing)
        for path, data in placeholders.items():
            if path in listing and (listing[path][0] != len(data) or _all_bytes(folder.file(path)) != data):
                raise self._occupied(listing)

    def _occupied(self, names: Iterable[str]) -> RefusedError:
        return OccupiedError(
            f"{self.label} already holds {some(sorted(names))}. A URL cannot be replaced in one step, so overwrite "
            "does not apply: choose another destination, or delete this one yourself."
        )


class _ObjectLog(Log):
    """An object cannot be added to, so each line after the head is an object of its own."""

    def __init__(self, place: UrlPlace) -> None:
        self.folder = place.label
        self._place = place
        self._line_count = 0

    def read(self) -> bytes:
        listing = self._place.listing(STAGING_SUFFIX)
        if _JOURNAL_HEAD not in listing:
            return b""
        names = [_JOURNAL_HEAD]
        while self._next_name() in listing:
            names.append(self._next_name())
            self._line_count += 1
        return b"".join(UrlFolder(self._place, listing).read_each(names, _all_bytes))

    def replace(self, lines: bytes) -> None:
        self._place.remove(self._place.listing(STAGING_SUFFIX).keys() - {_JOURNAL_HEAD})
        self._place.write(_JOURNAL_HEAD, lines)
        self._line_count = 0

    def append(self, line: bytes, durable: bool) -> None:
        self._place.write(self._next_name(), line)
        self._line_count += 1

    def _next_name(self) -> str:
        return f"{_JOURNAL_LINE}{self._line_count:07d}"


class _ObjectSink(Sink):
    """For `put`, which writes an object in one piece."""

    def __init__(self, place: UrlPlace, path: str, size: int) -> None:
        self._place = place
        self._path = path
        self._size = size

    def write(self, offset: int, data: memoryview) -> None:
        assert (offset, len(data)) == (0, self._size)
        self._place.write(self._path, bytes(data))

    def finish(self, crc32: int, /) -> Receipt:
        return Receipt(self._path, self._size, crc32)

    def abort(self) -> None:
        """An object without a receipt is written again."""


def _all_bytes(source: ByteSource) -> bytes:
    return source.read(0, source.size)
