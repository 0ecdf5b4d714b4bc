"""GPTQ's rounding loop. A tile has the axes `[rows, candidate scales, columns of a group]`.

One program takes a few rows through all their columns, and tries a group's candidates side by side. Each column takes
on its shares of errors in the CPU's order.
"""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import TILE, Block, Tensor, jit, launch, power_of_two_above
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    bits_of,
    clamp,
    divide,
    float_of,
    pick,
    positions,
    unstack,
)

_RUN = tl.constexpr(128)  # The CPU takes runs of so many later columns in rising order, and each from its last.
_WORST = tl.constexpr(0x7FFFFFFF)


@jit
def _reciprocal(value: Block) -> Block:
    return tl.where(value == 0, 0.0, divide(1.0, value))


@jit
def _storable(value: Block, numbers: Block) -> Block:
    """The nearest of the numbers with this lowest, highest, least spacing, and spacing relative to a power of two."""
    value = clamp(value, tl.load(numbers), tl.load(numbers + 1))
    spacing = tl.maximum(float_of(bits_of(value) & INFINITY_BITS) * tl.load(numbers + 3), tl.load(numbers + 2))
    return ((divide(value, spacing) + TO_INTEGER) - TO_INTEGER) * spacing


@jit
def _take_on_errors(
    wanted: Block, shares: Block, errors: Block, first: Block, inside: Block, COLUMNS: tl.constexpr, ROWS: tl.constexpr
) -> Block:
    """Corrects a group's weights, of `[rows, columns]`, for the errors of all columns from `first` on.

    `shares` points to each column's row of the feedback, and `errors` to each row's first error.
    """
    while first < COLUMNS:
        for step in range(_RUN // 8):
            later = first + (_RUN - 8 - 8 * step) + tl.arange(0, 8)[None, None, :]
            error = tl.load(errors[:, :, None] + later * ROWS, mask=later < COLUMNS, other=0.0)
            share = tl.load(shares[:, :, None] + later, mask=inside[:, :, None] & (later < COLUMNS), other=0.0)
            terms = unstack(error * share)
            for place in tl.static_range(8):
                wanted += terms[7 - place]
        first += _RUN
    return wanted


@jit
def _measure(
    wanted: Block, inside: Block, numbers: Block, LOW: tl.constexpr, HIGH: tl.constexpr, ZERO_POINT: tl.constexpr
) -> Block:
    """Each row's plain step, with which the levels just span its group, and the middle of that span."""
    least = tl.min(tl.where(inside, wanted, float_of(INFINITY_BITS)), axis=1, keep_dims=True)
    most = tl.max(tl.where(inside, wanted, -float_of(INFINITY_BITS)), axis=1, keep_dims=True)
    has_offset = tl.load(numbers + 5) != 0
    least = tl.where(has_offset & (tl.load(numbers + 4) == 0), tl.minimum(least, 0.0), least)
    if ZERO_POINT:
        most = tl.where(has_offset, tl.maximum(most, 0.0), most)
    signed = divide(tl.where(tl.abs(least) > most, least, most), LOW)
    positive = tl.where(divide(most, HIGH) > divide(least, LOW), divide(most, HIGH), divide(least, LOW))
    step = tl.where(has_offset, divide(most - least, HIGH - LOW), tl.where(tl.load(numbers) < 0, signed, positive))
    return step[:, :, None], ((least + most) * 0.5)[:, :, None]


@jit
def _nearest_level(value: Block, table: Block, LOW: tl.constexpr, HIGH: tl.constexpr, LEVELS: tl.constexpr) -> Block:
    if LEVELS:
        index = tl.minimum(tl.arange(0, 16) + 1, LEVELS - 1)[None, None, :]
        above = tl.load(table + index)
        level = tl.max(tl.where(value + value > tl.load(table + index - 1) + above, above, LOW), axis=2, keep_dims=True)
    else:
        level = (clamp(value, LOW, HIGH) + TO_INTEGER) - TO_INTEGER
    return level


@jit
def _least_loss(loss: Block, number: Block, COUNT: tl.constexpr) -> Block:
    """Marks the first candidate with the least loss. As on the CPU, a NaN neither beats another loss nor is beaten."""
    keys = tl.where(loss == loss, bits_of(loss), tl.where(number == 0, -1, _WORST))
    keys = tl.where(number < COUNT, keys, _WORST)
    is_least = keys == tl.min(keys, axis=1, keep_dims=True)
    return number == tl.min(tl.where(is_least, number, COUNT), axis=1, keep_dims=True)


@jit
def _round_rows(
    weights: Block,
    feedback: Block,
    pivots: Block,
    table: Block,
    numbers: Block,
    candidates: Block,
    units: Block,
    errors: Block,
    levels: Block,
    stored: Block,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    LEVELS: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = positions(HEIGHT)[:, None]
    place = tl.arange(0, WIDTH)[None, :]
    inside = place < GROUP
    number = tl.arange(0, DEPTH)[None, :, None]
    factor = tl.load(candidates + 2 * number, mask=number < COUNT, other=0.0)
    shift = tl.load(candidates + 2 * number + 1, mask=number < COUNT, other=0.0)
    for done in range(COLUMNS // GROUP):
        group = tl.cast(COLUMNS // GROUP - 1 - done, tl.int64)
        start = group * GROUP
        own = (start + place) * ROWS + row
        shares = feedback + (start + place) * COLUMNS
        original = tl.load(weights + own, mask=inside, other=0.0)
        wanted = original
        if COLUMNS > GROUP:  # Triton 3.6 fails on a loop that is sure not to run.
            wanted = _take_on_errors(original, shares, errors + row, start + GROUP, inside, COLUMNS, ROWS)

        plain, middle = _measure(wanted, inside, numbers, LOW, HIGH, ZERO_POINT)
        scale_at = (2 * group * ROWS + row)[:, :, None]
        unit = tl.load(units + scale_at)
        stored_step = _storable(plain * factor * _reciprocal(unit), numbers)
        step = stored_step * unit
        offset_unit = step if ZERO_POINT else tl.load(units + scale_at + ROWS)
        centred = step * ((LOW + HIGH) / 2 + shift) - middle
        stored_offset = _storable(centred * _reciprocal(offset_unit), numbers + 4)
        offset = stored_offset * offset_unit
        inverse = _reciprocal(step)

        # Each column holds its corrected weight until it is rounded, and its level from then on.
        tile = tl.broadcast_to(wanted[:, None, :], (HEIGHT, DEPTH, WIDTH))
        loss = tl.zeros_like(step)
        for rounded in range(GROUP):
            column = GROUP - 1 - rounded
            is_current = (place == column)[:, None, :]
            corrected = pick(tile, is_current, 2)
            level = _nearest_level((corrected + offset) * inverse, table, LOW, HIGH, LEVELS)
            value = level * step - offset
            loss += (corrected - value) * (corrected - value) * tl.load(pivots + start + column)
            error = tl.load(weights + (start + column) * ROWS + row)[:, :, None] - value
            share = tl.load(shares + start + column, mask=place < column, other=0.0)[:, None, :]
            tile = tl.where((place < column)[:, None, :], tile + error * share, tl.where(is_current, level, tile))

        is_best = _least_loss(loss, number, COUNT)
        chosen = pick(tile, is_best, 1)
        values = chosen * pick(step, is_best, 1) - pick(offset, is_best, 1)
        tl.store(stored + scale_at, pick(stored_step, is_best, 1))
        tl.store(stored + scale_at + ROWS, pick(stored_offset, is_best, 1))
        tl.store(levels + own[:, None, :], chosen, mask=inside[:, None, :])
        tl.store(errors + own[:, None, :], original[:, None, :] - values, mask=inside[:, None, :])
        tl.debug_barrier()  # Other threads of this program read those errors for the next group.


def round_tile(
    weights: Tensor,
    feedback: Tensor,
    pivots: Tensor,
    low: float,
    high: float,
    table: Tensor,
    numbers: Tensor,
    has_zero_point: int,
    candidates: Tensor,
    units: Tensor,
    wanted: Tensor,
    errors: Tensor,
    levels: Tensor,
    stored: Tensor,
) -> None:
    if len(table) > 16:
        raise ValueError("gptq.round_tile takes a table of at most 16 levels")
    columns, rows = weights.shape
    depth, width = power_of_two_above(len(candidates)), power_of_two_above(len(wanted))
    height = min(rows, max(1, TILE // (max(depth, 8) * width)))
    arrays = weights, feedback, pivots, table, numbers, candidates, units, errors, levels, stored
    grid = float(low), float(high), len(table), bool(has_zero_point)
    sizes = columns, rows, len(wanted), len(candidates), height, depth, width
    launch(_round_rows, rows // height, *arrays, *grid, *sizes)
