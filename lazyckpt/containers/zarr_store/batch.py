"""Writes a run of arrays. Each chunk is gathered whole, and stored by the one thread that completes it."""

import bisect
import json
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lazyckpt.containers.packed import PackedFile, UnpackingSink
from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.zarr_store.arrays import StoredArray
from lazyckpt.containers.zarr_store.catalogue import objects_of
from lazyckpt.errors import JobError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, dense_strides, extents, span
from lazyckpt.storage import system
from lazyckpt.storage.checksum import combine, crc32_of
from lazyckpt.storage.sink import Receipt, Sink, Spans
from lazyckpt.storage.store import Leftovers, Store

MOST_ENCODING = 4
_encoding = threading.Semaphore(MOST_ENCODING)  # Bounds the copies that zarr makes.


def _forget_encoders() -> None:
    """Resets the semaphore that limits concurrent chunk encoding, in a forked child process."""
    global _encoding
    _encoding = threading.Semaphore(MOST_ENCODING)


system.call_after_fork(_forget_encoders)


class Batch(PackedFile):
    """Several zarr arrays that are written as one task, which records a checksum for each.

    An array's checksum is the CRC32 of its chunk and metadata files, concatenated in the order of their names.
    """

    # A chunk is stored only when it is whole, and a chunk of scales fills as slowly as its weight.
    splits_tensors = False

    def __init__(self, path: str, members: Sequence[tuple[StoredArray, Node]], tensor_count: int) -> None:
        super().__init__(path, [node for _, node in members], tensor_count)
        self.arrays = [array for array, _ in members]

    def open(self, store: Store, *, in_ranges: bool) -> Sink:
        return _BatchSink(self, store)

    def is_intact(self, receipt: Receipt, leftovers: Leftovers) -> bool:
        for path, recorded in receipt.details.items():
            objects = map(leftovers.finished, objects_of(leftovers.names, path))
            if _joined_checksum((source.size, crc32_of(source)) for source in objects) != recorded:
                return False
        return bool(receipt.details)

    def stored_paths(self, receipt: Receipt) -> Collection[str]:
        return receipt.details.keys()

    def footprint(self) -> Collection[str]:
        return [array.path for array in self.arrays]


def _joined_checksum(objects: Iterable[tuple[int, int]]) -> str:
    """The CRC32 of objects laid end to end, from each one's size and CRC32."""
    value = 0
    for size, checksum in objects:
        value = combine(value, checksum, size)
    return f"{value:08x}"


@dataclass
class _Gathering:
    """A buffer for a zarr chunk that is partly written, with the count of bytes still missing."""

    data: HostArray
    missing: int


class _ArrayWriter:
    def __init__(self, array: StoredArray, store: Store, aborted: threading.Event) -> None:
        self._array = array
        self._store = store
        self._aborted = aborted
        self._regions = list(array.regions())
        strides = dense_strides(array.shape)
        self._edges = [0, *(span(region, strides)[1] * array.dtype.itemsize for region in self._regions)]
        """The byte offsets at which the array's chunks start and end."""
        self._gathering: dict[int, _Gathering] = {}
        self._stored: dict[str, tuple[int, int]] = {}
        """The size and CRC32 of each object, by its key."""
        self._lock = threading.Lock()

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            number = bisect.bisect_right(self._edges, offset) - 1
            piece = np.frombuffer(data[: self._edges[number + 1] - offset], np.uint8)
            complete = self._gather(number, offset - self._edges[number], piece)
            if complete is not None:
                self._store_chunk(self._regions[number], complete)
            offset += len(piece)
            data = data[len(piece) :]

    def finish(self) -> str:
        """Stores the array's metadata, and returns its checksum."""
        if len(self._stored) != len(self._regions):
            raise AssertionError(f"{self._array.path}: stored {len(self._stored)} of {len(self._regions)} chunks")
        self._put(ZARR_METADATA, json.dumps(self._array.metadata()).encode())
        return _joined_checksum(self._stored[key] for key in sorted(self._stored))

    def _gather(self, number: int, offset: int, piece: HostArray) -> HostArray | None:
        """Copies bytes into the buffer of zarr chunk `number`. Returns the chunk once it is complete, or else None."""
        size = self._edges[number + 1] - self._edges[number]
        if len(piece) == size:
            return piece
        with self._lock:
            if number not in self._gathering:
                self._gathering[number] = _Gathering(np.empty(size, np.uint8), size)
            chunk = self._gathering[number]
            chunk.data[offset : offset + len(piece)] = piece
            chunk.missing -= len(piece)
            if chunk.missing:
                return None
            return self._gathering.pop(number).data

    def _store_chunk(self, region: Region, data: HostArray) -> None:
        values = data.view(self._array.dtype.carrier).reshape(extents(region))
        with _encoding:
            encoded = self._array.encode(region, values)
        self._put(self._array.key(region), encoded)

    def _put(self, key: str, data: bytes | memoryview) -> None:
        if self._aborted.is_set():
            raise JobError(f"Writing {self._array.path} was stopped.")
        receipt = self._store.put(f"{self._array.path}/{key}", data)
        self._stored[key] = receipt.size, receipt.crc32 or 0


class _BatchSink(UnpackingSink):
    def __init__(self, batch: Batch, store: Store) -> None:
        super().__init__(batch)
        self._batch = batch
        self._aborted = threading.Event()
        self._writers = [_ArrayWriter(array, store, self._aborted) for array in batch.arrays]
        self._checksums: dict[str, str] = {}
        """The checksums of the arrays that are finished, by path."""

    def write_node(self, number: int, offset: int, data: memoryview) -> None:
        self._writers[number].write(offset, data)

    def finish_range(self, spans: Spans) -> Mapping[str, str]:
        checksums = {}
        for start, stop in spans:
            for number, _, _ in self._batch.nodes_between(start, stop):
                checksums[self._batch.arrays[number].path] = self._writers[number].finish()
        self._checksums.update(checksums)
        return checksums

    def restore(self, receipt: Receipt) -> None:
        self._checksums.update(receipt.details)

    def finish(self, checksum: int, /) -> Receipt:
        for array, writer in zip(self._batch.arrays, self._writers, strict=True):
            if array.path not in self._checksums:
                self._checksums[array.path] = writer.finish()
        return Receipt(self._batch.path, self._batch.size, checksum, self._checksums)

    def abort(self) -> None:
        self._aborted.set()
