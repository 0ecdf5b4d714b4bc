"""GPTQ's rounding of 32 rows: column by column, each corrected for those before it, with each group's scale chosen too.

Arrays have the 32 rows along their last axis, so that four vectors hold a column. Columns are rounded from the last.
A rounded weight is `level * step - offset`, where a group of columns shares the step and the offset.
"""

import numpy as np

from lazyckpt_kernels.cpu.ggml_blocks import choose, get, magnitude, new_floats, put, reciprocal, zeros_like
from lazyckpt_kernels.cpu.lanes import LANES, bits, floats
from lazyckpt_kernels.cpu.numerics import INFINITY_BITS, TO_INTEGER, Array, Scalar, f32, inline, jit

ROWS = 4 * LANES
_IN_CACHE = 128  # Columns whose errors fit in the first-level cache.

# Where a group's state has each of its values, one for each row.
_STEP = 0 * ROWS
_OFFSET = 1 * ROWS
_INVERSE = 2 * ROWS
_LOSS = 3 * ROWS
_LEAST_LOSS = 4 * ROWS
_PLAIN_STEP = 5 * ROWS
_MIDDLE = 6 * ROWS
_STORED_STEP = 7 * ROWS
_STORED_OFFSET = 8 * ROWS


@inline
def _corrected(wanted: Array, position: int, shares: Array, errors: Array, first: int, stop: int) -> Scalar:
    """A column of `wanted`, as four vectors, plus its shares of the errors of the columns from `first` to `stop`."""
    a, b = get(wanted, position), get(wanted, position + LANES)
    c, d = get(wanted, position + 2 * LANES), get(wanted, position + 3 * LANES)
    for column in range(stop - 1, first - 1, -1):
        share = shares[np.uint64(column)]
        start = column * ROWS
        a = a + get(errors, start) * share
        b = b + get(errors, start + LANES) * share
        c = c + get(errors, start + 2 * LANES) * share
        d = d + get(errors, start + 3 * LANES) * share
    return a, b, c, d


@inline
def _nearest_level(values: Scalar, low: Scalar, high: Scalar, table: Array) -> Scalar:
    if not table.size:
        return (max(min(values, high), low) + TO_INTEGER) - TO_INTEGER
    doubled = values + values
    level = zeros_like(values) + low
    for index in range(1, table.size):
        level = choose(doubled > table[index - 1] + table[index], zeros_like(values) + table[index], level)
    return level


@inline
def _storable(values: Scalar, numbers: Array) -> Scalar:
    """The nearest of the numbers with this lowest, highest, least spacing, and spacing relative to a power of two."""
    values = max(min(values, numbers[1]), numbers[0])
    spacing = max(floats(bits(values) & INFINITY_BITS) * numbers[3], numbers[2])
    return ((values / spacing + TO_INTEGER) - TO_INTEGER) * spacing


@inline
def _round(wanted: Scalar, lane: int, position: int, pivot: Scalar, state: Array, rule: Scalar, arrays: Scalar) -> None:
    """Rounds eight rows of a column, records their levels and errors, and adds to their loss."""
    weights, errors, levels = arrays
    offset = get(state, _OFFSET + lane)
    level = _nearest_level((wanted + offset) * get(state, _INVERSE + lane), rule[0], rule[1], rule[2])
    value = level * get(state, _STEP + lane) - offset
    put(errors, position + lane, get(weights, position + lane) - value)
    put(levels, position + lane, level)
    put(state, _LOSS + lane, get(state, _LOSS + lane) + (wanted - value) * (wanted - value) * pivot)


@jit
def _round_group(
    wanted: Array, start: int, feedback: Array, pivots: Array, state: Array, rule: Scalar, arrays: Scalar
) -> None:
    """Rounds a group's columns under the state's steps and offsets, and leaves each row's loss in the state."""
    for lane in range(0, ROWS, LANES):
        step = get(state, _STEP + lane)
        put(state, _INVERSE + lane, reciprocal(step))
        put(state, _LOSS + lane, zeros_like(step))
    stop = start + wanted.shape[0]
    for column in range(stop - 1, start - 1, -1):
        a, b, c, d = _corrected(wanted, (column - start) * ROWS, feedback[column], arrays[1], column + 1, stop)
        position, pivot = column * ROWS, pivots[column]
        _round(a, 0, position, pivot, state, rule, arrays)
        _round(b, LANES, position, pivot, state, rule, arrays)
        _round(c, 2 * LANES, position, pivot, state, rule, arrays)
        _round(d, 3 * LANES, position, pivot, state, rule, arrays)


@jit
def _take_on_errors(weights: Array, start: int, feedback: Array, errors: Array, wanted: Array) -> None:
    """Fills `wanted` with a group's weights, corrected for the errors of all later groups."""
    length = wanted.shape[0]
    for position in range(0, wanted.size, LANES):
        put(wanted, position, get(weights, start * ROWS + position))
    for first in range(start + length, weights.shape[0], _IN_CACHE):
        stop = min(first + _IN_CACHE, weights.shape[0])
        for column in range(length):
            position = column * ROWS
            a, b, c, d = _corrected(wanted, position, feedback[start + column], errors, first, stop)
            put(wanted, position, a)
            put(wanted, position + LANES, b)
            put(wanted, position + 2 * LANES, c)
            put(wanted, position + 3 * LANES, d)


@jit
def _measure(wanted: Array, low: Scalar, high: Scalar, numbers: Array, has_zero_point: int, state: Array) -> None:
    """Finds each row's plain step, with which the levels just span its group, and the middle of that span."""
    for lane in range(0, ROWS, LANES):
        least = most = get(wanted, lane)
        for position in range(lane, wanted.size, ROWS):
            least, most = min(least, get(wanted, position)), max(most, get(wanted, position))
        if numbers[1, 1]:
            if numbers[1, 0] == 0:  # An offset that is never negative starts the levels at zero or below.
                least = min(least, f32(0))
            if has_zero_point:
                most = max(most, f32(0))
            step = (most - least) / (high - low)
        elif numbers[0, 0] < 0:  # The step's sign gives the largest magnitude the longer side of the levels.
            step = choose(magnitude(least) > most, least, most) / low
        else:
            step = max(most / high, least / low)
        put(state, _PLAIN_STEP + lane, step)
        put(state, _MIDDLE + lane, (least + most) * f32(0.5))


@inline
def _set_scales(stored: Array, position: int, units: Array, has_zero_point: int, lane: int, state: Array) -> None:
    """Sets eight rows' steps and offsets from the numbers that are stored for them."""
    step = get(stored, position + lane) * get(units, lane)
    unit = step if has_zero_point else get(units, ROWS + lane)
    put(state, _STEP + lane, step)
    put(state, _OFFSET + lane, get(stored, position + ROWS + lane) * unit)


@jit
def _propose(candidate: Array, centre: Scalar, numbers: Array, units: Array, has_zero_point: int, state: Array) -> None:
    """Sets the storable step and offset that come nearest to a candidate: a factor, and a shift in steps."""
    for lane in range(0, ROWS, LANES):
        unit = get(units, lane)
        stored = _storable(get(state, _PLAIN_STEP + lane) * candidate[0] * reciprocal(unit), numbers[0])
        step = stored * unit
        offset = step * (centre + candidate[1]) - get(state, _MIDDLE + lane)
        unit = step if has_zero_point else get(units, ROWS + lane)
        put(state, _STORED_STEP + lane, stored)
        put(state, _STORED_OFFSET + lane, _storable(offset * reciprocal(unit), numbers[1]))
        _set_scales(state, _STORED_STEP, units, has_zero_point, lane, state)


@jit
def round_tile(
    weights: Array,
    feedback: Array,
    pivots: Array,
    low: float,
    high: float,
    table: Array,
    numbers: Array,
    has_zero_point: int,
    candidates: Array,
    units: Array,
    wanted: Array,
    errors: Array,
    levels: Array,
    stored: Array,
) -> None:
    """Rounds `weights`, of `[columns, 32]`, and gives each group the candidate scale that leaves the least loss.

    `feedback[j, k]` is the share of column k's error that column j takes on, and `pivots[j]` weighs what is left of
    column j's. Levels are the whole numbers from `low` to `high`, or those in `table`. A group's step and offset are
    its two `stored` numbers times its two `units`, both of `[groups, 2, 32]`. The rows of `numbers` say what can be
    stored for each. With `has_zero_point`, the offset's unit is the step. `wanted` is scratch space for one group.
    """
    state = new_floats()
    rule = f32(low), f32(high), table
    arrays = weights, errors, levels
    for group in range(units.shape[0] - 1, -1, -1):
        start = group * wanted.shape[0]
        best = stored[group]
        _take_on_errors(weights, start, feedback, errors, wanted)
        _measure(wanted, f32(low), f32(high), numbers, has_zero_point, state)
        for number in range(candidates.shape[0]):
            _propose(candidates[number], f32((low + high) / 2), numbers, units[group], has_zero_point, state)
            _round_group(wanted, start, feedback, pivots, state, rule, arrays)
            for row in range(ROWS):
                if number == 0 or state[_LOSS + row] < state[_LEAST_LOSS + row]:
                    state[_LEAST_LOSS + row] = state[_LOSS + row]
                    best[0, row] = state[_STORED_STEP + row]
                    best[1, row] = state[_STORED_OFFSET + row]
        for lane in range(0, ROWS, LANES):
            _set_scales(best, 0, units[group], has_zero_point, lane, state)
        _round_group(wanted, start, feedback, pivots, state, rule, arrays)
