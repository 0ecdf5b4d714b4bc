"""ggml's tensor types: their numbers, their sizes, and where each bit of a block lies.

The layouts are those of https://github.com/ggml-org/ggml/blob/master/src/ggml-common.h.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, DType
from lazyckpt_kernels.cpu.ggml_fields import CODES, IQ4_LEVELS, MINIMUM, SCALE, SUB_MINIMUMS, SUB_SCALES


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
class GgmlType:
    """One of ggml's tensor types, such as f16 or q4_k."""

    name: str
    number: int
    block: int
    """How many weights a block holds. Blocks never cross rows."""
    size: int
    """The bytes of a block."""
    dtype: DType | None = None
    """The dtype of a type that is not quantized."""
    layout: BlockLayout | None = None
    """The block layout of a quantized type that lazyckpt encodes and decodes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _numbered, (self.number,)

    def __repr__(self) -> str:
        return self.name


BY_NUMBER: dict[int, GgmlType] = {}
BY_DTYPE: dict[DType, GgmlType] = {}


def _numbered(number: int) -> GgmlType:
    return BY_NUMBER[number]


def _plain(name: str, number: int, dtype: DType) -> GgmlType:
    BY_NUMBER[number] = BY_DTYPE[dtype] = GgmlType(name, number, 1, dtype.itemsize, dtype)
    return BY_NUMBER[number]


def _blocks(name: str, number: int, block: int, size: int, layout: BlockLayout | None = None) -> GgmlType:
    BY_NUMBER[number] = GgmlType(name, number, block, size, layout=layout)
    return BY_NUMBER[number]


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


_SIGNED_BYTES = np.arange(256).astype(np.int8)
_ADDED = (-1,)  # A block of 32 stores its minimum, where a K type stores what to take off.
_SCALE_FIRST = _half(0, SCALE)
_BOTH_FIRST = [*_SCALE_FIRST, *_half(2, MINIMUM)]

_Q4_0 = BlockLayout([*_SCALE_FIRST, *_plane(2, 32, 4, 16)], range(-8, 8))
_Q4_1 = BlockLayout([*_BOTH_FIRST, *_plane(4, 32, 4, 16)], range(16), sub_minimums=_ADDED)
_Q5_0 = BlockLayout([*_SCALE_FIRST, *_plane(2, 32, 1, 1, shift=4), *_plane(6, 32, 4, 16)], range(-16, 16))
_Q5_1 = BlockLayout([*_BOTH_FIRST, *_plane(4, 32, 1, 1, shift=4), *_plane(8, 32, 4, 16)], range(32), 32, (1,), _ADDED)
_Q8_0 = BlockLayout([*_SCALE_FIRST, *_plane(2, 32, 8, 32)], _SIGNED_BYTES)
_IQ4_NL = BlockLayout(_Q4_0.strips, IQ4_LEVELS)
_MXFP4 = BlockLayout(
    [*_plane(0, 1, 8, 1, field=SUB_SCALES), *_plane(1, 32, 4, 16)],
    codes=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    sub_scales=2.0 ** np.arange(-128, 128),
)
_Q2_K = BlockLayout(
    [*_plane(0, 32, 4, 16, field=SUB_SCALES), *_plane(16, 256, 2, 32), *_half(80, SCALE), *_half(82, MINIMUM)],
    codes=range(4),
    sub_block=16,
    sub_scales=range(16),
    sub_minimums=range(16),
)
_Q3_K = BlockLayout(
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
_Q4_K = BlockLayout(
    [*_BOTH_FIRST, *_six_bit_steps(4), *_plane(16, 256, 4, 32)],
    codes=range(16),
    sub_scales=range(64),
    sub_minimums=range(64),
)
_Q5_K = BlockLayout(
    [*_BOTH_FIRST, *_six_bit_steps(4), *_plane(16, 256, 1, 32, shift=4), *_plane(48, 256, 4, 32)],
    codes=range(32),
    sub_scales=range(64),
    sub_minimums=range(64),
)
_Q6_K = BlockLayout(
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
_IQ4_XS = BlockLayout(
    [
        *_SCALE_FIRST,
        *_plane(2, 8, 2, 1, shift=4, field=SUB_SCALES),
        *_plane(4, 8, 4, 1, field=SUB_SCALES),
        *_plane(8, 256, 4, 16),
    ],
    codes=IQ4_LEVELS,
    sub_scales=range(-32, 32),
)

F32 = _plain("f32", 0, FLOAT32)
F16 = _plain("f16", 1, FLOAT16)
BF16 = _plain("bf16", 30, BFLOAT16)
Q4_0 = _blocks("q4_0", 2, 32, 18, _Q4_0)
Q4_1 = _blocks("q4_1", 3, 32, 20, _Q4_1)
Q5_0 = _blocks("q5_0", 6, 32, 22, _Q5_0)
Q5_1 = _blocks("q5_1", 7, 32, 24, _Q5_1)
Q8_0 = _blocks("q8_0", 8, 32, 34, _Q8_0)
Q2_K = _blocks("q2_k", 10, 256, 84, _Q2_K)
Q3_K = _blocks("q3_k", 11, 256, 110, _Q3_K)
Q4_K = _blocks("q4_k", 12, 256, 144, _Q4_K)
Q5_K = _blocks("q5_k", 13, 256, 176, _Q5_K)
Q6_K = _blocks("q6_k", 14, 256, 210, _Q6_K)
IQ4_NL = _blocks("iq4_nl", 20, 32, 18, _IQ4_NL)
IQ4_XS = _blocks("iq4_xs", 23, 256, 136, _IQ4_XS)
MXFP4 = _blocks("mxfp4", 39, 32, 17, _MXFP4)

# These can be listed and copied, but not decoded.
_plain("i8", 24, INT8)
_plain("i16", 25, INT16)
_plain("i32", 26, INT32)
_plain("i64", 27, INT64)
_plain("f64", 28, FLOAT64)
_blocks("q8_k", 15, 256, 292)
_blocks("iq2_xxs", 16, 256, 66)
_blocks("iq2_xs", 17, 256, 74)
_blocks("iq3_xxs", 18, 256, 98)
_blocks("iq1_s", 19, 256, 50)
_blocks("iq3_s", 21, 256, 110)
_blocks("iq2_s", 22, 256, 82)
_blocks("iq1_m", 29, 256, 56)
_blocks("tq1_0", 34, 256, 54)
_blocks("tq2_0", 35, 256, 66)
_blocks("nvfp4", 40, 64, 36)
_blocks("q1_0", 41, 128, 18)
