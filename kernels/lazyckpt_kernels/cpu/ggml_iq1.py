"""The encoder of ggml's IQ1_S and IQ1_M, whose levels are -1, 0 and 1, all shifted up or down by an eighth.

The search is that of ggml's `quantize_row_iq1_s_impl` and `quantize_row_iq1_m_impl` (MIT licence). It sorts a
sub-block, tries every split into three levels, and moves each group that is no point to its best neighbour.
The functions take the part of a tile that has one sub-block in each lane. See `ggml_codebook` for the terms.

A split is packed into a word: the count of lowest levels, the count of the lower two, and two bits that say whether
the even and the odd groups are shifted down.
"""

import numpy as np

from lazyckpt_kernels.cpu.ggml_blocks import (
    TILE,
    both,
    check_weights,
    choose,
    get,
    magnitude,
    new_fields,
    new_floats,
    pack,
    put,
    store_half,
    zeros_like,
)
from lazyckpt_kernels.cpu.ggml_codebook import best_neighbour, load_block, sub_scale_code, values_at
from lazyckpt_kernels.cpu.ggml_fields import CODES, IQ1_SHIFT, IQ1_SHIFT_BIT, SCALE, SUB_SCALES, TOO_LARGE
from lazyckpt_kernels.cpu.ggml_search import extreme
from lazyckpt_kernels.cpu.lanes import LANES, bits, read, where, write
from lazyckpt_kernels.cpu.numerics import Array, Scalar, f32, inline, jit

_WIDTH = 8
_LONG = 32
"""The length of IQ1_S's sub-blocks. IQ1_M's have half of it."""
_LEVELS = (np.array([-1, 0, 1, 0] * 2) + np.array([[IQ1_SHIFT], [-IQ1_SHIFT]])).astype(np.float32)
_NO_SPLIT = 0xFFFFFFFF
_LOWEST_SCORE = np.finfo(np.float32).min


@jit
def _rank(x: Array, ranks: Array) -> None:
    """Each value's position in ascending order. Equal values keep their order."""
    for place in range(0, x.size, LANES):
        value = get(x, place)
        rank = bits(value) & 0
        for other in range(0, place, LANES):
            rank = rank + where(get(x, other) > value, 0, 1)
        for other in range(place + LANES, x.size, LANES):
            rank = rank + where(get(x, other) < value, 1, 0)
        write(ranks, place, rank)


@jit
def _running_sums(x: Array, w: Array, ranks: Array, start: int, stop: int, sums: Array, totals: Array) -> None:
    """For each n, sums the weighted values and the weights of the n lowest ranks, from `start` to `stop` only.

    `sums` and `totals` must start as zeros.
    """
    for place in range(start, stop):
        position = (ranks[place] + 1) * LANES + place % LANES
        sums[position], totals[position] = w[place] * x[place], w[place]
    for place in range(0, x.size, LANES):
        put(sums, place + LANES, get(sums, place) + get(sums, place + LANES))
        put(totals, place + LANES, get(totals, place) + get(totals, place + LANES))


@inline
def _keep_better(state: Scalar, cross: Scalar, squares: Scalar, split: int) -> Scalar:
    best, scale, chosen = state
    is_better = both(squares > 0, cross * cross > best * squares)
    tried = cross / squares
    return choose(is_better, tried * cross, best), choose(is_better, tried, scale), where(is_better, split, chosen)


@inline
def _no_split(like: Scalar) -> Scalar:
    return zeros_like(like) + _LOWEST_SCORE, zeros_like(like), bits(like) | _NO_SPLIT


@jit
def _split_with_one_shift(x: Array, w: Array, ranks: Array) -> Scalar:
    """IQ1_S's best scale and split."""
    sums, totals = new_floats(), new_floats()
    _running_sums(x, w, ranks, 0, x.size, sums, totals)
    state = _no_split(get(x, 0))
    for low in range(_LONG + 1):
        for high in range(low, _LONG + 1):
            x0, w0 = get(sums, low * LANES), get(totals, low * LANES)
            x1, w1 = get(sums, high * LANES) - x0, get(totals, high * LANES) - w0
            x2, w2 = get(sums, x.size) - get(sums, high * LANES), get(totals, x.size) - get(totals, high * LANES)
            for down in range(2):
                q0, q1, q2 = _LEVELS[down, 0], _LEVELS[down, 1], _LEVELS[down, 2]
                cross, squares = x0 * q0 + x1 * q1 + x2 * q2, w0 * q0 * q0 + w1 * q1 * q1 + w2 * q2 * q2
                state = _keep_better(state, cross, squares, low | high << 8 | 3 * down << 16)
    return state[1], state[2]


@inline
def _half_sums(sums: Array, totals: Array, low: int, high: int, down: int) -> Scalar:
    q0, q1, q2 = _LEVELS[down, 0], _LEVELS[down, 1], _LEVELS[down, 2]
    end = _LONG // 2 * LANES
    cross = get(sums, end) * q2 - (get(sums, low * LANES) + get(sums, high * LANES))
    squares = get(totals, end) * q2 * q2 + get(totals, low * LANES) * (q0 * q0 - q1 * q1)
    return cross, squares + get(totals, high * LANES) * (q1 * q1 - q2 * q2)


@jit
def _split_with_two_shifts(x: Array, w: Array, ranks: Array) -> Scalar:
    """IQ1_M's best scale and split. Each of its two groups has its own shift."""
    even_sums, even_totals, odd_sums, odd_totals = new_floats(), new_floats(), new_floats(), new_floats()
    _running_sums(x, w, ranks, 0, x.size // 2, even_sums, even_totals)
    _running_sums(x, w, ranks, x.size // 2, x.size, odd_sums, odd_totals)
    state = _no_split(get(x, 0))
    for low in range(_LONG // 2 + 1):
        for high in range(low, _LONG // 2 + 1):
            for downs in range(4):
                even = _half_sums(even_sums, even_totals, low, high, downs >> 1)
                odd = _half_sums(odd_sums, odd_totals, low, high, downs & 1)
                state = _keep_better(state, even[0] + odd[0], even[1] + odd[1], low | high << 8 | downs << 16)
    return state[1], state[2]


@jit
def _search(x: Array, w: Array, entries: Array, neighbours: Array, patterns: Array, downs: Array) -> Scalar:
    """Finds the points and shifts of eight sub-blocks, and returns their scales."""
    ranks, moved, scales = new_fields(), new_fields(), new_floats()
    is_long = x.size == _LONG * LANES
    _rank(x, ranks)
    scale, split = _split_with_one_shift(x, w, ranks) if is_long else _split_with_two_shifts(x, w, ranks)
    is_empty = magnitude(extreme(x, 0, x.size)) < (f32(1e-12) if is_long else f32(1e-7))
    is_used = where(is_empty, _NO_SPLIT, split) < _NO_SPLIT
    low, high, shifts = split & 0xFF, split >> 8 & 0xFF, where(scale < 0, 3 - (split >> 16), split >> 16)

    slots = x.size // _WIDTH
    for slot in range(0, slots, LANES):
        pattern = split & 0
        for position in range(_WIDTH):
            rank = read(ranks, slot * _WIDTH + position * LANES)
            level = where(rank < low, 0, 1) + where(rank < high, 0, 1)
            pattern = pattern | where(scale < 0, 2 - level, level) << 2 * position
        write(patterns, slot, where(is_used, pattern, 0))
        write(downs, slot, where(is_used, shifts >> (0 if slot & LANES else 1) & 1, 0))
    scale = choose(is_used, magnitude(scale), zeros_like(scale))
    put(scales, 0, scale)
    for slot in range(slots):
        entry = entries[patterns[slot]]
        if entry & 0xFF:
            moved[slot % LANES] = 1
            levels = get(_LEVELS, downs[slot] * LANES) * scales[slot % LANES]
            patterns[slot] = best_neighbour(x, w, slot, _WIDTH, levels, entry, neighbours)

    cross = squares = zeros_like(scale)
    for slot in range(0, slots, LANES):
        for position in range(_WIDTH):
            place = slot * _WIDTH + position * LANES
            level = values_at(get(_LEVELS, 0), read(patterns, slot), position, _WIDTH)
            level = choose(read(downs, slot) > 0, level - 2 * IQ1_SHIFT, level)
            cross = cross + get(w, place) * level * get(x, place)
            squares = squares + get(w, place) * level * level
    return choose(both(read(moved, 0) > 0, both(cross > 0, squares > 0)), cross / squares, scale)


@jit
def _refitted_unit(x: Array, w: Array, patterns: Array, downs: Array, fields: Array, unit: Scalar) -> Scalar:
    """IQ1_M's least-squares scale of a whole block, once its sub-blocks' scales are rounded."""
    cross = squares = f32(0)
    for group in range(TILE // _WIDTH):
        sub_block = group // 2
        slot = (sub_block // LANES * 2 + group % 2) * LANES + sub_block % LANES
        steps = f32(2 * fields[SUB_SCALES + sub_block] + 1)
        for position in range(_WIDTH):
            place = (slot // LANES * _WIDTH + position) * LANES + slot % LANES
            level = _LEVELS[downs[slot], patterns[slot] >> 2 * position & 3] * steps
            cross += w[place] * level * x[place]
            squares += w[place] * level * level
    return cross / squares if squares > 0 else unit


@jit
def encode(
    weights: Array,
    importance: Array,
    strips: Array,
    entries: Array,
    neighbours: Array,
    length: int,
    blocks: Array,
    faults: Array,
) -> None:
    """Quantizes `weights` to `blocks`: of IQ1_S for sub-blocks of `length` 32, and of IQ1_M for 16."""
    x, w, scales = new_floats(), new_floats(), new_floats()
    fields, patterns, downs = new_fields(), new_fields(), new_fields()
    groups, sub_blocks = length // _WIDTH, TILE // length

    check_weights(weights, faults)
    for block in range(blocks.shape[0]):
        load_block(weights, importance, block * TILE, length, 2.0, 0.0, x, w)
        for first in range(0, sub_blocks, LANES):
            start, stop, slot = first * length, (first + LANES) * length, first * groups
            put(
                scales, first, _search(x[start:stop], w[start:stop], entries, neighbours, patterns[slot:], downs[slot:])
            )

        peak = f32(0)
        for scale in scales[:sub_blocks]:
            if scale != scale:
                faults[TOO_LARGE] = 1
            peak = max(peak, scale)
        unit = peak / f32(15)
        for index in range(sub_blocks):
            fields[SUB_SCALES + index] = sub_scale_code(f32(1) / unit, scales[index], 7)
            for group in range(groups):
                slot = (index // LANES * groups + group) * LANES + index % LANES
                down = downs[slot] if peak else 0
                fields[CODES + index * groups + group] = entries[patterns[slot]] >> 8 | down << IQ1_SHIFT_BIT
        # ggml stretches the scale by factors that it found by trial.
        if length == _LONG:
            unit *= f32(1.125)
        elif peak:
            unit = _refitted_unit(x, w, patterns, downs, fields, unit) * f32(1.1125)
        store_half(fields, SCALE, unit, faults)
        pack(fields, strips, blocks[block])
