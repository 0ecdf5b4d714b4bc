"""Kernels on unquantized tensors."""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import TILE, Block, Tensor, ceil_div, jit, launch
from lazyckpt_kernels.gpu.numerics import INFINITY_BITS, load, magnitude_bits, narrow, positions, set_flag, widen


@jit
def _cast(source: Block, out: Block, overflowed: Block, size: Block, TILE: tl.constexpr) -> None:
    index = positions(TILE)
    value = load(source, index, index < size)
    stored = narrow(out, value)
    tl.store(out + index, stored, mask=index < size)
    set_flag(overflowed, (magnitude_bits(value) < INFINITY_BITS) & (magnitude_bits(widen(stored)) == INFINITY_BITS))


def cast(source: Tensor, out: Tensor, overflowed: Tensor) -> None:
    launch(_cast, ceil_div(len(source), TILE), source, out, overflowed, len(source), TILE)


@jit
def _find_nan(values: Block, found: Block, size: Block, TILE: tl.constexpr) -> None:
    index = positions(TILE)
    set_flag(found, magnitude_bits(load(values, index, index < size)) > INFINITY_BITS)


def find_nan(values: Tensor, found: Tensor) -> None:
    """Sets `found[0]` if there is a NaN, whose bits may not be the CPU's. It has no CPU twin."""
    launch(_find_nan, ceil_div(values.numel(), TILE), values, found, values.numel(), TILE)
