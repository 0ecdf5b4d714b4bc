"""Merging a low-rank update. Every sum that reaches a weight runs in the CPU's order, so there is no `tl.dot`."""

import triton.language as tl

from lazyckpt_kernels.gpu.dither import narrow_at
from lazyckpt_kernels.gpu.launching import (
    TILE,
    Block,
    Tensor,
    ceil_div,
    float_bits,
    jit,
    jit_unspecialized,
    launch,
    tile_count,
    tile_for,
)
from lazyckpt_kernels.gpu.numerics import (
    divide,
    float_of,
    load,
    positions,
    set_flag,
    store_checked,
    tile_positions,
    widen,
)

_MERGE_TILE = 32, 128
_NORM_ROWS = 8


@jit
def _add_survival(before: Block, wanted: Block, stored: Block, sums: Block, LANES: tl.constexpr) -> None:
    delta = (wanted - before).to(tl.float64)
    error = (stored - wanted).to(tl.float64)
    lane = sums + tl.program_id(0) % LANES
    tl.atomic_add(lane, tl.sum(delta * delta), sem="relaxed")
    tl.atomic_add(lane + LANES, tl.sum(delta * (delta + error)), sem="relaxed")
    tl.atomic_add(lane + 2 * LANES, tl.sum(error * error), sem="relaxed")


@jit_unspecialized("scale_bits")
def _merge(
    weight: Block,
    left: Block,
    right: Block,
    dither: Block,
    starts: Block,
    sampled: Block,
    out: Block,
    invalid: Block,
    changed: Block,
    survived: Block,
    scale_bits: Block,
    rows: Block,
    LANES: tl.constexpr,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    total = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    down = row * RANK
    along = column
    for _ in range(RANK):
        first, second = tl.broadcast(load(left, down, row < rows), load(right, along, column < COLUMNS))
        total = tl.fma(first, second, total)
        down += 1
        along += COLUMNS
    index = row * COLUMNS + column
    inside = (row < rows) & (column < COLUMNS)
    before = load(weight, index, inside)
    wanted = before + total * float_of(scale_bits)
    position = tl.load(starts + row, mask=row < rows, other=0) + column
    rounded = widen(narrow_at(out, wanted, dither, position))
    store_checked(out, index, rounded, inside, invalid)
    set_flag(changed, inside & (wanted != before))
    is_sampled = tl.load(sampled + row, mask=row < rows, other=0) != 0
    if tl.max(is_sampled.to(tl.int32)) != 0:  # A row that is left out counts as one without a delta.
        _add_survival(
            before, tl.where(is_sampled, wanted, before), tl.where(is_sampled, rounded, before), survived, LANES
        )


def merge(
    weight: Tensor,
    left: Tensor,
    right: Tensor,
    scale: float,
    dither: Tensor,
    starts: Tensor,
    sampled: Tensor,
    panel: Tensor,
    sums: Tensor,
    out: Tensor,
    invalid: Tensor,
    changed: Tensor,
    survived: Tensor,
) -> None:
    rows, columns = weight.shape
    count = tile_count(rows, columns, _MERGE_TILE)
    constants = (survived.shape[1], len(right), columns, *_MERGE_TILE)
    arrays = weight, left, right, dither, starts, sampled, out, invalid, changed, survived
    launch(_merge, count, *arrays, float_bits(scale), rows, *constants)


@jit
def _normalize_rows(
    values: Block,
    magnitudes: Block,
    out: Block,
    invalid: Block,
    rows: Block,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = positions(HEIGHT)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    lanes = tl.full((HEIGHT, LANES), 0, tl.float64)
    for left in range(0, COLUMNS, LANES):
        value = load(values, row * COLUMNS + left + lane, (row < rows) & (left + lane < COLUMNS)).to(tl.float64)
        lanes += value * value
    total = tl.full((HEIGHT,), 0, tl.float64)
    for number in range(LANES):  # One lane and zeros add up to that lane, in any order.
        total += tl.sum(tl.where(lane == number, lanes, 0.0), axis=1)
    factor = divide(load(magnitudes, row, row < rows), tl.sqrt(total).to(tl.float32)[:, None])
    for left in range(0, COLUMNS, 8 * LANES):
        column = left + tl.arange(0, 8 * LANES)[None, :]
        index = row * COLUMNS + column
        inside = (row < rows) & (column < COLUMNS)
        store_checked(out, index, load(values, index, inside) * factor, inside, invalid)


def normalize_rows(values: Tensor, magnitudes: Tensor, lanes: Tensor, out: Tensor, invalid: Tensor) -> None:
    rows, columns = values.shape
    constants = columns, _NORM_ROWS, len(lanes)
    launch(_normalize_rows, ceil_div(rows, _NORM_ROWS), values, magnitudes, out, invalid, rows, *constants)


@jit
def _column_squares(
    values: Block,
    sums: Block,
    rows: Block,
    bands: Block,
    BAND_HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    band, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    totals = tl.full((HEIGHT, WIDTH), 0, tl.float64)
    for down in range(BAND_HEIGHT):
        row = band * BAND_HEIGHT + down
        value = load(values, row * COLUMNS + column, (row < rows) & (column < COLUMNS)).to(tl.float64)
        totals += value * value
    tl.store(sums + band * COLUMNS + column, totals, mask=(band < bands) & (column < COLUMNS))


def column_squares(values: Tensor, height: int, sums: Tensor) -> None:
    rows, columns = values.shape
    bands = len(sums)
    tile = tile_for(columns, 256)  # Each thread walks down a band, so many small programs are needed.
    constants = min(height, rows), columns, *tile
    launch(_column_squares, tile_count(bands, columns, tile), values, sums, rows, bands, *constants)


@jit
def _scale_columns(
    values: Block,
    factors: Block,
    out: Block,
    invalid: Block,
    rows: Block,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    index = row * COLUMNS + column
    inside = (row < rows) & (column < COLUMNS)
    store_checked(out, index, load(values, index, inside) * load(factors, column, column < COLUMNS), inside, invalid)


def scale_columns(values: Tensor, factors: Tensor, out: Tensor, invalid: Tensor) -> None:
    rows, columns = values.shape
    tile = tile_for(columns)
    launch(_scale_columns, tile_count(rows, columns, tile), values, factors, out, invalid, rows, columns, *tile)


@jit
def _survival(
    before: Block, wanted: Block, stored: Block, sums: Block, size: Block, LANES: tl.constexpr, TILE: tl.constexpr
) -> None:
    index = positions(TILE)
    inside = index < size
    _add_survival(load(before, index, inside), load(wanted, index, inside), load(stored, index, inside), sums, LANES)


def survival(before: Tensor, wanted: Tensor, stored: Tensor, sums: Tensor) -> None:
    """Sums how much of a merge's delta survives rounding. Each row's total matches the CPU's only to rounding."""
    launch(_survival, ceil_div(len(before), TILE), before, wanted, stored, sums, len(before), sums.shape[1], TILE)


@jit
def _alignment(
    before: Block, wanted: Block, stored: Block, sums: Block, size: Block, LANES: tl.constexpr, TILE: tl.constexpr
) -> None:
    index = positions(TILE)
    old = load(before, index, index < size)
    new = load(wanted, index, index < size)
    weight = old.to(tl.float64)
    delta = (new - old).to(tl.float64)
    error = (load(stored, index, index < size) - new).to(tl.float64)
    lane = sums + tl.program_id(0) % LANES
    tl.atomic_add(lane, tl.sum(weight * weight), sem="relaxed")
    tl.atomic_add(lane + LANES, tl.sum(weight * delta), sem="relaxed")
    tl.atomic_add(lane + 2 * LANES, tl.sum(weight * error), sem="relaxed")
    tl.atomic_add(lane + 3 * LANES, tl.sum(delta * error * delta * error), sem="relaxed")


def alignment(before: Tensor, wanted: Tensor, stored: Tensor, sums: Tensor) -> None:
    launch(_alignment, ceil_div(len(before), TILE), before, wanted, stored, sums, len(before), sums.shape[1], TILE)
