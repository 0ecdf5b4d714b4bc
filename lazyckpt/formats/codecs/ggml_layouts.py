"""Where each bit of a block lies in ggml's quantized types, and the values that the stored numbers stand for.

The layouts are those of https://github.com/ggml-org/ggml/blob/master/src/ggml-common.h.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lazyckpt.formats.codecs import ggml_codebooks as codebooks
from lazyckpt.graph.device import HostArray
from lazyckpt_kernels.cpu.ggml_fields import (
    CODES,
    IQ1_SHIFT,
    IQ1_SHIFT_BIT,
    IQ4_LEVELS,
    MINIMUM,
    SCALE,
    SIGNS,
    SUB_MINIMUMS,
    SUB_SCALES,
)


class Strip(NamedTuple):
    """The position of some packed bit fields, such as 4-bit codes, within the bytes of a ggml quantized block.

    It covers `length` consecutive bytes from `byte` on. Each holds, at bit offset `bit`, `width` bits of one code or
    scale: those from bit `shift` up. `field` numbers the first of these codes or scales.
    """

    byte: int
    bit: int
    field: int
    shift: int
    width: int
    length: int


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Where a ggml block keeps its codes and scales, and the values that they stand for.

    A weight is `scale * sub_scales[s] * codes[c] - minimum * sub_minimums[m]`, for its stored numbers s, c and m.
    """

    strips: list[Strip]
    codes: Any
    sub_block: int = 32
    sub_scales: Any = (1,)
    sub_minimums: Any = (0,)

    @cached_property
    def strip_table(self) -> HostArray:
        return np.array(self.strips, np.uint32)

    @cached_property
    def level_table(self) -> HostArray:
        rows = (self.codes, self.sub_scales, self.sub_minimums)
        return np.stack([np.resize(np.asarray(row, np.float32), 256) for row in rows])

    def has(self, field: int) -> bool:
        return any(strip.field == field for strip in self.strips)

    @property
    def code_bits(self) -> int:
        return len(self.codes).bit_length() - 1


@dataclass(frozen=True, eq=False)
class CodebookLayout:
    """Where a ggml block keeps its scales, its signs, and a code for each group of four or eight weights.

    A group is `scale * sub_scales[s] * points()[c]`, for its stored numbers s and c, with each weight's sign.
    """

    strips: list[Strip]
    points: Callable[[], HostArray]
    sub_block: int = 32
    sub_scales: Any = (1,)
    has_even_signs: bool = False
    """Whether seven of eight signs are stored, and the last makes the count of negative ones even."""

    @cached_property
    def strip_table(self) -> HostArray:
        return np.array(self.strips, np.uint32)

    @cached_property
    def width(self) -> int:
        return int(self.points().shape[1])

    @cached_property
    def point_table(self) -> HostArray:
        return np.tile(self.points(), 8 // self.width).astype(np.float32)

    @cached_property
    def sign_table(self) -> HostArray:
        is_negative = _digits_of_bytes(1)
        if self.has_even_signs:
            is_negative[:, 7] = is_negative[:, :7].sum(axis=1) % 2
        return np.array(1 - 2 * is_negative, np.float32)


def _half(byte: int, field: int) -> list[Strip]:
    return [Strip(byte, 0, field, 0, 8, 1), Strip(byte + 1, 0, field, 8, 8, 1)]


def _plane(byte: int, count: int, width: int, run: int, shift: int = 0, field: int = CODES) -> list[Strip]:
    """Lists where a ggml block stores one bit plane: the same `width` bits of each of `count` codes or scales.

    The first `run` codes lie in the lowest bits of `run` bytes, the next `run` in the bits above those, and so on.
    """
    per_byte = 8 // width
    return [
        Strip(byte + number // per_byte * run, number % per_byte * width, field + number * run, shift, width, run)
        for number in range(count // run)
    ]


def _six_bit_steps(byte: int) -> list[Strip]:
    """Lists where a K-quant block stores its eight 6-bit scales and minimums. The last four of each are split."""
    strips = []
    for which, field in enumerate((SUB_SCALES, SUB_MINIMUMS)):
        strips.append(Strip(byte + 4 * which, 0, field, 0, 6, 4))
        strips.append(Strip(byte + 4 * which, 6, field + 4, 4, 2, 4))
        strips.append(Strip(byte + 8, 4 * which, field + 4, 0, 4, 4))
    return strips


def _packed(positions: Iterable[int], field: int, width: int, shift: int = 0) -> list[Strip]:
    """Lists where a ggml block stores `width` bits of consecutive fields, given each one's position in bits."""
    strips = []
    for number, position in enumerate(positions):
        byte, bit = divmod(position, 8)
        low = min(width, 8 - bit)
        strips.append(Strip(byte, bit, field + number, shift, low, 1))
        if low < width:
            strips.append(Strip(byte + 1, 0, field + number, shift + low, width - low, 1))
    return strips


def _spaced(byte: int, count: int, stride: int, *offsets: int) -> list[int]:
    """Positions in bits: `count` records of `stride` bits from `byte` on, each with something at these offsets."""
    return [8 * byte + record * stride + offset for record in range(count) for offset in offsets]


def _digits_of_bytes(bits: int) -> HostArray:
    """Each of the 256 bytes as its digits of so many bits, lowest first."""
    digits: HostArray = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return digits


def _shifted_iq1_points() -> HostArray:
    return np.concatenate([codebooks.IQ1.values() + IQ1_SHIFT, codebooks.IQ1.values() - IQ1_SHIFT])


def _unsigned_e4m3() -> HostArray:
    """The values of NVFP4's scale bytes. ggml ignores the sign bit, and reads the byte 0x7F as zero."""
    exponents, mantissas = np.arange(256) >> 3 & 15, np.arange(256) & 7
    values: HostArray = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    values[0x7F] = 0
    return values


_SIGNED_BYTES = np.arange(256).astype(np.int8)
_ADDED = (-1,)  # A block of 32 stores its minimum, where a K type stores what to take off.
_SCALE_FIRST = _half(0, SCALE)
_BOTH_FIRST = [*_SCALE_FIRST, *_half(2, MINIMUM)]

Q4_0 = BlockLayout([*_SCALE_FIRST, *_plane(2, 32, 4, 16)], range(-8, 8))
Q4_1 = BlockLayout([*_BOTH_FIRST, *_plane(4, 32, 4, 16)], range(16), sub_minimums=_ADDED)
Q5_0 = BlockLayout([*_SCALE_FIRST, *_plane(2, 32, 1, 1, shift=4), *_plane(6, 32, 4, 16)], range(-16, 16))
Q5_1 = BlockLayout([*_BOTH_FIRST, *_plane(4, 32, 1, 1, shift=4), *_plane(8, 32, 4, 16)], range(32), 32, (1,), _ADDED)
Q8_0 = BlockLayout([*_SCALE_FIRST, *_plane(2, 32, 8, 32)], _SIGNED_BYTES)
IQ4_NL = BlockLayout(Q4_0.strips, IQ4_LEVELS)
MXFP4 = BlockLayout(
    [*_plane(0, 1, 8, 1, field=SUB_SCALES), *_plane(1, 32, 4, 16)],
    codes=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    sub_scales=2.0 ** np.arange(-128, 128),
)
Q2_K = BlockLayout(
    [*_plane(0, 32, 4, 16, field=SUB_SCALES), *_plane(16, 256, 2, 32), *_half(80, SCALE), *_half(82, MINIMUM)],
    codes=range(4),
    sub_block=16,
    sub_scales=range(16),
    sub_minimums=range(16),
)
Q3_K = BlockLayout(
    [
        *_plane(0, 256, 1, 32, shift=2),
        *_plane(32, 256, 2, 32),
        *_plane(96, 16, 4, 8, field=SUB_SCALES),
        *_plane(104, 16, 2, 4, shift=4, field=SUB_SCALES),
        *_half(108, SCALE),
    ],
    codes=range(-4, 4),
    sub_block=16,
    sub_scales=range(-32, 32),
)
Q4_K = BlockLayout(
    [*_BOTH_FIRST, *_six_bit_steps(4), *_plane(16, 256, 4, 32)],
    codes=range(16),
    sub_scales=range(64),
    sub_minimums=range(64),
)
Q5_K = BlockLayout(
    [*_BOTH_FIRST, *_six_bit_steps(4), *_plane(16, 256, 1, 32, shift=4), *_plane(48, 256, 4, 32)],
    codes=range(32),
    sub_scales=range(64),
    sub_minimums=range(64),
)
Q6_K = BlockLayout(
    [
        *_plane(0, 256, 4, 64),
        *_plane(128, 256, 2, 32, shift=4),
        *_plane(192, 16, 8, 16, field=SUB_SCALES),
        *_half(208, SCALE),
    ],
    codes=range(-32, 32),
    sub_block=16,
    sub_scales=_SIGNED_BYTES,
)
IQ4_XS = BlockLayout(
    [
        *_SCALE_FIRST,
        *_plane(2, 8, 2, 1, shift=4, field=SUB_SCALES),
        *_plane(4, 8, 4, 1, field=SUB_SCALES),
        *_plane(8, 256, 4, 16),
    ],
    codes=IQ4_LEVELS,
    sub_scales=range(-32, 32),
)

NVFP4 = BlockLayout(
    [
        *_plane(0, 4, 8, 4, field=SUB_SCALES),
        *(strip for part in range(4) for strip in _plane(4 + 8 * part, 16, 4, 8, field=CODES + 16 * part)),
    ],
    codes=MXFP4.codes,
    sub_block=16,
    sub_scales=_unsigned_e4m3() / 2,  # The codes are doubled.
)
TQ1_0 = BlockLayout(_half(52, SCALE), range(-1, 2))  # Its codes are digits in base 3, which no strip describes.
TQ2_0 = BlockLayout([*_plane(0, 256, 2, 32), *_half(64, SCALE)], range(-1, 3))
Q1_0 = CodebookLayout([*_SCALE_FIRST, *_plane(2, 16, 8, 16)], lambda: 2 * _digits_of_bytes(1) - 1)
Q2_0 = CodebookLayout(Q1_0.strips, lambda: _digits_of_bytes(2) - 1)

_ODD = np.arange(1, 32, 2)
IQ1_S = CodebookLayout(
    [
        *_SCALE_FIRST,
        *_plane(2, 32, 8, 32),
        *_packed(_spaced(34, 8, 16, 0, 3, 6, 9), CODES, 3, shift=8),
        *_packed(_spaced(34, 8, 16, 12), SUB_SCALES, 3),
        *_packed(_spaced(34, 8, 16, 15, 15, 15, 15), CODES, 1, shift=IQ1_SHIFT_BIT),  # Four groups share a shift.
    ],
    _shifted_iq1_points,
    sub_scales=_ODD,
)
IQ1_M = CodebookLayout(
    [
        *_plane(0, 32, 8, 32),
        *_plane(32, 32, 4, 1, shift=8),
        *_packed(_spaced(48, 4, 16, 0, 3, 6, 9), SUB_SCALES, 3),
        *(Strip(49 + 2 * nibble, 4, SCALE, 4 * nibble, 4, 1) for nibble in range(4)),
    ],
    _shifted_iq1_points,
    sub_block=16,
    sub_scales=_ODD,
)
IQ2_XXS = CodebookLayout(
    [
        *_SCALE_FIRST,
        *_packed(_spaced(2, 8, 64, 0, 8, 16, 24), CODES, 8),
        *_packed(_spaced(6, 8, 64, 0, 7, 14, 21), SIGNS, 7),
        *_packed(_spaced(6, 8, 64, 28), SUB_SCALES, 4),
    ],
    codebooks.IQ2_XXS.values,
    sub_scales=_ODD / 8,
    has_even_signs=True,
)
IQ2_XS = CodebookLayout(
    [
        *_SCALE_FIRST,
        *_packed(_spaced(2, 32, 16, 0), CODES, 9),
        *_packed(_spaced(2, 32, 16, 9), SIGNS, 7),
        *_plane(66, 16, 4, 1, field=SUB_SCALES),
    ],
    codebooks.IQ2_XS.values,
    sub_block=16,
    sub_scales=_ODD / 8,
    has_even_signs=True,
)
IQ2_S = CodebookLayout(
    [
        *_SCALE_FIRST,
        *_plane(2, 32, 8, 32),
        *_plane(34, 32, 8, 32, field=SIGNS),
        *_plane(66, 32, 2, 1, shift=8),
        *_plane(74, 16, 4, 1, field=SUB_SCALES),
    ],
    codebooks.IQ2_S.values,
    sub_block=16,
    sub_scales=_ODD / 8,
)
IQ3_XXS = CodebookLayout(
    [
        *_SCALE_FIRST,
        *_plane(2, 64, 8, 64),
        *_packed(_spaced(66, 8, 32, 0, 7, 14, 21), SIGNS, 7),
        *_packed(_spaced(66, 8, 32, 28), SUB_SCALES, 4),
    ],
    codebooks.IQ3_XXS.values,
    sub_scales=_ODD / 4,
    has_even_signs=True,
)
IQ3_S = CodebookLayout(
    [
        *_SCALE_FIRST,
        *_plane(2, 64, 8, 64),
        *_plane(66, 64, 1, 1, shift=8),
        *_plane(74, 32, 8, 32, field=SIGNS),
        *_plane(106, 8, 4, 1, field=SUB_SCALES),
    ],
    codebooks.IQ3_S.values,
    sub_scales=_ODD,
)
