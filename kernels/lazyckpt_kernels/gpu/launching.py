"""The host's side of a kernel: its grid, its tiles and its compiler options.

Extents that bound a loop or divide an index are compile-time constants; a model has few distinct ones.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import triton
import triton.language as tl

Tensor: TypeAlias = Any
Block: TypeAlias = tl.tensor
"""A value inside a kernel: a scalar, a pointer, or a tile of either."""
Function = TypeVar("Function", bound=Callable[..., Any])

TILE = 4096
"""The elements that each Triton program handles: 32 for each thread of four warps."""


def jit(function: Function) -> Function:
    """A decorator that compiles a kernel, or a helper that kernels call, with Triton."""
    return cast(Function, triton.jit(function))


def jit_unspecialized(*names: str) -> Callable[[Function], Function]:
    """Marks a kernel that is not compiled anew when one of these arguments is 1, or a multiple of 16."""
    return cast(Callable[[Function], Function], triton.jit(do_not_specialize=names))


def launch(program: Any, count: int, *arguments: Any, **constants: Any) -> None:
    """Runs `count` copies of a program. A multiply and an add are never fused, since the CPU rounds after each."""
    if count:
        program[(count,)](*arguments, **constants, enable_fp_fusion=False)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def tile_for(columns: int, elements: int = TILE) -> tuple[int, int]:
    """The height and width of a tile that takes as much of a row as it can."""
    width = min(power_of_two_above(max(2, columns)), elements)
    return elements // width, width


def tile_count(rows: int, columns: int, tile: tuple[int, int]) -> int:
    return ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])


def float_bits(value: float) -> int:
    """A number as float32 bits, which `numerics.float_of` undoes. Triton's own rounding of arguments varies."""
    return int(np.float32(value).view(np.int32))
