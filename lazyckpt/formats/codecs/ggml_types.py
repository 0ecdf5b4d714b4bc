"""ggml's tensor types: their numbers and their sizes."""

from dataclasses import dataclass
from typing import Any

from lazyckpt.formats.codecs import ggml_layouts as layouts
from lazyckpt.formats.codecs.ggml_layouts import BlockLayout, CodebookLayout
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, DType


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
    layout: BlockLayout | CodebookLayout | None = None
    """The block layout of a quantized type that lazyckpt decodes."""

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


def _blocks(
    name: str, number: int, block: int, size: int, layout: BlockLayout | CodebookLayout | None = None
) -> GgmlType:
    BY_NUMBER[number] = GgmlType(name, number, block, size, layout=layout)
    return BY_NUMBER[number]


F32 = _plain("f32", 0, FLOAT32)
F16 = _plain("f16", 1, FLOAT16)
BF16 = _plain("bf16", 30, BFLOAT16)
Q4_0 = _blocks("q4_0", 2, 32, 18, layouts.Q4_0)
Q4_1 = _blocks("q4_1", 3, 32, 20, layouts.Q4_1)
Q5_0 = _blocks("q5_0", 6, 32, 22, layouts.Q5_0)
Q5_1 = _blocks("q5_1", 7, 32, 24, layouts.Q5_1)
Q8_0 = _blocks("q8_0", 8, 32, 34, layouts.Q8_0)
Q2_K = _blocks("q2_k", 10, 256, 84, layouts.Q2_K)
Q3_K = _blocks("q3_k", 11, 256, 110, layouts.Q3_K)
Q4_K = _blocks("q4_k", 12, 256, 144, layouts.Q4_K)
Q5_K = _blocks("q5_k", 13, 256, 176, layouts.Q5_K)
Q6_K = _blocks("q6_k", 14, 256, 210, layouts.Q6_K)
IQ4_NL = _blocks("iq4_nl", 20, 32, 18, layouts.IQ4_NL)
IQ4_XS = _blocks("iq4_xs", 23, 256, 136, layouts.IQ4_XS)
MXFP4 = _blocks("mxfp4", 39, 32, 17, layouts.MXFP4)
IQ1_S = _blocks("iq1_s", 19, 256, 50, layouts.IQ1_S)
IQ1_M = _blocks("iq1_m", 29, 256, 56, layouts.IQ1_M)
IQ2_XXS = _blocks("iq2_xxs", 16, 256, 66, layouts.IQ2_XXS)
IQ2_XS = _blocks("iq2_xs", 17, 256, 74, layouts.IQ2_XS)
IQ2_S = _blocks("iq2_s", 22, 256, 82, layouts.IQ2_S)
IQ3_XXS = _blocks("iq3_xxs", 18, 256, 98, layouts.IQ3_XXS)
IQ3_S = _blocks("iq3_s", 21, 256, 110, layouts.IQ3_S)

# These are decoded, but not written.
TQ1_0 = _blocks("tq1_0", 34, 256, 54, layouts.TQ1_0)
TQ2_0 = _blocks("tq2_0", 35, 256, 66, layouts.TQ2_0)
NVFP4 = _blocks("nvfp4", 40, 64, 36, layouts.NVFP4)
Q1_0 = _blocks("q1_0", 41, 128, 18, layouts.Q1_0)
Q2_0 = _blocks("q2_0", 42, 64, 18, layouts.Q2_0)

# These can be listed and copied, but not decoded.
_plain("i8", 24, INT8)
_plain("i16", 25, INT16)
_plain("i32", 26, INT32)
_plain("i64", 27, INT64)
_plain("f64", 28, FLOAT64)
_blocks("q8_k", 15, 256, 292)
