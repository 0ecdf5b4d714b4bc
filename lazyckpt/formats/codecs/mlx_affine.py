"""MLX's affine format: unsigned codes of 2 to 8 bits, with a scale and a bias for each group along the last axis."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from lazyckpt.formats.codecs.nodes import Encoder, along_last, flat, kernel_float, ragged
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import UINT8, UINT32, DType
from lazyckpt.graph.node import Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape, coarsen, extents
from lazyckpt.model.weights import Codec, Dense, Parts, Quantized

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Affine(Codec):
    """MLX's affine codec. Its parts are the codes in uint32 words, the scales and the biases."""

    bits: int
    group: int

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        return cast(_Decode(self, weight, kernel_float(dtype)), dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            yield tuple(_Encode(self, weight).parts())

    def obstacle(self, shape: Shape) -> str | None:
        return ragged(shape[-1], self.group)


class _Encode(Encoder):
    __slots__ = ("codec",)
    kernels = ("affine.encode",)

    def __init__(self, codec: Affine, weight: Dense) -> None:
        super().__init__(weight.name, weight.node)
        self.codec = codec

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.codec.group)

    @property
    def variant(self) -> Hashable:
        return self.codec

    @property
    def outputs(self) -> Sequence[PartSpec]:
        codes = PartSpec(UINT32, along_last(self.shape, 32), along_last(self.shape, self.codec.bits))
        each_group = PartSpec(self.source.dtype, self.grain)
        return codes, each_group, each_group

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codes, scales, biases = outputs
        results = flat(device.reinterpret(codes, UINT8), scales, biases)
        device.run("affine.encode", *flat(*inputs), self.codec.bits, *results, self.invalid(device))


class _Decode(Node):
    __slots__ = ("codec", "parts")
    decodes = True
    kernels = ("affine.decode",)

    def __init__(self, codec: Affine, weight: Quantized, dtype: DType) -> None:
        self.codec = codec
        self.parts = weight.parts
        self.shape = weight.shape
        self.dtype = dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.parts

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.codec.group)

    @property
    def variant(self) -> Hashable:
        return self.codec

    def needs(self, region: Region) -> Sequence[Need]:
        codes, scales, biases = self.parts
        *rows, (start, stop) = region
        words = (*rows, (start * self.codec.bits // 32, stop * self.codec.bits // 32))
        groups = coarsen(region, self.grain)
        return (codes, words), (scales, groups), (biases, groups)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales, biases = arrays
        out = device.empty(extents(region), self.dtype)
        parts = flat(device.reinterpret(codes, UINT8), scales, biases)
        device.run("affine.decode", *parts, self.codec.bits, *flat(out))
        return out
