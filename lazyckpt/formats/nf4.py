"""NF4's tables and nodes, which bitsandbytes' layout and NeMo's round trip share.

Blocks run through a flattened weight, so they may cross its rows.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import ClassVar

import numpy as np

from lazyckpt.formats.base import not_finite
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, UINT8, DType
from lazyckpt.graph.node import Joint, Need, Node, Output, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, coarsen, extents, volume
from lazyckpt.graph.views import Unary, reshape

GROUP = 256
"""The blocks whose scales are quantized together."""

# The shortest decimals that give each float32.
_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_FP4_MAGNITUDES = (1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
TABLES = {
    "nf4": np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE], np.float32),
    "fp4": np.array([0, *_FP4_MAGNITUDES, 0, *np.negative(_FP4_MAGNITUDES)], np.float32),
}

_MOST_SUMS = 1 << 18


def _midpoints(table: HostArray) -> HostArray:
    return np.asarray((table[:-1] + table[1:]) / 2)


_BOUNDS = _midpoints(TABLES["nf4"])


@functools.cache
def scale_table() -> HostArray:
    """The 256 values of a quantized scale: 0, 1, and either sign of 1, 2, ... 64 even steps in seven decades."""
    values = [0.0, 1.0]
    for decade in range(7):
        # As torch's linspace does it: from the nearer end, with one rounding.
        count, low = 2**decade, float(np.float32(0.1))
        step = float(np.float32(1 - low) / np.float32(count))
        edges = [low + step * at if at < (count + 1) // 2 else 1 - step * (count - at) for at in range(count + 1)]
        magnitudes = np.float32(10.0 ** (decade - 6)) * _midpoints(np.array(edges, np.float32))
        values += [*magnitudes, *-magnitudes]
    return np.array(sorted(values), np.float32)


@functools.cache
def _scale_bins() -> HostArray:
    """bitsandbytes' CPU code rounds a scale to one of 65,536 steps first, so it can miss the nearest value."""
    steps = np.arange(0, 2 << 16, 2, dtype=np.float32) / np.float32(65535) - 1
    return np.searchsorted(_midpoints(scale_table()), steps).astype(np.uint8)


def block_maxima(rows: Array, block: int, name: str, device: Device) -> Array:
    absmax = device.empty((rows.shape[0], ceil_div(rows.shape[1], block)), FLOAT32)
    device.run("nf4.block_maxima", rows, block, absmax, device.flag(not_finite(name)))
    return absmax


class _SumsOfMaxima(Unary):
    """Partial sums of the blocks' largest magnitudes. A vast tensor's are summed twice, to keep them few."""

    __slots__ = ("block", "name", "rounds", "span")
    kernels = ("nf4.block_maxima", "nf4.sum_groups")

    def __init__(self, rows: Node, block: int, name: str) -> None:
        self.block, self.name = block, name
        self.rounds = 1 if math.prod(rows.shape) <= block * GROUP * _MOST_SUMS else 2
        self.span: int = block * GROUP**self.rounds
        super().__init__(rows, (rows.shape[0], ceil_div(rows.shape[1], self.span)), FLOAT64)

    @property
    def variant(self) -> Hashable:
        return self.span

    def needs(self, region: Region) -> Sequence[Need]:
        rows, (start, stop) = region
        return [(self.source, (rows, (start * self.span, min(stop * self.span, self.source.shape[1]))))]

    def scratch(self, region: Region) -> int:
        return 5 * volume(self.needs(region)[0][1]) // self.block + 20 * volume(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        values = block_maxima(arrays[0], self.block, self.name, device)
        for _ in range(self.rounds):
            sums = device.empty((values.shape[0], ceil_div(values.shape[1], GROUP)), FLOAT64)
            device.run("nf4.sum_groups", values, sums)
            values = sums
        return values


class MeanScale(Statistic):
    """For each row, the mean of its blocks' largest magnitudes, padded with zeros to a multiple of `padding`."""

    __slots__ = ("count", "sums")

    def __init__(self, rows: Node, block: int, name: str, padding: int = 1) -> None:
        self.sums, self.shape, self.dtype = _SumsOfMaxima(rows, block, name), rows.shape[:1], FLOAT32
        self.count = ceil_div(rows.shape[1], block * padding) * padding

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.sums,)

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        return np.array([math.fsum(row) / self.count for row in values[0]], np.float32)


def _sheet(shape: Shape, block: int) -> Shape:
    """Rows that hold whole blocks, so that columns can be computed alone; failing that, one long row."""
    size = math.prod(shape)
    return (1, size) if shape[-1] % block else (size // shape[-1], shape[-1])


class Encode(Joint):
    """Codes, and each block's largest magnitude."""

    __slots__ = ("block", "name", "source")
    kernels: ClassVar[tuple[str, ...]] = ("nf4.encode",)

    def __init__(self, source: Node, block: int, name: str) -> None:
        self.shape = _sheet(source.shape, block)
        self.source, self.block, self.name = reshape(source, self.shape), block, name

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    @property
    def grain(self) -> Shape:
        return 1, self.block

    @property
    def outputs(self) -> Sequence[Output]:
        return Output(UINT8, (1, 2)), Output(FLOAT32, (1, self.block))

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, absmax = self.allocate(region, device)
        self._encode(arrays[0], codes, absmax, device)
        return codes, absmax

    def _encode(self, weight: Array, codes: Array, absmax: Array, device: Device) -> None:
        weight, codes, absmax = (array.reshape(-1) for array in (weight, codes, absmax))
        invalid = device.flag(not_finite(self.name))
        device.run("nf4.encode", weight, self.block, device.upload(_BOUNDS), codes, absmax, invalid)


class EncodeTwice(Encode):
    """Codes, a code for each block's scale less `offset`, and a scale for each group of those."""

    __slots__ = ("offset",)
    kernels = ("nf4.encode", "nf4.encode_scales")

    def __init__(self, source: Node, block: int, name: str) -> None:
        super().__init__(reshape(source, (math.prod(source.shape),)), block, name)
        self.offset = MeanScale(self.source, block, name)

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.offset

    @property
    def grain(self) -> Shape:
        return 1, self.block * GROUP

    @property
    def outputs(self) -> Sequence[Output]:
        return Output(UINT8, (1, 2)), Output(UINT8, (1, self.block)), Output(FLOAT32, self.grain)

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.source, region), (self.offset, ((0, 1),))

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + 4 * ceil_div(volume(region), self.block) + (1 << 16)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales, nested = self.allocate(region, device)
        absmax, bins = device.empty((scales.shape[1],), FLOAT32), device.upload(_scale_bins())
        self._encode(arrays[0], codes, absmax, device)
        device.run("nf4.encode_scales", absmax, arrays[1], bins, scales.reshape(-1), nested.reshape(-1))
        return codes, scales, nested


class DecodeScales(Node):
    """Undoes double quantization. Every input is 1-D."""

    __slots__ = ("codes", "group", "nested", "offset", "table")
    kernels = ("nf4.decode_scales",)

    def __init__(self, codes: Node, table: Node, nested: Node, group: int, offset: Node) -> None:
        self.codes, self.table, self.nested, self.group, self.offset = codes, table, nested, group, offset
        self.shape, self.dtype = codes.shape, FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.codes, self.table, self.nested, self.offset

    @property
    def grain(self) -> Shape:
        return (self.group,)

    def needs(self, region: Region) -> Sequence[Need]:
        return list(zip(self.inputs, (region, ((0, 256),), coarsen(region, self.grain), ((0, 1),)), strict=True))

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        device.run("nf4.decode_scales", *arrays[:3], self.group, arrays[3], out)
        return out


class _Decode(Node):
    __slots__ = ("absmax", "block", "codes", "kind")
    kernels = ("nf4.decode",)

    def __init__(self, codes: Node, absmax: Node, block: int, kind: str, sheet: Shape, dtype: DType) -> None:
        rows, columns = self.shape = sheet
        self.codes = reshape(codes, (rows, ceil_div(columns, 2)))
        self.absmax = reshape(absmax, (rows, ceil_div(columns, block)))
        self.block, self.kind, self.dtype = block, kind, dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.codes, self.absmax

    @property
    def grain(self) -> Shape:
        return 1, self.block

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.codes, coarsen(region, (1, 2))), (self.absmax, coarsen(region, self.grain))

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        codes, absmax, target = (array.reshape(-1) for array in (*arrays, out))
        device.run("nf4.decode", codes, absmax, self.block, device.upload(TABLES[self.kind]), target)
        return out


def decode(codes: Node, absmax: Node, block: int, kind: str, shape: Shape, dtype: DType) -> Node:
    """From uint8 and float32 of any shape, to one of the kernels' float types."""
    return reshape(_Decode(codes, absmax, block, kind, _sheet(shape, block), dtype), shape)
