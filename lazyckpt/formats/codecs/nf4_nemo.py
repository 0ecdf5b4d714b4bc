"""The NF4 round trip of NeMo's QLoRA, which is ModelOpt's on the CPU. Every step is rounded to bfloat16."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lazyckpt.formats.codecs import nf4
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32, DType
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, volume
from lazyckpt.graph.views import Unary, reshape
from lazyckpt.model.weights import Codec, Dense, Parts, Quantized

_BLOCK = 64


@dataclass(frozen=True)
class NemoNf4(Codec):
    """A codec that quantizes each matrix to NF4 and back as NeMo does, and keeps only the dense result."""

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        return cast(weight.parts[0], dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            matrices = math.prod(weight.shape[:-2])
            rows = reshape(weight.decode(BFLOAT16), (matrices, math.prod(weight.shape[-2:])))
            yield (reshape(_RoundTrip(rows, weight.name), weight.shape),)

    def obstacle(self, shape: Shape) -> str | None:
        return None


@functools.cache
def _bounds_and_table() -> tuple[HostArray, HostArray]:
    """The thresholds at which ModelOpt's NF4 rounding moves to the next code, and NF4's 16 values in bfloat16.

    ModelOpt picks the first value whose distance, rounded to bfloat16, is least. So the thresholds are no midpoints.
    """
    table = BFLOAT16.round(nf4.TABLES["nf4"].round(4))
    magnitudes = (np.arange(0x3C00, 0x3F81, dtype=np.uint32) << 16).view(np.float32)  # From 2^-7 to 1.
    values = np.concatenate([-magnitudes[::-1], magnitudes])
    codes = np.abs(BFLOAT16.round(values[:, None] - table)).argmin(axis=1)
    return values[np.flatnonzero(np.diff(codes))], table


class _MeanScale(nf4.MeanScale):
    __slots__ = ()

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        return BFLOAT16.round(super().reduce(values))


class _RoundTrip(Unary):
    """Rounds through NF4 and back. Each row of its input is one flattened matrix."""

    __slots__ = ("means", "name")
    decodes = True
    kernels = ("nf4.block_maxima", "nf4.round_trip")

    def __init__(self, source: Node, name: str) -> None:
        super().__init__(source, dtype=BFLOAT16)
        self.name = name
        self.means = _MeanScale(source, _BLOCK, name, padding=nf4.GROUP)

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.means

    @property
    def grain(self) -> Shape:
        return 1, _BLOCK * nf4.GROUP

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.source, region), (self.means, region[:1])

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + (volume(region) // _BLOCK + volume(region[:1])) * FLOAT32.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        weight, means = arrays
        absmax = nf4.block_maxima(weight, _BLOCK, self.name, device)
        out = device.empty(extents(region), BFLOAT16)
        device.run("nf4.round_trip", weight, _BLOCK, absmax, means, *map(device.upload, _bounds_and_table()), out)
        return out
