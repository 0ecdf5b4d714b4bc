"""Decodes the quantized weights that an adapter changes, and encodes the results in the same formats."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.model import Component, Dense, Format, Quantized
from lazyckpt.steps.lora.recode import recoded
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
                encoded = recoded(nearest, old, self.decoded(name), dense, dither)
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
