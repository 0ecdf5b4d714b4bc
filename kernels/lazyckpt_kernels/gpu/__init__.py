"""Triton twins of the CPU kernels. Call them through `kernel`; importing this module imports neither torch nor Triton.

A twin takes the CPU kernel's arguments, with torch tensors for arrays, and queues its work on the current stream.
It writes the same bits, except for the sign and payload of a NaN, which hardware does not carry through arithmetic.
"""

import functools
import importlib
from collections.abc import Callable
from typing import cast

_FAMILIES = {
    "dense": "cast round_runs",
    "fp4": "encode_mx decode_mx encode_mx_transposed decode_mx_transposed row_amax encode_nv decode_nv",
    "fp8": "encode_rows encode_rows_multiplied encode_blocks decode",
    "ggml_k": "encode_with_minimums encode_centred",
    "gptq": "round_tile",
    "integer": "encode pack_rows unpack_rows unpack_columns decode decode_indexed decode_interleaved",
    "lora": "merge normalize_rows column_squares scale_columns survival alignment",
    "nf4": "block_maxima sum_groups encode encode_scales decode_scales decode round_trip",
    "recode": "round_codes",
    "search": "integers nvfp4 mxfp4",
    "seeded": "uniform",
}
TWINS = frozenset(f"{family}.{function}" for family, functions in _FAMILIES.items() for function in functions.split())


@functools.cache
def kernel(name: str) -> Callable[..., None]:
    """The launcher called `family.function`."""
    family, _, function = name.partition(".")
    return cast(Callable[..., None], getattr(importlib.import_module(f"{__name__}.{family}"), function))
