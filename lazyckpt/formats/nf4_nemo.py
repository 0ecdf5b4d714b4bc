"""The NF4 round trip of NeMo's QLoRA, which is ModelOpt's on the CPU. Every step is rounded to bfloat16."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats import nf4
from lazyckpt.formats.base import Quantized, Scheme, Weight
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, volume
from lazyckpt.graph.views import reshape
from lazyckpt.model import Component

_BLOCK = 64


@functools.cache
def _bounds_and_table() -> tuple[HostArray, HostArray]:
    """ModelOpt takes the first entry whose rounded distance is least. A bound is the last value before each change."""
    table = BFLOAT16.round(nf4.TABLES["nf4"].round(4))
    magnitudes = (np.arange(0x3C00, 0x3F81, dtype=np.uint32) << 16).view(np.float32)  # From 2^-7 to 1.
    values = np.concatenate([-magnitudes[::-1], magnitudes])
    codes = np.abs(BFLOAT16.round(values[:, None] - table)).argmin(axis=1)
    return values[np.flatnonzero(np.diff(codes))], table


class _MeanScale(nf4.MeanScale):
    __slots__ = ()

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        return BFLOAT16.round(super().reduce(values))


class _RoundTrip(Node):
    """Each row is one flattened matrix."""

    __slots__ = ("means", "name", "source")
    kernels = ("nf4.block_maxima", "nf4.round_trip")

    def __init__(self, source: Node, name: str) -> None:
        self.source, self.name, self.shape, self.dtype = source, name, source.shape, BFLOAT16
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
        absmax, out = nf4.block_maxima(weight, _BLOCK, self.name, device), device.empty(extents(region), BFLOAT16)
        device.run("nf4.round_trip", weight, _BLOCK, absmax, means, *map(device.upload, _bounds_and_table()), out)
        return out


@dataclass(frozen=True)
class NemoNF4(Scheme):
    """It has no stored form. In a stack of layers or experts, each matrix is quantized alone."""

    name = "nf4-nemo"

    def obstacle(self, weight: Weight) -> str | None:
        return None

    def loader_obstacle(self, weight: Weight) -> str | None:
        return None  # `configure` refuses the whole request.

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        for name, node, *_ in weights:
            matrices = (math.prod(node.shape[:-2]), math.prod(node.shape[-2:]))
            rounded = reshape(_RoundTrip(reshape(cast(node, BFLOAT16, name), matrices), name), node.shape)
            yield Quantized(name, node.shape, self.name, {}, partial(cast, rounded, name=name))

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        raise RefusedError(
            f"{self.name} has no stored form. Use fake_quantize (--fake-quantize {self.name}) for its dense "
            "round trip, or quantize to nf4, which is bitsandbytes' format."
        )


SCHEMES = (NemoNF4,)
