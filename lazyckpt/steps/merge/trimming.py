"""Finds the threshold by which TIES trims a model's difference from the base to its largest elements.

The threshold is exact, though the tensor need not fit in memory.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, INT32, INT64, UINT32
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Histogram, Need, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, whole
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.steps.merge.statistics import BLOCK, LANES, BlockResults

_MOST_SELECTED_AT_ONCE = 1 << 12  # Elements. Each chunk selects anew, so the tensor should be a single one.


class Cut(NamedTuple):
    """The threshold by which a TIES merge trims one model's difference from the base to its largest elements.

    An element is kept if its magnitude is above `magnitude`, or equals it and lies before `position`. During the
    search, those two are where the range starts in which `remaining` more elements are to be kept.
    """

    magnitude: int
    """As the bits of a float32."""
    position: int
    remaining: int


class _Counts(BlockResults):
    """A histogram for each block of `model - base`, in one pass of the radix search for the TIES trimming threshold."""

    __slots__ = ("earlier", "shift")

    def __init__(self, values: Node, base: Node, earlier: Node, bits: int, shift: int) -> None:
        super().__init__((values, base), 1 << bits, INT32, (earlier,))
        self.earlier = earlier
        self.shift = shift

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        values, base, state = inputs
        cut = Cut(*state.tolist())
        if cut.remaining:
            self.count(device, start, values, base, cut, row)

    @abstractmethod
    def count(self, device: Device, start: int, values: Array, base: Array, cut: Cut, counts: Array) -> None: ...

    @abstractmethod
    def narrowed(self, cut: Cut, counts: HostArray) -> Cut:
        """Narrows the range that holds the TIES trimming threshold to one bin of this pass's histogram."""


class _ByMagnitude(_Counts):
    __slots__ = ()
    kernels = ("merge.count_magnitudes",)

    def count(self, device: Device, start: int, values: Array, base: Array, cut: Cut, counts: Array) -> None:
        bins = device.empty((LANES,), UINT32)
        device.run("merge.count_magnitudes", values, base, cut.magnitude, self.shift, bins, counts)

    def narrowed(self, cut: Cut, counts: HostArray) -> Cut:
        from_top, remaining = _last_bin_needed(counts[::-1], cut.remaining)
        number = len(counts) - 1 - from_top
        magnitude = cut.magnitude + (number << self.shift)
        is_zero = magnitude == 0 and self.shift == 0  # It makes no difference which zeros are kept.
        if remaining == counts[number] or is_zero:
            return Cut(magnitude, self.size, 0)
        return Cut(magnitude, 0, remaining)


class _ByPosition(_Counts):
    __slots__ = ()
    kernels = ("merge.count_equal",)

    def is_zero(self, region: Region, device: Device) -> bool:
        # What was downloaded is kept on disk until every pass has read it, so there no pass may skip.
        if device.is_warm_up or any(isinstance(link, Stored) and link.source.remote for link in chain(self)):
            return False
        assert isinstance(self.earlier, Statistic)
        cut = Cut(*device.statistic(self.earlier).tolist())
        first_block, end_block = region[0]
        end = cut.position + (self.shape[1] << self.shift)
        return not cut.remaining or end <= first_block * BLOCK or end_block * BLOCK <= cut.position

    def count(self, device: Device, start: int, values: Array, base: Array, cut: Cut, counts: Array) -> None:
        device.run("merge.count_equal", values, base, cut.magnitude, start - cut.position, self.shift, counts)

    def narrowed(self, cut: Cut, counts: HostArray) -> Cut:
        number, remaining = _last_bin_needed(counts, cut.remaining)
        if remaining == counts[number]:
            return Cut(cut.magnitude, cut.position + ((number + 1) << self.shift), 0)
        return Cut(cut.magnitude, cut.position + (number << self.shift), remaining)


def _last_bin_needed(counts: HostArray, wanted: int) -> tuple[int, int]:
    """The histogram bin in which the cumulative count reaches `wanted`, and how many of its items that takes."""
    totals = counts.cumsum()
    number = int(totals.searchsorted(wanted))
    return number, wanted - int(totals[number] - counts[number])


class _Narrowed(Histogram):
    """The TIES trimming threshold after one more pass of its radix search, computed from that pass's histogram."""

    __slots__ = ("counts",)

    def __init__(self, counts: _Counts) -> None:
        self.counts = counts
        self.shape = counts.earlier.shape
        self.dtype = INT64

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.counts, self.counts.earlier

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        totals, state = values
        cut = Cut(*state.tolist())
        if cut.remaining:
            cut = self.counts.narrowed(cut, totals)
        return np.array(cut, np.int64)


class _SelectedAtOnce(Node):
    """The TIES trimming threshold of a small tensor, found within the chunk that needs it and without any pass."""

    __slots__ = ("base", "count", "values")
    kernels = ("merge.trim",)
    host_only = True
    _COPIES = 5

    def __init__(self, values: Node, base: Node, count: int) -> None:
        self.values = values
        self.base = base
        self.count = count
        self.shape = (len(Cut._fields),)
        self.dtype = INT64

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.values, self.base

    @property
    def grain(self) -> Shape:
        return self.shape

    def needs(self, region: Region) -> Sequence[Need]:
        return [(node, whole(node.shape)) for node in self.inputs]

    def scratch(self, region: Region) -> int:
        return self._COPIES * math.prod(self.base.shape) * FLOAT32.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        values, base = (array.reshape(1, -1) for array in arrays)
        delta = device.zeros(base.shape, FLOAT32)
        device.run("merge.trim", values, base, np.zeros(1, np.int64), 0, 0, 1.0, delta)
        magnitudes = np.abs(delta[0]).view(np.uint32)
        magnitude = np.partition(magnitudes, -self.count)[-self.count]
        equals_kept = self.count - np.count_nonzero(magnitudes > magnitude)
        # Like the radix search, it keeps every zero or none.
        position = (magnitudes == magnitude).nonzero()[0][equals_kept - 1] + 1 if magnitude else delta.size
        return np.array(Cut(magnitude, position, 0), np.int64)


def cut_of_largest(values: Node, base: Node, count: int) -> Node:
    """Finds TIES's threshold that keeps exactly the `count` largest elements of `values - base`.

    For all but small tensors it is a radix selection. Two passes find the 31 bits of the magnitude, and two more the
    position. This is the trimming of TIES: https://arxiv.org/abs/2306.01708
    """
    if 0 < math.prod(values.shape) <= _MOST_SELECTED_AT_ONCE:
        return _SelectedAtOnce(values, base, count)
    cut: Node = constant(np.array(Cut(0, 0, count), np.int64), INT64)
    cut = _Narrowed(_ByMagnitude(values, base, cut, bits=16, shift=15))
    cut = _Narrowed(_ByMagnitude(values, base, cut, bits=15, shift=0))
    half = ceil_div(math.prod(values.shape).bit_length(), 2)
    cut = _Narrowed(_ByPosition(values, base, cut, bits=half, shift=half))
    return _Narrowed(_ByPosition(values, base, cut, bits=half, shift=0))
