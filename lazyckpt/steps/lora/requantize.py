"""Decodes the quantized weights that an adapter changes, and encodes the results in the same formats.

An encoder would choose new scales, which adds a second rounding error to every element, or find the old ones, and then
round a light delta away. So FP8 and symmetric integers are rounded stochastically, and a block keeps its scale unless
the delta outgrows it.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import FLOAT32, KERNEL_FLOATS, UINT8, DType
from lazyckpt.graph.node import Joint, JointPart, Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.rounding import Dither, starts_bytes
from lazyckpt.model import Component, Dense, Format, Quantized
from lazyckpt.steps.rounding import Draws
from lazyckpt.steps.survival.nodes import SURVIVAL, Gauge, measured
from lazyckpt.steps.survival.verdict import encoding_key

_DEQUANTIZE = "Call dequantize (--dequantize) first, and quantize again after the merge if you wish."
# Stochastic codes keep the delta on average, so a large model's figures are taken from a sample of its weights.
_MOST_MEASURED_IN_FULL = 1 << 22
_WEIGHTS_PER_SAMPLE = 11  # It has no factor in common with the matrices of a layer, so each kind takes its turn.


class Requantizer:
    """Decodes a component's quantized weights for a merge, and encodes the merged ones in the same formats."""

    def __init__(self, component: Component) -> None:
        self._quantized = component.quantized
        self._joined = component.served.joined_leaves
        self._own_dtype = component.own_dtype()
        self._decoded: dict[str, Node] = {}
        self._working_dtypes: dict[Hashable, DType] = {}

    def decoded(self, name: str) -> Node:
        """A quantized weight, decoded. Every caller gets the same node, so that a chunk reads it once."""
        if name not in self._decoded:
            weight = self._quantized[name]
            kind = (weight.format, *_stored_dtypes(weight))
            if kind not in self._working_dtypes:
                self._working_dtypes[kind] = self._working_dtype(weight)
            self._decoded[name] = weight.decode(self._working_dtypes[kind])
        return self._decoded[name]

    def encode(self, changed: Mapping[str, Node], findings_key: str, draws: Draws) -> Iterator[Quantized]:
        """Quantizes LoRA-merged weights back to their formats, along with any weights that share their scales."""
        gauges = [Gauge(SURVIVAL, encoding_key(findings_key))]
        is_large = sum(math.prod(node.shape) for node in changed.values()) > _MOST_MEASURED_IN_FULL
        sample = set(list(changed)[:: _WEIGHTS_PER_SAMPLE if is_large else 1])
        for dense, nearest in self._encoded_anew(changed):
            name = dense.name
            old = self._quantized[name]
            encoded = nearest
            if name in changed and old.shape == dense.shape:
                dither = draws.dither(name, old.shape).derived("codes")
                encoded = _recoded(nearest, old, self.decoded(name), dense, dither)
                if encoded is nearest or name in sample:
                    encoded = measured(encoded, self.decoded(name), dense, gauges)
            yield replace(encoded, format=old.format, companions=old.companions)

    def _encoded_anew(self, changed: Mapping[str, Node]) -> Iterator[tuple[Dense, Quantized]]:
        for stored_format in dict.fromkeys(self._quantized[name].format for name in changed):
            format = stored_format.joining(self._joined)
            members = [name for name, weight in self._quantized.items() if weight.format == format]
            for names in format.codec.scale_sets(members):
                if not changed.keys().isdisjoint(names):
                    wanted = [Dense(name, changed.get(name) or self.decoded(name)) for name in names]
                    yield from zip(wanted, _encode(format, wanted), strict=True)

    def _working_dtype(self, weight: Quantized) -> DType:
        """The float dtype to dequantize a weight to, so that quantizing it again gives scales of the old dtype."""
        format = weight.format
        if not format.writable:
            raise RefusedError(f"{weight.name} is {format.name} in a layout that lazyckpt only reads. {_DEQUANTIZE}")
        for dtype in sorted(KERNEL_FLOATS, key=lambda dtype: dtype is not self._own_dtype):
            (encoded,) = _encode(format, [Dense(weight.name, weight.decode(dtype))])
            if _stored_dtypes(encoded) == _stored_dtypes(weight):
                return dtype
        raise RefusedError(f"{weight.name} is {format.name} in a layout that lazyckpt does not write. {_DEQUANTIZE}")


def _stored_dtypes(weight: Quantized) -> list[DType]:
    return [node.dtype for node in weight.stored]


def _encode(format: Format, weights: list[Dense]) -> Iterator[Quantized]:
    for weight in weights:
        if reason := format.codec.obstacle(weight.shape):
            raise RefusedError(f"{weight.name} cannot be encoded as {format.name} again: {reason}. {_DEQUANTIZE}")
    return format.encode(weights)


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


def _recoded(encoded: Quantized, old: Quantized, before: Node, wanted: Dense, dither: Dither) -> Quantized:
    """Quantizes a merged weight again under its old scales, with stochastic codes, where the format allows that."""
    levels = _levels_of(old) if dither.is_stochastic else None
    codes, *others = encoded.parts
    if levels is None or not isinstance(codes, JointPart) or others[0].shape != old.parts[1].shape:
        return encoded
    joint = _Recoded(codes.joint, before, cast(old.parts[1], FLOAT32, old.name), levels, dither)
    return encoded.format.holding(wanted, tuple(joint.parts()))
