"""The leaves of the graph: tensors whose bytes lie in a source."""

import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import UINT8, DType
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.regions import Region, Shape, dense_strides, extents, span, volume, within
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.source import ByteSource, MemorySource

# Reading through a gap is cheaper than starting another read, up to about this size.
_LOCAL_GAP = 64 * KIB
_REMOTE_GAP = MIB
_SHORTEST_RUN = 16  # Bytes that are worth a read of their own, where gaps are to be skipped.


class Stored(Node):
    """A lazy tensor whose bytes lie in a file or another byte source, from byte `offset` on.

    `strides` are in elements and never negative. None stands for row-major order.
    """

    __slots__ = ("offset", "source", "strides")

    gather_bytes: ClassVar[int] = 4 * MIB
    """The most that one read of a scattered region takes from the source."""

    def __init__(
        self, source: ByteSource, offset: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        if strides is not None and _is_row_major(shape, strides):
            strides = None
        self.source = source
        self.offset = offset
        self.shape = shape
        self.dtype = dtype
        self.strides = strides

    @property
    def inputs(self) -> Sequence[Producer]:
        return ()

    @property
    def variant(self) -> Hashable:
        return self.strides, self.source.remote

    @property
    def defining_arguments(self) -> Hashable:
        return self.source.data if isinstance(self.source, MemorySource) else self.source, self.offset, self.strides

    def scratch(self, region: Region) -> int:
        if self.is_one_run(region):
            return super().scratch(region)
        return super().scratch(region) + self._gather_buffer_bytes(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.read(self, region)

    def is_one_run(self, region: Region) -> bool:
        """Whether a region's bytes lie in the source in order and without a gap."""
        if self.strides is not None:
            return False
        _, length = self.byte_range(region)
        return length == volume(region) * self.dtype.itemsize

    def transfer_size(self, region: Region) -> int:
        """How many bytes are read from the file to get a region, including any gaps that are read through."""
        if self.is_one_run(region):
            return volume(region) * self.dtype.itemsize
        return sum(self.byte_range(piece)[1] for piece in self._pieces(region))

    def keep(self, region: Region) -> None:
        """Hints that a region of this tensor will be read twice, so that a remote file can cache it on disk."""
        self.source.keep(*self.byte_range(region))

    def read_into(self, region: Region, out: HostArray) -> None:
        """Copies a region into `out`, which is contiguous and has its shape."""
        if self.is_one_run(region):
            offset, _ = self.byte_range(region)
            self.source.read_into(offset, out.reshape(-1).view(np.uint8).data)
        else:
            self._gather_into(region, out)

    def read_exactly_into(self, region: Region, out: HostArray) -> None:
        """Copies a region into `out` with one read for each contiguous run, skipping the gaps of a local file."""
        strides = self.strides or dense_strides(self.shape)
        shape = extents(region)
        axis = len(shape)  # The axes from here on make up one unbroken run.
        while axis and (shape[axis - 1] == 1 or strides[axis - 1] == math.prod(shape[axis:])):
            axis -= 1
        length = math.prod(shape[axis:]) * self.dtype.itemsize
        if self.source.remote or length < _SHORTEST_RUN:
            self.read_into(region, out)
            return
        first, _ = self.byte_range(region)
        indices = itertools.product(*map(range, shape[:axis]))
        offsets = (first + sum(map(operator.mul, index, strides)) * self.dtype.itemsize for index in indices)
        self.source.read_runs_into(offsets, length, out.reshape(-1).view(np.uint8).data)

    def _gather_into(self, region: Region, out: HostArray) -> None:
        byte_strides = [stride * self.dtype.itemsize for stride in self.strides or dense_strides(self.shape)]
        buffer = None
        for piece in self._pieces(region):
            offset, length = self.byte_range(piece)
            with self.source.window(offset, length) as window:
                if window is None:
                    if buffer is None:
                        buffer = np.empty(self._gather_buffer_bytes(region), np.uint8).data
                    window = buffer[:length]
                    self.source.read_into(offset, window)
                out[within(piece, region)] = np.ndarray(extents(piece), self.dtype.carrier, window, 0, byte_strides)

    def _gather_buffer_bytes(self, region: Region) -> int:
        _, length = self.byte_range(region)
        return min(self.gather_bytes, length)

    def byte_range(self, region: Region) -> tuple[int, int]:
        """The file offset and byte length from the first element of a tensor's region to its last, gaps included."""
        first, stop = span(region, self.strides or dense_strides(self.shape))
        return self.offset + first * self.dtype.itemsize, (stop - first) * self.dtype.itemsize

    def _pieces(self, region: Region) -> Iterator[Region]:
        """Splits a non-contiguous region into pieces that each take one read of bounded size with small gaps."""
        long_axes = [axis for axis, (start, stop) in enumerate(region) if stop - start > 1]
        if not long_axes:
            yield region
            return
        strides = self.strides or dense_strides(self.shape)
        axis = max(long_axes, key=strides.__getitem__)
        start, stop = region[axis]

        _, length = self.byte_range(region)
        step = strides[axis] * self.dtype.itemsize
        used_of_step = length - (stop - start - 1) * step
        widest_gap = _REMOTE_GAP if self.source.remote else _LOCAL_GAP
        if length <= self.gather_bytes and step - used_of_step <= widest_gap:
            yield region
            return
        middle = (start + stop) // 2
        for half in ((start, middle), (middle, stop)):
            yield from self._pieces((*region[:axis], half, *region[axis + 1 :]))


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    pairs = zip(shape, strides, dense_strides(shape), strict=True)
    return 0 in shape or all(extent == 1 or stride == dense for extent, stride, dense in pairs)


def whole_file(source: ByteSource) -> Stored:
    """Wraps all bytes of a file as a lazy one-dimensional uint8 tensor."""
    return Stored(source, 0, (source.size,), UINT8)


def constant(array: HostArray, dtype: DType) -> Stored:
    """Wraps a small NumPy array as a lazy tensor, taking its bits unchanged as `dtype`, of the same item size."""
    if array.itemsize != dtype.itemsize:
        raise ValueError(f"a {array.dtype} array cannot carry {dtype}")
    return Stored(MemorySource(array.tobytes()), 0, array.shape, dtype)
