"""What a merge must know of whole tensors: SLERP's and Model Stock's angles, TIES's threshold and DARE's scale.

Each is exact, and is taken over blocks of a fixed length, so that the cap cannot change it.
"""

import hashlib
import itertools
import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Histogram, Need, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, whole
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.graph.views import reshape

_BLOCK = 1 << 19
_LANES = 256
_MOST_SELECTED_AT_ONCE = 1 << 12  # Elements. Each chunk selects anew, so the tensor should be a single one.
_WORKING_BYTES = 3 * _LANES * FLOAT64.itemsize

# mergekit's limits: for a cosine that counts as parallel, and for a norm or a sum of magnitudes that counts as zero.
_PARALLEL = 0.9995
_NO_NORM = 1e-8
_NO_MAGNITUDE = 1e-7
_STOCK_ZERO = 1e-6


class _BlockResults(Node):
    """Partial sums or counts for a model merge: one row for each fixed-size block of the flattened input tensors."""

    __slots__ = ("numbers", "size", "tensors")
    host_only = True

    def __init__(self, tensors: Sequence[Node], width: int, dtype: DType, numbers: Sequence[Node] = ()) -> None:
        self.size = math.prod(tensors[0].shape)
        self.tensors = tuple(reshape(node, (self.size,)) for node in tensors)
        self.numbers = tuple(numbers)
        self.shape = (ceil_div(self.size, _BLOCK), width)
        self.dtype = dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return *self.tensors, *self.numbers

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        first_block, end_block = region[0]
        elements = ((first_block * _BLOCK, min(end_block * _BLOCK, self.size)),)
        return [*((node, elements) for node in self.tensors), *((node, whole(node.shape)) for node in self.numbers)]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + extents(region)[0] * len(self.tensors) * _WORKING_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        tensors = arrays[: len(self.tensors)]
        numbers = arrays[len(self.tensors) :]
        out = device.zeros(extents(region), self.dtype)
        for number, row in enumerate(out):
            block = slice(number * _BLOCK, (number + 1) * _BLOCK)
            start = (region[0][0] + number) * _BLOCK
            self.fill(device, start, [*(array[block] for array in tensors), *numbers], row)
        return out

    @abstractmethod
    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        """Computes the sums or counts of one block of the flattened tensors, from element `start`, into `row`."""


class _OfBlocks(Statistic):
    """A merge's coefficients, such as SLERP's, computed from sums over whole tensors that are added block by block."""

    __slots__ = ("sums",)

    def __init__(self, sums: _BlockResults, count: int) -> None:
        self.sums = sums
        self.shape = (count,)
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.sums,)

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        # Values that are not finite give NaN here, and the merge then refuses its result.
        with np.errstate(all="ignore"):
            return np.array(self.factors(*values[0].sum(axis=0).tolist()), np.float32)

    @abstractmethod
    def factors(self, *totals: float) -> Sequence[float]: ...


class _Products(_BlockResults):
    __slots__ = ()
    kernels = ("merge.add_products",)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        lanes = device.zeros((3, _LANES), FLOAT64)
        device.run("merge.add_products", *inputs, lanes)
        with np.errstate(invalid="ignore"):
            lanes.sum(axis=1, out=row)


class SphericalFactors(_OfBlocks):
    """SLERP's two coefficients: what each tensor is multiplied by to interpolate between them at `t`.

    https://en.wikipedia.org/wiki/Slerp
    """

    __slots__ = ("t",)

    def __init__(self, first: Node, second: Node, t: float) -> None:
        super().__init__(_Products((first, second), 3, FLOAT64), 2)
        self.t = t

    def factors(self, *totals: float) -> Sequence[float]:
        *squares, product = totals
        norms = [math.sqrt(square) for square in squares]
        cosine = product / math.prod(norm for norm in norms if norm > _NO_NORM)
        if abs(cosine) > _PARALLEL:
            return 1 - self.t, self.t
        angle = math.acos(cosine)
        return [math.sin(share * angle) / math.sin(angle) for share in (1 - self.t, self.t)]


def stock_ratio(products: HostArray, count: int) -> HostArray:
    """Model Stock's share of the mean of `count` models, against the base. See https://arxiv.org/abs/2403.19522.

    `products` has, for each pair of the models' deltas, both sums of squares and the dot product. Further axes stay.
    """
    norms = np.sqrt(products[:, 0] * products[:, 1])
    cosine = (products[:, 2] / np.maximum(norms, _STOCK_ZERO)).clip(-1, 1).mean(axis=0)
    divisor = 1 + (count - 1) * cosine
    # Deltas that cancel each other give no estimate, so the base stays.
    return np.where(abs(divisor) < _STOCK_ZERO, 0, count * cosine / divisor)


class _DeltaProducts(_BlockResults):
    """Both sums of squares and the dot product, for each pair of models' deltas. The base is the first input."""

    __slots__ = ()
    kernels = ("merge.add_delta_products",)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        base, *models = inputs
        lanes = device.empty((3, _LANES), FLOAT64)
        for pair, sums in zip(itertools.combinations(models, 2), row.reshape(-1, 3), strict=True):
            lanes.fill(0)
            device.run("merge.add_delta_products", *pair, base, lanes)
            with np.errstate(invalid="ignore"):
                lanes.sum(axis=1, out=sums)


class StockFactors(_OfBlocks):
    """Model Stock's two coefficients for a whole tensor: that of the models' mean, and that of the base."""

    __slots__ = ("count",)

    def __init__(self, base: Node, models: Sequence[Node]) -> None:
        self.count = len(models)
        super().__init__(_DeltaProducts((base, *models), 3 * math.comb(self.count, 2), FLOAT64), 2)

    def factors(self, *totals: float) -> Sequence[float]:
        ratio = float(stock_ratio(np.reshape(totals, (-1, 3)), self.count))
        return ratio, 1 - ratio


class DareMask(NamedTuple):
    """DARE's random mask for one delta: the hash keys and the density. See https://arxiv.org/abs/2311.03099."""

    first_key: int
    second_key: int
    odds: int
    """Out of 2^32."""

    @classmethod
    def of(cls, seed: int, model_number: int, key: str, density: float) -> "DareMask":
        digest = hashlib.sha256(json.dumps([seed, model_number, key]).encode()).digest()
        return cls(int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little"), int(density * 2**32))


class _DrawnSums(_BlockResults):
    """For DARE, each model's sums of its delta's magnitudes: over all elements, and over those that the mask keeps."""

    __slots__ = ("masks",)
    kernels = ("merge.add_drawn",)

    def __init__(self, base: Node, models: Sequence[Node], masks: Sequence[DareMask]) -> None:
        super().__init__((base, *models), 2 * len(models), FLOAT64)
        self.masks = tuple(masks)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        base, *models = inputs
        for values, mask, sums in zip(models, self.masks, row.reshape(-1, 2), strict=True):
            lanes = device.zeros((2, _LANES), FLOAT64)
            device.run("merge.add_drawn", values, base, start, *mask, lanes)
            lanes.sum(axis=1, out=sums)


class _KeptSums(_BlockResults):
    """The sums of the magnitudes of a delta, and of its sparse copy. The inputs are the model, base and that copy."""

    __slots__ = ()
    kernels = ("merge.add_kept",)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        lanes = device.zeros((2, _LANES), FLOAT64)
        device.run("merge.add_kept", *inputs, lanes)
        lanes.sum(axis=1, out=row)


class RestoringScales(_OfBlocks):
    """The factors that give sparsified deltas their old sums of magnitudes. For DARE, each is about 1 / density."""

    __slots__ = ()

    @classmethod
    def of_masks(cls, base: Node, models: Sequence[Node], masks: Sequence[DareMask]) -> "RestoringScales":
        return cls(_DrawnSums(base, models, masks), len(models))

    @classmethod
    def of_sparse(cls, values: Node, base: Node, sparse_delta: Node) -> "RestoringScales":
        return cls(_KeptSums((values, base, sparse_delta), 2, FLOAT64), 1)

    def factors(self, *totals: float) -> Sequence[float]:
        pairs = zip(totals[::2], totals[1::2], strict=True)
        return [1.0 if of_drawn < _NO_MAGNITUDE else of_all / of_drawn for of_all, of_drawn in pairs]


class Cut(NamedTuple):
    """The threshold by which a TIES merge trims one model's difference from the base to its largest elements.

    An element is kept if its magnitude is above `magnitude`, or equals it and lies before `position`. During the
    search, those two are where the range starts in which `remaining` more elements are to be kept.
    """

    magnitude: int
    """As the bits of a float32."""
    position: int
    remaining: int


class _Counts(_BlockResults):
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
        bins = device.empty((_LANES,), UINT32)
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
        return not cut.remaining or end <= first_block * _BLOCK or end_block * _BLOCK <= cut.position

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
