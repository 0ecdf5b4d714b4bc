"""The merged tensor, for each method. All inputs of a node have one shape, and one of the kernels' float types."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, DType
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, run_starts, volume, whole
from lazyckpt.graph.rounding import NEAREST, Dither, starts_bytes
from lazyckpt.graph.stored import constant
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.steps.merge.statistics import DareMask
from lazyckpt.steps.merge.trimming import Cut

_STRIP = 1024


class _Merged(Node):
    """The base class of lazy tensors that merge several models' versions of one weight, element by element."""

    __slots__ = ("dither", "key", "numbers", "tensors")
    host_only = True

    def __init__(
        self, key: str, tensors: Sequence[Node], numbers: Sequence[Node], dtype: DType, dither: Dither
    ) -> None:
        self.dither = dither
        self.key = key
        self.tensors = tuple(tensors)
        self.numbers = tuple(numbers)
        self.shape = tensors[0].shape
        self.dtype = dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return *self.tensors, *self.numbers

    @property
    def grain(self) -> Shape:
        return self.tensors[0].grain

    def needs(self, region: Region) -> Sequence[Need]:
        return [*((node, region) for node in self.tensors), *((node, whole(node.shape)) for node in self.numbers)]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + starts_bytes(region)

    def invalid(self, device: Device) -> Array:
        return device.flag(
            f"Merging {self.key} gives NaN or infinity: a model holds one, or the result is too large for "
            f"{self.dtype}. Repair or drop the tensor, or cast the first model to float32."
        )


class Blend(_Merged):
    """The weighted sum of two tensors, whose weights are the two float32 `factors`."""

    __slots__ = ()
    kernels = ("merge.blend",)

    def __init__(
        self, key: str, first: Node, second: Node, factors: Node, dtype: DType, dither: Dither = NEAREST
    ) -> None:
        super().__init__(key, (first, second), (factors,), dtype, dither)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        starts = run_starts(region, self.shape)
        first, second, target = (array.reshape(len(starts), -1) for array in (*arrays[:2], out))
        dither = self.dither.upload(device)
        device.run("merge.blend", first, second, arrays[2], dither, starts, target, self.invalid(device))
        return out


class WeightedDelta(NamedTuple):
    """One model's difference from the base, with its weight in the merge and how TIES, DARE or DELLA thins it."""

    values: Node
    weight: float
    statistic: Node | None = None
    """A `Cut`, or the scale of a delta that has a mask or is sparse already. None if the whole delta is kept."""
    mask: DareMask | None = None
    is_sparse: bool = False
    """Whether `values` holds the kept elements of the delta, and not the model's weights."""

    def fill(self, device: Device, runs: Sequence[Array], statistic: HostArray | None, out: Array) -> None:
        """Computes a chunk of `weight * (model - base)` into `out`, sparsified by TIES's trim or DARE's mask.

        `runs` holds the model's values, the base's, and the position in the tensor at which each row starts.
        """
        if statistic is None:
            device.run("merge.trim", *runs, 0, 0, self.weight, out)
        elif self.is_sparse:
            with np.errstate(all="ignore"):  # The sum of the deltas is checked.
                np.multiply(runs[0], statistic[0], out=out)
                out *= np.float32(self.weight)
        elif self.mask is None:
            cut = Cut(*statistic.tolist())
            device.run("merge.trim", *runs, cut.magnitude, cut.position, self.weight, out)
        else:
            device.run("merge.draw", *runs, *self.mask, statistic[0], self.weight, out)


class WithDeltas(_Merged):
    """A base tensor plus the models' weighted differences from it, times `factor`: TIES, DARE and the like."""

    __slots__ = ("averages", "deltas", "elects", "factor")
    kernels = ("merge.trim", "merge.draw", "merge.combine")

    def __init__(
        self,
        key: str,
        base: Node,
        deltas: Sequence[WeightedDelta],
        *,
        elects: bool,
        averages: bool,
        factor: float,
        dtype: DType,
        dither: Dither,
    ) -> None:
        statistics = [delta.statistic for delta in deltas if delta.statistic is not None]
        super().__init__(key, [base, *(delta.values for delta in deltas)], statistics, dtype, dither)
        self.deltas = tuple(deltas)
        self.elects = elects
        self.averages = averages
        self.factor = factor

    @property
    def grain(self) -> Shape:
        return next((delta.values.grain for delta in self.deltas if delta.is_sparse), self.tensors[0].grain)

    @property
    def variant(self) -> Hashable:
        return len(self.deltas)

    def scratch(self, region: Region) -> int:
        floats = len(self.deltas) * volume(region) + 3 * _STRIP
        return super().scratch(region) + floats * FLOAT32.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        starts = run_starts(region, self.shape)
        base, *models = (array.reshape(len(starts), -1) for array in arrays[: len(self.tensors)])
        statistics = iter(arrays[len(self.tensors) :])
        weighted = device.empty((len(models), *base.shape), FLOAT32)
        for delta, values, row in zip(self.deltas, models, weighted, strict=True):
            statistic = None if delta.statistic is None else next(statistics)
            delta.fill(device, (values, base, starts), statistic, row)

        out = device.empty(extents(region), self.dtype)
        device.run(
            "merge.combine",
            base,
            weighted,
            np.array([delta.weight for delta in self.deltas], np.float32),
            self.elects,
            self.averages,
            self.factor,
            self.dither.upload(device),
            starts,
            device.empty((3, _STRIP), FLOAT32),
            out.reshape(base.shape),
            self.invalid(device),
        )
        return out


class Unmerged(_Merged):
    """The first model's copy of a tensor that holds no floats to merge. Flags a hazard if another's differs."""

    __slots__ = ()

    def __init__(self, key: str, tensors: Sequence[Node]) -> None:
        super().__init__(key, tensors, (), tensors[0].dtype, NEAREST)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        first, *others = arrays
        cause = f"{self.key} differs between the models, and holds no floats to merge, so the first model's is kept."
        device.flag(Hazard(Risk.UNMERGEABLE, cause))[0] = not all(np.array_equal(first, other) for other in others)
        return first


def weighted_sum(
    key: str, tensors: Sequence[Node], shares: Sequence[float], dtype: DType = FLOAT32, dither: Dither = NEAREST
) -> Node:
    """The sum of tensors, each times its share. It is accumulated in float32, and rounded once to `dtype`."""
    if len(tensors) == 1:
        return weighted_sum(key, [*tensors, *tensors], [*shares, 0], dtype, dither)
    total = tensors[0]
    for number in range(1, len(tensors)):
        factors = constant(np.array([shares[0] if number == 1 else 1, shares[number]], np.float32), FLOAT32)
        is_last = number == len(tensors) - 1
        total = Blend(key, total, tensors[number], factors, dtype if is_last else FLOAT32, dither)
    return total
