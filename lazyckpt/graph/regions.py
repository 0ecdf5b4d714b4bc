"""Regions: boxes within a tensor, as one `(start, stop)` for each axis."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[tuple[int, int], ...]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def whole(shape: Shape) -> Region:
    return tuple([(0, extent) for extent in shape])


def extents(region: Region) -> Shape:
    """The shape of a region that is given as (start, stop) for each axis: ((2, 5), (0, 8)) gives (3, 8)."""
    return tuple([stop - start for start, stop in region])


def volume(region: Region) -> int:
    return math.prod(extents(region))


def widen(region: Region, grain: Shape, shape: Shape) -> Region:
    """Rounds a region's edges outward to multiples of the block shape `grain`, without passing the tensor's `shape`."""
    edges = []
    for (start, stop), step, extent in zip(region, grain, shape, strict=True):
        edges.append((start - start % step, min(stop + -stop % step, extent)))
    return tuple(edges)


def coarsen(region: Region, block: Shape) -> Region:
    """Converts a region from element to block coordinates, covering every `block` that it touches."""
    return tuple([(start // size, ceil_div(stop, size)) for (start, stop), size in zip(region, block, strict=True)])


def within(inner: Region, outer: Region) -> tuple[slice, ...]:
    """The tuple of slices that picks the region `inner` from an array that holds the region `outer`."""
    return tuple([slice(start - base, stop - base) for (start, stop), (base, _) in zip(inner, outer, strict=True)])


def relative_to(inner: Region, outer: Region) -> Region:
    """The region `inner` in the coordinates of an array that holds the region `outer`."""
    return tuple([(part.start, part.stop) for part in within(inner, outer)])


def overlap(first: Region, second: Region) -> Region:
    """The part that two overlapping regions have in common."""
    return tuple([(max(one[0], other[0]), min(one[1], other[1])) for one, other in zip(first, second, strict=True)])


def dense_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a tensor in row-major order."""
    strides = []
    step = 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def span(region: Region, strides: Shape) -> tuple[int, int]:
    """The flat offsets, under `strides`, of the first element of a tensor's region and of just past its last."""
    first = last = 0
    for (start, stop), stride in zip(region, strides, strict=True):
        first += start * stride
        last += (stop - 1) * stride
    return first, last + 1


def runs(region: Region, shape: Shape) -> Iterator[tuple[int, int]]:
    """Yields the flat offset and length of each contiguous run of a region within a row-major tensor."""
    if not shape:
        yield 0, 1
        return
    axis = _run_axis(region, shape)
    strides = dense_strides(shape)
    start, stop = region[axis]
    for index in itertools.product(*(range(*edges) for edges in region[:axis])):
        base = sum([position * stride for position, stride in zip(index, strides, strict=False)])
        yield base + start * strides[axis], (stop - start) * strides[axis]


def _run_axis(region: Region, shape: Shape) -> int:
    """The outermost axis along which a region's elements are still contiguous in a row-major tensor."""
    axis = len(shape) - 1
    while axis > 0 and region[axis] == (0, shape[axis]):
        axis -= 1
    return axis


def run_starts(region: Region, shape: Shape) -> np.ndarray[Any, np.dtype[np.int64]]:
    """The flat start of each of a region's contiguous runs, as one array. The runs are equally long."""
    strides = dense_strides(shape)
    first, _ = span(region, strides)
    starts = np.array([first], np.int64)
    for axis in range(_run_axis(region, shape)):
        start, stop = region[axis]
        starts = np.add.outer(starts, np.arange(stop - start) * strides[axis]).reshape(-1)
    return starts


def cover(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Splits the flat element range from `start` to `stop` of a row-major tensor into rectangular regions."""
    if len(shape) <= 1:
        yield ((start, stop),) if shape else ()
        return
    step = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, step)
        if offset == 0 and stop - start >= step:
            yield ((index, stop // step), *whole(shape[1:]))
            start = stop // step * step
        else:
            end = min(stop - index * step, step)
            for inner in cover(shape[1:], offset, end):
                yield ((index, index + 1), *inner)
            start = index * step + end


def tiles(shape: Shape, tile: Shape) -> Iterator[Region]:
    """Cuts a shape into tiles, in row-major order and without listing them first."""
    return tiles_within(whole(shape), tile)


def tiles_within(region: Region, tile: Shape) -> Iterator[Region]:
    """Cuts a region into tiles, from its own corner on."""
    if not region:
        yield ()
        return
    first, stop = region[0]
    for start in range(first, stop, tile[0]):
        edges = (start, min(start + tile[0], stop))
        for inner in tiles_within(region[1:], tile[1:]):
            yield (edges, *inner)
