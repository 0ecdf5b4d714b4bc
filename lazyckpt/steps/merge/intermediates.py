"""Float32 tensors that a merge computes on its way: the sparse deltas of TIES and DELLA, and Model Stock by rows."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, INT64
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, run_starts, volume, whole
from lazyckpt.graph.rounding import starts_bytes
from lazyckpt.graph.views import permute, reshape
from lazyckpt.steps.merge.statistics import DareMask, stock_ratio
from lazyckpt.steps.merge.trimming import Cut


class _OfTensors(Node):
    """The base class of float32 tensors that are computed from several models' versions of one weight."""

    __slots__ = ("tensors",)
    host_only = True

    def __init__(self, tensors: Sequence[Node]) -> None:
        self.tensors = tuple(tensors)
        self.shape = tensors[0].shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.tensors


class Trimmed(_OfTensors):
    """The delta `values - base`, with zeros for the elements below TIES's threshold `cut`."""

    __slots__ = ("cut",)
    kernels = ("merge.trim",)

    def __init__(self, values: Node, base: Node, cut: Node) -> None:
        super().__init__((values, base))
        self.cut = cut

    @property
    def inputs(self) -> Sequence[Producer]:
        return *self.tensors, self.cut

    @property
    def grain(self) -> Shape:
        return self.tensors[1].grain

    def needs(self, region: Region) -> Sequence[Need]:
        return [*((node, region) for node in self.tensors), (self.cut, whole(self.cut.shape))]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + starts_bytes(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        starts = run_starts(region, self.shape)
        values, base, target = (array.reshape(len(starts), -1) for array in (*arrays[:2], out))
        cut = Cut(*arrays[2].tolist())
        device.run("merge.trim", values, base, starts, cut.magnitude, cut.position, 1.0, target)
        return out


class _ByRow(_OfTensors):
    """The base class of merged tensors whose elements depend on the whole of their last axis."""

    __slots__ = ()

    @property
    def grain(self) -> Shape:
        return *(1 for _ in self.shape[:-1]), self.shape[-1]


class _DrawnByRank(_ByRow):
    """The delta of two matrices, sparsified by DELLA: within a row, larger elements are likelier to stay."""

    __slots__ = ("mask", "spread")
    kernels = ("merge.rank_keys", "merge.draw_by_rank")

    def __init__(self, values: Node, base: Node, mask: DareMask, epsilon: float) -> None:
        super().__init__((values, base))
        self.mask = mask
        self.spread = int(epsilon * 2**32) if self.shape[1] > 1 else 0

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + volume(region) * INT64.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        keys = device.empty(extents(region), INT64)
        device.run("merge.rank_keys", *arrays, keys)
        keys.sort(axis=1)
        out = device.empty(extents(region), FLOAT32)
        *hash_keys, odds = self.mask
        start = region[0][0] * self.shape[1]
        device.run("merge.draw_by_rank", *arrays, keys, start, *hash_keys, odds - self.spread, odds + self.spread, out)
        return out


def drawn_by_rank(values: Node, base: Node, mask: DareMask, epsilon: float) -> Node:
    """The delta `values - base` as DELLA sparsifies it. See https://arxiv.org/abs/2406.11617.

    The probability of staying rises with an element's rank, from the mask's density less `epsilon` to that plus
    `epsilon`. As in mergekit, elements are ranked along the second axis, or along a vector's only one.
    """
    axes = list(range(len(base.shape)))
    axes += [axes.pop(1)] if len(axes) > 1 else []
    shape = [base.shape[axis] for axis in axes]
    as_matrix = (math.prod(shape[:-1]), math.prod(shape[-1:]))
    left, right = (reshape(permute(node, axes), as_matrix) for node in (values, base))
    sparse = reshape(_DrawnByRank(left, right, mask, epsilon), shape)
    return permute(sparse, [axes.index(axis) for axis in range(len(axes))])


class StockByRow(_ByRow):
    """Model Stock's merge of float32 tensors, with a ratio for each row (`filter_wise`). The base comes last."""

    __slots__ = ()

    def scratch(self, region: Region) -> int:
        count = len(self.tensors)
        floats = (count + 3) * volume(region) + 4 * count**2 * volume(region[:-1])
        return super().scratch(region) + floats * FLOAT64.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        *models, base = arrays
        out = device.empty(extents(region), FLOAT32)
        with np.errstate(all="ignore"):  # The result is checked when it is rounded.
            deltas = [np.subtract(values, base, dtype=np.float64) for values in models]
            squares = [np.square(delta).sum(axis=-1) for delta in deltas]
            pairs = list(itertools.combinations(range(len(deltas)), 2))
            products = np.empty((len(pairs), 3, *base.shape[:-1]))
            for sums, (first, second) in zip(products, pairs, strict=True):
                sums[:] = squares[first], squares[second], (deltas[first] * deltas[second]).sum(axis=-1)
            ratio = stock_ratio(products, len(deltas))[..., None]
            np.add(base, sum(deltas) * (ratio / len(deltas)), out=out, casting="same_kind")
        return out
