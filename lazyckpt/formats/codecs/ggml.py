"""Nodes that encode and decode ggml's types. An encoded tensor is bytes, with the blocks of each row side by side."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import ggml_codebooks as codebooks
from lazyckpt.formats.codecs import ggml_types as types
from lazyckpt.formats.codecs.ggml_layouts import BlockLayout, CodebookLayout
from lazyckpt.formats.codecs.ggml_types import GgmlType
from lazyckpt.formats.codecs.nodes import along_last, kernel_float, not_finite
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8, DType
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.views import Unary
from lazyckpt_kernels.cpu.ggml_fields import MINIMUM, NOT_FINITE, SCALE, TOO_LARGE

_INFINITIES = {FLOAT32: 0x7F800000, BFLOAT16: 0x7F80, FLOAT16: 0x7C00}
_DEQUANTIZE = "Call dequantize (--dequantize) first, and quantize the result anew."

NEED_IMPORTANCE = (types.IQ1_S, types.IQ1_M, types.IQ2_XXS, types.IQ2_XS, types.IQ2_S, types.IQ3_XXS)
"""The types that llama.cpp writes only with an imatrix, since a model is useless in them without one."""


def encode(node: Node, kind: GgmlType, name: str, importance: Node | None = None) -> Node:
    """Encodes a dense tensor as blocks of a ggml type, or casts it to a float type.

    `importance` has a float32 for each column, or a row of them for each matrix of a stack.

    `name` is the weight's, for messages.
    """
    if kind.dtype:
        return _Finite(cast(node, kind.dtype, name), name)
    if kind is types.Q8_0:
        return _EncodeQ8(cast(node, kernel_float(node.dtype), name), kind, name, None)
    if kind not in _ENCODERS:
        raise RefusedError(f"{name} is {kind}, which lazyckpt decodes but does not write. {_DEQUANTIZE}")
    if importance is None and kind in NEED_IMPORTANCE:
        raise RefusedError(f"{name} is {kind}, which cannot be encoded without a calibration. {_DEQUANTIZE}")
    return _ENCODERS[kind](cast(node, FLOAT32, name), kind, name, importance if uses_importance(kind) else None)


def decode(node: Node, kind: GgmlType, dtype: DType, name: str) -> Node:
    """Decodes the blocks of a ggml type into a dense tensor."""
    if kind.dtype:
        return cast(node, dtype, name)
    if kind is types.TQ1_0:
        return cast(_DecodeTernary(node, kind), dtype, name)
    return cast((_DecodePoints if isinstance(kind.layout, CodebookLayout) else _Decode)(node, kind), dtype, name)


def uses_importance(kind: GgmlType) -> bool:
    """Whether llama.cpp's encoder for this ggml type uses an importance matrix (imatrix)."""
    return kind in _ENCODERS and kind is not types.MXFP4


def too_large(name: str, kind: GgmlType) -> str:
    """The message that refuses a weight whose scales overflow."""
    return f"{name} has values too large for the float16 scales of {kind}. Repair the tensor, or exclude it."


def stored_shape(shape: Shape, kind: GgmlType) -> Shape:
    """The shape of the bytes that hold a dense tensor of this shape in a ggml type."""
    return shape if kind.dtype else _rescaled(shape, kind.block, kind.size)


def dense_shape(node: Node, kind: GgmlType) -> Shape:
    """The shape of the dense tensor that these blocks of a ggml type hold."""
    return node.shape if kind.dtype else _rescaled(node.shape, kind.size, kind.block)


def _rescaled(shape: Shape, old: int, new: int) -> Shape:
    return *shape[:-1], shape[-1] // old * new


def _columns(region: Region, old: int, new: int) -> Region:
    start, stop = region[-1]
    return *region[:-1], (start // old * new, stop // old * new)


def _layout(kind: GgmlType) -> BlockLayout:
    assert isinstance(kind.layout, BlockLayout)
    return kind.layout


def _codebook_layout(kind: GgmlType) -> CodebookLayout:
    assert isinstance(kind.layout, CodebookLayout)
    return kind.layout


class _Finite(Unary):
    """Passes a float tensor through, and refuses NaN and infinity."""

    __slots__ = ("name",)
    host_only = True

    def __init__(self, source: Node, name: str) -> None:
        super().__init__(source)
        self.name = name

    @property
    def grain(self) -> Shape:
        return self.source.grain

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        # As signed integers the positive values come last, and as unsigned ones the negative values do.
        size = self.dtype.itemsize
        infinity = _INFINITIES[self.dtype]
        sign = 1 << 8 * size - 1
        if arrays[0].view(f"i{size}").max() >= infinity or arrays[0].view(f"u{size}").max() >= sign + infinity:
            raise RefusedError(
                f"{self.name} holds NaN or infinity, or values too large for {self.dtype}. "
                "Repair the tensor, exclude it, or choose a wider type."
            )
        return arrays[0]


class _Encode(Unary):
    __slots__ = ("importance", "kind", "name")
    is_slow = True

    def __init__(self, source: Node, kind: GgmlType, name: str, importance: Node | None) -> None:
        super().__init__(source, stored_shape(source.shape, kind), UINT8)
        self.kind = kind
        self.name = name
        self.importance = importance

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,) if self.importance is None else (self.source, self.importance)

    @property
    def grain(self) -> Shape:
        return *self.source.grain[:-1], self.kind.size

    @property
    def variant(self) -> Hashable:
        return self.kind

    @property
    def defining_arguments(self) -> Hashable:
        return self.kind, self.name

    def needs(self, region: Region) -> Sequence[Need]:
        dense = _columns(region, self.kind.size, self.kind.block)
        if self.importance is None:
            return [(self.source, dense)]
        return [(self.source, dense), (self.importance, dense[: len(self.importance.shape) - 1] + dense[-1:])]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), UINT8)
        faults = device.zeros((2,), INT32)
        device.watch(faults, self._refuse_faults)
        importance = device.empty((0,), FLOAT32) if self.importance is None else arrays[1]
        assert self.kind.layout
        strips = device.upload(self.kind.layout.strip_table)
        is_stack = len(importance.shape) > 1
        for weights, own, blocks in (
            zip(arrays[0], importance, out, strict=True) if is_stack else [(arrays[0], importance, out)]
        ):
            settings = self.settings(own, strips)
            device.run(self.kernels[0], weights.reshape(-1), *settings, blocks.reshape(-1, self.kind.size), faults)
        return out

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        """The arguments that the encoding kernel takes after the weights and before the output blocks."""
        return importance, _layout(self.kind).code_bits, strips

    def _refuse_faults(self, faults: HostArray, findings: Findings) -> None:
        if faults[NOT_FINITE]:
            raise RefusedError(not_finite(self.name))
        if faults[TOO_LARGE]:
            raise RefusedError(too_large(self.name, self.kind))


class _EncodeWithMinimums(_Encode):
    __slots__ = ()
    kernels = ("ggml_k.encode_with_minimums",)


class _EncodeCentred(_Encode):
    __slots__ = ()
    kernels = ("ggml_k.encode_centred",)


class _EncodeLinear(_Encode):
    __slots__ = ()
    kernels = ("ggml_small.encode_linear",)

    @property
    def grain(self) -> Shape:
        if self.importance is None:
            return super().grain
        return *self.source.grain[:-1], self.shape[-1]  # The search goes by the variance of a whole row.

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        layout = _layout(self.kind)
        return importance, layout.code_bits, layout.has(MINIMUM), strips


class _EncodeIq4(_Encode):
    __slots__ = ()
    kernels = ("ggml_iq4.encode",)

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        return importance, strips


class _EncodeMx(_Encode):
    __slots__ = ()
    kernels = ("ggml_small.encode_mx",)

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        return (strips,)


class _EncodeQ8(_Encode):
    __slots__ = ()
    kernels = ("ggml_small.encode_q8",)
    is_slow = False

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        return ()


class MagnitudeSearch(NamedTuple):
    """The constants of ggml's search for a sub-block's scale, in which its five IQ2 and IQ3 types differ."""

    spread: float = 2.0
    """How many times the block's variance counts in the weight of each error."""
    floor: float = 0.0
    """Without importance, the weight of an error is the value's square plus this share of that variance."""
    negligible: float = 1e-15
    """A sub-block whose largest magnitude is below this counts as zeros."""
    trials: int = 9
    """How many scales are tried on each side of the one that gives the largest magnitude the top level."""
    spacing: float = 0.1
    fits_first: bool = False
    """Whether the trials lie around a least-squares fit instead."""
    refits_all: bool = False
    """Whether the last rounding may change every group, and not only those that were moved to a neighbour."""
    stretch: float = 1.0
    """A factor on the block's scale."""


_CODEBOOKS = {
    types.IQ1_S: codebooks.IQ1,
    types.IQ1_M: codebooks.IQ1,
    types.IQ2_XXS: codebooks.IQ2_XXS,
    types.IQ2_XS: codebooks.IQ2_XS,
    types.IQ2_S: codebooks.IQ2_S,
    types.IQ3_XXS: codebooks.IQ3_XXS,
    types.IQ3_S: codebooks.IQ3_S,
}
_MAGNITUDE_SEARCHES = {
    types.IQ2_XXS: MagnitudeSearch(spread=1.0, trials=6, fits_first=True, refits_all=True),
    types.IQ2_XS: MagnitudeSearch(spread=1.0),
    types.IQ2_S: MagnitudeSearch(floor=0.25, negligible=1e-8, stretch=0.9875),
    types.IQ3_XXS: MagnitudeSearch(negligible=1e-8, trials=15, spacing=0.2, stretch=1.0125),
    types.IQ3_S: MagnitudeSearch(negligible=2.0**-149, spacing=0.2, refits_all=True, stretch=1.033),
}


class _EncodeIq1(_Encode):
    __slots__ = ()
    kernels = ("ggml_iq1.encode",)

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + codebooks.SEARCH_TABLE_BYTES

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        return importance, strips, *_CODEBOOKS[self.kind].search_tables, _codebook_layout(self.kind).sub_block


class _EncodeMagnitudes(_EncodeIq1):
    __slots__ = ()
    kernels = ("ggml_iq2_iq3.encode",)

    def settings(self, importance: Array, strips: Array) -> tuple[object, ...]:
        layout = _codebook_layout(self.kind)
        shared = super().settings(importance, strips)
        return *shared, layout.width, layout.has_even_signs, *_MAGNITUDE_SEARCHES[self.kind]


_ENCODERS: dict[GgmlType, type[_Encode]] = {
    **dict.fromkeys((types.Q4_0, types.Q4_1, types.Q5_0, types.Q5_1), _EncodeLinear),
    **dict.fromkeys((types.Q2_K, types.Q4_K, types.Q5_K), _EncodeWithMinimums),
    **dict.fromkeys((types.Q3_K, types.Q6_K), _EncodeCentred),
    **dict.fromkeys((types.IQ4_NL, types.IQ4_XS), _EncodeIq4),
    **dict.fromkeys((types.IQ1_S, types.IQ1_M), _EncodeIq1),
    **dict.fromkeys(_MAGNITUDE_SEARCHES, _EncodeMagnitudes),
    types.MXFP4: _EncodeMx,
}
WRITTEN_BLOCKS = (*_ENCODERS, types.Q8_0)
"""The quantized types that lazyckpt encodes."""


class _Decode(Unary):
    __slots__ = ("kind",)
    decodes = True
    kernels = ("ggml_blocks.decode",)

    def __init__(self, source: Node, kind: GgmlType) -> None:
        super().__init__(source, dense_shape(source, kind), FLOAT32)
        self.kind = kind

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.kind.block)

    @property
    def variant(self) -> Hashable:
        return self.kind

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, _columns(region, self.kind.block, self.kind.size))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        blocks = arrays[0].reshape(-1, self.kind.size)
        device.run(self.kernels[0], blocks, *self.settings(), out.reshape(-1, self.kind.block))
        return out

    def settings(self) -> tuple[object, ...]:
        """The arguments that the decoding kernel takes after the blocks and before the output."""
        layout = _layout(self.kind)
        return layout.strip_table, layout.level_table, layout.sub_block, layout.has(SCALE)


class _DecodePoints(_Decode):
    __slots__ = ()
    kernels = ("ggml_codebook.decode",)
    may_spoil_blocks = True

    def settings(self) -> tuple[object, ...]:
        layout = _codebook_layout(self.kind)
        sub_scales = np.asarray(layout.sub_scales, np.float32)
        return layout.strip_table, layout.point_table, layout.width, layout.sign_table, sub_scales, layout.sub_block


class _DecodeTernary(_Decode):
    __slots__ = ()
    kernels = ("ggml_codebook.decode_ternary",)

    def settings(self) -> tuple[object, ...]:
        return ()


class RepackedMxfp4(Node):
    """Repacks MXFP4 codes and exponents, which safetensors files keep apart, into ggml's blocks without loss."""

    __slots__ = ("codes", "exponents")
    kernels = ("ggml_small.repack_mx",)
    _CODE_BYTES = 16

    def __init__(self, codes: Node, exponents: Node) -> None:
        self.codes = codes
        self.exponents = exponents
        self.shape = _rescaled(exponents.shape, 1, types.MXFP4.size)
        self.dtype = UINT8

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.codes, self.exponents

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, types.MXFP4.size)

    def needs(self, region: Region) -> Sequence[Need]:
        size = types.MXFP4.size
        return [(self.codes, _columns(region, size, self._CODE_BYTES)), (self.exponents, _columns(region, size, 1))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), UINT8)
        codes, exponents = arrays
        blocks = out.reshape(-1, types.MXFP4.size)
        device.run("ggml_small.repack_mx", codes.reshape(-1, self._CODE_BYTES), exponents.reshape(-1), blocks)
        return out
