"""GPTQ's grids for ggml's types: the levels and scales that each can store."""

import functools
from collections.abc import Sequence

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import ggml
from lazyckpt.formats.codecs import ggml_types as types
from lazyckpt.formats.codecs.ggml_layouts import BlockLayout
from lazyckpt.formats.codecs.ggml_types import GgmlType
from lazyckpt.graph.cpu import run_kernel
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT16, FLOAT32, UINT8, DType
from lazyckpt.graph.peek import peek
from lazyckpt.graph.stored import constant
from lazyckpt.model.grids import (
    FLOATS,
    EncoderGrid,
    Numbers,
    Rounded,
    ScalarGrid,
    WeightGrid,
    candidates,
    candidates_with_offset,
)
from lazyckpt_kernels.cpu.ggml_fields import CODES, MINIMUM, SCALE, SUB_MINIMUMS, SUB_SCALES

# For the types without an offset: the lowest and the highest factor on the plain step, how many factors, and how many
# of the highest are also tried with the other sign, which gives the largest weight the shorter side of the levels.
_FACTORS = {
    types.Q3_K: (0.72, 1.35, 16, 8),
    types.Q4_0: (0.80, 1.20, 16, 8),
    types.IQ4_NL: (0.82, 1.27, 16, 16),
    types.IQ4_XS: (0.82, 1.27, 16, 16),
    types.Q5_0: (0.92, 1.15, 16, 8),
    types.Q6_K: (0.97, 1.17, 16, 8),
    types.Q8_0: (1.00, 1.04, 8, 0),
}
_WITH_OFFSET = (types.Q2_K, types.Q4_K, types.Q5_K, types.Q4_1, types.Q5_1)
_HEADROOM = {
    types.Q2_K: 0.85,
    types.Q4_K: 1.0,
    types.Q5_K: 1.03,
    types.Q3_K: 1.08,
    types.IQ4_XS: 1.08,
    types.Q6_K: 1.08,
}
"""For the types with sub-blocks: the largest step that a block can store, over its widest sub-block's plain step."""


def grid_of(kind: GgmlType, name: str) -> WeightGrid | None:
    """How GPTQ rounds the weight `name` into a ggml type. None for a float type."""
    if kind.dtype:
        return None
    if kind in _HEADROOM:
        return _SubBlocks(kind, name)
    return _SmallBlocks(kind, name) if kind in (*_FACTORS, *_WITH_OFFSET) else _ByGgmlsEncoder(kind, name)


class _Blocks(WeightGrid):
    def __init__(self, kind: GgmlType, name: str) -> None:
        self._kind = kind
        self._name = name
        self.group = kind.block

    def layout(self, columns: int) -> Sequence[tuple[int, DType]]:
        return [(columns // self._kind.block * self._kind.size, UINT8)]


class _ByGgmlsEncoder(_Blocks, EncoderGrid):
    def round(self, weights: HostArray, importance: HostArray) -> tuple[HostArray, HostArray]:
        blocks = peek(ggml.encode(constant(weights, FLOAT32), self._kind, self._name, constant(importance, FLOAT32)))
        return blocks, peek(ggml.decode(constant(blocks, UINT8), self._kind, FLOAT32, self._name))


class _SmallBlocks(_Blocks, ScalarGrid):
    """Blocks of 32 weights with a float16 step, and in some types a float16 minimum."""

    def __init__(self, kind: GgmlType, name: str) -> None:
        super().__init__(kind, name)
        assert isinstance(kind.layout, BlockLayout)
        self._layout = kind.layout
        self.group = kind.layout.sub_block
        self.levels, self.candidates = _levels_and_candidates(kind)
        self.steps = FLOATS[FLOAT16]
        if kind in _WITH_OFFSET:
            self.offsets = FLOATS[FLOAT16]

    def units(self, weights: HostArray, importance: HostArray, global_scale: float) -> HostArray:
        self._refuse_beyond_float16(np.abs(weights).max() / (1 if self._kind in _WITH_OFFSET else self.levels[-1]))
        return super().units(weights, importance, global_scale)

    def pack(self, rounded: Rounded) -> Sequence[HostArray]:
        kind = self._kind
        fields = np.zeros((rounded.levels.size // kind.block, CODES + kind.block), np.uint32)
        fields[:, CODES:] = _positions_in(self._layout.codes, rounded.levels).reshape(len(fields), -1)
        self._store_scales(rounded, fields)
        blocks = np.empty((len(fields), kind.size), np.uint8)
        run_kernel("ggml_blocks.pack_each", fields, self._layout.strip_table, blocks)
        return [blocks.reshape(len(rounded.levels), -1)]

    def _store_scales(self, rounded: Rounded, fields: HostArray) -> None:
        steps, offsets = rounded.stored.reshape(-1, 2).T
        fields[:, SCALE] = _float16_bits(steps)
        fields[:, MINIMUM] = _float16_bits(-offsets)

    def _refuse_beyond_float16(self, largest: float) -> None:
        if largest > FLOATS[FLOAT16].highest:
            raise RefusedError(ggml.too_large(self._name, self._kind))


class _SubBlocks(_SmallBlocks):
    """Blocks of 256 weights, whose sub-blocks store their steps and offsets as whole multiples of two float16s."""

    def __init__(self, kind: GgmlType, name: str) -> None:
        super().__init__(kind, name)
        self.steps = Numbers(min(self._layout.sub_scales), max(self._layout.sub_scales))
        if kind in _WITH_OFFSET:
            self.offsets = Numbers(0, max(self._layout.sub_minimums))

    def units(self, weights: HostArray, importance: HostArray, global_scale: float) -> HostArray:
        count = self._kind.block // self.group
        groups = weights.reshape(len(weights), -1, count, self.group)
        lows, heights = groups.min(-1), groups.max(-1)
        headroom = _HEADROOM[self._kind]
        # Clipping pays only for a sub-block's outliers, so one whose weights are all alike must stay within reach.
        clipped = (heights - lows) * np.float32(max(0, 1 - headroom) / 2)
        depths, heights = np.maximum(-lows - clipped, 0), heights - clipped
        if self._kind in _WITH_OFFSET:
            steps = (depths + heights) / self.levels[-1]
        else:
            steps = np.maximum(depths, heights) / -self.levels[0]
        widest = np.stack([steps.max(-1), depths.max(-1) * (self._kind in _WITH_OFFSET)], -1)
        units = widest * np.float32(max(1, headroom) / self.steps.highest)
        self._refuse_beyond_float16(units.max())
        # Among the subnormals this rounds up, where rounding down would clip much.
        halves = (units + np.float32(2**-25)).astype(np.float16)
        return np.repeat(halves.astype(np.float32), count, axis=1)

    def _store_scales(self, rounded: Rounded, fields: HostArray) -> None:
        stored = rounded.stored.reshape(len(fields), -1, 2)
        units = rounded.units.reshape(stored.shape)[:, 0]
        count = stored.shape[1]
        fields[:, SCALE] = _float16_bits(units[:, 0])
        fields[:, MINIMUM] = _float16_bits(units[:, 1])
        fields[:, SUB_SCALES : SUB_SCALES + count] = _positions_in(self._layout.sub_scales, stored[..., 0])
        fields[:, SUB_MINIMUMS : SUB_MINIMUMS + count] = stored[..., 1]


@functools.cache
def _levels_and_candidates(kind: GgmlType) -> tuple[Sequence[int], HostArray]:
    assert isinstance(kind.layout, BlockLayout)
    # llama.cpp's products negate Q8_0's bytes, and -128 has no opposite.
    levels = sorted(int(level) for level in kind.layout.codes if level > -128)
    if kind in _WITH_OFFSET:
        return levels, candidates_with_offset(len(levels), kind.layout.sub_block)
    lowest, highest, count, negated = _FACTORS[kind]
    factors = np.linspace(lowest, highest, count)
    return levels, candidates([*factors, *-factors[count - negated :]])


def _positions_in(table: Sequence[int], values: HostArray) -> HostArray:
    """The index of each value in a table of whole numbers that fit a byte."""
    positions = np.zeros(256, np.uint8)
    positions[np.asarray(table, np.int16)] = np.arange(len(table))
    return positions[values.astype(np.int16, copy=False)]


def _float16_bits(values: HostArray) -> HostArray:
    return values.astype(np.float16).view(np.uint16)
