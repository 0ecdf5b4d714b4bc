"""Kernels on unquantized tensors."""

import triton.language as tl

from lazyckpt_kernels.gpu.dither import narrow_at
from lazyckpt_kernels.gpu.launching import TILE, Block, Tensor, ceil_div, jit, launch
from lazyckpt_kernels.gpu.numerics import INFINITY_BITS, load, magnitude_bits, narrow, positions, set_flag, widen


@jit
def _store_narrowed(places: Block, value: Block, stored: Block, inside: Block, overflowed: Block) -> None:
    tl.store(places, stored, mask=inside)
    set_flag(overflowed, (magnitude_bits(value) < INFINITY_BITS) & (magnitude_bits(widen(stored)) == INFINITY_BITS))


@jit
def _cast(source: Block, out: Block, overflowed: Block, size: Block, TILE: tl.constexpr) -> None:
    index = positions(TILE)
    value = load(source, index, index < size)
    _store_narrowed(out + index, value, narrow(out, value), index < size, overflowed)


def cast(source: Tensor, out: Tensor, overflowed: Tensor) -> None:
    launch(_cast, ceil_div(len(source), TILE), source, out, overflowed, len(source), TILE)


@jit
def _round_runs(
    source: Block,
    dither: Block,
    starts: Block,
    out: Block,
    overflowed: Block,
    size: Block,
    length: Block,
    TILE: tl.constexpr,
) -> None:
    index = positions(TILE)
    value = load(source, index, index < size)
    position = tl.load(starts + index // length, mask=index < size, other=0) + index % length
    _store_narrowed(out + index, value, narrow_at(out, value, dither, position), index < size, overflowed)


def round_runs(source: Tensor, dither: Tensor, starts: Tensor, out: Tensor, overflowed: Tensor) -> None:
    size = source.numel()
    launch(_round_runs, ceil_div(size, TILE), source, dither, starts, out, overflowed, size, source.shape[1], TILE)


@jit
def _find_nan(values: Block, found: Block, size: Block, TILE: tl.constexpr) -> None:
    index = positions(TILE)
    set_flag(found, magnitude_bits(load(values, index, index < size)) > INFINITY_BITS)


def find_nan(values: Tensor, found: Tensor) -> None:
    """Sets `found[0]` if there is a NaN, whose bits may not be the CPU's. It has no CPU twin."""
    launch(_find_nan, ceil_div(values.numel(), TILE), values, found, values.numel(), TILE)
