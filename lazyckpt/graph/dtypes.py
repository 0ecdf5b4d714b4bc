"""Element types. Narrow floats travel as integers, which every backend can move without changing them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyckpt.errors import RefusedError


@dataclass(frozen=True, eq=False)
class DType:
    """An element type, with its names in torch and safetensors."""

    name: str
    """The type's name in torch, such as `bfloat16`."""
    code: str
    """The type's name in safetensors, such as `BF16`."""
    carrier: np.dtype[Any]
    """The NumPy type of the arrays that hold this type's bits: an integer type for a narrow float."""
    itemsize: int

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that users see. Packed pairs of 4-bit floats have none, and appear as bytes."""
        if self is FLOAT4_PAIR:
            return self.carrier
        if not self.name.startswith(("bfloat", "float8")):
            return np.dtype(self.name)
        import ml_dtypes  # Slower to import than NumPy itself, so the common jobs do without.

        scalar: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar)

    def round(self, values: np.ndarray[Any, Any]) -> np.ndarray[Any, np.dtype[np.float32]]:
        """Rounds float32 values other than NaN to this type's precision, and keeps them as float32."""
        if self is not BFLOAT16:
            return values.astype(self.numpy).astype(np.float32)
        bits = values.view(np.uint32)
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)


BY_CODE: dict[str, DType] = {}


def _define(name: str, code: str, carrier: str | None = None) -> DType:
    held_as = np.dtype(carrier or name)
    BY_CODE[code] = DType(name, code, held_as, held_as.itemsize)
    return BY_CODE[code]


BFLOAT16 = _define("bfloat16", "BF16", "uint16")
FLOAT16 = _define("float16", "F16", "int16")
FLOAT32 = _define("float32", "F32")
FLOAT64 = _define("float64", "F64")
E4M3 = _define("float8_e4m3fn", "F8_E4M3", "uint8")
E5M2 = _define("float8_e5m2", "F8_E5M2", "uint8")
E4M3_FNUZ = _define("float8_e4m3fnuz", "F8_E4M3FNUZ", "uint8")
E5M2_FNUZ = _define("float8_e5m2fnuz", "F8_E5M2FNUZ", "uint8")
E8M0 = _define("float8_e8m0fnu", "F8_E8M0", "uint8")
FLOAT4_PAIR = _define("float4_e2m1fn_x2", "F4", "uint8")
BOOL = _define("bool", "BOOL", "uint8")
UINT8 = _define("uint8", "U8")
INT8 = _define("int8", "I8")
UINT16 = _define("uint16", "U16")
INT16 = _define("int16", "I16")
UINT32 = _define("uint32", "U32")
INT32 = _define("int32", "I32")
UINT64 = _define("uint64", "U64")
INT64 = _define("int64", "I64")
COMPLEX64 = _define("complex64", "C64")

KERNEL_FLOATS = (BFLOAT16, FLOAT16, FLOAT32)
DENSE_FLOATS = (*KERNEL_FLOATS, FLOAT64)
BYTE_FLOATS = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)

_SPELLINGS = {spelling: dtype for dtype in BY_CODE.values() for spelling in (dtype.name, dtype.code.lower())}
_SPELLINGS |= {"fp16": FLOAT16, "half": FLOAT16, "fp32": FLOAT32, "float": FLOAT32, "fp64": FLOAT64}
_SPELLINGS |= {"double": FLOAT64, "fp8": E4M3}


def find_dtype(value: object) -> DType | None:
    """Looks a type up by `bf16`, `bfloat16`, `torch.bfloat16`, or torch's or NumPy's own object."""
    spelling = value.__name__ if isinstance(value, type) else str(value)
    return _SPELLINGS.get(spelling.strip().lower().removeprefix("torch."))


def parse_dtype(value: object) -> DType:
    if dtype := find_dtype(value):
        return dtype
    raise RefusedError(f"Unknown dtype {value!r}. Choose bfloat16, float16, float32 or float64.")


def parse_float_dtype(value: object) -> DType:
    dtype = parse_dtype(value)
    if dtype not in DENSE_FLOATS:
        raise RefusedError(
            f"Expected bfloat16, float16, float32 or float64, found {dtype}. Narrower types need scales: use quantize."
        )
    return dtype
