"""MLX's affine format: unsigned codes of 2 to 8 bits, with a scale and a bias for each group along the last axis."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from lazyckpt.formats.codecs.nodes import Decoder, GroupEncoder, along_last, flat, kernel_float, ragged
from lazyckpt.formats.codecs.search import Search
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import UINT8, UINT32, DType
from lazyckpt.graph.node import Need, Node, PartSpec
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.model.grids import FLOATS, Rounded, ScalarGrid, WeightGrid, candidates_with_offset, packed_bits, stored_as
from lazyckpt.model.weights import Capability, Codec, Dense, Importance, Parts, Quantized

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Affine(Codec):
    """MLX's affine quantization, `code * scale + bias` by groups. The codes are packed into uint32 words."""

    bits: int
    group: int

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        return cast(_Decode(self, weight, kernel_float(dtype)), dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            yield tuple(_Encode(self, weight.name, weight.node).parts())

    @property
    def capabilities(self) -> Capability:
        return Capability.SEARCH | Capability.SEARCH_WITHOUT_DATA | Capability.GPTQ

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        for nearest, importance in zip(self.encode(weights), importances, strict=True):
            yield _Search(nearest, importance, self).all_parts()

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        return [_AffineGrid(self.bits, self.group, weight.dtype)]

    def obstacle(self, shape: Shape) -> str | None:
        return ragged(shape[-1], self.group)


class _AffineGrid(ScalarGrid):
    """MLX's `code * scale + bias`, with the scale and the bias in the weight's own dtype."""

    def __init__(self, bits: int, group: int, dtype: DType) -> None:
        self._bits = bits
        self._dtype = dtype
        self.group = group
        self.levels = range(2**bits)
        self.offsets = FLOATS[dtype]
        self.steps = self.offsets._replace(lowest=self.offsets.least_spacing)
        self.candidates = candidates_with_offset(2**bits, group)

    def layout(self, columns: int) -> Sequence[tuple[int, DType]]:
        each_group = columns // self.group, self._dtype
        return (columns * self._bits // 32, UINT32), each_group, each_group

    def pack(self, rounded: Rounded) -> Sequence[HostArray]:
        codes = packed_bits(rounded.levels, self._bits).view(UINT32.carrier)
        return codes, stored_as(rounded.stored[..., 0], self._dtype), stored_as(-rounded.stored[..., 1], self._dtype)


class _Encode(GroupEncoder[Affine]):
    __slots__ = ()
    kernels = ("affine.encode",)

    @property
    def outputs(self) -> Sequence[PartSpec]:
        codes = PartSpec(UINT32, along_last(self.shape, 32), along_last(self.shape, self.codec.bits))
        each_group = PartSpec(self.source.dtype, self.grain)
        return codes, each_group, each_group

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codes, scales, biases = outputs
        results = flat(device.reinterpret(codes, UINT8), scales, biases)
        device.run("affine.encode", *flat(*inputs), self.codec.bits, *results, self.invalid(device))


class _Search(Search):
    __slots__ = ("codec",)
    kernels = ("mlx_search.affine",)

    def __init__(self, nearest: Parts, importance: Importance, codec: Affine) -> None:
        super().__init__(nearest, importance)
        self.codec = codec

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        arrays = (*inputs, device.reinterpret(outputs[0], UINT8), *outputs[1:])
        invalid = self.invalid(device)
        for matrix in zip(*arrays, strict=True) if len(self.importance.shape) > 1 else [arrays]:
            weight, importance, *results = flat(*matrix)
            device.run("mlx_search.affine", weight, importance, self.codec.bits, *results, invalid)


class _Decode(Decoder):
    __slots__ = ("codec",)
    kernels = ("affine.decode",)

    def __init__(self, codec: Affine, weight: Quantized, dtype: DType) -> None:
        super().__init__(weight.parts, weight.shape, dtype)
        self.codec = codec

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.codec.group)

    @property
    def variant(self) -> Hashable:
        return self.codec

    @property
    def blocks(self) -> Sequence[Shape]:
        return along_last(self.shape, 32), self.grain, self.grain

    def needs(self, region: Region) -> Sequence[Need]:
        *rows, (start, stop) = region
        words = (*rows, (start * self.codec.bits // 32, stop * self.codec.bits // 32))
        return (self.parts[0], words), *super().needs(region)[1:]

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        codes, scales, biases = parts
        inputs = flat(device.reinterpret(codes, UINT8), scales, biases)
        device.run("affine.decode", *inputs, self.codec.bits, *flat(out))
