"""NF4: four-bit indices into a table, with each block's largest magnitude as its scale.

The table and the quantizing of the scales are those of QLoRA, https://arxiv.org/abs/2305.14314, as bitsandbytes
computes them on a CPU. Blocks run through a flattened weight, so they may cross its rows.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lazyckpt.formats.codecs.nodes import Decoder, Encoder, flat, not_finite
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, UINT8, DType
from lazyckpt.graph.node import Need, Node, PartSpec, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, volume
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import Unary, reshape
from lazyckpt.model.weights import Codec, Dense, Parts, Quantized

GROUP = 256
"""In double quantization, the number of blocks whose scales share one scale."""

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
    """The 256-entry lookup table with which bitsandbytes' double quantization stores block scales in a byte."""
    values = [0.0, 1.0]
    for decade in range(7):
        # As torch's linspace does it: from the nearer end, with one rounding.
        count = 2**decade
        low = float(np.float32(0.1))
        step = float(np.float32(1 - low) / np.float32(count))
        edges = [low + step * at if at < (count + 1) // 2 else 1 - step * (count - at) for at in range(count + 1)]
        magnitudes = np.float32(10.0 ** (decade - 6)) * _midpoints(np.array(edges, np.float32))
        values += [*magnitudes, *-magnitudes]
    return np.array(sorted(values), np.float32)


@functools.cache
def _scale_bins() -> HostArray:
    """The code that bitsandbytes gives each scale in double quantization.

    bitsandbytes' CPU code rounds a scale to one of 65,536 steps first, so it can miss the nearest value.
    """
    steps = np.arange(0, 2 << 16, 2, dtype=np.float32) / np.float32(65535) - 1
    return np.searchsorted(_midpoints(scale_table()), steps).astype(np.uint8)


@dataclass(frozen=True)
class Nf4(Codec):
    """bitsandbytes' 4-bit quantization. A weight is stored as uint8 codes and an absmax scale for each block.

    With `group` (double quantization), the scales are 8-bit codes too. Three more tensors then decode them: a scale for
    each group of scales, a lookup table, and an offset.
    """

    block: int
    group: int = 0
    """The blocks whose scales share a scale; 0 without double quantization. Encoding needs it to be `GROUP`."""
    table: str = "nf4"
    """A key of `TABLES`. Encoding needs it to be `nf4`."""

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        """Decodes the weight, rounding to the dtype that it had before it was quantized, as bitsandbytes does."""
        codes, scales, *nested = weight.parts
        if self.group:
            nested = [cast(flattened(part), FLOAT32, weight.name) for part in nested]
            scales = _DecodeScales(flattened(scales), nested, self.group)
        scales = cast(scales, FLOAT32, weight.name)
        sheet = _Decode(self, codes, scales, _sheet(weight.shape, self.block), weight.dtype or FLOAT32)
        return cast(reshape(sheet, weight.shape), dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        table = constant(scale_table(), FLOAT32)
        for weight in weights:
            sheet = self.encoder_view(weight.node)
            if self.group:
                encoder = _EncodeTwice(weight.name, sheet, self.block)
                yield *encoder.parts(), table, encoder.offset
            else:
                yield tuple(_Encode(weight.name, sheet, self.block).parts())

    def encoder_view(self, node: Node) -> Node:
        if self.group:
            return reshape(node, (1, math.prod(node.shape)))
        return reshape(node, _sheet(node.shape, self.block))


def flattened(node: Node) -> Node:
    """Reshapes a lazy tensor to one dimension."""
    return reshape(node, (math.prod(node.shape),))


def _sheet(shape: Shape, block: int) -> Shape:
    """The 2-D shape in which a weight is NF4-encoded: its own rows if they hold whole blocks, else one long row."""
    size = math.prod(shape)
    if shape[-1] % block:
        return 1, size
    return size // shape[-1], shape[-1]


def block_maxima(rows: Array, block: int, name: str, device: Device) -> Array:
    """The largest magnitude in each block of each row. Refuses NaN and infinity."""
    absmax = device.empty((rows.shape[0], ceil_div(rows.shape[1], block)), FLOAT32)
    device.run("nf4.block_maxima", rows, block, absmax, device.flag(not_finite(name)))
    return absmax


class _SumsOfMaxima(Unary):
    """A graph node that sums NF4 blocks' absmax values in groups, as a first step towards their mean."""

    __slots__ = ("block", "name", "rounds", "span")
    kernels = ("nf4.block_maxima", "nf4.sum_groups")

    def __init__(self, rows: Node, block: int, name: str) -> None:
        self.block = block
        self.name = name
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
    """A lazy tensor of the mean absmax of each row's NF4 blocks, which double quantization subtracts from them.

    The count of blocks is rounded up to a multiple of `padding`, as if the row were padded with zeros.
    """

    __slots__ = ("count", "sums")

    def __init__(self, rows: Node, block: int, name: str, padding: int = 1) -> None:
        self.sums = _SumsOfMaxima(rows, block, name)
        self.shape = rows.shape[:1]
        self.dtype = FLOAT32
        self.count = ceil_div(rows.shape[1], block * padding) * padding

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.sums,)

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        return np.array([math.fsum(row) / self.count for row in values[0]], np.float32)


class _Encode(Encoder):
    """Encodes to NF4 codes, with each block's largest magnitude as its scale."""

    __slots__ = ("block",)
    kernels: ClassVar[tuple[str, ...]] = ("nf4.encode",)

    def __init__(self, name: str, sheet: Node, block: int) -> None:
        super().__init__(name, sheet)
        self.block = block

    @property
    def grain(self) -> Shape:
        return 1, self.block

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return PartSpec(UINT8, (1, 2)), PartSpec(FLOAT32, (1, self.block))

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        bounds = device.upload(_BOUNDS)
        device.run("nf4.encode", *flat(*inputs), self.block, bounds, *flat(*outputs), self.invalid(device))


class _EncodeTwice(_Encode):
    """Encodes to NF4 with double quantization, in which the block scales are themselves quantized to 8 bits."""

    __slots__ = ("offset",)
    kernels = ("nf4.encode", "nf4.encode_scales")

    def __init__(self, name: str, row: Node, block: int) -> None:
        super().__init__(name, row, block)
        self.offset = MeanScale(row, block, name)

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.offset

    @property
    def grain(self) -> Shape:
        return 1, self.block * GROUP

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return PartSpec(UINT8, (1, 2)), PartSpec(UINT8, (1, self.block)), PartSpec(FLOAT32, self.grain)

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.source, region), (self.offset, ((0, 1),))

    def scratch(self, region: Region) -> int:
        maxima = ceil_div(volume(region), self.block) * FLOAT32.itemsize
        return super().scratch(region) + maxima + _scale_bins().nbytes

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        weight, offset = inputs
        codes, scales, nested = outputs
        maxima = device.empty((scales.shape[1],), FLOAT32)
        super().fill(device, [weight], [codes, maxima])
        bins = device.upload(_scale_bins())
        device.run("nf4.encode_scales", maxima, offset, bins, *flat(scales, nested))


class _DecodeScales(Decoder):
    """Decodes NF4's double-quantized block scales back to float32. All its inputs are 1-D."""

    __slots__ = ("group",)
    kernels = ("nf4.decode_scales",)

    def __init__(self, codes: Node, nested: Sequence[Node], group: int) -> None:
        super().__init__((codes, *nested), codes.shape, FLOAT32)
        self.group = group

    @property
    def grain(self) -> Shape:
        return (self.group,)

    @property
    def blocks(self) -> Sequence[Shape | None]:
        return (1,), self.grain, None, None

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        codes, scales, table, offset = parts
        device.run("nf4.decode_scales", codes, table, scales, self.group, offset, out)


class _Decode(Decoder):
    __slots__ = ("codec",)
    kernels = ("nf4.decode",)

    def __init__(self, codec: Nf4, codes: Node, scales: Node, sheet: Shape, dtype: DType) -> None:
        rows, columns = sheet
        codes = reshape(codes, (rows, ceil_div(columns, 2)))
        scales = reshape(scales, (rows, ceil_div(columns, codec.block)))
        super().__init__((codes, scales), sheet, dtype)
        self.codec = codec

    @property
    def grain(self) -> Shape:
        return 1, self.codec.block

    @property
    def blocks(self) -> Sequence[Shape]:
        return (1, 2), self.grain

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        table = device.upload(TABLES[self.codec.table])
        device.run("nf4.decode", *flat(*parts), self.codec.block, table, out.reshape(-1))
