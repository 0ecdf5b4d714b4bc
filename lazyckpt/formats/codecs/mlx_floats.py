"""MLX's float modes: MXFP4, NVFP4 and MXFP8, with codes packed into uint32 words and a byte of scale for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.codecs.mxfp4 import Mxfp4
from lazyckpt.formats.codecs.nodes import GroupEncoder, along_last, flat, ragged
from lazyckpt.formats.codecs.nvfp4 import Nvfp4
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import E4M3, FLOAT32, UINT8, UINT32, DType
from lazyckpt.graph.node import Node, PartSpec
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import Unary, member, reinterpret, stacked
from lazyckpt.model.weights import Codec, Dense, Parts, Quantized

MODES = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
"""The bits of a code, and the size of a group, in each mode."""
_NVFP4_RANGE = 448 * 6


@dataclass(frozen=True)
class MlxFloats(Codec):
    """Quantizes as `mx.quantize` does in one of its float modes, and decodes through the codec of the same name."""

    mode: str
    has_expert_scales: bool = False
    """Whether a third tensor holds each expert's largest magnitude, as NVFP4's global scale. This is only read."""

    @property
    def bits(self) -> int:
        return MODES[self.mode][0]

    @property
    def group(self) -> int:
        return MODES[self.mode][1]

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        words, scales, *largest = weight.parts
        if self.mode == "mxfp8":
            return Fp8((1, self.group)).decode(replace(weight, parts=(reinterpret(words, E4M3), scales)), dtype)
        codes = reinterpret(words, UINT8)
        if self.mode == "mxfp4":
            return Mxfp4().decode(replace(weight, parts=(codes, scales)), dtype)
        parts = codes, reinterpret(scales, E4M3)
        if not largest:
            return Nvfp4().decode(replace(weight, parts=(*parts, constant(np.ones(1, np.float32), FLOAT32))), dtype)
        parts_by_expert = (*parts, _GlobalScales(largest[0]))
        experts = (tuple(member(part, expert) for part in parts_by_expert) for expert in range(weight.shape[0]))
        return stacked(Nvfp4(divides=False).decode(replace(weight, parts=each), dtype) for each in experts)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        for weight in weights:
            yield tuple(_Encode(self, weight.name, weight.node).parts())

    def obstacle(self, shape: Shape) -> str | None:
        return ragged(shape[-1], 32)  # MLX packs 32 codes at a time, whatever the group.


class _GlobalScales(Unary):
    """Turns each expert's largest magnitude into the factor by which its NVFP4 scales are multiplied."""

    __slots__ = ()
    host_only = True

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        np.divide(arrays[0], np.float32(_NVFP4_RANGE), out=out)
        return out


class _Encode(GroupEncoder[MlxFloats]):
    __slots__ = ()
    kernels = tuple(f"mlx_floats.encode_{mode}" for mode in MODES)

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return PartSpec(UINT32, along_last(self.shape, 32 // self.codec.bits)), PartSpec(UINT8, self.grain)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codes, scales = outputs
        arrays = flat(*inputs, device.reinterpret(codes, UINT8), scales)
        device.run(f"mlx_floats.encode_{self.codec.mode}", *arrays, self.invalid(device))
