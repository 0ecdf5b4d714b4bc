"""The encoder of IQ4_NL and IQ4_XS, whose 16 levels are unevenly spaced. The arguments are those of `ggml_k`.

The search is that of ggml's `quantize_row_iq4_nl_impl`.
"""

import numpy as np

from lazyckpt_kernels.cpu.ggml_blocks import (
    NEGLIGIBLE,
    SMALL_BLOCK,
    TILE,
    both,
    check_weights,
    choose,
    codes_from_tile,
    get,
    magnitude,
    nearest_integer,
    new_fields,
    new_floats,
    pack,
    pack_small_blocks,
    put,
    reciprocal,
    small_blocks_to_tile,
    store_half,
    sum_of_squares,
    zero_where,
    zeros_like,
)
from lazyckpt_kernels.cpu.ggml_fields import IQ4_LEVELS, SCALE, SUB_SCALES, TOO_LARGE
from lazyckpt_kernels.cpu.ggml_search import extreme, weigh_by_importance, weigh_by_square
from lazyckpt_kernels.cpu.lanes import LANES, as_floats, floats, read, where
from lazyckpt_kernels.cpu.numerics import Array, Scalar, f32, inline, jit
from lazyckpt_kernels.cpu.spans import look_up, pick

_LEVELS = np.array(IQ4_LEVELS, np.float32)
_LOWEST = IQ4_LEVELS[0]
_MIDPOINTS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
# The midpoints that each round of a binary search can meet.
_ROUNDS = np.stack([np.resize(_MIDPOINTS[step - 1 :: 2 * step], LANES) for step in (8, 4, 2, 1)])


@inline
def _nearest_code(values: Scalar) -> Scalar:
    codes = where(values < get(_ROUNDS, 0), 0, 1)
    for round in range(1, len(_ROUNDS)):
        midpoints = floats(pick(read(_ROUNDS, round * LANES), codes))
        codes = codes << 1 | where(values < midpoints, 0, 1)
    return codes


@jit
def _search(x: Array, w: Array, scales: Array) -> None:
    peak = extreme(x, 0, TILE)
    scale = best = zeros_like(peak)
    for trial in range(-8, 8):
        is_first = trial == -8
        inverse = 1 / (peak / -_LOWEST) if is_first else f32(trial + _LOWEST) / peak
        cross = squares = zeros_like(peak)
        for place in range(0, TILE, LANES):
            value = get(x, place)
            level = floats(look_up(read(_LEVELS, 0), read(_LEVELS, LANES), _nearest_code(inverse * value)))
            weighted = get(w, place) * level
            cross = cross + weighted * value
            squares = squares + weighted * level
        is_better = squares > 0 if is_first else both(squares > 0, cross * cross > best * squares)
        scale = choose(is_better, cross / squares, scale)
        best = choose(is_better, scale * cross, best)
    put(scales, 0, zero_where(magnitude(peak) < NEGLIGIBLE, scale))


@jit
def _quantize_scales(scales: Array, fields: Array, faults: Array) -> None:
    """Quantizes a block's eight scales to six bits each. As in ggml, `scales` then hold the rounded steps."""
    peak = f32(0)
    for scale in scales[:LANES]:
        if scale != scale:
            faults[TOO_LARGE] = 1
        if abs(scale) > abs(peak):
            peak = scale
    unit = -peak / f32(32)
    store_half(fields, SCALE, unit, faults)
    inverse = f32(1) / unit if unit else f32(0)
    for index in range(LANES):
        step = min(max(nearest_integer(inverse * scales[index]), -32), 31)
        fields[SUB_SCALES + index] = step + 32
        scales[index] = unit * f32(step)


@jit
def encode(weights: Array, importance: Array, strips: Array, blocks: Array, faults: Array) -> None:
    x, w, codes, spare = new_floats(), new_floats(), new_floats(), new_floats()
    scales, variances, no_minimums = new_floats(), new_floats(), new_floats()
    fields = new_fields()
    size = weights.size // blocks.shape[0]
    small_blocks = weights.size // SMALL_BLOCK

    check_weights(weights, faults)
    for first in range(0, small_blocks, LANES):
        count = min(LANES, small_blocks - first)
        small_blocks_to_tile(weights, first, count, spare, x)
        if importance.size:
            for lane in range(count):
                start = (first + lane) * SMALL_BLOCK
                if start % size == 0:
                    variances[lane] = sum_of_squares(weights, start, size) * (f32(2) / f32(size))
                else:
                    variances[lane] = variances[0]
            small_blocks_to_tile(importance, first, count, spare, w)
            weigh_by_importance(x, get(variances, 0), w)
        else:
            weigh_by_square(x, w)
        _search(x, w, scales)
        if size == TILE:
            _quantize_scales(scales, fields, faults)

        inverse = reciprocal(get(scales, 0))
        for place in range(0, TILE, LANES):
            put(codes, place, as_floats(_nearest_code(inverse * get(x, place))))
        if size == TILE:
            codes_from_tile(codes, SMALL_BLOCK, fields)
            pack(fields, strips, blocks[first // LANES])
        else:
            pack_small_blocks(codes, scales, no_minimums, strips, fields, blocks[first : first + count], faults)
