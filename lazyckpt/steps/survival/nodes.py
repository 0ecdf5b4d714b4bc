"""Nodes that pass rounded or encoded weights on, and add up what that has left of a delta."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT64, INT32
from lazyckpt.graph.node import Joint, JointPart, Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.views import Unary
from lazyckpt.model import Dense, Quantized

SURVIVAL = "lora.survival"
ALIGNMENT = "lora.alignment"
_SUM_COUNTS = {SURVIVAL: 3, ALIGNMENT: 4}
_LANES = 64
SUMS_BYTES = sum(_SUM_COUNTS.values()) * _LANES * FLOAT64.itemsize


class Gauge(NamedTuple):
    """Names a kernel that measures how much of a merge's weight change survives rounding, and a key for its results."""

    kernel: str
    key: str

    def sums(self, device: Device) -> Array:
        """Allocates zeroed accumulators for a measuring kernel, whose totals are added to the job's measurements."""
        sums = device.zeros((_SUM_COUNTS[self.kernel], _LANES), FLOAT64)
        device.watch(sums, partial(_record, self.key))
        return sums


def changes_key(key: str) -> str:
    """The key in a job's measurements that counts the chunks in which a LoRA update is not zero."""
    return f"{key} changes"


def watched_change(device: Device, key: str) -> Array:
    """A flag for the LoRA kernel to set if the update is not zero in its chunk."""
    flag = device.zeros((1, 1), INT32)
    device.watch(flag, partial(_record, changes_key(key)))
    return flag.reshape(-1)


def _compare(device: Device, gauges: Sequence[Gauge], versions: Sequence[Array]) -> None:
    for gauge in gauges:
        device.run(gauge.kernel, *(array.reshape(-1) for array in versions), gauge.sums(device))


class Compared(Node):
    """Passes rounded weights on unchanged, and measures how much of a merge's change, `wanted - before`, they keep."""

    __slots__ = ("before", "gauges", "rounded", "wanted")
    kernels = (SURVIVAL, ALIGNMENT)

    def __init__(self, before: Node, wanted: Node, rounded: Node, gauges: Sequence[Gauge]) -> None:
        self.before = before
        self.wanted = wanted
        self.rounded = rounded
        self.gauges = gauges
        self.shape = rounded.shape
        self.dtype = rounded.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.before, self.wanted, self.rounded

    @property
    def grain(self) -> Shape:
        return self.rounded.grain

    def scratch(self, region: Region) -> int:
        return SUMS_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        _compare(device, self.gauges, arrays)
        return arrays[-1]


class _Measured(Joint):
    """Passes on a quantizer's codes and scales, and measures how much of a merged update they keep."""

    __slots__ = ("compared", "encoder", "gauges")
    kernels = (SURVIVAL, ALIGNMENT)

    def __init__(self, encoder: Joint, compared: Sequence[Node], gauges: Sequence[Gauge]) -> None:
        self.encoder = encoder
        self.compared = tuple(compared)
        self.gauges = gauges
        self.shape = encoder.shape

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.encoder, *self.compared

    @property
    def grain(self) -> Shape:
        return self.encoder.grain

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return self.encoder.outputs

    def needs(self, region: Region) -> Sequence[Need]:
        _, encoded = self.encoder.needs(region)[0]
        return [(self.encoder, region), *((node, encoded) for node in self.compared)]

    def scratch(self, region: Region) -> int:
        return SUMS_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        _compare(device, self.gauges, arrays[1:])
        return arrays[0]


class _MeasuredBlocks(Unary):
    """Passes on a quantizer's packed blocks, and measures how much of a merge's weight change they keep."""

    __slots__ = ("compared", "gauges")
    kernels = (SURVIVAL, ALIGNMENT)

    def __init__(self, blocks: Node, compared: Sequence[Node], gauges: Sequence[Gauge]) -> None:
        super().__init__(blocks)
        self.compared = tuple(compared)
        self.gauges = gauges

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, *self.compared

    @property
    def grain(self) -> Shape:
        return self.source.grain

    def needs(self, region: Region) -> Sequence[Need]:
        _, encoded = self.source.needs(region)[0]
        return [(self.source, region), *((node, encoded) for node in self.compared)]

    def scratch(self, region: Region) -> int:
        return SUMS_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        _compare(device, self.gauges, arrays[1:])
        return arrays[0]


def _record(key: str, sums: HostArray, findings: Findings) -> None:
    findings.add(key, [sum(lanes) for lanes in sums.tolist()])


def measured(encoded: Quantized, before: Node, wanted: Dense, gauges: Sequence[Gauge]) -> Quantized:
    """Wraps a quantized weight, so that computing it also measures how much of a merge's change quantizing keeps."""
    if by_part := encoded.format.codec.compared_by_part(encoded, (before, wanted.node), wanted.dtype):
        pairs = zip(encoded.parts, by_part, strict=True)
        return encoded.format.holding(wanted, tuple(_MeasuredBlocks(blocks, nodes, gauges) for blocks, nodes in pairs))
    codes = encoded.parts[0]
    if not isinstance(codes, JointPart):
        return encoded
    view = encoded.format.codec.encoder_view
    compared = [view(before), view(wanted.node), view(encoded.decode(wanted.dtype))]
    outputs = _Measured(codes.joint, compared, gauges).parts()
    measuring = encoded.format.holding(wanted, (*outputs, *encoded.parts[len(outputs) :]))
    return replace(measuring, companions=encoded.companions)
