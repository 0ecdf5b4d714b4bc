"""A folder or a file on S3. Unlike at other URLs, a file resumes from the parts that have arrived."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from lazyckpt.errors import LazyCkptError, RefusedError, some
from lazyckpt.storage import log, splits
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.remote.s3 import S3Client
from lazyckpt.storage.remote.s3_upload import (
    CONNECTIONS,
    LARGEST_PART,
    MOST_CONNECTIONS,
    MOST_PARTS,
    EarlierUpload,
    MultipartSink,
    PartBuffers,
    Sent,
    checksum_of_tags,
    part_size,
)
from lazyckpt.storage.remote.url_sinks import Upload
from lazyckpt.storage.remote.url_store import UrlStore
from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.store import Ability, Contents, StoreNeeds, covers

_CAP_FOR_FEWEST_CONNECTIONS = 512 * MIB  # Half of any more goes to further ones.
_JOURNAL_SECONDS = 2


class S3Store(UrlStore):
    """Writes to S3 in multipart uploads, which a later run can resume."""

    lacks: ClassVar[Mapping[Ability, str]] = {Ability.IN_PLACE: UrlStore.lacks[Ability.IN_PLACE]}
    _client: S3Client
    _LOCAL = (*UrlStore._LOCAL, "_parts")

    def __init__(self, destination: Destination, *, single_file: bool) -> None:
        self._further_memory = 0
        """How much memory may go to parts beyond the first `CONNECTIONS`."""
        super().__init__(destination, single_file=single_file)
        self._resumable: dict[str, EarlierUpload] = {}
        """For each path, the parts that an earlier run uploaded."""
        self._is_same_job = False
        """Whether the unfinished work at the destination is this job's."""

    def _init_local_state(self) -> None:
        super()._init_local_state()
        self._parts = PartBuffers(self._further_memory)

    def scale_to(self, memory: int) -> None:
        self._further_memory = max(0, memory - _CAP_FOR_FEWEST_CONNECTIONS) // 2
        self._parts = PartBuffers(self._further_memory)
        # A request for each range would hold up the threads that feed many connections. Fewer gain nothing by
        # gathering, and a kill would cost them more.
        has_all_connections = self._further_memory >= (MOST_CONNECTIONS - CONNECTIONS) * part_size(0)
        self.journal_seconds = _JOURNAL_SECONDS if has_all_connections else 0

    def needs(self, sizes: Mapping[str, int]) -> StoreNeeds:
        parts = sum(-(-size // part_size(size)) for size in sizes.values() if size > part_size(size))
        further_parts = max(0, min(parts, MOST_CONNECTIONS) - CONNECTIONS)
        spare = min(self._further_memory, further_parts * part_size(max(sizes.values(), default=0)))
        return StoreNeeds(super().needs(sizes).memory + spare, spare=spare)

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        if oversized := [path for path, size in contents.sizes.items() if part_size(size) > LARGEST_PART]:
            raise RefusedError(f"S3 takes a file in {MOST_PARTS} parts of 5 GiB, and {some(oversized)} is larger.")
        super().check(inputs, contents)

    def claim(self, job: str | None, contents: Contents) -> Journal:
        journal = super().claim(job, contents)
        self._is_same_job = job is not None and journal.job == job
        journal.ranges = {path: _arrived(receipts) for path, receipts in journal.ranges.items()}
        return journal

    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        ranges = [receipt for receipt in receipts if receipt.spans]
        for path, details in {receipt.path: receipt.details for receipt in ranges}.items():
            sent = Sent(**details)
            earlier = EarlierUpload(sent, self._client.part_tags(self._name_for(path), sent.upload))
            if checksum_of_tags(earlier.confirmed_tags) == sent.tags_checksum:
                self._resumable[path] = earlier
        files = super().surviving([receipt for receipt in receipts if not receipt.spans], contents)
        return [*files, *(receipt for receipt in ranges if receipt.path in self._resumable)]

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:
        self._resumable = {receipt.path: self._resumable[receipt.path] for receipt in kept if receipt.spans}
        super().prepare(kept, contents)
        # The journal may know nothing of a file of which many parts have arrived. Each is compared before it is used.
        unrecorded = contents.sizes.keys() - {receipt.path for receipt in kept} if self._is_same_job else set()
        paths = {self._name_for(path): path for path in unrecorded}
        self._discard_uploads(but={earlier.sent.upload for earlier in self._resumable.values()}, reusable=paths)

    def _stream_memory(self, size: int) -> int:
        # Those under way, the one that is being filled, and two for the client's copies and an amended part.
        return (CONNECTIONS + 3) * part_size(size)

    def _stream(self, upload: Upload, *, in_ranges: bool) -> Sink:
        earlier = self._resumable.get(upload.path) if in_ranges else None
        sink = MultipartSink(upload, self._copies_of(upload.path), earlier, self._parts)
        sink.keeps_ranges = in_ranges
        return sink

    def _also_wanted(self) -> Collection[str]:
        return [self._copies_of(path) for path in self._resumable]

    def _empty_staging(self) -> None:
        self._discard_uploads(but=(), reusable={})
        super()._empty_staging()

    def _copies_of(self, path: str) -> str:
        return self._staged(f"parts/{path}")

    def _discard_uploads(self, but: Collection[str], reusable: dict[str, str]) -> None:
        """Aborts this output's unfinished uploads, except the ids in `but`.

        `reusable` maps objects' names to their paths in the output. One upload to each is kept, to be resumed.
        """
        try:
            for name, upload in self._own_uploads():
                if path := reusable.pop(name, None):
                    self._resumable[path] = EarlierUpload(Sent(upload), self._client.part_tags(name, upload))
                elif upload not in but:
                    self._client.abort_upload(name, upload)
        except LazyCkptError as error:
            log.inform(f"Unfinished uploads, if there are any, are left to the bucket's lifecycle rule. {error}")

    def _own_uploads(self) -> list[tuple[str, str]]:
        """The name and id of each unfinished multipart upload to this output's paths. S3 bills for them."""
        starts = [self._client.file_name.removesuffix(splits.ENDING)]
        if self._client.file_name:  # Some files of a single-file output wait in the staging folder.
            starts += [self._staging, *self._published_last]
        found = dict.fromkeys(upload for start in starts for upload in self._client.uploads(start))
        return [(name, upload) for name, upload in found if covers(self._own, name)]


def _arrived(receipts: Sequence[Receipt]) -> list[Receipt]:
    """Filters a file's journalled byte ranges to those whose multipart upload parts S3 has confirmed."""
    with contextlib.suppress(TypeError):  # Details that are not ours.
        sent = max((Sent(**receipt.details) for receipt in receipts), key=lambda sent: sent.size)
        return [replace(receipt, details=sent._asdict()) for receipt in receipts if receipt.spans[-1][1] <= sent.size]
    return []
