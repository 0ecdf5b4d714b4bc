"""The sums that are taken over each row of two tensors, and how they combine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT64
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, volume
from lazyckpt.steps.pairing import Pair

BLOCK = 16
"""The length of the blocks that the kernel cuts a row into."""


class Sums(NamedTuple):
    """The sums from which `verify` derives the errors between two tensors, for one row or as arrays for many."""

    unit: Any
    """What values are divided by before they are summed, so that all of float64's range can be squared."""
    dot: Any
    our_squares: Any
    their_squares: Any
    squared_error: Any
    absolute_error: Any
    largest_error: Any
    """The largest absolute error. It is not divided by the unit, so it is zero only if nothing differs."""
    peak: Any
    """The reference's largest magnitude, also undivided."""
    not_finite: Any
    """The count of places that differ where one side is NaN or infinite. They add to no other column."""
    repeats: Any
    """About how much more often a value other than zero follows itself on our side than on the other."""
    sound_count: Any
    """The count of blocks whose squared error is within the tolerated share of the reference's squares."""
    sound_error: Any
    """The squared error of the blocks that are within the tolerance."""
    sound_shares: Any
    """The sum, over the blocks within the tolerance, of each one's error as a share of its reference."""
    worst_harm: Any
    """The largest squared error in any one block that rounding does not explain."""
    worst_start: Any
    """The column at which the block with the worst error starts."""


def _columns(*names: str) -> HostArray:
    return np.array([Sums._fields.index(name) for name in names])


_SCRATCH_ROWS = 4
COLUMN_COUNT = len(Sums._fields)
_UNIT, _ABSOLUTE_ERROR, _LARGEST_ERROR = _columns("unit", "absolute_error", "largest_error")
_SQUARES = _columns("dot", "our_squares", "their_squares", "squared_error", "sound_error", "worst_harm")
_MAXIMA = _columns("unit", "largest_error", "peak", "worst_harm")


class RowSums(Node):
    """Computes the error `Sums` of each row of two compared weights. `tolerance` is a block's allowed error."""

    __slots__ = ("pair", "tolerance")
    kernels = ("compare.rows",)

    def __init__(self, pair: Pair, tolerance: float) -> None:
        self.pair = pair
        self.tolerance = tolerance
        self.shape = (ceil_div(pair.size, pair.width), COLUMN_COUNT)
        self.dtype = FLOAT64

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.pair.ours, self.pair.theirs

    @property
    def grain(self) -> Shape:
        return 1, COLUMN_COUNT

    @property
    def variant(self) -> int:
        return self.pair.width

    def elements(self, region: Region) -> Region:
        first_row, end_row = region[0]
        return ((first_row * self.pair.width, min(end_row * self.pair.width, self.pair.size)),)

    def needs(self, region: Region) -> Sequence[Need]:
        return [(node, self.elements(region)) for node in self.inputs]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + _SCRATCH_ROWS * self.pair.width * FLOAT64.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        squares = device.empty((_SCRATCH_ROWS, self.pair.width), FLOAT64)
        sums = device.zeros(extents(region), FLOAT64)
        device.run("compare.rows", *arrays, self.pair.width, self.tolerance, squares, sums)
        return sums


class WideIntegerSums(RowSums):
    """The per-row error sums of two compared int64 tensors, whose differences would be lost in floats."""

    __slots__ = ()
    host_only = True
    _COPIES = 8

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + self._COPIES * volume(self.elements(region)) * FLOAT64.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums = super().compute(region, [array.astype(np.float64) for array in arrays], device)
        if device.is_warm_up:  # It may have run no kernel, and so have no units to divide by.
            return sums
        (our_high, our_low), (their_high, their_low) = map(_halves, arrays)
        errors = np.abs((our_high - their_high) * 2.0**32 + (our_low - their_low))
        starts = np.arange(0, errors.size, self.pair.width)
        sums[:, _LARGEST_ERROR] = np.maximum.reduceat(errors, starts)
        sums[:, _ABSOLUTE_ERROR] = np.add.reduceat(errors, starts) / sums[:, _UNIT]
        return sums


def _halves(integers: HostArray) -> tuple[HostArray, HostArray]:
    """Splits 64-bit integers into their upper and lower 32 bits, each of which float64 holds exactly."""
    wide = integers if integers.itemsize == 8 else integers.astype(np.int64)
    return (wide >> 32).astype(np.float64), (wide & 0xFFFFFFFF).astype(np.float64)


def in_one_unit(rows: HostArray) -> HostArray:
    """Brings per-row error sums to one common scale. Each row was divided by its own, to avoid overflow."""
    units = rows[:, _UNIT]
    if not np.count_nonzero(units != 1):
        return rows
    largest = units.max()
    rows = rows.copy()
    with np.errstate(under="ignore"):
        ratios = units / largest
        rows[:, _ABSOLUTE_ERROR] *= ratios
        rows[:, _SQUARES] *= (ratios * ratios)[:, None]
    rows[:, _UNIT] = largest
    return rows


def fold(rows: HostArray) -> HostArray:
    """Combines the per-row error sums of two compared tensors into one row, by adding or taking the maximum."""
    if len(rows) == 1:
        return rows.reshape(COLUMN_COUNT).copy()
    rows = in_one_unit(rows.reshape(-1, COLUMN_COUNT))
    with np.errstate(over="ignore"):  # Only in the columns that take a maximum instead.
        sums: HostArray = rows.sum(axis=0)
    sums[_MAXIMA] = rows.T[_MAXIMA].max(axis=1, initial=0)
    return sums
