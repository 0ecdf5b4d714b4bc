"""Scalar building blocks for kernels: bit casts, and exact conversions between float types.

Loops over these vectorise because they are branch-free and stay in 32 bits. Numba widens integer
arithmetic to 64 bits, so every intermediate is cast back.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic, overload

Array: TypeAlias = Any
Scalar: TypeAlias = Any
Flag: TypeAlias = bool
"""A boolean parameter that callers pass by keyword. Numba cannot call a function with keyword-only parameters."""
Function = TypeVar("Function", bound=Callable[..., Any])

f32: Any = np.float32
i32: Any = np.int32
u32: Any = np.uint32
u16: Any = np.uint16
u8: Any = np.uint8

INFINITY_BITS = 0x7F800000
E4M3_MAX = f32(448)
# Adding this rounds to the nearest even integer, and leaves it in the low bits.
TO_INTEGER = f32(1.5 * 2**23)

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def jit(function: Function) -> Function:
    """A decorator that compiles a kernel, or a loop that kernels share, with Numba."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def jit_in_any_order(function: Function) -> Function:
    """Like `jit`, but sums may be reordered to vectorise. They then vary by processor, so must reach no weight."""
    return cast(Function, numba.njit(fastmath={"reassoc", "contract"}, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A decorator that compiles a helper, and forces it to be inlined into its caller's loop."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def by_carrier(**versions: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a two-argument helper that is overloaded on the element type of its first argument, an array."""

    def helper(array: Array, value: Scalar) -> Scalar:
        raise NotImplementedError("only kernels can call this")

    def choose(array: Array, value: Scalar) -> Callable[..., Any]:
        version = inline(versions[array.dtype.name])
        return lambda array, value: version(array, value)

    overload(helper, jit_options={"forceinline": True, **_OPTIONS}, strict=False)(choose)
    return helper


def bit_cast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda typing_context, value: (target(source), generate))


bits_of = bit_cast(numba.float32, numba.uint32)
float_of = bit_cast(numba.uint32, numba.float32)


@inline
def magnitude_bits(value: Scalar) -> Scalar:
    """A float's bits without the sign, which order like its magnitude, with infinity and NaN highest."""
    return u32(bits_of(value) & u32(0x7FFFFFFF))


@inline
def from_bfloat16(code: Scalar) -> Scalar:
    return float_of(u32(u32(code) << u32(16)))


@inline
def to_bfloat16(value: Scalar) -> Scalar:
    bits = bits_of(value)
    odd = u32(u32(bits >> u32(16)) & u32(1))
    rounded = u32(u32(bits + u32(0x7FFF) + odd) >> u32(16))
    return u16(rounded if value == value else u32(0x7FC0))


@inline
def from_float16(code: Scalar) -> Scalar:
    magnitude = u32(u32(code) & u32(0x7FFF))
    rebias = u32(224 << 23) if magnitude >= u32(0x7C00) else u32(112 << 23)
    normal = u32(u32(magnitude << u32(13)) + rebias)
    subnormal = bits_of(f32(i32(magnitude)) * f32(2.0**-24))
    sign = u32(u32(u32(code) & u32(0x8000)) << u32(16))
    return float_of(u32(sign | (subnormal if magnitude < u32(0x400) else normal)))


@inline
def to_float16(value: Scalar) -> Scalar:
    magnitude = magnitude_bits(value)
    odd = u32(u32(magnitude >> u32(13)) & u32(1))
    normal = min(u32(u32(magnitude - u32(112 << 23) + u32(0xFFF) + odd) >> u32(13)), u32(0x7C00))
    # Adding 0.5 leaves the subnormal's steps of 2^-24 in the low bits, rounded by the hardware.
    subnormal = u32(bits_of(float_of(magnitude) + f32(0.5)) - u32(126 << 23))
    code = subnormal if magnitude < u32(113 << 23) else normal
    code = u32(0x7E00) if magnitude > u32(INFINITY_BITS) else code
    return np.int16(u32(code | u32(u32(bits_of(value) >> u32(16)) & u32(0x8000))))


@inline
def from_e4m3(code: Scalar) -> Scalar:
    magnitude = u32(u32(code) & u32(0x7F))
    normal = u32(u32(magnitude << u32(20)) + u32(120 << 23))
    subnormal = bits_of(f32(i32(magnitude)) * f32(2.0**-9))
    bits = subnormal if magnitude < u32(8) else normal
    bits = u32(0x7FC00000) if magnitude == u32(0x7F) else bits
    return float_of(u32(bits | u32(u32(u32(code) & u32(0x80)) << u32(24))))


@inline
def to_e4m3(value: Scalar) -> Scalar:
    """Converts to FP8 E4M3, rounding to nearest even and saturating at 448."""
    magnitude = min(magnitude_bits(value), u32(0x43E00000))
    odd = u32(u32(magnitude >> u32(20)) & u32(1))
    normal = u32(u32(magnitude - u32(120 << 23) + u32(0x7FFFF) + odd) >> u32(20))
    subnormal = u32(bits_of(float_of(magnitude) + f32(2.0**14)) - u32(141 << 23))
    code = subnormal if magnitude < u32(121 << 23) else normal
    return u8(code | u32(u32(bits_of(value) >> u32(24)) & u32(0x80)))


@inline
def _round_to_bfloat16(value: Scalar) -> Scalar:
    bits = bits_of(value)
    return float_of(u32(u32(bits + u32(0x7FFF) + u32(u32(bits >> u32(16)) & u32(1))) & u32(0xFFFF0000)))


# load(row, index): the element as float32.
load = by_carrier(
    float32=lambda row, index: row[index],
    uint16=lambda row, index: from_bfloat16(row[index]),
    int16=lambda row, index: from_float16(row[index]),
    uint8=lambda row, index: from_e4m3(row[index]),
)

# narrow(array, value): a float32 rounded to what the array stores.
narrow = by_carrier(
    float32=lambda array, value: value,
    uint16=lambda array, value: to_bfloat16(value),
    int16=lambda array, value: to_float16(value),
    uint8=lambda array, value: to_e4m3(value),
)

# round_like(array, value): a float32 that is not NaN, rounded to the array's precision and kept as float32.
round_like = by_carrier(
    float32=lambda array, value: value,
    uint16=lambda array, value: _round_to_bfloat16(value),
    int16=lambda array, value: from_float16(to_float16(value)),
)


@inline
def _round_modest_to_float16(value: Scalar) -> Scalar:
    # Adding 2^13 times a value's own power of two rounds off its last 13 bits.
    exponent = max(u32(bits_of(value) & u32(INFINITY_BITS)), u32(113 << 23))
    shifter = float_of(u32(exponent + u32(13 << 23)))
    magnitude = float_of(magnitude_bits(value)) + shifter - shifter
    magnitude = magnitude * f32(2.0**112) * f32(2.0**-112)  # This overflows where float16 does.
    return float_of(u32(bits_of(magnitude) | u32(bits_of(value) & u32(0x80000000))))


# round_modest_like(array, value): a quicker `round_like`, for products and quotients of the array's type.
round_modest_like = by_carrier(
    float32=lambda array, value: value,
    uint16=lambda array, value: _round_to_bfloat16(value),
    int16=lambda array, value: _round_modest_to_float16(value),
)


def _largest_of_16_bits(row: Array, start: Scalar) -> Scalar:
    largest = u16(0)
    for index in range(row.size):
        largest = max(largest, u16(u16(row[index]) & u16(0x7FFF)))
    return largest


def _largest_of_32_bits(row: Array, start: Scalar) -> Scalar:
    largest = u32(start)
    for index in range(row.size):
        largest = max(largest, magnitude_bits(row[index]))
    return largest


_largest_code = inline(_largest_of_16_bits)

# amax_bits(row, start): the larger of `start` and the row's largest `magnitude_bits`.
amax_bits = by_carrier(
    float32=_largest_of_32_bits,
    uint16=lambda row, start: max(u32(start), bits_of(from_bfloat16(_largest_code(row, 0)))),
    int16=lambda row, start: max(u32(start), bits_of(from_float16(_largest_code(row, 0)))),
)
