"""GPTQ's grids for compressed-tensors' integers: the levels and scales that each can store."""

from collections.abc import Sequence

import numpy as np

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import INT32, UINT8, DType
from lazyckpt.graph.node import Need, Node
from lazyckpt.graph.regions import Region, ceil_div, extents
from lazyckpt.graph.views import Unary
from lazyckpt.model.grids import (
    FLOATS,
    Numbers,
    Rounded,
    ScalarGrid,
    candidates,
    packed_bits,
    stored_as,
)

_WIDEST_GROUP = 128
"""Trying a scale costs the square of a group's width, so a wider group gets its scale before GPTQ."""
_FACTORS = {4: np.linspace(0.72, 1.12, 24), 8: np.linspace(0.98, 1.02, 4)}
_FACTORS_OF_WIDE_GROUPS = {4: np.linspace(0.45, 1.0, 12), 8: np.linspace(0.9, 1.0, 3)}


def integer_grid(bits: int, group: int, dtype: DType, *, has_zeros: bool) -> ScalarGrid:
    """compressed-tensors' packed integers, with positive scales in the weight's own dtype."""
    return (_Integers if group <= _WIDEST_GROUP else _WideIntegers)(bits, group, dtype, has_zeros=has_zeros)


class _Integers(ScalarGrid):
    def __init__(self, bits: int, group: int, dtype: DType, *, has_zeros: bool) -> None:
        self._bits = bits
        self._dtype = dtype
        self._has_zeros = self.has_zero_point = has_zeros
        self._stored_group = self.group = group
        self.levels = range(2**bits) if has_zeros else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
        self.steps = FLOATS[dtype]._replace(lowest=FLOATS[dtype].least_spacing)
        self.candidates = candidates(_FACTORS[bits], (-0.5, 0.5) if has_zeros else (0,))
        if has_zeros:
            self.offsets = Numbers(0, self.levels[-1])

    def layout(self, columns: int) -> Sequence[tuple[int, DType]]:
        groups = columns // self._stored_group
        return [
            (ceil_div(columns * self._bits, 32), INT32),
            (groups, self._dtype),
            *[(groups, UINT8)] * self._has_zeros,
        ]

    def parts(self, packed: Sequence[Node]) -> Sequence[Node]:
        return [*packed[:2], *(_PackedZeros(zeros, self._bits) for zeros in packed[2:])]

    def pack(self, rounded: Rounded) -> Sequence[HostArray]:
        columns = rounded.levels.shape[1]
        codes = np.pad(rounded.levels - self.levels[0], [(0, 0), (0, -columns % 8)])
        words = packed_bits(codes, self._bits).view(np.int32)[:, : self.layout(columns)[0][0]]
        steps, zeros = self._steps_and_zeros(rounded)
        return [words, stored_as(steps, self._dtype), *[zeros.astype(np.uint8)] * self._has_zeros]

    def _steps_and_zeros(self, rounded: Rounded) -> tuple[HostArray, HostArray]:
        return rounded.stored[..., 0], rounded.stored[..., 1]


class _WideIntegers(_Integers):
    """Integers in wide groups, such as whole rows. GPTQ sees narrower groups, which scale by their units alone."""

    def __init__(self, bits: int, group: int, dtype: DType, *, has_zeros: bool) -> None:
        super().__init__(bits, group, dtype, has_zeros=has_zeros)
        self._scales = self.steps
        self.group = max(width for width in range(1, 33) if group % width == 0)
        self.steps = self.offsets = Numbers(1, 1)
        self.has_zero_point = False
        self.candidates = candidates([1])

    def units(self, weights: HostArray, importance: HostArray, global_scale: float) -> HostArray:
        low, high = self.levels[0], self.levels[-1]
        groups = weights.reshape(len(weights), -1, self._stored_group)
        least, most = np.minimum(groups.min(-1, keepdims=True), 0), np.maximum(groups.max(-1, keepdims=True), 0)
        plain = (most - least) / high if self._has_zeros else np.maximum(most / high, least / low)
        best = np.zeros((*groups.shape[:2], 2), np.float32)
        least_loss = np.full(groups.shape[:2], np.inf)
        for factor in _FACTORS_OF_WIDE_GROUPS[self._bits].astype(np.float32):
            steps = self._dtype.round(np.clip(plain * factor, self._scales.lowest, self._scales.highest))
            zeros = np.clip(np.rint(-least * factor / steps), 0, high) * self._has_zeros
            errors = (np.clip(np.rint(groups / steps) + zeros, low, high) - zeros) * steps - groups
            loss = np.einsum("rgc,rgc,gc->rg", errors, errors, importance.reshape(groups.shape[1:]))
            is_better = loss < least_loss
            best[is_better] = np.concatenate([steps, zeros * steps], -1)[is_better]
            least_loss = np.minimum(loss, least_loss)
        return np.repeat(best, self._stored_group // self.group, axis=1)

    def _steps_and_zeros(self, rounded: Rounded) -> tuple[HostArray, HostArray]:
        units = rounded.units[:, :: self._stored_group // self.group]
        return units[..., 0], np.rint(units[..., 1] / units[..., 0])


class _PackedZeros(Unary):
    """Packs zero points, one uint8 each, into int32 words along the rows."""

    __slots__ = ("bits",)
    kernels = ("integer.pack_rows",)

    def __init__(self, zeros: Node, bits: int) -> None:
        super().__init__(zeros, (ceil_div(zeros.shape[0] * bits, 32), zeros.shape[1]), INT32)
        self.bits = bits

    def needs(self, region: Region) -> Sequence[Need]:
        (start, stop), columns = region
        per_word = 32 // self.bits
        return [(self.source, ((start * per_word, min(stop * per_word, self.source.shape[0])), columns))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), INT32)
        device.run("integer.pack_rows", arrays[0], self.bits, out)
        return out
