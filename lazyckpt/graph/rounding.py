"""Stochastic rounding to 16 bits, which keeps on average a change that is smaller than a step of the type."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.cast import Cast, cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, Shape, extents, run_starts, volume
from lazyckpt.graph.views import Unary

SHORT_FLOATS = (BFLOAT16, FLOAT16)
"""The 16-bit float types, to which a float32 result has to be rounded."""


class Dither(NamedTuple):
    """A tensor's rounding mode: to nearest, or stochastic with two keys that seed the random numbers."""

    is_stochastic: bool = False
    first_key: int = 0
    second_key: int = 0

    def derived(self, label: str) -> "Dither":
        """Derives the same rounding mode with new seeds from `label`, for an independent random stream."""
        if not self.is_stochastic:
            return self
        text = f"{self.first_key} {self.second_key} {label}".encode(errors="surrogatepass")
        first_key, second_key = struct.unpack_from("<II", hashlib.sha256(text).digest())
        return Dither(is_stochastic=True, first_key=first_key, second_key=second_key)

    def upload(self, device: Device) -> Array:
        """Puts the rounding mode and keys on the device, as the kernels' argument `dither`."""
        return device.upload(np.array(self, np.int64))


NEAREST = Dither()


def starts_bytes(region: Region) -> int:
    """The memory for one int64 offset for each row of a region, which stochastic rounding needs to seed itself."""
    return volume(region[:-1]) * INT64.itemsize


class _Rounded(Cast):
    """A lazy cast to a 16-bit float type with stochastic rounding."""

    __slots__ = ("dither",)
    kernels = ("dense.round_runs",)

    def __init__(self, source: Node, dtype: DType, name: str, dither: Dither) -> None:
        super().__init__(source, dtype, name)
        self.dither = dither

    @property
    def defining_arguments(self) -> None:
        return None  # Unlike a plain cast's, its values depend on the draws.

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + starts_bytes(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        starts = run_starts(region, self.shape)
        out = device.empty(extents(region), self.dtype)
        source, target = (array.reshape(len(starts), -1) for array in (arrays[0], out))
        overflowed = device.flag(self.overflow)
        device.run("dense.round_runs", source, self.dither.upload(device), device.upload(starts), target, overflowed)
        return out


def rounded(node: Node, dtype: DType, name: str, dither: Dither) -> Node:
    """Lazily casts a tensor to `dtype`, with stochastic rounding if that is a 16-bit float and `dither` asks for it."""
    if node.dtype is dtype or dtype not in SHORT_FLOATS or not dither.is_stochastic:
        return cast(node, dtype, name)
    return _Rounded(node if node.dtype in KERNEL_FLOATS else cast(node, FLOAT32, name), dtype, name, dither)


class Updated(Unary):
    """A merged weight that remembers its value before the merge, so a later step can measure what is lost."""

    __slots__ = ("before",)

    def __init__(self, source: Node, before: Node) -> None:
        super().__init__(source)
        self.before: Node = before.before if isinstance(before, Updated) else before

    @property
    def grain(self) -> Shape:
        return self.source.grain

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return arrays[0]


def updated(node: Node, before: Node) -> Node:
    """Tags a merged weight with its value `before` the merge, if both are float tensors of one shape and 2+ axes."""
    is_comparable = node.shape == before.shape and node.dtype in KERNEL_FLOATS and before.dtype in KERNEL_FLOATS
    return Updated(node, before) if is_comparable and len(node.shape) > 1 else node
