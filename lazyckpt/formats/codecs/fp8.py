"""FP8: one-byte float codes, with a scale for each tensor, row or block.

The codes are those of "FP8 Formats for Deep Learning", https://arxiv.org/abs/2209.05433.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lazyckpt.formats.codecs.nodes import EPSILON, Decoder, Encoder, along_last, kernel_float
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import E4M3, E8M0, FLOAT32, KERNEL_FLOATS, UINT8, DType
from lazyckpt.graph.node import Node, PartSpec
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.views import reinterpret
from lazyckpt.model.weights import Codec, Dense, Parts, Quantized

Block: TypeAlias = tuple[int, int]


def as_block(value: Any) -> Block | None:
    """A block size as a pair of positive integers, or None if the value is no such pair."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return None
    if not all(type(size) is int and 0 < size < 1 << 31 for size in value):
        return None
    return value[0], value[1]


@dataclass(frozen=True)
class Fp8(Codec):
    """Quantizes weights to FP8 and back. A weight is stored as FP8 codes, and a scale per tensor, row or block."""

    block: Block | None = None
    """The rows and columns that one scale covers. None for a whole row."""
    divides: bool = False
    """Whether codes are divided by their scale, and not multiplied."""
    narrow: bool = False
    """Whether the product is rounded to the scales' type, as compressed-tensors does it."""
    power_of_two: bool = False
    """Whether encoding rounds each block's scale up to a power of two."""

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        codes, scales = weight.parts
        is_narrow = self.narrow and scales.dtype in KERNEL_FLOATS
        product_dtype = scales.dtype if is_narrow else kernel_float(dtype)
        if codes.dtype is not E4M3:
            codes = cast(codes, FLOAT32, weight.name)
        if scales.dtype is UINT8:
            scales = reinterpret(scales, E8M0)
        scales = cast(scales, FLOAT32, weight.name)
        block = self.block or (1, codes.shape[-1])
        return cast(_Decode(codes, scales, block, product_dtype, divides=self.divides), dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            yield tuple(self._encoder(weight).parts())

    def _encoder(self, weight: Dense) -> Encoder:
        if self.block:
            return _EncodeBlocks(weight, self.block, power_of_two=self.power_of_two)
        if self.divides:
            return _EncodeRowsMultiplied(weight.name, weight.node)
        return _EncodeRows(weight.name, weight.node)


class _Encode(Encoder):
    """Encodes to FP8, with a float32 scale for each row, or for each block if a subclass says so."""

    __slots__ = ()

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return PartSpec(E4M3, (1, 1)), PartSpec(FLOAT32, self.grain)


class _EncodeRows(_Encode):
    """Encodes to FP8, with a scale for each row in the weight's own dtype."""

    __slots__ = ()
    kernels = ("fp8.encode_rows",)

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return PartSpec(E4M3, (1, 1)), PartSpec(self.source.dtype, self.grain)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codes, scales = outputs
        epsilon = EPSILON[self.source.dtype]
        device.run("fp8.encode_rows", *inputs, epsilon, codes, scales.reshape(-1), self.invalid(device))


class _EncodeRowsMultiplied(_Encode):
    __slots__ = ()
    kernels = ("fp8.encode_rows_multiplied",)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codes, scales = outputs
        device.run("fp8.encode_rows_multiplied", *inputs, codes, scales.reshape(-1), self.invalid(device))


class _EncodeBlocks(_Encode):
    __slots__ = ("block", "power_of_two")
    kernels = ("fp8.encode_blocks",)

    def __init__(self, weight: Dense, block: Block, *, power_of_two: bool) -> None:
        super().__init__(weight.name, weight.node)
        self.block = block
        self.power_of_two = power_of_two

    @property
    def grain(self) -> Shape:
        return self.block

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("fp8.encode_blocks", *inputs, *self.block, self.power_of_two, *outputs, self.invalid(device))


class _Decode(Decoder):
    __slots__ = ("block", "divides")
    kernels = ("fp8.decode",)

    def __init__(self, codes: Node, scales: Node, block: Block, dtype: DType, *, divides: bool) -> None:
        super().__init__((codes, scales), codes.shape, dtype)
        self.block = block
        self.divides = divides

    @property
    def grain(self) -> Shape:
        codes, scales = self.parts
        *leading, columns = codes.grain
        if scales.shape[-1] > 1:
            columns = math.lcm(columns, self.block[1])
        return *leading, columns

    @property
    def variant(self) -> Hashable:
        return self.block

    @property
    def blocks(self) -> Sequence[Shape]:
        return along_last(self.shape, 1), along_last(self.shape, *self.block)

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        codes, scales, target = (array.reshape(-1, *array.shape[-2:]) for array in (*parts, out))
        first_row_in_block = region[-2][0] % self.block[0]
        device.run("fp8.decode", codes, scales, *self.block, first_row_in_block, self.divides, target)
