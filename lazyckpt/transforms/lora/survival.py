"""Measures how much of an adapter's delta is left once the merged weight has been quantized again."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lazyckpt.formats.base import Quantized
from lazyckpt.graph.cast import Cast
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT64
from lazyckpt.graph.node import Joint, JointPart, Need, Node, Output, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.views import Permute, Reshape, Unary, permute, reshape

_SUMS = (3, 64)
_LEAST_SHARE, _MOST_NOISE = 0.9, 1.0


class Landmark(Unary):
    """A merged weight, marked so that it can be found again beneath whatever views an encoder puts on it."""

    __slots__ = ()

    @property
    def grain(self) -> Shape:
        return self.source.grain

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return arrays[0]


class _Measured(Joint):
    """Passes an encoder's results on, and decodes them while the weight is still at hand.

    `compared` are the weight before, as wanted and as stored, each laid out like the encoder's input `source`.
    """

    __slots__ = ("compared", "encoder", "key", "source")
    kernels = ("lora.survival",)

    def __init__(self, encoder: Joint, source: Producer, compared: Sequence[Node], key: str) -> None:
        self.encoder, self.source, self.compared, self.key = encoder, source, tuple(compared), key
        self.shape = encoder.shape

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.encoder, *self.compared

    @property
    def grain(self) -> Shape:
        return self.encoder.grain

    @property
    def outputs(self) -> Sequence[Output]:
        return self.encoder.outputs

    def needs(self, region: Region) -> Sequence[Need]:
        encoded = next(needed for node, needed in self.encoder.needs(region) if node is self.source)
        return [(self.encoder, region), *((node, encoded) for node in self.compared)]

    def scratch(self, region: Region) -> int:
        return math.prod(_SUMS) * FLOAT64.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums = device.zeros(_SUMS, FLOAT64)
        device.run("lora.survival", *(array.reshape(-1) for array in arrays[1:]), sums)
        device.watch(sums, partial(_record, self.key))
        return arrays[0]


def _record(key: str, sums: HostArray, findings: Findings) -> None:
    findings.add(key, sums.sum(axis=1).tolist())


def measured(encoded: Quantized, before: Node, wanted: Landmark, key: str) -> Mapping[str, Node]:
    """The parts of `encoded`, which holds `wanted`, such that computing them adds to the findings under `key`."""
    codes = _beneath_views(next(iter(encoded.parts.values())))
    if not isinstance(codes, JointPart):
        return encoded.parts
    encoder = codes.joint
    source = next((node for node in encoder.inputs if _beneath_views(node) is wanted), None)
    if source is None:
        return encoded.parts
    compared = [_viewed_like(source, node) for node in (before, wanted, encoded.decode(wanted.dtype))]
    parts = _Measured(encoder, source, compared, key).parts()

    def rerouted(node: Node) -> Node:
        part = _beneath_views(node)
        if not isinstance(part, JointPart) or part.joint is not encoder:
            return node
        return _viewed_like(node, parts[part.index]) if part.dtype is node.dtype else node

    return {name: rerouted(node) for name, node in encoded.parts.items()}


def _beneath_views(node: Producer) -> Producer:
    while isinstance(node, Reshape | Permute | Cast):
        node = node.source
    return node


def _viewed_like(view: Producer, other: Node) -> Node:
    """`other`, reshaped and permuted as what lies beneath `view` is."""
    if isinstance(view, Reshape):
        return reshape(_viewed_like(view.source, other), view.shape)
    if isinstance(view, Permute):
        return permute(_viewed_like(view.source, other), view.axes)
    return _viewed_like(view.source, other) if isinstance(view, Cast) else other


def conclude(key: str, findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    delta, kept, error = findings.sums.get(key, (0.0, 0.0, 0.0))
    if not delta:
        return {}, ()
    share, noise = kept / delta, math.sqrt(error / delta)
    figures = {"delta_survived": share, "error_relative_to_delta": noise}
    if share >= _LEAST_SHARE and noise <= _MOST_NOISE:
        return figures, ()
    warning = (
        f"Quantizing the merged weights again kept {share:.0%} of the adapter's delta, with a rounding error "
        f"{noise:.2g} times the delta's size. To keep all of it, call dequantize (--dequantize) before the merge."
    )
    return figures, (warning,)
