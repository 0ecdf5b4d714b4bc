"""Measures how much of an adapter's delta is left once the merged weight has been quantized again."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT64
from lazyckpt.graph.node import Joint, JointPart, Need, Node, Output, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.model import Dense, Quantized

_SUMS = (3, 64)
_LEAST_SHARE = 0.9
_MOST_NOISE = 1.0


class _Measured(Joint):
    """Passes an encoder's results on, and compares weights that are laid out like its input while they are at hand."""

    __slots__ = ("compared", "encoder", "key")
    kernels = ("lora.survival",)

    def __init__(self, encoder: Joint, compared: Sequence[Node], key: str) -> None:
        self.encoder = encoder
        self.compared = tuple(compared)
        self.key = key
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
        _, encoded = self.encoder.needs(region)[0]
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


def measured(encoded: Quantized, before: Node, wanted: Dense, key: str) -> Quantized:
    """`encoded`, which holds `wanted`, such that computing it adds to the findings under `key`."""
    codes = encoded.parts[0]
    if not isinstance(codes, JointPart):
        return encoded
    view = encoded.format.codec.encoder_view
    compared = [view(before), view(wanted.node), view(encoded.decode(wanted.dtype))]
    outputs = _Measured(codes.joint, compared, key).parts()
    return encoded.format.holding(wanted, (*outputs, *encoded.parts[len(outputs) :]))


def conclude(key: str, findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    """The figures for the report, and a warning if too little is left."""
    delta, kept, error = findings.sums.get(key, (0.0, 0.0, 0.0))
    if not delta:
        return {}, ()
    share = kept / delta
    noise = math.sqrt(error / delta)
    figures = {"delta_survived": share, "error_relative_to_delta": noise}
    if share >= _LEAST_SHARE and noise <= _MOST_NOISE:
        return figures, ()
    warning = (
        f"Quantizing the merged weights again kept {share:.0%} of the adapter's delta, with a rounding error "
        f"{noise:.2g} times the delta's size. To keep all of it, call dequantize (--dequantize) before the merge."
    )
    return figures, (warning,)
