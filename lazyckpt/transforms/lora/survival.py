"""Measures how much of an adapter's delta is left once the merged weight has been quantized again."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lazyckpt.formats.base import Quantized
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT64
from lazyckpt.graph.node import Joint, Need, Node, Output, Part, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.views import Permute, Reshape, permute, reshape

_SUMS = (3, 64)
_LEAST_SHARE, _MOST_NOISE = 0.9, 1.0


class _Measured(Joint):
    """Passes an encoder's results on, and decodes them while the weight is still at hand."""

    __slots__ = ("compared", "encoder", "key")
    kernels = ("lora.survival",)

    def __init__(self, encoder: Joint, compared: Sequence[Node], key: str) -> None:
        self.encoder, self.compared, self.key, self.shape = encoder, tuple(compared), key, encoder.shape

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
        return [(node, region) for node in self.inputs]

    def scratch(self, region: Region) -> int:
        return math.prod(_SUMS) * FLOAT64.itemsize

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums = device.zeros(_SUMS, FLOAT64)
        device.run("lora.survival", *(array.reshape(-1) for array in arrays[1:]), sums)
        device.watch(sums, partial(_record, self.key))
        return arrays[0]


def _record(key: str, sums: HostArray, findings: Findings) -> None:
    findings.add(key, sums.sum(axis=1).tolist())


def measured(encoded: Quantized, before: Node, wanted: Node, key: str) -> Mapping[str, Node]:
    """The parts of `encoded`, which holds `wanted`, such that computing them adds to the findings under `key`."""
    codes = _beneath_views(next(iter(encoded.parts.values())))
    if not isinstance(codes, Part) or math.prod(codes.joint.shape) != math.prod(wanted.shape):
        return encoded.parts
    encoder = codes.joint
    seen_as = next((node for node in encoder.inputs if _beneath_views(node) is _beneath_views(wanted)), None)
    compared = (before, wanted, encoded.decode(wanted.dtype))
    if isinstance(seen_as, Node):
        compared = (_viewed_like(seen_as, wanted, before), seen_as, _viewed_like(seen_as, wanted, compared[2]))
    parts = _Measured(encoder, [reshape(node, encoder.shape) for node in compared], key).parts()

    def rerouted(node: Node) -> Node:
        part = _beneath_views(node)
        return _viewed_like(node, part, parts[part.index]) if isinstance(part, Part) and part.joint is encoder else node

    return {name: rerouted(node) for name, node in encoded.parts.items()}


def _beneath_views(node: Any) -> Any:
    while isinstance(node, Reshape | Permute):
        node = node.source
    return node


def _viewed_like(view: Node, original: Node, other: Node) -> Node:
    """`other`, reshaped and permuted as `original` was to give `view`."""
    if isinstance(view, Reshape) and view is not original:
        return reshape(_viewed_like(view.source, original, other), view.shape)
    if isinstance(view, Permute) and view is not original:
        return permute(_viewed_like(view.source, original, other), view.axes)
    # Views simplify, so those that `original` itself consists of may be missing from `view`.
    while original is not view and isinstance(original, Reshape | Permute):
        if isinstance(original, Permute):
            other = permute(other, [original.axes.index(axis) for axis in range(len(original.axes))])
        other, original = reshape(other, original.source.shape), original.source
    return other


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
