"""Conversions between element types."""

from collections.abc import Hashable, Sequence

import numpy as np

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import E4M3, FLOAT32, FLOAT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.views import Unary
from lazyckpt.hazards import Hazard, Risk


class Cast(Unary):
    """A lazy dtype cast. It rounds to nearest even, as torch does, and records a hazard if a value overflows."""

    __slots__ = ("name",)
    kernels = ("dense.cast",)

    def __init__(self, source: Node, dtype: DType, name: str) -> None:
        super().__init__(source, dtype=dtype)
        self.name = name

    @property
    def grain(self) -> Shape:
        return self.source.grain

    @property
    def defining_arguments(self) -> Hashable:
        return self.name

    @property
    def overflow(self) -> Hazard:
        cause = f"{self.name} has values too large for {self.dtype}, which would become infinite."
        return Hazard(Risk.OVERFLOW, cause, "Choose a dtype with a wider range.")

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        overflowed = device.flag(self.overflow)
        device.run("dense.cast", arrays[0].reshape(-1), out.reshape(-1), overflowed)
        return out


class _RareCast(Cast):
    """A cast to float32 or float64 with NumPy, from a type that has no kernel."""

    __slots__ = ()
    kernels = ()  # type: ignore[assignment]
    host_only = True

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        values = arrays[0].view(self.source.dtype.numpy)
        with np.errstate(all="ignore"):
            np.copyto(out, values, casting="unsafe")
        if self.source.dtype is FLOAT64 and np.count_nonzero(np.isinf(out)) > np.count_nonzero(np.isinf(values)):
            device.flag(self.overflow)[0] = 1
        return out


def cast(node: Node, dtype: DType, name: str) -> Node:
    """Lazily casts a tensor to bfloat16, float16, float32 or float64. `name` is for the message about an overflow."""
    if node.dtype is dtype:
        return node
    if dtype is FLOAT64:
        return _RareCast(node, dtype, name)
    if node.dtype not in (*KERNEL_FLOATS, E4M3):
        return cast(_RareCast(node, FLOAT32, name), dtype, name)
    return Cast(node, dtype, name)
