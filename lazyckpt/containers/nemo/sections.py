"""Writes a .nemo as one stored file that several sections fill, each at places all over the archive.

A CRC is linear, so each receipt holds its own share of every checksum: the whole archive's, and those of
the zip members inside it. Concluding adds the shares up.
"""

import bisect
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lazyckpt.containers.chunked import Grid
from lazyckpt.containers.nemo.patches import ChecksummedRange, Patch
from lazyckpt.containers.nemo.seal import trailer
from lazyckpt.containers.packed import PackedFile, UnpackingSink
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.regions import extents, runs
from lazyckpt.storage.checksum import Checksum, combine, crc32, read_in_pieces
from lazyckpt.storage.sink import Receipt, Sink, Spans
from lazyckpt.storage.source import ByteSource
from lazyckpt.storage.store import Leftovers, Store

Shares: TypeAlias = Mapping[str, int]
"""Partial CRC32s: the whole archive's under `_WHOLE`, and each zip member's under its number."""

_WHOLE = "archive"
_CRC_BYTES = 4


class ArchiveFile:
    """The output .nemo file, shared by the tasks that write parts of it. `size` excludes the final manifest."""

    def __init__(
        self, name: str, size: int, members: Sequence[ChecksummedRange], provenance: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.size = size
        self._members = members
        self._member_ends = [member.start + member.size for member in members]
        self._source_fields = sorted(field for member in members for field in member.fields)
        self._provenance = provenance

    def shares_of(self, start: int, data: memoryview) -> Shares:
        """What `data`, written at offset `start`, contributes to the CRC32s of the archive and its zip members."""
        stop = start + len(data)
        checksum = crc32(data)
        shares = {_WHOLE: combine(checksum, 0, self.size - stop)}
        for number in range(bisect.bisect_right(self._member_ends, start), len(self._members)):
            member_start = self._members[number].start
            member_end = self._member_ends[number]
            if member_start >= stop:
                break
            inside = data[max(0, member_start - start) : member_end - start]
            own = checksum if len(inside) == len(data) else crc32(inside)
            shares[str(number)] = combine(own, 0, max(0, member_end - stop))
        return shares

    def stored_share(self, stored: ByteSource, spans: Iterable[tuple[int, int]]) -> int:
        """Reads byte ranges of the .nemo back, and recomputes their contribution to the archive's CRC32."""
        share = Checksum(self.size)
        for start, stop in spans:
            for offset, piece in read_in_pieces(stored, start, stop):
                self._put_back_source_fields(offset, piece)
                share.add(offset, piece)
        return share.value

    def conclude(self, store: Store, receipts: Sequence[Receipt]) -> list[Receipt]:
        """Fills in the zip members' new checksums, and ends the archive with its manifest."""
        totals: defaultdict[str, int] = defaultdict(int)
        for receipt in receipts:
            _add_shares(totals, receipt.details)
        checksum = totals[_WHOLE]
        writes = []
        for number, member in enumerate(self._members):
            new = totals[str(number)].to_bytes(_CRC_BYTES, "little")
            for position, old in member.fields:
                writes.append((position, new))
                checksum ^= combine(crc32(old) ^ crc32(new), 0, self.size - position - _CRC_BYTES)
        ending = trailer(self._provenance, self.size, checksum)
        writes.append((self.size, ending))

        sink = store.reopen(self.name, self.size + len(ending), in_order=False)
        for position, data in writes:
            sink.write(position, memoryview(data))
        return [sink.finish(combine(checksum, crc32(ending), len(ending)))]

    def _put_back_source_fields(self, start: int, piece: memoryview) -> None:
        """Restores the source's zip checksums in bytes read back, since `conclude` may have replaced them."""
        first = bisect.bisect_left(self._source_fields, (start - _CRC_BYTES + 1, b""))
        last = bisect.bisect_left(self._source_fields, (start + len(piece), b""))
        for position, old in self._source_fields[first:last]:
            for index, byte in enumerate(old, position - start):
                if 0 <= index < len(piece):
                    piece[index] = byte


class Section(PackedFile):
    """A group of tensors and copied byte ranges of an output .nemo file, written as one task.

    Running the task twice writes the same bytes to the same places, so a retry on another worker is safe.
    """

    def __init__(self, path: str, archive: ArchiveFile, patches: Sequence[Patch], tensor_count: int) -> None:
        super().__init__(path, [patch.node for patch in patches], tensor_count)
        self.archive = archive
        self.patches = patches
        self._grids = [Grid(patch.node.shape, [box.region for box in patch.boxes]) for patch in patches]

    def open(self, store: Store, *, in_ranges: bool) -> Sink:
        archive_sink = store.reopen(self.archive.name, self.archive.size, in_order=False)
        return _SectionSink(self, archive_sink, in_ranges=in_ranges)

    def is_intact(self, receipt: Receipt, leftovers: Leftovers) -> bool:
        stored = leftovers.unfinished(self.archive.name)
        spans = self._in_archive(receipt.spans or [(0, self.size)])
        return bool(self.archive.stored_share(stored, spans) == receipt.details.get(_WHOLE))

    def stored_paths(self, receipt: Receipt) -> Collection[str]:
        return [self.archive.name]

    def scatter(self, number: int, offset: int, values: HostArray) -> Iterator[tuple[int, memoryview]]:
        """Yields the (offset, bytes) writes that put `values`, from byte `offset` of tensor `number`, in the .nemo."""
        itemsize = values.itemsize
        for index, region, view in self._grids[number].split(offset // itemsize, values):
            box = self.patches[number].boxes[index]
            data = np.ascontiguousarray(view.transpose(box.axes)).reshape(-1).view(np.uint8).data
            stored_shape = extents(tuple(box.region[axis] for axis in box.axes))
            stored_region = tuple(region[axis] for axis in box.axes)
            for start, length in runs(stored_region, stored_shape):
                yield box.start + start * itemsize, data[: length * itemsize]
                data = data[length * itemsize :]

    def _in_archive(self, spans: Spans) -> Iterator[tuple[int, int]]:
        """Translates byte ranges of this section into the byte ranges of the .nemo file that they are written to."""
        for start, stop in spans:
            for number, offset, length in self.nodes_between(start, stop):
                node, boxes = self.patches[number]
                if length == node.nbytes:
                    yield from ((box.start, box.start + box.size) for box in boxes)
                    continue
                zeros = np.broadcast_to(np.zeros((), node.dtype.carrier), length // node.dtype.itemsize)
                for position, data in self.scatter(number, offset, zeros):
                    yield position, position + len(data)


class _SectionSink(UnpackingSink):
    def __init__(self, section: Section, archive_sink: Sink, *, in_ranges: bool) -> None:
        super().__init__(section)
        self.keeps_ranges = in_ranges
        self._section = section
        self._archive_sink = archive_sink
        self._lock = threading.Lock()
        self._total: defaultdict[str, int] = defaultdict(int)
        self._unsettled: dict[tuple[int, int], Shares] = {}
        """The partial CRC32s of the writes that no range's receipt covers yet, by patch and offset."""

    def write_node(self, number: int, offset: int, data: memoryview) -> None:
        section = self._section
        values = np.frombuffer(data, section.patches[number].node.dtype.carrier)
        shares: defaultdict[str, int] = defaultdict(int)
        for position, run in section.scatter(number, offset, values):
            self._archive_sink.write(position, run)
            _add_shares(shares, section.archive.shares_of(position, run))
        with self._lock:
            _add_shares(self._total, shares)
            if self.keeps_ranges:
                self._unsettled[number, offset] = shares

    def finish_range(self, spans: Spans) -> Shares:
        shares: defaultdict[str, int] = defaultdict(int)
        with self._lock:
            writes = sorted(self._unsettled)
            for start, stop in spans:
                for number, offset, length in self._section.nodes_between(start, stop):
                    first = bisect.bisect_left(writes, (number, offset))
                    last = bisect.bisect_left(writes, (number, offset + length))
                    for write in writes[first:last]:
                        _add_shares(shares, self._unsettled.pop(write))
        return dict(shares)

    def restore(self, receipt: Receipt) -> None:
        with self._lock:
            _add_shares(self._total, receipt.details)

    def finish(self, checksum: int, /) -> Receipt:
        self._archive_sink.flush()
        return Receipt(self._section.path, self._section.size, checksum, dict(self._total))

    def abort(self) -> None:
        self._archive_sink.abort()


def _add_shares(total: defaultdict[str, int], shares: Shares) -> None:
    for key, share in shares.items():
        total[key] ^= share
