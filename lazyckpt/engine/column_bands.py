"""Serves a run of reads of single columns from one read of the band around them.

A column of a row-major matrix touches every row, so it costs about as much to read as hundreds of its neighbours.
"""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.regions import Region, dense_strides, extents, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_BAND_BYTES = 4 * MIB
_FEWEST_ROWS = 256
_FEWEST_READS_IN_BAND = 8


class _Band(NamedTuple):
    source: weakref.ref[ByteSource]
    place: Hashable
    values: HostArray | None
    """None until a second read falls in the band, so that a lone column costs no more than its own read."""


class ColumnBands:
    """Remembers the band of columns around the latest narrow read. Threads may share it, as an entry never changes."""

    def __init__(self) -> None:
        self._latest: _Band | None = None

    def read(self, node: Stored, region: Region) -> HostArray | None:
        """A few columns of a matrix, as a view of their band. None if the caller has to read the region itself."""
        if not (found := _band_around(node, region)):
            return None
        band, columns = found
        place = band.offset, band.shape, band.strides, band.dtype
        latest = self._latest
        if latest is None or latest.source() is not node.source or latest.place != place:
            self._latest = _Band(weakref.ref(node.source), place, None)
            return None
        values = latest.values
        if values is None:
            values = np.empty(band.shape, band.dtype.carrier)
            band.read_into(whole(band.shape), values)
            self._latest = latest._replace(values=values)
        return values[:, columns]


def _band_around(node: Stored, region: Region) -> tuple[Stored, slice] | None:
    """The aligned band of a source that holds a tall and narrow region, and the region's columns within it."""
    if len(region) != 2:
        return None
    rows, count = extents(region)
    if rows < _FEWEST_ROWS:
        return None
    row_stride, column_stride = node.strides or dense_strides(node.shape)
    itemsize = node.dtype.itemsize
    width = min(row_stride, _BAND_BYTES // (rows * itemsize))
    if count * _FEWEST_READS_IN_BAND > width or (count > 1 and column_stride != 1):
        return None
    offset, _ = node.byte_range(region)
    skipped = offset // itemsize % width
    start = offset - skipped * itemsize
    width = min(width, (node.source.size - start) // itemsize - (rows - 1) * row_stride)
    if skipped + count > width:
        return None
    return Stored(node.source, start, (rows, width), node.dtype, (row_stride, 1)), slice(skipped, skipped + count)
