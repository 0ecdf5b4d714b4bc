"""Stages a .nemo as one file that several parts fill, so that a job resumes from its last finished part.

A CRC is linear, so each part records its own share of every checksum. Publishing adds the shares up.
"""

import bisect
import functools
import operator
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lazyckpt.containers.chunked import Grid
from lazyckpt.containers.members import Member
from lazyckpt.containers.nemo.patches import Guarded, Patch
from lazyckpt.containers.nemo.seal import trailer
from lazyckpt.containers.packed import PackedFile, UnpackingSink
from lazyckpt.errors import LazyCkptError
from lazyckpt.graph.regions import extents, runs
from lazyckpt.storage import system
from lazyckpt.storage.checksum import combine, crc32, crc32_of
from lazyckpt.storage.destination import Destination, Receipt, Sink
from lazyckpt.storage.file_sink import writing_to
from lazyckpt.storage.local import LocalFile
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.staging import LocalDestination

_WHOLE = "archive"  # Among the shares, beside those of zip members, which go by their position.
_WORTH_FLUSHING = 256 * KIB


@dataclass(frozen=True)
class Blueprint:
    size: int
    """Without the trailer."""
    ranges: Mapping[str, Sequence[tuple[int, int]]]
    """The start and size of each range that a part fills."""
    guarded: Sequence[Guarded]
    provenance: Mapping[str, Any]


class Part(PackedFile):
    def __init__(self, path: str, patches: Sequence[Patch], tensor_count: int) -> None:
        super().__init__(path, [patch.node for patch in patches])
        self.patches, self.tensor_count = patches, tensor_count

    def open(self, destination: Destination) -> Sink:
        assert isinstance(destination, ArchiveDestination)
        return _PartSink(self, destination.body, destination.blueprint)


class _PartSink(UnpackingSink):
    """A part that is repeated writes the same bytes to the same places, so two workers do not disturb each other."""

    def __init__(self, part: Part, body: Path, blueprint: Blueprint) -> None:
        super().__init__(part)
        self._part, self._blueprint = part, blueprint
        self._grids = [Grid(patch.node.shape, [place.region for place in patch.places]) for patch in part.patches]
        self._guarded_ends = [item.start + item.size for item in blueprint.guarded]
        self._shares: defaultdict[str, int] = defaultdict(int)
        self._lock = threading.Lock()
        with writing_to(part.path):
            self._file = body.open("r+b", buffering=0)

    def write_node(self, number: int, offset: int, data: memoryview) -> None:
        node, places = self._part.patches[number]
        itemsize = node.dtype.itemsize
        for box, region, view in self._grids[number].split(offset // itemsize, np.frombuffer(data, node.dtype.carrier)):
            place = places[box]
            values = np.ascontiguousarray(view.transpose(place.axes)).reshape(-1).view(np.uint8).data
            shape = extents(tuple(place.region[axis] for axis in place.axes))
            for start, length in runs(tuple(region[axis] for axis in place.axes), shape):
                self._put(place.start + start * itemsize, values[: length * itemsize])
                values = values[length * itemsize :]

    def _put(self, start: int, data: memoryview) -> None:
        with writing_to(self._part.path):
            system.write_at(self._file.fileno(), start, data)
            if len(data) >= _WORTH_FLUSHING:
                system.write_back(self._file.fileno(), start, len(data))
        checksum, stop, guarded = crc32(data), start + len(data), self._blueprint.guarded
        shares = {_WHOLE: combine(checksum, 0, self._blueprint.size - stop)}
        number = bisect.bisect_right(self._guarded_ends, start)
        while number < len(guarded) and guarded[number].start < stop:
            end = self._guarded_ends[number]
            inside = data[max(0, guarded[number].start - start) : end - start]
            shares[str(number)] = combine(
                checksum if len(inside) == len(data) else crc32(inside), 0, max(0, end - stop)
            )
            number += 1
        with self._lock:
            for key, share in shares.items():
                self._shares[key] ^= share

    def finish(self, checksum: int, /) -> Receipt:
        with writing_to(self._part.path):
            os.fsync(self._file.fileno())
            self._file.close()
        return Receipt(self._part.path, self._part.size, checksum, dict(sorted(self._shares.items())))

    def abort(self) -> None:
        """What was written has no receipt, and so is written again."""

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class ArchiveDestination(LocalDestination):
    blueprint: Blueprint

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path, overwrite, is_file=True)
        self.body = self.staging / "body"

    def is_intact(self, path: Path, receipt: Receipt) -> bool:
        if receipt.path not in self.blueprint.ranges:
            return False
        try:
            if path == self.target:
                # One look at the whole file answers for all of its parts.
                return receipt.path != next(iter(self.blueprint.ranges)) or self._is_published()
            ranges, size = self.blueprint.ranges[receipt.path], self.blueprint.size
            if self._journal.publishing:  # Its checksums may have been filled in already.
                self._fill(
                    (at, old) for item in self.blueprint.guarded for at, old in item.fields if _within(at, ranges)
                )
            body = LocalFile(self.body)
            shares = (
                combine(crc32_of(Member(body, start, length, body.label)), 0, size - start - length)
                for start, length in ranges
            )
            return bool(functools.reduce(operator.xor, shares, 0) == receipt.details.get(_WHOLE))
        except (LazyCkptError, OSError, TypeError, OverflowError):
            return False

    def _keep_only(self, kept: Mapping[str, Receipt]) -> None:
        super()._keep_only(kept)
        if not kept:
            self.body.unlink(missing_ok=True)
        self.body.touch()

    def _swap(self, receipts: Sequence[Receipt]) -> None:
        fields, ending = self._last_touches(receipts)
        os.truncate(self.body, self.blueprint.size)
        self._fill([*fields, (self.blueprint.size, ending)])
        os.replace(self.body, self.target)

    def _last_touches(self, receipts: Iterable[Receipt]) -> tuple[list[tuple[int, bytes]], bytes]:
        """The new zip checksums with their places, and the trailer."""
        totals: defaultdict[str, int] = defaultdict(int)
        for receipt in receipts:
            for key, share in receipt.details.items():
                totals[key] ^= share
        size, fields = self.blueprint.size, []
        for number, item in enumerate(self.blueprint.guarded):
            new = totals[str(number)].to_bytes(4, "little")
            for at, old in item.fields:
                fields.append((at, new))
                totals[_WHOLE] ^= combine(crc32(old) ^ crc32(new), 0, size - at - len(new))
        return fields, trailer(self.blueprint.provenance, size, totals[_WHOLE])

    def _is_published(self) -> bool:
        file, size = LocalFile(self.target), self.blueprint.size
        ending = self._last_touches(self._journal.receipts.values())[1]
        if file.size != size + len(ending) or file.read(size, len(ending)) != ending:
            return False
        return trailer(self.blueprint.provenance, size, crc32_of(Member(file, 0, size, file.label))) == ending

    def _fill(self, fields: Iterable[tuple[int, bytes]]) -> None:
        with self.body.open("r+b", buffering=0) as body:
            for at, data in fields:
                system.write_at(body.fileno(), at, memoryview(data))
            os.fsync(body.fileno())


def _within(position: int, ranges: Sequence[tuple[int, int]]) -> bool:
    """Whether any of the four bytes at `position` lies in one of the sorted ranges."""
    number = bisect.bisect_left(ranges, (position + 4, 0)) - 1
    return number >= 0 and position < sum(ranges[number])
