"""GPTQ's grids for NVFP4 and MXFP4: the levels and scales that each can store."""

from collections.abc import Sequence

import numpy as np

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import E4M3, UINT8, DType
from lazyckpt.model.grids import TINY, Numbers, Rounded, ScalarGrid, candidates, packed_bits, stored_as

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
"""Twice the magnitudes of E2M1, which makes them whole numbers."""


class _Fp4Grid(ScalarGrid):
    levels = (*(-level for level in _DOUBLED[:0:-1]), *_DOUBLED)
    scale_dtype: DType

    def layout(self, columns: int) -> Sequence[tuple[int, DType]]:
        return (columns // 2, UINT8), (columns // self.group, self.scale_dtype)

    def units(self, weights: HostArray, importance: HostArray, global_scale: float) -> HostArray:
        return super().units(weights, importance, global_scale) / np.float32(2 * global_scale)

    def _codes(self, levels: HostArray) -> HostArray:
        magnitudes = np.searchsorted(_DOUBLED, range(_DOUBLED[-1] + 1)).astype(np.uint8)
        return packed_bits(magnitudes[np.abs(levels)] | (levels < 0).view(np.uint8) << 3, 4)


class Nvfp4Grid(_Fp4Grid):
    """An E4M3 scale for each 16 weights, under a global scale that leaves room for larger ones than the usual."""

    group = 16
    global_range = 256.0 * 6
    scale_dtype = E4M3
    steps = Numbers(2.0**-9, 448, 2.0**-9, 2.0**-3)
    candidates = candidates(np.geomspace(0.85, 1.65, 12))

    def pack(self, rounded: Rounded) -> Sequence[HostArray]:
        return self._codes(rounded.levels), stored_as(rounded.stored[..., 0], E4M3)


class Mxfp4Grid(_Fp4Grid):
    """A power of two for each 32 weights."""

    group = 32
    scale_dtype = UINT8
    steps = Numbers(TINY, 1 / TINY, TINY, 1.0)
    candidates = candidates((0.5, 1, 2))
    has_power_of_two_scales = True

    def errors_of_largest(self, weights: HostArray) -> HostArray:
        fractions, exponents = np.frexp(weights)
        return np.asarray(weights - np.ldexp(np.rint(4 * fractions) / 4, exponents))  # E2M1 keeps two binary digits.

    def pack(self, rounded: Rounded) -> Sequence[HostArray]:
        exponents = np.ascontiguousarray(rounded.stored[..., 0]).view(np.uint32) >> 23
        return self._codes(rounded.levels), exponents.astype(np.uint8)
