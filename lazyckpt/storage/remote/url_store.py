"""A folder or a file at an fsspec URL, written in place.

A whole output cannot be renamed there, so it is kept from loading instead. The files by which a loader finds a model
wait in the staging folder until all others have arrived. That folder also holds the claim, the journal, and the list
of the paths that the job writes. No other object is ever deleted.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from lazyckpt.errors import LazyCkptError, RefusedError, some
from lazyckpt.storage import checksum, finished, splits
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.folder import STAGING_SUFFIX, Folder
from lazyckpt.storage.journal import Journal, Log
from lazyckpt.storage.remote import ordering
from lazyckpt.storage.remote.claim import Claim
from lazyckpt.storage.remote.opening import open_client
from lazyckpt.storage.remote.url import UNFINISHED, FileInfo, UrlClient, UrlFile, UrlFolder
from lazyckpt.storage.remote.url_sinks import PART_BYTES, TAG, StreamSink, Upload, WholeSink
from lazyckpt.storage.sink import Receipt, Sink, UploadSlots
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource
from lazyckpt.storage.store import Ability, Amendment, Contents, Leftovers, OccupiedError, Store, StoreNeeds, covers

_HEAD = "job"
_PATHS = "paths"
_LINE = "line-"
# A loader would take one of these for a part of the output beside it.
_PART_OF_A_MODEL = re.compile(
    r"[^/]*\.(safetensors|index\.json|jinja)|(\w+_)?config\.json|(tokenizer|zarr|channel_scaling)\.json"
)
_SMALL_FILES_AT_ONCE = 2
_STREAM_COPIES = 4  # Of a block, in fsspec's file object and in its request.
_CLIENT_MEMORY = 16 * MIB


class UrlStore(Store):
    """Writes to an fsspec URL, and publishes by writing the config and the index last."""

    lacks: ClassVar[Mapping[Ability, str]] = {
        Ability.IN_PLACE: "This file is not written in order, so it cannot stream to a URL. Save it, then upload.",
        Ability.AMENDS: "A lone safetensors file gets its checksum last, which of all URLs only s3:// allows. "
        "Write a folder.",
    }
    journal_seconds: float = 0
    """For how long after a write to the journal further ranges are gathered, to be recorded in one request."""
    _LOCAL: ClassVar[tuple[str, ...]] = ("_journal", "_own", "_streams", "_small_files")
    """The attributes that a copy on another machine does not get."""

    def __init__(self, destination: Destination, *, single_file: bool) -> None:
        self._client = client = open_client(str(destination.location), around_file=single_file)
        client.refuse_wildcards()
        self.label = self.address = f"{client.label}/{client.file_name}" if single_file else client.label
        self._staging = f".{client.file_name}{STAGING_SUFFIX}" if single_file else STAGING_SUFFIX
        self._published_last: Sequence[str] = ()
        self.kept_at = client.label if not single_file else f"{client.label}/{self._staging}"
        self._overwrite = destination.overwrite
        self._claim = Claim(client, self._staging, self.label)
        self._own: set[str] = {self._staging}
        """The files and folders that this job or an unfinished one before it may have written."""
        self._writing = False
        """Whether writing has begun, and the output is not yet published."""
        self._init_local_state()

    def _init_local_state(self) -> None:
        self._streams = UploadSlots(1)
        self._small_files = UploadSlots(_SMALL_FILES_AT_ONCE)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._LOCAL}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._init_local_state()

    def protect_inputs(self, sources: Iterable[ByteSource]) -> None:
        for source in sources:
            if not isinstance(source, UrlFile):
                continue
            is_within_input = not source.client.file_name and self.label.startswith(f"{source.client.label}/")
            if is_within_input or f"{source.label}/".startswith(f"{self.label}/"):
                raise RefusedError(
                    f"{self.label} overlaps {source.client.label}, an input of this job. Write elsewhere."
                )

    def needs(self, sizes: Mapping[str, int]) -> StoreNeeds:
        largest = max(sizes.values(), default=0)
        memory = _CLIENT_MEMORY + 2 * _SMALL_FILES_AT_ONCE * min(largest, PART_BYTES)
        if largest > PART_BYTES:
            memory += ordering.MEMORY + self._stream_memory(largest)
        return StoreNeeds(memory)

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        self._published_last = contents.published_last
        self._client.refuse_missing_bucket()
        names = [name for name in self._listing() if not self._claim.is_claim(name)]
        if names and self._staged(_HEAD) not in names:
            raise self._occupied(names)
        if not names:  # Otherwise `claim` looks, once it knows which files the unfinished job wrote.
            self._refuse_wrong_pair(contents)

    def holds(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        if not receipts or len(self._intact(receipts, contents, lambda path: path)) < len(receipts):
            return None
        return self.label

    def claim(self, job: str | None, contents: Contents) -> Journal:
        self._claim.take(job, overwrite=self._overwrite)
        self.check([], contents)
        self._journal = Journal(_ObjectLog(self._client, self._staging, self._claim, self.journal_seconds))
        self._own |= self._earlier_paths(contents)
        if job is None or self._journal.job != job:
            self._refuse_complete(contents.placeholders)
        self._refuse_mixing(contents)
        self._refuse_wrong_pair(contents)
        return self._journal

    def recover(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        location = self.holds(receipts, contents)
        if location:
            self._remove_staging()
        return location

    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        return self._intact(receipts, contents, self._name_for)

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:
        self._own.update(contents.footprint)
        self._client.write(self._staged(_PATHS), json.dumps(sorted(self._own)).encode())
        self._writing = True
        # First, so that no reader trusts a mark of completion while objects go.
        marks = contents.placeholders or {self._staged(UNFINISHED): b""}
        for path, data in marks.items():
            self._client.write(path, data)
        wanted = {self._staged(_HEAD), self._staged(_PATHS), *marks, *self._also_wanted()}
        for receipt in kept:
            wanted.update(map(self._name_for, contents.stored_paths(receipt)))
        unwanted = [name for name in self._own_objects() if not covers(wanted, name)]
        self._client.remove([name for name in unwanted if name in self._published_last])
        self._client.remove([name for name in unwanted if name not in self._published_last])

    def publish(self, receipts: Sequence[Receipt]) -> str:
        self._writing = False
        self._journal.mark_publishing()  # As every durable line, it confirms the claim.
        for path in self._published_last:
            self._client.copy(self._name_for(path), path)
        self._remove_staging()
        return self.label

    def release(self, *, published: bool, keep_progress: bool) -> None:
        if self._writing and not keep_progress:
            with contextlib.suppress(LazyCkptError):
                self._claim.confirm()
                self._client.remove([name for name in self._own_objects() if not covers({self._staging}, name)])
                self._empty_staging()
        with contextlib.suppress(LazyCkptError):
            self._claim.give_up()

    def create(self, path: str, size: int) -> Sink:
        return self._open(path, size, in_ranges=False)

    def reopen(self, path: str, size: int, *, in_order: bool = True) -> Sink:
        return self._open(path, size, in_ranges=True)

    def put(self, path: str, data: bytes | memoryview) -> Receipt:
        self._claim.confirm_recently()
        self._client.write(self._name_for(path), bytes(data))
        return Receipt(path, len(data), checksum.crc32(data))

    def published(self) -> Folder:
        return UrlFolder(self._client, self._client.listing())

    def amend(self, amendment: Amendment) -> None:
        for path, data in amendment(self.published()).items():
            self._client.write(path, data)

    def leave_mark(self, mark: str) -> None:
        self._client.write(self._staged(mark), b"")

    def check_access(self, mark: str) -> None:
        if self._staged(mark) not in self._client.listing(self._staging):
            raise RefusedError(f"it cannot write to {self.label}. Use a URL that names one place for all machines.")
        self._client.write(self._staged(mark), b"")

    # What a store that can resume an upload does differently

    def _stream_memory(self, size: int) -> int:
        return _STREAM_COPIES * PART_BYTES

    def _stream(self, upload: Upload, *, in_ranges: bool) -> Sink:
        return StreamSink(upload, temporary=self._staged(f"upload-{os.urandom(8).hex()}"))

    def _also_wanted(self) -> Collection[str]:
        return ()

    def _empty_staging(self) -> None:
        """Deletes the staging folder. The journal goes last, so that a rerun still recognises its own output."""
        head = self._staged(_HEAD)
        staged = self._client.listing(self._staging)
        self._client.remove([name for name in staged if name != head and not self._claim.is_claim(name)])
        self._claim.give_up()
        self._client.remove([head])
        self._client.remove([self._staging])

    # The rest

    def _open(self, path: str, size: int, *, in_ranges: bool) -> Sink:
        """Opens an output file for uploading to the URL. It blocks while too many other files are being uploaded."""
        is_small = size <= PART_BYTES

        def make_sink(release: Callable[[], None]) -> Sink:
            upload = Upload(self._client, path, self._name_for(path), size, release, self._claim.confirm)
            return WholeSink(upload) if is_small else self._stream(upload, in_ranges=in_ranges)

        return (self._small_files if is_small else self._streams).open_sink(make_sink)

    def _staged(self, name: str) -> str:
        return f"{self._staging}/{name}"

    def _name_for(self, path: str) -> str:
        """The object name to write `path` to: a staged one for configs and indexes, which are published last."""
        return self._staged(f"waiting/{path}") if path in self._published_last else path

    def _is_at_destination(self, name: str) -> bool:
        """Whether an object is part of this output or its staging folder, and not an unrelated file beside it."""
        file_name = self._client.file_name
        if not file_name or name in self._published_last:
            return True
        return splits.whole_name(name) == file_name or covers(self._own, name)

    def _listing(self) -> dict[str, FileInfo]:
        if not self._client.file_name:
            return self._client.listing()
        beside = self._client.listing(deep=False) | self._client.listing(self._staging)
        own = {name: listed for name, listed in beside.items() if self._is_at_destination(name)}
        return own | self._client.listing(self._client.file_name)

    def _own_objects(self) -> list[str]:
        return [name for name in self._listing() if covers(self._own, name) and not self._claim.is_claim(name)]

    def _earlier_paths(self, contents: Contents) -> set[str]:
        """The paths that an interrupted job may have written at this URL, from the list or the journal that it left."""
        with contextlib.suppress(ValueError, TypeError):
            return set(map(str, json.loads(self._client.read_small(self._staged(_PATHS)))))
        receipts = [*self._journal.receipts(), *self._journal.closing.values()]
        # A batch of zarr arrays has their paths as its details.
        named = {name for receipt in receipts for name in (receipt.path, *receipt.details)}
        return {*named, *contents.footprint}

    def _refuse_mixing(self, contents: Contents) -> None:
        """Refuses a destination with foreign files that the job would overwrite, or that a loader would mix in."""
        footprint = set(contents.footprint)
        others = [name for name in self._listing() if not covers(self._own, name)]
        if clashes := [name for name in others if covers(footprint, name) or _PART_OF_A_MODEL.fullmatch(name)]:
            raise RefusedError(
                f"{self.label} holds {some(sorted(clashes))}, which no unfinished job wrote there. "
                "Move that away, or choose another destination."
            )

    def _refuse_wrong_pair(self, contents: Contents) -> None:
        if self._client.file_name:
            splits.refuse_wrong_pair(
                contents.sizes, lambda: self._client.listing(deep=False).keys() - self._own, self.label
            )

    def _intact(self, receipts: Sequence[Receipt], contents: Contents, name_for: Callable[[str], str]) -> list[Receipt]:
        if not receipts:
            return []
        listing = self._listing()
        stored = UrlFolder(self._client, listing)
        leftovers = Leftovers(lambda path: stored.file(name_for(path)), stored.file, stored.names)

        def is_intact(receipt: Receipt) -> bool:
            listed = listing.get(name_for(receipt.path))
            if listed and listed.tag and (listed.size, listed.tag) == (receipt.size, receipt.details.get(TAG)):
                return True
            return contents.is_intact(receipt, leftovers)

        return list(filter(is_intact, receipts))

    def _remove_staging(self) -> None:
        """Finishes publishing: removes the unfinished marker, saves the journal, and deletes the staging folder."""
        self._client.remove([self._staged(UNFINISHED)])
        self._client.write(self._staged(_HEAD), self._journal.text())
        finished.remember(self.address, self._journal)
        self._empty_staging()

    def _refuse_complete(self, placeholders: Mapping[str, bytes]) -> None:
        """Refuses a destination that holds another job's complete output, even if its journal is still there."""
        listing = self._listing()
        if self._staged(UNFINISHED) in listing:
            return
        folder = UrlFolder(self._client, listing)
        for path, data in placeholders.items():
            if path in listing and listing[path].size == len(data) and _all_bytes(folder.file(path)) == data:
                return
        if any(not covers({self._staging}, name) for name in listing):
            raise self._occupied(listing)

    def _occupied(self, names: Iterable[str]) -> RefusedError:
        return OccupiedError(
            f"{self.label} already holds {some(sorted(name or 'a file' for name in names))}. A URL cannot be replaced "
            "in one step, so overwrite does not apply: choose another destination, or delete this one yourself."
        )


class _ObjectLog(Log):
    """A resume journal in an object store. Objects cannot be appended to, so added lines go into a new object."""

    def __init__(self, client: UrlClient, staging: str, claim: Claim, gathering_seconds: float) -> None:
        self.folder = f"{client.label}/{staging}"
        self._claim = claim
        self._client = client
        self._staging = staging
        self._head = f"{staging}/{_HEAD}"
        self._line_count = 0
        self._gathering_seconds = gathering_seconds
        self._gathered = b""
        self._next_write = 0.0

    def read(self) -> bytes:
        listing = self._client.listing(self._staging)
        if self._head not in listing:
            return b""
        names = [self._head]
        while self._next_name() in listing:
            names.append(self._next_name())
            self._line_count += 1
        return b"".join(UrlFolder(self._client, listing).read_each(names, _all_bytes))

    def replace(self, lines: bytes) -> None:
        self._claim.confirm()
        start = f"{self._staging}/{_LINE}"
        self._client.remove([name for name in self._client.listing(self._staging) if name.startswith(start)])
        self._client.write(self._head, lines)
        self._line_count = 0
        self._gathered = b""

    def append(self, line: bytes, *, durable: bool) -> None:
        if durable:
            self._claim.confirm()
        elif time.monotonic() < self._next_write:
            self._gathered += line
            return
        else:
            self._claim.confirm_recently()
        self._client.write(self._next_name(), self._gathered + line)
        self._line_count += 1
        self._gathered = b""
        self._next_write = time.monotonic() + self._gathering_seconds

    def _next_name(self) -> str:
        return f"{self._staging}/{_LINE}{self._line_count:07d}"


def _all_bytes(source: ByteSource) -> bytes:
    return source.read(0, source.size)
