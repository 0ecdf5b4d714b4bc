"""Merging a low-rank update into a weight. Each kernel states its order of operations, which fixes its bytes."""

import numpy as np

from lazyckpt_kernels.cpu.dither import dither_from, narrow_at
from lazyckpt_kernels.cpu.lora_intrinsics import TILE_COLUMNS, TILE_ROWS, multiply_tile, prefetch_tile, square_root
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    amax_bits,
    f32,
    i32,
    inline,
    jit,
    jit_in_any_order,
    load,
    narrow,
    u32,
)


@jit
def merge(
    weight: Array,
    left: Array,
    right: Array,
    scale: float,
    dither: Array,
    starts: Array,
    sampled: Array,
    panel: Array,
    sums: Array,
    out: Array,
    invalid: Array,
    changed: Array,
    survived: Array,
) -> None:
    """`out = weight + (left @ right) * scale`, for `[rows, columns]`, `[rows, rank]` and `[rank, columns]`.

    `left` is float32; the others are any float. Each element is computed in float32:

        total = 0
        for k in range(rank): total = fma(left[row, k], right[k, column], total)
        out = round(weight + total * float32(scale))      # This product and this sum are not fused.

    Sets `invalid[0]` if `out` holds NaN or infinity. `panel` and `sums` are float32 working space, of no meaning
    afterwards: at least `64 * rank` elements, and `[4, a multiple of 64]`.

    The rounding follows `dither`, and `starts` has the position of each row's first element. Sets `changed[0]` if any
    sum differs from its weight before that rounding. `survived` gets the sums of `survival` over the rows for which
    `sampled` is not zero.
    """
    rows, columns = weight.shape
    rank = right.shape[0]
    factor = f32(scale)
    panel_width = panel.size // rank // TILE_COLUMNS * TILE_COLUMNS
    strip_width = sums.shape[1]
    largest = u32(0)
    differs = i32(0)
    for band in range(_count(columns, panel_width)):
        first = band * panel_width
        last = min((band + 1) * panel_width, columns)
        _pack(right, first, last, panel)
        for top in range(0, rows, TILE_ROWS):
            for strip in range(_count(last - first, strip_width)):
                start = first + strip * strip_width
                stop = min(start + strip_width, last)
                for column in range(start, stop, TILE_COLUMNS):
                    prefetch_tile(weight, top, column)
                    prefetch_tile(out, top, column)
                    multiply_tile(left, top, panel[(column - first) * rank :], sums, column - start)
                for row in range(top, min(top + TILE_ROWS, rows)):
                    values = weight[row, start:stop]
                    totals = sums[row - top]
                    target = out[row, start:stop]
                    run = dither_from(dither, starts[row] + start)
                    differs |= _add_and_round(values, totals, factor, run, target)
                    if sampled[row]:
                        _add_survival(values, totals, target, survived)
            for row in range(top, min(top + TILE_ROWS, rows)):
                largest = amax_bits(out[row, first:last], largest)
    if largest >= u32(INFINITY_BITS):
        invalid[0] = 1
    if differs:
        changed[0] = 1


@inline
def _add_and_round(values: Array, totals: Array, factor: Scalar, run: Scalar, target: Array) -> Scalar:
    """Adds the update to the weights and rounds, keeping the exact sums in `totals`. Returns whether any changed."""
    differs = i32(0)
    for index in range(values.size):
        before = load(values, index)
        wanted = before + totals[index] * factor
        differs = i32(differs | i32(wanted != before))
        totals[index] = wanted
        target[index] = narrow_at(target, wanted, run, index)
    return differs


@inline
def _count(extent: int, step: int) -> int:
    """How many steps cover an extent. `range` with a variable step could raise, which a kernel may not."""
    return (extent + step - 1) // step


@inline
def _pack(right: Array, first: int, last: int, panel: Array) -> None:
    """Lays columns out tile by tile, so that the product reads them in order and from the cache."""
    rank = right.shape[0]
    for k in range(rank):
        for column in range(first, last, TILE_COLUMNS):
            values = right[k, column : min(column + TILE_COLUMNS, last)]
            target = panel[(column - first) * rank + k * TILE_COLUMNS :]
            if values.size == TILE_COLUMNS:
                for index in range(TILE_COLUMNS):
                    target[index] = load(values, index)
            else:
                for index in range(TILE_COLUMNS):
                    target[index] = load(values, index) if index < values.size else f32(0)


@jit
def normalize_rows(values: Array, magnitudes: Array, lanes: Array, out: Array, invalid: Array) -> None:
    """DoRA: `out = round(values * (magnitude / norm))` for each float32 row. Sets `invalid[0]` as `merge` does.

    `lanes` is float64 working space for 64 sums. Lane j adds the squares of columns j, j + 64, ... in that order,
    and the lanes are then added first to last. The norm is the float64 root, rounded to float32.
    """
    for row in range(values.shape[0]):
        source = values[row]
        target = out[row]
        for lane in range(lanes.size):
            lanes[lane] = 0
        for group in range(_count(source.size, lanes.size)):
            _add_squares(source[group * lanes.size : (group + 1) * lanes.size], lanes)
        total = 0.0
        for lane in range(lanes.size):
            total += lanes[lane]
        factor = magnitudes[row] / f32(square_root(total))
        for index in range(source.size):
            target[index] = narrow(out, source[index] * factor)
        if amax_bits(target, 0) >= u32(INFINITY_BITS):
            invalid[0] = 1


@inline
def _add_squares(values: Array, totals: Array) -> None:
    for index in range(values.size):
        totals[index] += np.float64(values[index]) * np.float64(values[index])


@jit
def column_squares(values: Array, height: int, sums: Array) -> None:
    """Sums each column's squares in float64, top to bottom, for each band of `height` rows."""
    for band in range(sums.shape[0]):
        totals = sums[band]
        for index in range(totals.size):
            totals[index] = 0
        for row in range(band * height, min((band + 1) * height, values.shape[0])):
            _add_squares(values[row], totals)


@jit
def scale_columns(values: Array, factors: Array, out: Array, invalid: Array) -> None:
    """`out = round(values * factors)`, with a float32 factor for each column. Sets `invalid[0]` as `merge` does."""
    for row in range(values.shape[0]):
        source = values[row]
        target = out[row]
        for index in range(source.size):
            target[index] = narrow(out, source[index] * factors[index])
        if amax_bits(target, 0) >= u32(INFINITY_BITS):
            invalid[0] = 1


@jit
def survival(before: Array, wanted: Array, stored: Array, sums: Array) -> None:
    """Sums how much of a merge's delta survives rounding: delta², delta·(stored - before), (stored - wanted)².

    Here `delta = wanted - before`.
    The inputs are 1-D floats. `sums` is float64 `[3, lanes]`, zero at first. Only each row's total counts, and it
    reaches no weight, so any order will do.
    """
    _add_survival(before, wanted, stored, sums)


@jit_in_any_order
def _add_survival(before: Array, wanted: Array, stored: Array, sums: Array) -> None:
    squares = 0.0
    products = 0.0
    errors = 0.0
    for index in range(before.size):
        delta = np.float64(load(wanted, index) - load(before, index))
        error = np.float64(load(stored, index) - load(wanted, index))
        squares += delta * delta
        products += delta * error
        errors += error * error
    sums[0, 0] += squares
    sums[1, 0] += squares + products
    sums[2, 0] += errors


@jit
def alignment(before: Array, wanted: Array, stored: Array, sums: Array) -> None:
    """Sums how the rounding error lines up with a weight and its delta, in four rows.

    They are before², before·delta, before·error and (delta·error)², where `error = stored - wanted`.
    The arguments and the delta are those of `survival`.
    """
    _add_alignment(before, wanted, stored, sums)


@jit_in_any_order
def _add_alignment(before: Array, wanted: Array, stored: Array, sums: Array) -> None:
    squares = 0.0
    along_delta = 0.0
    along_error = 0.0
    spread = 0.0
    for index in range(before.size):
        weight = np.float64(load(before, index))
        delta = np.float64(load(wanted, index) - load(before, index))
        error = np.float64(load(stored, index) - load(wanted, index))
        squares += weight * weight
        along_delta += weight * delta
        along_error += weight * error
        spread += delta * error * delta * error
    sums[0, 0] += squares
    sums[1, 0] += along_delta
    sums[2, 0] += along_error
    sums[3, 0] += spread
