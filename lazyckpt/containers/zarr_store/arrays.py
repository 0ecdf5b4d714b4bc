"""One array of a store: its metadata, and its chunks to and from bytes through zarr-python."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lazyckpt.errors import import_extra
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import BOOL, FLOAT16, DType
from lazyckpt.graph.regions import Region, Shape, tiles
from lazyckpt.storage.sizes import KIB, MIB

COMPRESSIONS = ("zstd", "blosc")
CHUNK_BYTES = 2 * MIB
_SMALLEST_CHUNK = 128 * KIB
_MOST_PADDING = 1 / 16


def import_zarr() -> Any:
    return import_extra("zarr", "zarr", "A zarr store")


def chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """The shape of a tensor's zarr chunks, chosen so that each is one contiguous run of its bytes."""
    chunks = [1] * len(shape)
    for axis in reversed(range(len(shape)) if math.prod(shape) else ()):
        size = math.prod(chunks) * itemsize
        extent = shape[axis]
        if size * extent <= CHUNK_BYTES:
            chunks[axis] = extent
            continue
        count = 1 << (CHUNK_BYTES // size).bit_length() - 1
        # Zarr pads the last chunk to full size.
        while -extent % count > extent * _MOST_PADDING and size * count > _SMALLEST_CHUNK:
            count //= 2
        chunks[axis] = count
        break
    return tuple(chunks)


@dataclass(frozen=True)
class StoredArray:
    """One zarr array of a store, which encodes and decodes its chunks."""

    path: str
    dtype: DType
    shape: Shape
    chunks: Shape
    compression: str | None

    @property
    def stored_type(self) -> np.dtype[Any]:
        """The array's zarr dtype. bfloat16 and narrower floats are stored as unsigned integers."""
        return np.dtype(self.dtype.name) if self.dtype in (BOOL, FLOAT16) else self.dtype.carrier

    def metadata(self) -> dict[str, Any]:
        codecs: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.compression == "zstd":
            codecs.append({"name": "zstd", "configuration": {"level": 1, "checksum": False}})
        elif self.compression == "blosc":
            settings = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "typesize": self.dtype.itemsize}
            codecs.append({"name": "blosc", "configuration": {**settings, "blocksize": 0}})
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.stored_type.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.chunks)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"b": False, "c": [0.0, 0.0], "f": 0.0}.get(self.stored_type.kind, 0),
            "codecs": [*codecs, {"name": "crc32c"}],
            "attributes": {"dtype": self.dtype.name},
        }

    def regions(self) -> Iterator[Region]:
        return tiles(self.shape, self.chunks) if math.prod(self.shape) else iter(())

    def key(self, region: Region) -> str:
        """The path of the chunk file that holds `region`, relative to the array's folder, such as `c/2/0`."""
        return "/".join(["c", *(str(start // size) for (start, _), size in zip(region, self.chunks, strict=True))])

    def encode(self, region: Region, values: HostArray) -> memoryview:
        objects: dict[str, Any] = {}
        self._over(objects)[_index(region)] = values.view(self.stored_type)
        return memoryview(objects[self.key(region)].as_numpy_array()).cast("B")

    def decode(self, region: Region, data: bytes) -> HostArray:
        buffer = import_zarr().core.buffer.cpu.Buffer.from_bytes(data)
        values: HostArray = np.asarray(self._over({self.key(region): buffer})[_index(region)], self.stored_type)
        return values.view(self.dtype.carrier)

    def _over(self, objects: dict[str, Any]) -> Any:
        """Opens this array with zarr-python over a dict of chunks in memory, so that zarr itself does no I/O."""
        zarr = import_zarr()
        store = zarr.storage.StorePath(zarr.storage.MemoryStore(objects))
        return zarr.Array(zarr.AsyncArray(self._parsed, store, {"write_empty_chunks": True, "order": "C"}))

    @cached_property
    def _parsed(self) -> Any:
        return import_zarr().core.metadata.ArrayV3Metadata.from_dict(self.metadata())


def _index(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*edges) for edges in region)
