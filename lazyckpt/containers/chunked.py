"""A tensor that is stored as boxes, read as if it were one row-major run of bytes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Region, Shape, ceil_div, cover, extents, volume, whole, within
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

# Bounds the copies made on the way. They fit in what a thread may map, since these sources offer no windows.
_STEP = 4 * MIB


class StoredChunk(ABC):
    """One non-empty rectangular block of a tensor that is stored in blocks, such as a zarr chunk or a rank's shard."""

    __slots__ = ("region",)
    region: Region

    @abstractmethod
    def open(self) -> Stored:
        """Returns the chunk's elements as a lazy tensor. This may read the file, so call it only when needed."""


class PlainChunk(StoredChunk):
    """A chunk of a tensor whose bytes lie in a file as they are, and need no decoding."""

    __slots__ = ("_node",)

    def __init__(self, region: Region, node: Stored) -> None:
        self.region = region
        self._node = node

    def open(self) -> Stored:
        return self._node


class Grid:
    """Maps a flat range of a tensor's elements onto the rectangular chunks (boxes) that the tensor is stored in."""

    def __init__(self, shape: Shape, regions: Sequence[Region]) -> None:
        self._shape = shape
        self._regions = regions

    @cached_property
    def _edges(self) -> HostArray:
        return np.array(self._regions, np.int64)

    def split(self, first: int, values: HostArray) -> Iterator[tuple[int, Region, HostArray]]:
        """Splits the flat array `values`, which starts at element `first` of a tensor, among its stored chunks.

        Yields each chunk's index, the region within that chunk, and the view of `values` that belongs there.
        """
        for region, block in self._blocks(first, values):
            for number in self._meeting(region):
                box = self._regions[number]
                shared = _intersection(region, box)
                within_box = tuple((part.start, part.stop) for part in within(shared, box))
                # Indexing a block without axes would give a copy of its value, and no view.
                view = block[within(shared, region)] if region else block
                yield number, within_box, view

    def _blocks(self, first: int, values: HostArray) -> Iterator[tuple[Region, HostArray]]:
        """Cuts a flat run of a tensor's elements into rectangular blocks of up to 4 MiB, each with its region."""
        step = _STEP // values.itemsize
        stop = first + len(values)
        position = 0
        for start in range(first, stop, step):
            for region in cover(self._shape, start, min(start + step, stop)):
                block = values[position : position + volume(region)].reshape(extents(region))
                position += block.size
                yield region, block

    def _meeting(self, region: Region) -> list[int]:
        """The indexes of the chunks that overlap `region`."""
        if len(self._regions) == 1:
            return [0]
        starts, stops = np.array(region, np.int64).T
        met = ((self._edges[:, :, 0] < stops) & (self._edges[:, :, 1] > starts)).all(axis=1)
        return [int(number) for number in np.flatnonzero(met)]


def _intersection(first: Region, second: Region) -> Region:
    return tuple(
        (max(start, other_start), min(stop, other_stop))
        for (start, stop), (other_start, other_stop) in zip(first, second, strict=True)
    )


class ChunkedSource(ByteSource):
    """Presents a tensor that is stored in rectangular chunks, as in zarr, as one file of row-major bytes.

    Its `identity` is only a name and size, so a change of content must be detected from the chunks' own files.
    """

    def __init__(self, label: str, shape: Shape, dtype: DType, chunks: Sequence[StoredChunk], *, remote: bool) -> None:
        self.label = label
        self.shape = shape
        self.dtype = dtype
        self.chunks = chunks
        self.remote = remote
        self.size = math.prod(shape) * dtype.itemsize
        self._grid = Grid(shape, [chunk.region for chunk in chunks])

    @property
    def identity(self) -> str:
        return f"{self.label}:{self.size}"

    def tensor(self) -> Stored:
        return Stored(self, 0, self.shape, self.dtype)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        itemsize = self.dtype.itemsize
        if offset % itemsize or len(buffer) % itemsize:
            self._read_between_elements(offset, buffer)
            return
        values = np.frombuffer(buffer, self.dtype.carrier)
        for number, region, view in self._grid.split(offset // itemsize, values):
            stored = self.chunks[number].open()
            if view.flags.c_contiguous:
                stored.read_into(region, view)
            else:
                contiguous = np.empty(view.shape, view.dtype)
                stored.read_into(region, contiguous)
                view[...] = contiguous

    def _read_between_elements(self, offset: int, buffer: memoryview) -> None:
        """Reads the whole elements around a range that starts or ends inside one."""
        itemsize = self.dtype.itemsize
        skip = offset % itemsize
        stop = skip + len(buffer)
        elements = self.read(offset - skip, ceil_div(stop, itemsize) * itemsize)
        buffer[:] = elements[skip:stop]


def refuse_gaps_and_overlaps(shape: Shape, regions: Sequence[Region], what: str) -> None:
    """Refuses a tensor whose stored chunks leave a gap in its `shape`, or overlap.

    The check marks each chunk's cells on a small boolean grid, whose lines are the chunks' edges.
    """
    is_one_box = list(regions) == [whole(shape)]
    is_empty = not regions and 0 in shape
    if is_one_box or is_empty:
        return
    cell_at_edge = []
    for axis, extent in enumerate(shape):
        edges = sorted({0, extent}.union(*(region[axis] for region in regions)))
        if edges[-1] > extent:
            raise RefusedError(f"{what} has a chunk that reaches beyond its shape {list(shape)}.")
        cell_at_edge.append({edge: number for number, edge in enumerate(edges)})
    cell_counts = [len(cells) - 1 for cells in cell_at_edge]
    if math.prod(cell_counts) > 4096 + 256 * len(regions):  # Keeps the grid small enough to hold.
        raise RefusedError(f"{what} is cut into chunks that follow no grid. Save it again with fewer ranks.")

    painted = np.zeros(cell_counts, bool)
    for region in regions:
        axes = zip(cell_at_edge, region, strict=True)
        box = tuple(slice(cells[start], cells[stop]) for cells, (start, stop) in axes)
        if painted[box].any():
            raise RefusedError(f"{what} has chunks that overlap, so its values are ambiguous.")
        painted[box] = True
    if not painted.all():
        raise RefusedError(f"{what} has chunks missing. The checkpoint was saved or copied in part.")
