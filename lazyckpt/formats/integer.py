"""Nodes for integer codes with scales and zero points, which compressed-tensors, GPTQ, AWQ and bitsandbytes share."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lazyckpt.formats.base import Weight, not_finite
from lazyckpt.formats.compressed_tensors import EPSILON
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8, DType
from lazyckpt.graph.node import Joint, Need, Node, Output, Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, coarsen, extents, volume
from lazyckpt.graph.views import Permute, Unary, transpose


def words(count: int, bits: int) -> int:
    """The int32 that hold `count` fields."""
    return ceil_div(count * bits, 32)


def _word_span(span: tuple[int, int], bits: int) -> tuple[int, int]:
    return span[0] * bits // 32, words(span[1], bits)


def _word_grain(bits: int) -> int:
    return 32 // math.gcd(32, bits)


class Encode(Joint):
    """Packed codes, scales and, if asymmetric, zero points packed along the rows."""

    __slots__ = ("asymmetric", "bits", "group", "name", "source")
    kernels = ("integer.encode", "integer.pack_rows")

    def __init__(self, weight: Weight, bits: int, group: int, asymmetric: bool) -> None:
        self.name, self.source, self.shape = weight.name, weight.node, weight.node.shape
        self.bits, self.group, self.asymmetric = bits, group, asymmetric

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    @property
    def grain(self) -> Shape:
        per_word = 32 // self.bits
        return per_word if self.asymmetric else 1, math.lcm(self.group, per_word)

    @property
    def variant(self) -> Hashable:
        return self.bits, self.group

    @property
    def outputs(self) -> Sequence[Output]:
        per_word = 32 // self.bits
        zeros = [Output(INT32, (per_word, self.group))] if self.asymmetric else []
        return [Output(INT32, (1, per_word)), Output(self.source.dtype, (1, self.group)), *zeros]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + volume(region) // self.group

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        outputs = codes, scales, *_ = self.allocate(region, device)
        codes, zeros = device.reinterpret(codes, UINT8), device.empty(tuple(scales.shape), UINT8)
        message = not_finite(self.name)
        if self.asymmetric:
            message = message.replace("NaN or infinity", f"NaN or infinity, or a range beyond {self.source.dtype}")
        epsilon, invalid = EPSILON[self.source.dtype], device.flag(message)
        device.run("integer.encode", arrays[0], self.bits, self.asymmetric, epsilon, codes, scales, zeros, invalid)
        if self.asymmetric:
            device.run("integer.pack_rows", zeros, self.bits, outputs[2])
        return outputs


class UnpackRows(Unary):
    """One uint8 for each field of int32 words that are packed along the rows.

    `interleaved` is AWQ's order. With `if_wrapped`, each field was stored less one, and that is the warning for
    a field that had nothing to subtract from.
    """

    __slots__ = ("bits", "if_wrapped", "interleaved")
    kernels = ("integer.unpack_rows",)

    def __init__(self, source: Node, rows: int, bits: int, interleaved: bool = False, if_wrapped: str = "") -> None:
        super().__init__(source, (rows, source.shape[1]), UINT8)
        self.bits, self.interleaved, self.if_wrapped = bits, interleaved, if_wrapped

    @property
    def grain(self) -> Shape:
        return _word_grain(self.bits), 1

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, (_word_span(region[0], self.bits), region[1]))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out, wrapped = device.empty(extents(region), UINT8), device.flag(self.if_wrapped, fatal=False)
        ones = 0xFFFFFFFF // (2**self.bits - 1) if self.if_wrapped else 0
        device.run("integer.unpack_rows", arrays[0], self.bits, self.interleaved, ones, out, wrapped)
        return out


@dataclass(frozen=True, slots=True)
class Affine:
    """A weight of `shape` that is `(code - zero - offset) * scale * factor`, with a scale and zero for each `block`."""

    name: str
    shape: Shape
    codes: Node
    """int8, or int32 with fields of `bits` packed along the columns."""
    bits: int
    scales: Node
    zeros: Node | None
    block: tuple[int, int]
    offset: int = 0
    factor: float = 1.0
    groups: Node | None = None
    """Each column's group, where groups are not runs of columns."""
    interleaved: bool = False
    """AWQ's packing instead: eight rows to a word."""

    def decode(self, dtype: DType) -> Node:
        decoder = _DecodeInterleaved if self.interleaved else _DecodeIndexed if self.groups else _Decode
        # A cast of its own warns of values that float16 cannot hold.
        fused = dtype in (BFLOAT16, FLOAT32) or (dtype is FLOAT16 and self.scales.dtype is FLOAT16)
        return cast(decoder(self, dtype if fused else self.scales.dtype), dtype, self.name)


def decode_oriented(weight: Affine, transposed: bool, dtype: DType) -> Node:
    return transpose(weight.decode(dtype)) if transposed else weight.decode(dtype)


class _Decode(Node):
    __slots__ = ("weight",)
    kernels: ClassVar[tuple[str, ...]] = ("integer.decode", "integer.unpack_columns")

    def __init__(self, weight: Affine, dtype: DType) -> None:
        self.weight, self.shape, self.dtype = weight, weight.shape, dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        weight = self.weight
        return [node for node in (weight.codes, weight.scales, weight.zeros, weight.groups) if node]

    @property
    def grain(self) -> Shape:
        weight = self.weight
        if isinstance(weight.codes, Permute):
            # A few columns of a transposed file cost as much to read as many, which only whole rows make plain.
            return 1, self.shape[1]
        return 1, math.lcm(_word_grain(weight.bits), weight.block[1] if weight.scales.shape[1] > 1 else 1)

    @property
    def variant(self) -> Hashable:
        return self.weight.bits, self.weight.block

    @property
    def _is_packed(self) -> bool:
        return self.weight.codes.dtype is INT32

    @property
    def _unpacks_first(self) -> bool:
        """Whether the decoding kernel cannot read the fields where they are."""
        weight = self.weight
        splits_bytes = weight.scales.shape[1] > 1 and weight.block[1] % 2 == 1
        return self._is_packed and weight.bits != 8 and (weight.bits != 4 or splits_bytes)

    def needs(self, region: Region) -> Sequence[Need]:
        codes = (region[0], _word_span(region[1], self.weight.bits)) if self._is_packed else region
        grid = coarsen(region, self.weight.block)
        return list(zip(self.inputs, (codes, grid, grid), strict=False))

    def scratch(self, region: Region) -> int:
        zeros = volume(coarsen(region, self.weight.block))
        return super().scratch(region) + zeros + (volume(region) if self._unpacks_first else 0)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        weight, (codes, scales, *given) = self.weight, arrays
        codes, bits = (device.reinterpret(codes, UINT8), weight.bits) if self._is_packed else (codes, 8)
        if self._unpacks_first:
            fields = device.empty(extents(region), UINT8)
            device.run("integer.unpack_columns", codes, bits, fields)
            codes, bits = fields, 8
        zeros = given[0] if given else device.zeros(tuple(scales.shape), UINT8)
        out, layout = device.empty(extents(region), self.dtype), (*weight.block, region[0][0] % weight.block[0])
        device.run("integer.decode", codes, bits, scales, zeros, weight.offset, weight.factor, *layout, out)
        return out


class _DecodeIndexed(_Decode):
    __slots__ = ()
    kernels = ("integer.decode_indexed",)

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        return [(node, (region[0], (0, node.shape[1])) if node.shape[1:] else region[1:]) for node in self.inputs]

    def scratch(self, region: Region) -> int:
        return Node.scratch(self, region) + (volume(region[:1]) + 8) * self.weight.scales.shape[1]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        weight, (codes, scales, *given, groups) = self.weight, arrays
        count = scales.shape[1]
        zeros = given[0] if given else device.zeros(tuple(scales.shape), UINT8)
        invalid = device.flag(f"{weight.name}: its g_idx names a group outside 0 to {count - 1}. The file is damaged.")
        out, spare = device.empty(extents(region), self.dtype), device.empty((2, count), FLOAT32)
        codes = device.reinterpret(codes, UINT8)
        device.run(
            "integer.decode_indexed", codes, weight.bits, scales, zeros, weight.offset, groups, spare, out, invalid
        )
        return out


class _DecodeInterleaved(_Decode):
    __slots__ = ()
    kernels = ("integer.decode_interleaved",)

    @property
    def grain(self) -> Shape:
        return 8, self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        grid = coarsen(region, self.weight.block)
        return list(zip(self.inputs, (coarsen(region, (8, 1)), grid, grid), strict=True))

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        device.run("integer.decode_interleaved", *arrays, self.weight.block[1], out)
        return out
