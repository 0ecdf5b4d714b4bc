"""What a merge must know of whole tensors: SLERP's and Model Stock's angles, and DARE's scale.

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
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, DType
from lazyckpt.graph.node import Need, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, whole
from lazyckpt.graph.views import reshape

BLOCK = 1 << 19
LANES = 256
_WORKING_BYTES = 3 * LANES * FLOAT64.itemsize

# mergekit's limits: for a cosine that counts as parallel, and for a norm or a sum of magnitudes that counts as zero.
_PARALLEL = 0.9995
_NO_NORM = 1e-8
_NO_MAGNITUDE = 1e-7
_STOCK_ZERO = 1e-6


class BlockResults(Node):
    """Partial sums or counts for a model merge: one row for each fixed-size block of the flattened input tensors."""

    __slots__ = ("numbers", "size", "tensors")
    host_only = True

    def __init__(self, tensors: Sequence[Node], width: int, dtype: DType, numbers: Sequence[Node] = ()) -> None:
        self.size = math.prod(tensors[0].shape)
        self.tensors = tuple(reshape(node, (self.size,)) for node in tensors)
        self.numbers = tuple(numbers)
        self.shape = (ceil_div(self.size, BLOCK), width)
        self.dtype = dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return *self.tensors, *self.numbers

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        first_block, end_block = region[0]
        elements = ((first_block * BLOCK, min(end_block * BLOCK, self.size)),)
        return [*((node, elements) for node in self.tensors), *((node, whole(node.shape)) for node in self.numbers)]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + extents(region)[0] * len(self.tensors) * _WORKING_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        tensors = arrays[: len(self.tensors)]
        numbers = arrays[len(self.tensors) :]
        out = device.zeros(extents(region), self.dtype)
        for number, row in enumerate(out):
            block = slice(number * BLOCK, (number + 1) * BLOCK)
            start = (region[0][0] + number) * BLOCK
            self.fill(device, start, [*(array[block] for array in tensors), *numbers], row)
        return out

    @abstractmethod
    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        """Computes the sums or counts of one block of the flattened tensors, from element `start`, into `row`."""


class _OfBlocks(Statistic):
    """A merge's coefficients, such as SLERP's, computed from sums over whole tensors that are added block by block."""

    __slots__ = ("sums",)

    def __init__(self, sums: BlockResults, count: int) -> None:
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


class _Products(BlockResults):
    __slots__ = ()
    kernels = ("merge.add_products",)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        lanes = device.zeros((3, LANES), FLOAT64)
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


class _DeltaProducts(BlockResults):
    """Both sums of squares and the dot product, for each pair of models' deltas. The base is the first input."""

    __slots__ = ()
    kernels = ("merge.add_delta_products",)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        base, *models = inputs
        lanes = device.empty((3, LANES), FLOAT64)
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


class _DrawnSums(BlockResults):
    """For DARE, each model's sums of its delta's magnitudes: over all elements, and over those that the mask keeps."""

    __slots__ = ("masks",)
    kernels = ("merge.add_drawn",)

    def __init__(self, base: Node, models: Sequence[Node], masks: Sequence[DareMask]) -> None:
        super().__init__((base, *models), 2 * len(models), FLOAT64)
        self.masks = tuple(masks)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        base, *models = inputs
        for values, mask, sums in zip(models, self.masks, row.reshape(-1, 2), strict=True):
            lanes = device.zeros((2, LANES), FLOAT64)
            device.run("merge.add_drawn", values, base, start, *mask, lanes)
            lanes.sum(axis=1, out=sums)


class _KeptSums(BlockResults):
    """The sums of the magnitudes of a delta, and of its sparse copy. The inputs are the model, base and that copy."""

    __slots__ = ()
    kernels = ("merge.add_kept",)

    def fill(self, device: Device, start: int, inputs: Sequence[Array], row: Array) -> None:
        lanes = device.zeros((2, LANES), FLOAT64)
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
