"""Finds where the rows and columns of some matrices end up, by rearranging their numbers in place of their values."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.peek import peek
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.views import cut, sliced


class Trace(NamedTuple):
    """For a tensor made of whole rows of some matrices: where each row and column came from. Stacks count as rows."""

    matrices: HostArray
    """For each row, the position of its matrix among those that were given."""
    rows: HostArray
    """For each row, its number in that matrix."""
    columns: HostArray
    """For each column, its number in the matrices."""


class _Positions(Node):
    """A matrix in which each element is its own row's or column's number, counted from `first`."""

    __slots__ = ("axis", "first")
    host_only = True

    def __init__(self, shape: Shape, axis: int, first: int) -> None:
        self.shape = shape
        self.dtype = FLOAT32
        self.axis = axis
        self.first = first

    @property
    def inputs(self) -> Sequence[Producer]:
        return ()

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        out[...] = np.expand_dims(np.arange(*region[self.axis]) + self.first, 1 - self.axis)
        return out


def trace(shapes: Mapping[str, Shape], arrange: Callable[[Mapping[str, Node]], Node]) -> Trace | None:
    """Follows matrices of these shapes through `arrange`. None unless it only moves rows and permutes columns."""
    widths = {shape[1:] for shape in shapes.values()}
    if len(widths) != 1 or len(width := widths.pop()) != 1:
        return None
    firsts = np.cumsum([0, *(shape[0] for shape in shapes.values())])
    numbered = {name: _Positions(shapes[name], 0, int(first)) for name, first in zip(shapes, firsts[:-1], strict=True)}
    by_row = arrange(numbered)
    if by_row.shape[-1:] != width or by_row.dtype is not FLOAT32:
        return None
    if isinstance(by_row, _Positions):
        rows, columns = np.arange(by_row.shape[0]) + by_row.first, np.arange(*width)
    else:
        last_axis = len(by_row.shape) - 1
        rows, again = (peek(cut(by_row, last_axis, range(at, at + 1))).ravel() for at in (0, width[0] - 1))
        by_column = arrange({name: _Positions(shape, 1, 0) for name, shape in shapes.items()})
        columns = peek(sliced(by_column, [*[range(1)] * last_axis, range(*width)])).ravel()
        if not np.array_equal(rows, again) or not np.array_equal(np.sort(columns), np.arange(*width)):
            return None
    rows = rows.astype(np.int64)
    matrices = np.searchsorted(firsts, rows, side="right") - 1
    return Trace(matrices, rows - firsts[matrices], columns.astype(np.int64))
