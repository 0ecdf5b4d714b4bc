"""Integer codes with scales and zero points, which compressed-tensors, GPTQ, AWQ and bitsandbytes share.

Encoding chooses scales and zero points as `calculate_qparams` of compressed-tensors does.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from lazyckpt.formats.codecs.integer_grids import integer_grid
from lazyckpt.formats.codecs.nodes import EPSILON, Decoder, Encoder, not_finite, ragged
from lazyckpt.formats.codecs.search import Search
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8, DType
from lazyckpt.graph.node import Need, Node, PartSpec
from lazyckpt.graph.regions import Region, Shape, ceil_div, coarsen, extents, volume
from lazyckpt.graph.views import Permute, Unary
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model.grids import WeightGrid
from lazyckpt.model.weights import Capability, Codec, Dense, Importance, Parts, Quantized

_WRAPPED_ZEROS = Hazard(
    Risk.ZERO_POINTS,
    "Some GPTQ zero points are 0, which the first checkpoint format cannot store plainly. They are read as "
    "GPTQModel writes them, but AutoGPTQ spoils their neighbours.",
    "Find out which of them wrote this checkpoint.",
)


@dataclass(frozen=True)
class Integers(Codec):
    """Quantizes weights to integers and back. A weight is `(code - zero - offset) * scale * factor`, by groups.

    Its tensors are the codes, the scales, then any zero points, then any group index of each column (`g_idx`). Codes
    are int8, or packed into int32 along the columns. Zero points are int8, or packed along the rows. Encoding packs
    both, and takes only `bits`, `group` and `has_zeros` into account.
    """

    bits: int
    group: int | None
    """The columns of a block; None for a whole row."""
    rows: int = 1
    """The rows of a block."""
    offset: int = 0
    factor: float = 1.0
    has_zeros: bool = False
    zeros_less_one: bool = False
    """Whether each zero point was stored less one, as in GPTQ's first format."""
    is_symmetric: bool = False
    """Whether the config says that every zero point is the middle code, though they are stored all the same."""
    indexed: bool = False
    """Whether a part gives each column's group, because groups are not runs of columns."""
    interleaved: bool = False
    """Whether the codes are packed as AWQ does: eight rows to a word, out of order."""

    @classmethod
    def packed(cls, bits: int, group: int | None, *, has_zeros: bool) -> "Integers":
        """The codec for packed integers as lazyckpt writes them. Only symmetric codes need an offset subtracted."""
        offset = 0 if has_zeros else 1 << (bits - 1)
        return cls(bits, group, offset=offset, has_zeros=has_zeros)

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        parts = list(weight.parts)
        if self.has_zeros and parts[2].dtype is INT32:
            parts[2] = _UnpackZeros(parts[2], parts[1].shape[0], self)
        scale_dtype = parts[1].dtype
        # A cast of its own finds values that float16 cannot hold.
        is_direct = dtype in (BFLOAT16, FLOAT32) or dtype is scale_dtype is FLOAT16
        dense = self._decoder()(self, parts, weight, dtype if is_direct else scale_dtype)
        return cast(dense, dtype, weight.name)

    def _decoder(self) -> type["_Decode"]:
        if self.interleaved:
            return _DecodeInterleaved
        return _DecodeIndexed if self.indexed else _Decode

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            group = self.group or weight.shape[1]
            yield tuple(_Encode(weight, self.bits, group, has_zeros=self.has_zeros).parts())

    @property
    def capabilities(self) -> Capability:
        return Capability.SEARCH | Capability.GPTQ

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        for nearest, importance in zip(self.encode(weights), importances, strict=True):
            yield _IntegerSearch(nearest, importance, self).all_parts()

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        return [integer_grid(self.bits, self.group or weight.shape[1], weight.dtype, has_zeros=self.has_zeros)]

    def obstacle(self, shape: Shape) -> str | None:
        return super().obstacle(shape) or ragged(shape[1], self.group or 1)


def words(count: int, bits: int) -> int:
    """How many int32 words it takes to pack `count` quantized codes of `bits` bits each."""
    return ceil_div(count * bits, 32)


def _word_span(span: tuple[int, int], bits: int) -> tuple[int, int]:
    start, stop = span
    return start * bits // 32, words(stop, bits)


def _word_grain(bits: int) -> int:
    """The fewest packed codes of this bit width that fill whole int32 words: 8 for 4 bits, 32 for 3 bits."""
    return 32 // math.gcd(32, bits)


class _Encode(Encoder):
    __slots__ = ("bits", "group", "has_zeros")
    kernels = ("integer.encode", "integer.pack_rows")

    def __init__(self, weight: Dense, bits: int, group: int, *, has_zeros: bool) -> None:
        super().__init__(weight.name, weight.node)
        self.bits = bits
        self.group = group
        self.has_zeros = has_zeros

    @property
    def grain(self) -> Shape:
        per_word = 32 // self.bits
        rows = per_word if self.has_zeros else 1
        return rows, math.lcm(self.group, per_word)

    @property
    def variant(self) -> Hashable:
        return self.bits, self.group

    @property
    def outputs(self) -> Sequence[PartSpec]:
        per_word = 32 // self.bits
        outputs = [PartSpec(INT32, (1, per_word)), PartSpec(self.source.dtype, (1, self.group))]
        if self.has_zeros:
            outputs.append(PartSpec(INT32, (per_word, self.group)))
        return outputs

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + volume(region) // self.group

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codes = device.reinterpret(outputs[0], UINT8)
        scales = outputs[1]
        zeros = device.empty(tuple(scales.shape), UINT8)
        epsilon = EPSILON[self.source.dtype]
        invalid = self.invalid(device)
        device.run("integer.encode", *inputs, self.bits, self.has_zeros, epsilon, codes, scales, zeros, invalid)
        if self.has_zeros:
            device.run("integer.pack_rows", zeros, self.bits, outputs[2])

    def invalid(self, device: Device) -> Array:
        message = not_finite(self.name)
        if self.has_zeros:
            message = message.replace("NaN or infinity", f"NaN or infinity, or a range beyond {self.source.dtype}")
        return device.flag(message)


class _IntegerSearch(Search):
    __slots__ = ("codec",)
    kernels = ("search.integers", "integer.pack_rows")

    def __init__(self, nearest: Parts, importance: Importance, codec: Integers) -> None:
        super().__init__(nearest, importance)
        self.codec = codec

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + volume(self.outputs[1].region(region))

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codec = self.codec
        codes = device.reinterpret(outputs[0], UINT8)
        scales = outputs[1]
        zeros = device.empty(tuple(scales.shape), UINT8)
        settings = codec.bits, codec.has_zeros, EPSILON[self.source.dtype]
        device.run("search.integers", *inputs, *settings, codes, scales, zeros, self.nearest.invalid(device))
        if codec.has_zeros:
            device.run("integer.pack_rows", zeros, codec.bits, outputs[2])


class _UnpackZeros(Unary):
    """Unpacks zero points from int32 words along the rows, into one uint8 each."""

    __slots__ = ("codec",)
    kernels = ("integer.unpack_rows",)

    def __init__(self, source: Node, rows: int, codec: Integers) -> None:
        super().__init__(source, (rows, source.shape[1]), UINT8)
        self.codec = codec

    @property
    def grain(self) -> Shape:
        return _word_grain(self.codec.bits), 1

    def needs(self, region: Region) -> Sequence[Need]:
        rows, columns = region
        return [(self.source, (_word_span(rows, self.codec.bits), columns))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codec = self.codec
        out = device.empty(extents(region), UINT8)
        one_in_each_field = 0xFFFFFFFF // (2**codec.bits - 1)
        added = one_in_each_field if codec.zeros_less_one else 0
        wrapped = device.flag(_WRAPPED_ZEROS)
        device.run("integer.unpack_rows", arrays[0], codec.bits, codec.interleaved, added, out, wrapped)
        if codec.is_symmetric:
            device.watch(out, partial(_check_middle, codec))
        return out


def _check_middle(codec: Integers, zeros: HostArray, findings: Findings) -> None:
    """Records a hazard if a symmetric GPTQ weight's zero points are not the middle code (8 for 4 bits)."""
    middle = 1 << (codec.bits - 1)
    if (zeros != middle).any():
        label, other = ("gptq", "gptq_v2") if codec.zeros_less_one else ("gptq_v2", "gptq")
        cause = f"The config says sym, so each zero point should be {middle}, but in the format {label} some are not."
        remedy = f"Correct the quantization_config: either its checkpoint_format is {other}, or sym is false."
        findings.hazards.add(Hazard(Risk.ZERO_POINTS, cause, remedy))


class _Decode(Decoder):
    __slots__ = ("block", "codec", "name")
    kernels: ClassVar[tuple[str, ...]] = ("integer.decode", "integer.unpack_columns")

    def __init__(self, codec: Integers, parts: Sequence[Node], weight: Quantized, dtype: DType) -> None:
        super().__init__(parts, weight.shape, dtype)
        self.codec = codec
        self.name = weight.name
        self.block = codec.rows, codec.group or weight.shape[1]

    @property
    def grain(self) -> Shape:
        if isinstance(self.parts[0], Permute):
            # A few columns of a transposed file cost as much to read as many, which only whole rows make plain.
            return 1, self.shape[1]
        group = self.block[1] if self._groups > 1 else 1
        return 1, math.lcm(_word_grain(self.codec.bits), group)

    @property
    def variant(self) -> Hashable:
        return self.codec.bits, self.block

    @property
    def _groups(self) -> int:
        """The number of quantization groups, each with its own scale, in a row of the weight."""
        return self.parts[1].shape[1]

    @property
    def _is_packed(self) -> bool:
        return self.parts[0].dtype is INT32

    @property
    def _unpacks_first(self) -> bool:
        """Whether the codes must be unpacked to bytes before the decoding kernel can read them."""
        if not self._is_packed or self.codec.bits == 8:
            return False
        splits_bytes = self._groups > 1 and self.block[1] % 2 == 1
        return self.codec.bits != 4 or splits_bytes

    @property
    def blocks(self) -> Sequence[Shape]:
        return (1, 1), *[self.block] * (len(self.parts) - 1)

    def needs(self, region: Region) -> Sequence[Need]:
        needs = list(super().needs(region))
        if self._is_packed:  # A word may hold no whole number of fields, and so serves no block.
            rows, columns = region
            needs[0] = self.parts[0], (rows, _word_span(columns, self.codec.bits))
        return needs

    def scratch(self, region: Region) -> int:
        zeros = volume(coarsen(region, self.block))
        fields = volume(region) if self._unpacks_first else 0
        return super().scratch(region) + zeros + fields

    def _zeros(self, parts: Sequence[Array], device: Device) -> Array:
        if self.codec.has_zeros:
            return parts[2]
        return device.zeros(tuple(parts[1].shape), UINT8)

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        codec = self.codec
        codes, scales = parts[:2]
        bits = 8
        if self._is_packed:
            codes = device.reinterpret(codes, UINT8)
            bits = codec.bits
        if self._unpacks_first:
            fields = device.empty(extents(region), UINT8)
            device.run("integer.unpack_columns", codes, bits, fields)
            codes = fields
            bits = 8
        zeros = self._zeros(parts, device)
        first_row_in_block = region[0][0] % self.block[0]
        geometry = (*self.block, first_row_in_block)
        device.run("integer.decode", codes, bits, scales, zeros, codec.offset, codec.factor, *geometry, out)


class _DecodeIndexed(_Decode):
    __slots__ = ()
    kernels = ("integer.decode_indexed",)

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        rows, columns = region
        *grids, index = self.parts
        return [*((grid, (rows, (0, grid.shape[1]))) for grid in grids), (index, (columns,))]

    def scratch(self, region: Region) -> int:
        return Node.scratch(self, region) + (volume(region[:1]) + 8) * self._groups

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        codec = self.codec
        codes = device.reinterpret(parts[0], UINT8)
        scales = parts[1]
        zeros = self._zeros(parts, device)
        index = parts[-1]
        spare = device.empty((2, self._groups), FLOAT32)
        damaged = f"{self.name}: its g_idx names a group outside 0 to {self._groups - 1}. The file is damaged."
        invalid = device.flag(damaged)
        device.run("integer.decode_indexed", codes, codec.bits, scales, zeros, codec.offset, index, spare, out, invalid)


class _DecodeInterleaved(_Decode):
    __slots__ = ()
    kernels = ("integer.decode_interleaved",)

    @property
    def grain(self) -> Shape:
        return 8, self.shape[1]

    @property
    def blocks(self) -> Sequence[Shape]:
        return (8, 1), self.block, self.block

    def needs(self, region: Region) -> Sequence[Need]:
        return Decoder.needs(self, region)

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        device.run("integer.decode_interleaved", *parts, self.block[1], out)
