"""Rounds a merged weight stochastically to the levels that it was stored in: FP8's, or symmetric integers'.

An encoder would choose new scales, which adds a second rounding error to every element, or find the old ones, and then
round a light delta away. So a block keeps its scale unless the delta outgrows it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import FLOAT32, UINT8
from lazyckpt.graph.node import Joint, JointPart, Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.rounding import Dither, starts_bytes
from lazyckpt.model import Dense, Quantized


class _Levels(NamedTuple):
    bits: int
    """Of an integer code, or 0 for FP8."""
    growth: float
    """How much larger a scale the encoder may want before the old one is given up. Up to that, values are clipped."""


def _levels_of(weight: Quantized) -> _Levels | None:
    """The code width and clipping limit for stochastically requantizing an FP8 or integer weight. Else None."""
    codec = weight.format.codec
    if isinstance(codec, Fp8) and not codec.divides and not codec.power_of_two:
        return _Levels(0, 480 / 448)  # One step past the largest.
    if isinstance(codec, Integers) and codec == Integers.packed(codec.bits, codec.group, has_zeros=False):
        fills_words = weight.shape[1] * codec.bits % 32 == 0 and (codec.group or 0) % 2 == 0
        half = 1 << (codec.bits - 1)
        return _Levels(codec.bits, (half + 1) / (half - 0.5)) if fills_words else None
    return None


class _Recoded(Joint):
    """A merged weight, quantized again with stochastic rounding. Each block keeps its old scale if it can."""

    __slots__ = ("before", "dither", "encoder", "levels", "old_scales")
    kernels = ("recode.round_codes",)

    def __init__(self, encoder: Joint, before: Node, old_scales: Node, levels: _Levels, dither: Dither) -> None:
        self.encoder = encoder
        self.before = before
        self.old_scales = old_scales
        self.levels = levels
        self.dither = dither
        self.shape = encoder.shape

    @property
    def inputs(self) -> Sequence[Producer]:
        return *self.encoder.inputs, self.before, self.old_scales, self.encoder

    @property
    def grain(self) -> Shape:
        return self.encoder.grain

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return self.encoder.outputs

    def needs(self, region: Region) -> Sequence[Need]:
        grid = self.outputs[1].region(region)
        return [(node, grid if node is self.old_scales else region) for node in self.inputs]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + starts_bytes(region) + self.outputs[1].per[1]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        wanted, before, old_scales, (fresh_codes, fresh_scales) = arrays
        codes, scales = self.allocate(region, device)
        height, width = self.outputs[1].per
        starts = np.arange(*region[0], dtype=np.int64) * self.shape[1] + region[1][0]
        given = before, wanted, old_scales, device.reinterpret(fresh_codes, UINT8), fresh_scales
        rounding = self.dither.upload(device), device.upload(starts)
        results = device.empty((width,), UINT8), device.reinterpret(codes, UINT8), scales
        device.run("recode.round_codes", *given, height, width, *self.levels, *rounding, *results)
        return codes, scales


def recoded(encoded: Quantized, old: Quantized, before: Node, wanted: Dense, dither: Dither) -> Quantized:
    """Quantizes a merged weight again under its old scales, with stochastic codes, where the format allows that."""
    levels = _levels_of(old) if dither.is_stochastic else None
    codes, *others = encoded.parts
    if levels is None or not isinstance(codes, JointPart) or others[0].shape != old.parts[1].shape:
        return encoded
    joint = _Recoded(codes.joint, before, cast(old.parts[1], FLOAT32, old.name), levels, dither)
    return encoded.format.holding(wanted, tuple(joint.parts()))
