"""Nodes that move elements without changing them.

Build them with the functions at the end, which leave out a view wherever a simpler node will do.
"""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, cover, dense_strides, extents, span, volume, whole, within
from lazyckpt.graph.stored import Stored


class Unary(Node):
    """The base class of lazy tensors computed from one input, whose shape and dtype they have by default."""

    __slots__ = ("source",)

    def __init__(self, source: Node, shape: Shape | None = None, dtype: DType | None = None) -> None:
        self.source = source
        self.shape = source.shape if shape is None else shape
        self.dtype = dtype or source.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)


class _ReshapedRegion(NamedTuple):
    """A region of a reshaped tensor, split into unchanged leading axes, reshaped axes and unchanged trailing axes."""

    lead: Region
    middle: Region
    """The region on the reshaped axes, widened until it is one contiguous run."""
    trail: Region
    pieces: list[Region]
    """The regions of the source's middle axes that make up the run `middle`."""

    @property
    def widened(self) -> Region:
        return (*self.lead, *self.middle, *self.trail)


class Reshape(Unary):
    """A lazy reshape of a tensor. Leading and trailing axes that both shapes share pass through unchanged."""

    __slots__ = ("_lead_count", "_trail_count")

    def __init__(self, source: Node, shape: Shape) -> None:
        super().__init__(source, shape)
        lead = _shared_prefix_length(shape, source.shape)
        self._lead_count = lead
        self._trail_count = _shared_prefix_length(shape[lead:][::-1], source.shape[lead:][::-1])

    @property
    def defining_arguments(self) -> Hashable:
        return ()

    def _split(self, region: Region) -> _ReshapedRegion:
        begin = self._lead_count
        end = len(region) - self._trail_count
        middle = region[begin:end]
        middle_shape = self.shape[begin:end]
        # A run may cover part of its first long axis, but must cover all of each later one.
        for axis, (start, stop) in enumerate(middle):
            if stop - start > 1:
                middle = (*middle[: axis + 1], *whole(middle_shape[axis + 1 :]))
                break
        source_shape = self.source.shape[begin : len(self.source.shape) - self._trail_count]
        pieces = list(cover(source_shape, *span(middle, dense_strides(middle_shape))))
        return _ReshapedRegion(region[:begin], middle, region[end:], pieces)

    def needs(self, region: Region) -> Sequence[Need]:
        split = self._split(region)
        return [(self.source, (*split.lead, *piece, *split.trail)) for piece in split.pieces]

    def scratch(self, region: Region) -> int:
        split = self._split(region)
        elements = 0
        if len(split.pieces) > 1:
            elements += volume(split.widened)
        if split.widened != region:
            elements += volume(region)
        return elements * self.dtype.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        split = self._split(region)
        widened = split.widened
        values = self._join(split, arrays, device).reshape(extents(widened))
        if widened == region:
            return values
        return device.contiguous(values[within(region, widened)])

    def _join(self, split: _ReshapedRegion, arrays: Sequence[Array], device: Device) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        lead = volume(split.lead)
        joined = device.empty((lead, volume(split.middle), volume(split.trail)), self.dtype)
        position = 0
        for array, piece in zip(arrays, split.pieces, strict=True):
            length = volume(piece)
            device.copy(joined[:, position : position + length], array.reshape(lead, length, -1))
            position += length
        return joined


def _shared_prefix_length(left: Shape, right: Shape) -> int:
    for axis, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        if ours != theirs:
            return axis
    return min(len(left), len(right))


class Slice(Unary):
    """A lazy slice of a tensor, with one range of indices for each axis."""

    __slots__ = ("ranges",)

    def __init__(self, source: Node, ranges: Sequence[range]) -> None:
        super().__init__(source, tuple(len(picked) for picked in ranges))
        self.ranges = tuple(ranges)

    @property
    def variant(self) -> Hashable:
        return self.ranges

    @property
    def defining_arguments(self) -> Hashable:
        return self.ranges

    def needs(self, region: Region) -> Sequence[Need]:
        covering = []
        for picked, (start, stop) in zip(self.ranges, region, strict=True):
            ends = (picked[start], picked[stop - 1])
            covering.append((min(ends), max(ends) + 1))
        return [(self.source, tuple(covering))]

    def scratch(self, region: Region) -> int:
        if all(picked.step == 1 for picked in self.ranges):
            return 0
        return super().scratch(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.contiguous(arrays[0][tuple(slice(None, None, picked.step) for picked in self.ranges)])


class _BackwardSlice(Slice):
    __slots__ = ()
    host_only = True  # torch has no negative strides.


class Permute(Unary):
    """A lazy permutation of a tensor's axes, like `torch.permute`: axis `n` is the source's axis `axes[n]`."""

    __slots__ = ("axes",)

    def __init__(self, source: Node, axes: Sequence[int]) -> None:
        super().__init__(source, tuple(source.shape[axis] for axis in axes))
        self.axes = tuple(axes)

    @property
    def variant(self) -> Hashable:
        return self.axes

    @property
    def defining_arguments(self) -> Hashable:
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
    """A lazy view of a tensor's bytes as another dtype. The last axis grows or shrinks to fit."""

    __slots__ = ()

    def __init__(self, source: Node, dtype: DType) -> None:
        last = [extent * source.dtype.itemsize // dtype.itemsize for extent in source.shape[-1:]]
        super().__init__(source, (*source.shape[:-1], *last), dtype)

    @property
    def grain(self) -> Shape:
        if not self.shape:
            return ()
        last = max(1, self.source.dtype.itemsize // self.dtype.itemsize)
        return (1,) * (len(self.shape) - 1) + (last,)

    def needs(self, region: Region) -> Sequence[Need]:
        ours = self.dtype.itemsize
        theirs = self.source.dtype.itemsize
        last = [(start * ours // theirs, stop * ours // theirs) for start, stop in region[-1:]]
        return [(self.source, (*region[:-1], *last))]

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.reinterpret(arrays[0], self.dtype)


class Concatenate(Node):
    """A lazy concatenation of tensors along one axis, like `torch.cat`."""

    __slots__ = ("_edges", "axis", "pieces")

    def __init__(self, pieces: Sequence[Node], axis: int) -> None:
        self.pieces = tuple(pieces)
        self.axis = axis
        first = pieces[0]
        self._edges = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
        self.shape = (*first.shape[:axis], self._edges[-1], *first.shape[axis + 1 :])
        self.dtype = first.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.pieces

    @property
    def defining_arguments(self) -> Hashable:
        return self.axis

    def needs(self, region: Region) -> Sequence[Need]:
        start, stop = region[self.axis]
        edges = self._edges
        needed: list[Need] = []
        for index in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            along = (max(start - edges[index], 0), min(stop, edges[index + 1]) - edges[index])
            needed.append((self.pieces[index], (*region[: self.axis], along, *region[self.axis + 1 :])))
        return needed

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        out = device.empty(extents(region), self.dtype)
        position = 0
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
    """Lazily slices a tensor. `ranges` has one range of valid indices for each axis."""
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


def cut(node: Node, axis: int, picked: range) -> Node:
    """Lazily slices a tensor to the indices `picked` along one axis."""
    ranges = [range(extent) for extent in node.shape]
    ranges[axis] = picked
    return sliced(node, ranges)


def member(stack: Node, index: int) -> Node:
    """Lazily takes `stack[index]`, such as one expert's matrix from a tensor of stacked experts."""
    return reshape(cut(stack, 0, range(index, index + 1)), stack.shape[1:])


def permute(node: Node, axes: Sequence[int]) -> Node:
    if isinstance(node, Permute):
        earlier = node.axes
        node = node.source
        axes = [earlier[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return node
    return Permute(node, axes)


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
    if len(filled) == 1:
        return filled[0]
    return Concatenate(filled, axis)


def stacked(members: Iterable[Node]) -> Node:
    """Lazily stacks tensors of one shape along a new first axis, like `torch.stack`."""
    return concatenate([reshape(node, (1, *node.shape)) for node in members], 0)
