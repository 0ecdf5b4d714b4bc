"""A tensor that is stored as boxes, read as if it were one row-major run of bytes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Region, Shape, cover, extents, volume, whole, within
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

# Bounds the copies made on the way. They fit in what a thread may map, since these sources offer no windows.
_STEP = 4 * MIB


class StoredChunk(ABC):
    """One box of a tensor, and never an empty one."""

    __slots__ = ("region",)
    region: Region

    @abstractmethod
    def open(self) -> Stored:
        """The box's elements. This may read, and so waits until the elements are wanted."""


class Grid:
    """Finds the boxes that a flat range of a tensor meets."""

    def __init__(self, shape: Shape, regions: Sequence[Region]) -> None:
        self._shape, self._regions = shape, regions

    @cached_property
    def _edges(self) -> HostArray:
        return np.array(self._regions, np.int64)

    def split(self, first: int, values: HostArray) -> Iterator[tuple[int, Region, HostArray]]:
        """For flat `values` that start at element `first`: a box's number, a region within it, and a view of that."""
        step, position = _STEP // values.itemsize, 0
        for start in range(first, first + len(values), step):
            for region in cover(self._shape, start, min(start + step, first + len(values))):
                block = values[position : position + volume(region)].reshape(extents(region))
                position += block.size
                for number in self._meeting(region):
                    box = self._regions[number]
                    shared = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(region, box, strict=True))
                    inner = tuple((part.start, part.stop) for part in within(shared, box))
                    yield number, inner, block[within(shared, region)] if region else block

    def _meeting(self, region: Region) -> list[int]:
        if len(self._regions) == 1:
            return [0]
        starts, stops = np.array(region, np.int64).T
        met = ((self._edges[:, :, 0] < stops) & (self._edges[:, :, 1] > starts)).all(axis=1)
        return [int(number) for number in np.flatnonzero(met)]


class ChunkedSource(ByteSource):
    """`chunks` cover the shape exactly. The files that they lie in vouch for their content."""

    def __init__(self, label: str, shape: Shape, dtype: DType, chunks: Sequence[StoredChunk], remote: bool) -> None:
        self.label, self.shape, self.dtype, self.chunks, self.remote = label, shape, dtype, chunks, remote
        self.size = math.prod(shape) * dtype.itemsize
        self._grid = Grid(shape, [chunk.region for chunk in chunks])

    @property
    def identity(self) -> str:
        return f"{self.label}:{self.size}"

    def tensor(self) -> Stored:
        return Stored(self, 0, self.shape, self.dtype)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        itemsize = self.dtype.itemsize
        if (skip := offset % itemsize) or len(buffer) % itemsize:
            widened = self.read(offset - skip, skip + len(buffer) + -(skip + len(buffer)) % itemsize)
            buffer[:] = widened[skip : skip + len(buffer)]
            return
        for number, region, view in self._grid.split(offset // itemsize, np.frombuffer(buffer, self.dtype.carrier)):
            out = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
            self.chunks[number].open().read_into(region, out)
            if out is not view:
                view[...] = out


def refuse_gaps_and_overlaps(shape: Shape, regions: Sequence[Region], what: str) -> None:
    """Paints each box onto the coarsest grid that has all their edges."""
    if list(regions) == [whole(shape)] or not (regions or math.prod(shape)):
        return
    edges = [sorted({0, extent}.union(*(region[axis] for region in regions))) for axis, extent in enumerate(shape)]
    if any(along[-1] > extent for along, extent in zip(edges, shape, strict=True)):
        raise RefusedError(f"{what} has a chunk that reaches beyond its shape {list(shape)}.")
    cells = [len(along) - 1 for along in edges]
    if math.prod(cells) > 4096 + 256 * len(regions):
        raise RefusedError(f"{what} is cut into chunks that follow no grid. Save it again with fewer ranks.")
    painted = np.zeros(cells, bool)
    numbers = [{edge: number for number, edge in enumerate(along)} for along in edges]
    for region in regions:
        box = tuple(slice(along[start], along[stop]) for along, (start, stop) in zip(numbers, region, strict=True))
        if painted[box].any():
            raise RefusedError(f"{what} has chunks that overlap, so its values are ambiguous.")
        painted[box] = True
    if not painted.all():
        raise RefusedError(f"{what} has chunks missing. The checkpoint was saved or copied in part.")
