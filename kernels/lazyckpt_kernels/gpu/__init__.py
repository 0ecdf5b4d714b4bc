"""Triton twins of the CPU kernels. Call them through `kernel`; importing this module imports neither torch nor Triton.

A twin takes the CPU kernel's arguments, with torch tensors for arrays, and queues its work on the current stream.
It writes the same bits, except for the sign and payload of a NaN, which hardware does not carry through arithmetic.
"""

import functools
import importlib
from collections.abc import Callable
from typing import cast

TWINS = frozenset(
    {
        "dense.cast",
        "fp8.decode",
        "fp8.encode_blocks",
        "fp8.encode_rows",
        "fp8.encode_rows_multiplied",
    }
)


@functools.cache
def kernel(name: str) -> Callable[..., None]:
    """The launcher called `family.function`."""
    family, _, function = name.partition(".")
    return cast(Callable[..., None], getattr(importlib.import_module(f"{__name__}.{family}"), function))
