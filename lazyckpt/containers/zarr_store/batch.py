"""Writes a run of arrays. Each chunk is gathered whole, and stored by the one thread that completes it."""

import bisect
import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lazyckpt.containers.packed import PackedFile, UnpackingSink
from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.zarr_store.arrays import StoredArray
from lazyckpt.errors import JobError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, dense_strides, extents, span
from lazyckpt.storage.checksum import combine
from lazyckpt.storage.destination import Destination, Receipt, Sink

MOST_ENCODING = 4
_encoding = threading.Semaphore(MOST_ENCODING)  # Bounds the copies that zarr makes.


class Batch(PackedFile):
    """Its receipt's details give each array's checksum: the CRC32 of its objects, in the order of their keys."""

    def __init__(self, path: str, members: Sequence[tuple[StoredArray, Node]], tensor_count: int) -> None:
        super().__init__(path, [node for _, node in members])
        self.arrays, self.tensor_count = [array for array, _ in members], tensor_count

    def open(self, destination: Destination) -> Sink:
        return _BatchSink(self, destination)


def joined_checksum(objects: Iterable[tuple[int, int]]) -> str:
    """From each object's size and CRC32."""
    value = 0
    for size, checksum in objects:
        value = combine(value, checksum, size)
    return f"{value:08x}"


@dataclass
class _Gathering:
    data: HostArray
    missing: int


class _ArrayWriter:
    def __init__(self, array: StoredArray, destination: Destination, aborted: threading.Event) -> None:
        self._array, self._destination, self._aborted = array, destination, aborted
        self._regions = list(array.regions())
        strides = dense_strides(array.shape)
        self._ends = [span(region, strides)[1] * array.dtype.itemsize for region in self._regions]
        self._gathering: dict[int, _Gathering] = {}
        self._stored: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            number = bisect.bisect_right(self._ends, offset)
            start, stop = self._ends[number - 1] if number else 0, self._ends[number]
            piece = np.frombuffer(data[: stop - offset], np.uint8)
            complete = (
                piece if len(piece) == stop - start else self._gather(number, stop - start, offset - start, piece)
            )
            if complete is not None:
                self._store_chunk(self._regions[number], complete)
            offset, data = offset + len(piece), data[len(piece) :]

    def finish(self) -> str:
        self._store(ZARR_METADATA, json.dumps(self._array.metadata()).encode())
        return joined_checksum(self._stored[key] for key in sorted(self._stored))

    def _gather(self, number: int, size: int, offset: int, piece: HostArray) -> HostArray | None:
        with self._lock:
            if number not in self._gathering:
                self._gathering[number] = _Gathering(np.empty(size, np.uint8), size)
            chunk = self._gathering[number]
            chunk.data[offset : offset + len(piece)] = piece
            chunk.missing -= len(piece)
            return None if chunk.missing else self._gathering.pop(number).data

    def _store_chunk(self, region: Region, data: HostArray) -> None:
        with _encoding:
            encoded = self._array.encode(region, data.view(self._array.dtype.carrier).reshape(extents(region)))
        self._store(self._array.key(region), encoded)

    def _store(self, key: str, data: bytes | memoryview) -> None:
        if self._aborted.is_set():
            raise JobError(f"Writing {self._array.path} was stopped.")
        receipt = self._destination.put(f"{self._array.path}/{key}", data)
        self._stored[key] = receipt.size, receipt.crc32 or 0


class _BatchSink(UnpackingSink):
    def __init__(self, batch: Batch, destination: Destination) -> None:
        super().__init__(batch)
        self._batch, self._aborted = batch, threading.Event()
        self._writers = [_ArrayWriter(array, destination, self._aborted) for array in batch.arrays]

    def write_node(self, number: int, offset: int, data: memoryview) -> None:
        self._writers[number].write(offset, data)

    def finish(self, checksum: int, /) -> Receipt:
        checksums = {
            array.path: writer.finish() for array, writer in zip(self._batch.arrays, self._writers, strict=True)
        }
        return Receipt(self._batch.path, self._batch.size, checksum, checksums)

    def abort(self) -> None:
        self._aborted.set()
