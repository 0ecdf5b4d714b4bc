"""Nodes that move elements without changing them. Build them with the functions, which simplify."""

import bisect
import itertools
import math
from collections.abc import Hashable, Sequence

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, cover, dense_strides, extents, span, volume, whole, within
from lazyckpt.graph.stored import Stored


class Unary(Node):
    """A node with one input, whose shape and dtype it keeps unless told otherwise."""

    __slots__ = ("source",)

    def __init__(self, source: Node, shape: Shape | None = None, dtype: DType | None = None) -> None:
        self.source = source
        self.shape, self.dtype = source.shape if shape is None else shape, dtype or source.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)


class Reshape(Unary):
    """Leading and trailing axes that both shapes share pass through; the axes between go by flat position."""

    __slots__ = ("_lead", "_trail")

    def __init__(self, source: Node, shape: Shape) -> None:
        super().__init__(source, shape)
        most = min(len(shape), len(source.shape))
        self._lead = next((axis for axis in range(most) if shape[axis] != source.shape[axis]), most)
        self._trail = next(
            (axis for axis in range(most - self._lead) if shape[-1 - axis] != source.shape[-1 - axis]),
            most - self._lead,
        )

    def _split(self, region: Region) -> tuple[Region, Region, Region, list[Region]]:
        """The shared ends, the middle widened to one flat run, and that run as regions of the source."""
        end = len(region) - self._trail
        middle, shape = region[self._lead : end], self.shape[self._lead : end]
        wide = next((axis for axis, (start, stop) in enumerate(middle) if stop - start > 1), len(middle)) + 1
        middle = (*middle[:wide], *whole(shape[wide:]))
        source_shape = self.source.shape[self._lead : len(self.source.shape) - self._trail]
        pieces = list(cover(source_shape, *span(middle, dense_strides(shape))))
        return region[: self._lead], middle, region[end:], pieces

    def needs(self, region: Region) -> Sequence[Need]:
        lead, _, trail, pieces = self._split(region)
        return [(self.source, (*lead, *piece, *trail)) for piece in pieces]

    def scratch(self, region: Region) -> int:
        lead, middle, trail, pieces = self._split(region)
        run = (*lead, *middle, *trail)
        joined = volume(run) if len(pieces) > 1 else 0
        return (joined + (volume(region) if run != region else 0)) * self.dtype.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        lead, middle, trail, pieces = self._split(region)
        run, joined = (*lead, *middle, *trail), arrays[0]
        if len(pieces) > 1:
            joined, position = device.empty((volume(lead), volume(middle), volume(trail)), self.dtype), 0
            for array, length in zip(arrays, map(volume, pieces), strict=True):
                device.copy(joined[:, position : position + length], array.reshape(volume(lead), length, -1))
                position += length
        joined = joined.reshape(extents(run))
        return joined if run == region else device.contiguous(joined[within(region, run)])


class Slice(Unary):
    __slots__ = ("ranges",)

    def __init__(self, source: Node, ranges: Sequence[range]) -> None:
        super().__init__(source, tuple(len(picked) for picked in ranges))
        self.ranges = tuple(ranges)

    @property
    def variant(self) -> Hashable:
        return self.ranges

    def needs(self, region: Region) -> Sequence[Need]:
        ends = [(picked[start], picked[stop - 1]) for picked, (start, stop) in zip(self.ranges, region, strict=True)]
        return [(self.source, tuple((min(pair), max(pair) + 1) for pair in ends))]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) if any(picked.step != 1 for picked in self.ranges) else 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.contiguous(arrays[0][tuple(slice(None, None, picked.step) for picked in self.ranges)])


class _BackwardSlice(Slice):
    __slots__ = ()
    host_only = True  # torch has no negative strides.


class Permute(Unary):
    __slots__ = ("axes",)

    def __init__(self, source: Node, axes: Sequence[int]) -> None:
        super().__init__(source, tuple(source.shape[axis] for axis in axes))
        self.axes = tuple(axes)

    @property
    def variant(self) -> Hashable:
        return self.axes

    @property
    def grain(self) -> Shape:
        grain = self.source.grain
        return tuple([grain[axis] for axis in self.axes])

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, tuple([region[self.axes.index(axis)] for axis in range(len(region))]))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.permute(arrays[0], self.axes)


class Reinterpret(Unary):
    """The same bytes as another type; the last axis grows or shrinks to fit."""

    __slots__ = ()

    def __init__(self, source: Node, dtype: DType) -> None:
        last = [extent * source.dtype.itemsize // dtype.itemsize for extent in source.shape[-1:]]
        super().__init__(source, (*source.shape[:-1], *last), dtype)

    @property
    def grain(self) -> Shape:
        last = max(1, self.source.dtype.itemsize // self.dtype.itemsize)
        return (*[1] * (len(self.shape) - 1), last) if self.shape else ()

    def needs(self, region: Region) -> Sequence[Need]:
        ours, theirs = self.dtype.itemsize, self.source.dtype.itemsize
        last = [(start * ours // theirs, stop * ours // theirs) for start, stop in region[-1:]]
        return [(self.source, (*region[:-1], *last))]

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.reinterpret(arrays[0], self.dtype)


class Concatenate(Node):
    __slots__ = ("_edges", "axis", "pieces")

    def __init__(self, pieces: Sequence[Node], axis: int) -> None:
        self.pieces, self.axis, first = tuple(pieces), axis, pieces[0]
        self._edges = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
        self.shape, self.dtype = (*first.shape[:axis], self._edges[-1], *first.shape[axis + 1 :]), first.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.pieces

    def needs(self, region: Region) -> Sequence[Need]:
        (start, stop), edges = region[self.axis], self._edges
        needed: list[Need] = []
        for index in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            along = (max(start - edges[index], 0), min(stop, edges[index + 1]) - edges[index])
            needed.append((self.pieces[index], (*region[: self.axis], along, *region[self.axis + 1 :])))
        return needed

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        out, position = device.empty(extents(region), self.dtype), 0
        for array in arrays:
            length = array.shape[self.axis]
            device.copy(out[(*[slice(None)] * self.axis, slice(position, position + length))], array)
            position += length
        return out


def reshape(node: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if math.prod(shape) != math.prod(node.shape):
        raise ValueError(f"cannot reshape {node.shape} to {shape}")
    if isinstance(node, Reshape):
        node = node.source
    if shape == node.shape:
        return node
    if isinstance(node, Stored) and node.strides is None:
        return Stored(node.source, node.offset, shape, node.dtype)
    return Reshape(node, shape)


def sliced(node: Node, ranges: Sequence[range]) -> Node:
    """`ranges` has one range of valid positions for each axis."""
    if all(picked == range(extent) for picked, extent in zip(ranges, node.shape, strict=True)):
        return node
    if any(picked.step < 0 for picked in ranges):
        return _BackwardSlice(node, ranges)
    if isinstance(node, Stored):
        axes = list(zip(ranges, node.strides or dense_strides(node.shape), strict=True))
        offset = node.offset + sum(picked.start * stride for picked, stride in axes) * node.dtype.itemsize
        strides = tuple(picked.step * stride for picked, stride in axes)
        return Stored(node.source, offset, tuple(map(len, ranges)), node.dtype, strides)
    return Slice(node, ranges)


def permute(node: Node, axes: Sequence[int]) -> Node:
    if isinstance(node, Permute):
        earlier = node.axes
        node, axes = node.source, [earlier[axis] for axis in axes]
    return node if list(axes) == sorted(axes) else Permute(node, axes)


def transpose(node: Node) -> Node:
    """Swaps the last two axes."""
    rank = len(node.shape)
    return permute(node, (*range(rank - 2), rank - 1, rank - 2))


def reinterpret(node: Node, dtype: DType) -> Node:
    if dtype is node.dtype:
        return node
    view = Reinterpret(node, dtype)
    if view.nbytes != node.nbytes:
        raise ValueError(f"cannot view {node.dtype}{list(node.shape)} as {dtype}")
    if isinstance(node, Stored) and node.strides is None:
        return Stored(node.source, node.offset, view.shape, dtype)
    return view


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    if len({(piece.dtype, piece.shape[:axis], piece.shape[axis + 1 :]) for piece in pieces}) != 1:
        raise ValueError(f"cannot join {[(piece.dtype, piece.shape) for piece in pieces]} along axis {axis}")
    filled = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    return filled[0] if len(filled) == 1 else Concatenate(filled, axis)
