"""MXFP4: a power-of-two scale for each 32 four-bit floats.

https://www.opencompute.org/documents/ocp-microscaling-formats-mx-v1-0-spec-final-pdf defines the decoding, and
leaves the choice of scales open. `docs/formats.md` gives the two rules that are used here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lazyckpt.formats.codecs import fp4
from lazyckpt.formats.codecs.fp4_grids import Mxfp4Grid
from lazyckpt.formats.codecs.nodes import flat, kernel_float, ragged
from lazyckpt.formats.codecs.search import Search
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BFLOAT16, E8M0, UINT8, DType
from lazyckpt.graph.node import Need, Node
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.views import reinterpret, transpose
from lazyckpt.model.grids import WeightGrid
from lazyckpt.model.weights import Capability, Codec, Dense, Importance, Parts, Quantized

GROUP = 32
_TILE = 8  # The kernels that also transpose take this many outputs at a time.


@dataclass(frozen=True)
class Mxfp4(Codec):
    """The MXFP4 codec that picks scales as compressed-tensors does. It stores codes and scale exponents."""

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        return cast(_Decode(_as_bytes(weight), kernel_float(dtype)), dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            yield tuple(_Encode(weight.name, weight.node, round_up=False).parts())

    @property
    def capabilities(self) -> Capability:
        return Capability.SEARCH | Capability.GPTQ

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        for nearest, importance in zip(self.encode(weights), importances, strict=True):
            yield _Mxfp4Search(nearest, importance).all_parts()

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        return [Mxfp4Grid()]

    def obstacle(self, shape: Shape) -> str | None:
        return super().obstacle(shape) or ragged(shape[1], GROUP)


@dataclass(frozen=True)
class Mxfp4Stacks(Codec):
    """MXFP4 quantization of fused 3-D expert tensors, as in gpt-oss. Like transformers, it rounds to bfloat16 first."""

    transposed: bool
    """Whether a dense stack is `[experts, in, out]`. The parts are always `[experts, out, in]`."""

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        parts = _as_bytes(weight)
        dense: Node
        if self._fuses_transpose(weight.shape):
            dense = _DecodeTransposed(parts, kernel_float(dtype))
        else:
            dense = _Decode(parts, kernel_float(dtype))
            dense = transpose(dense) if self.transposed else dense
        return cast(dense, dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            source = self.encoder_view(weight.decode(BFLOAT16))
            if self._fuses_transpose(weight.shape):
                yield tuple(_EncodeTransposed(weight.name, source).parts())
            else:
                yield tuple(_Encode(weight.name, source, round_up=True).parts())

    def obstacle(self, shape: Shape) -> str | None:
        if len(shape) != 3:
            return "it is not a stack of experts"
        return ragged(shape[1 if self.transposed else 2], GROUP)

    def encoder_view(self, node: Node) -> Node:
        if self.transposed and not self._fuses_transpose(node.shape):
            return transpose(node)
        return node

    def _fuses_transpose(self, shape: Shape) -> bool:
        return self.transposed and shape[2] % _TILE == 0


def is_exponents(scales: Node | None) -> bool:
    """Whether a tensor has the dtype of MXFP4's power-of-two scales."""
    return scales is not None and scales.dtype in (UINT8, E8M0)


def _as_bytes(weight: Quantized) -> list[Node]:
    return [reinterpret(part, UINT8) for part in weight.parts]


def _swapped(region: Region) -> Region:
    experts, rows, columns = region
    return experts, columns, rows


class _Encode(fp4.Encode):
    __slots__ = ("round_up",)
    kernels = ("fp4.encode_mx",)
    group = GROUP
    scale_dtype = UINT8

    def __init__(self, name: str, source: Node, *, round_up: bool) -> None:
        super().__init__(name, source)
        self.round_up = round_up

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("fp4.encode_mx", *flat(*inputs), self.round_up, *flat(*outputs), self.invalid(device))


class _EncodeTransposed(fp4.Encode):
    __slots__ = ()
    kernels = ("fp4.encode_mx_transposed",)
    group = GROUP
    scale_dtype = UINT8

    def __init__(self, name: str, source: Node) -> None:
        super().__init__(name, source)
        experts, inputs, outputs = source.shape
        self.shape = experts, outputs, inputs

    @property
    def grain(self) -> Shape:
        return 1, _TILE, GROUP

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, _swapped(region))]

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("fp4.encode_mx_transposed", *inputs, *outputs, self.invalid(device))


class _Mxfp4Search(Search):
    __slots__ = ()
    kernels = ("search.mxfp4",)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("search.mxfp4", *inputs, *outputs, self.invalid(device))


class _Decode(fp4.Decode):
    __slots__ = ()
    kernels = ("fp4.decode_mx",)
    group = GROUP

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        device.run("fp4.decode_mx", *flat(*parts, out))


class _DecodeTransposed(fp4.Decode):
    __slots__ = ()
    kernels = ("fp4.decode_mx_transposed",)
    group = GROUP

    def __init__(self, parts: Sequence[Node], dtype: DType) -> None:
        super().__init__(parts, dtype)
        experts, outputs, inputs = self.shape
        self.shape = experts, inputs, outputs

    @property
    def grain(self) -> Shape:
        return 1, GROUP, _TILE

    def needs(self, region: Region) -> Sequence[Need]:
        return super().needs(_swapped(region))

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        device.run("fp4.decode_mx_transposed", *parts, out)
