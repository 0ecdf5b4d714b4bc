"""The leaves of the graph: tensors whose bytes lie in a source."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import UINT8, DType
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.regions import Region, Shape, dense_strides, extents, span, volume, within
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.source import ByteSource, MemorySource

_GATHER_BYTES = 4 * MIB
# Reading through a gap is cheaper than starting another read, up to about this size.
_LOCAL_GAP, _REMOTE_GAP = 64 * KIB, MIB


class Stored(Node):
    """`offset` is in bytes. `strides` are in elements and not negative; None means row-major."""

    __slots__ = ("offset", "source", "strides")

    def __init__(
        self, source: ByteSource, offset: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.source, self.offset, self.shape, self.dtype = source, offset, shape, dtype
        self.strides = None if strides is None or _is_row_major(shape, strides) else strides

    @property
    def inputs(self) -> Sequence[Producer]:
        return ()

    @property
    def variant(self) -> Hashable:
        return self.strides, self.source.remote

    def scratch(self, region: Region) -> int:
        size = volume(region) * self.dtype.itemsize
        return size if self.is_one_run(region) else size + min(_GATHER_BYTES, self._byte_range(region)[1])

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.read(self, region)

    def is_one_run(self, region: Region) -> bool:
        return self.strides is None and self._byte_range(region)[1] == volume(region) * self.dtype.itemsize

    def transfer_size(self, region: Region) -> int:
        """The bytes that reading a region takes from the source, the gaps read through included."""
        if self.is_one_run(region):
            return volume(region) * self.dtype.itemsize
        return sum(self._byte_range(piece)[1] for piece in self._pieces(region))

    def keep(self, region: Region) -> None:
        self.source.keep(*self._byte_range(region))

    def view(self, region: Region, held: ExitStack) -> HostArray | None:
        """The region without a copy, valid until `held` closes; None where the source cannot offer that."""
        offset, length = self._byte_range(region)
        if offset % self.dtype.itemsize or not self.is_one_run(region):
            return None
        window = held.enter_context(self.source.window(offset, length))
        return None if window is None else np.frombuffer(window, self.dtype.carrier).reshape(extents(region))

    def read_into(self, region: Region, out: HostArray) -> None:
        if self.is_one_run(region):
            self.source.read_into(self._byte_range(region)[0], out.reshape(-1).view(np.uint8).data)
            return
        byte_strides = [stride * self.dtype.itemsize for stride in self.strides or dense_strides(self.shape)]
        buffer = None
        for piece in self._pieces(region):
            offset, length = self._byte_range(piece)
            with self.source.window(offset, length) as window:
                if window is None:
                    if buffer is None:
                        buffer = np.empty(min(_GATHER_BYTES, self._byte_range(region)[1]), np.uint8).data
                    window = buffer[:length]
                    self.source.read_into(offset, window)
                out[within(piece, region)] = np.ndarray(extents(piece), self.dtype.carrier, window, 0, byte_strides)

    def _byte_range(self, region: Region) -> tuple[int, int]:
        first, stop = span(region, self.strides or dense_strides(self.shape))
        return self.offset + first * self.dtype.itemsize, (stop - first) * self.dtype.itemsize

    def _pieces(self, region: Region) -> Iterator[Region]:
        """Halves a scattered region along its widest stride until each piece is one modest read."""
        strides = self.strides or dense_strides(self.shape)
        length = self._byte_range(region)[1]
        axes = [axis for axis, (start, stop) in enumerate(region) if stop - start > 1]
        if not axes:
            yield region
            return
        axis = max(axes, key=strides.__getitem__)
        start, stop = region[axis]
        step = strides[axis] * self.dtype.itemsize
        gap = step - (length - (stop - start - 1) * step)
        if length <= _GATHER_BYTES and gap <= (_REMOTE_GAP if self.source.remote else _LOCAL_GAP):
            yield region
            return
        middle = (start + stop) // 2
        for half in ((start, middle), (middle, stop)):
            yield from self._pieces((*region[:axis], half, *region[axis + 1 :]))


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    pairs = zip(shape, strides, dense_strides(shape), strict=True)
    return 0 in shape or all(extent == 1 or stride == dense for extent, stride, dense in pairs)


def whole_file(source: ByteSource) -> Stored:
    return Stored(source, 0, (source.size,), UINT8)


def constant(array: HostArray, dtype: DType) -> Stored:
    """A small tensor that is known now. `array` has the dtype's size, and is taken bit for bit."""
    if array.itemsize != dtype.itemsize:
        raise ValueError(f"a {array.dtype} array cannot carry {dtype}")
    return Stored(MemorySource(array.tobytes()), 0, array.shape, dtype)
