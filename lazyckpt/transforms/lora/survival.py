"""Measures how much of an adapter's delta is left once the merged weights are rounded, or quantized again."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT64, DType
from lazyckpt.graph.node import Joint, JointPart, Need, Node, Output, Producer
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.graph.views import Unary
from lazyckpt.model import Dense, Quantized
from lazyckpt.model.weights import GGUF

_SUMS = (3, 64)
SUMS_BYTES = math.prod(_SUMS) * FLOAT64.itemsize
_LEAST_SHARE = 0.9
_MOST_NOISE = 1.0
_WIDER = {BFLOAT16: "float16 or float32", FLOAT16: "float32"}


def watched_sums(device: Device, key: str) -> Array:
    """Zeros for a kernel to add its sums to, which then go into the findings under `key`."""
    sums = device.zeros(_SUMS, FLOAT64)
    device.watch(sums, partial(_record, key))
    return sums


class Compared(Node):
    """Passes the `rounded` values on, and compares them with the weight `before` and the `wanted` result."""

    __slots__ = ("before", "key", "rounded", "wanted")
    kernels = ("lora.survival",)

    def __init__(self, before: Node, wanted: Node, rounded: Node, key: str) -> None:
        self.before = before
        self.wanted = wanted
        self.rounded = rounded
        self.key = key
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
        device.run("lora.survival", *(array.reshape(-1) for array in arrays), watched_sums(device, self.key))
        return arrays[-1]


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
        return SUMS_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        device.run("lora.survival", *(array.reshape(-1) for array in arrays[1:]), watched_sums(device, self.key))
        return arrays[0]


class _MeasuredBlocks(Unary):
    """The same for an encoder that gives one tensor, of ggml's blocks."""

    __slots__ = ("compared", "key")
    kernels = ("lora.survival",)

    def __init__(self, blocks: Node, compared: Sequence[Node], key: str) -> None:
        super().__init__(blocks)
        self.compared = tuple(compared)
        self.key = key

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
        device.run("lora.survival", *(array.reshape(-1) for array in arrays[1:]), watched_sums(device, self.key))
        return arrays[0]


def _record(key: str, sums: HostArray, findings: Findings) -> None:
    findings.add(key, sums.sum(axis=1).tolist())


def measured(encoded: Quantized, before: Node, wanted: Dense, key: str) -> Quantized:
    """`encoded`, which holds `wanted`, such that computing it adds to the findings under `key`."""
    if encoded.format.convention.method == GGUF:
        return _measured_blocks(encoded, before, wanted, key)
    codes = encoded.parts[0]
    if not isinstance(codes, JointPart):
        return encoded
    view = encoded.format.codec.encoder_view
    compared = [view(before), view(wanted.node), view(encoded.decode(wanted.dtype))]
    outputs = _Measured(codes.joint, compared, _encoding_key(key)).parts()
    return encoded.format.holding(wanted, (*outputs, *encoded.parts[len(outputs) :]))


def _measured_blocks(encoded: Quantized, before: Node, wanted: Dense, key: str) -> Quantized:
    from lazyckpt.formats.codecs import ggml
    from lazyckpt.formats.conventions.gguf import Ggml

    codec = encoded.format.codec
    assert isinstance(codec, Ggml)
    arranged = codec.arrangement.forward(before), codec.arrangement.forward(wanted.node)
    parts: list[Node] = []
    for blocks, kind, *compared in zip(encoded.parts, codec.kinds, *arranged, strict=True):
        compared.append(ggml.decode(blocks, kind, wanted.dtype, wanted.name))
        parts.append(_MeasuredBlocks(blocks, compared, _encoding_key(key)))
    return encoded.format.holding(wanted, tuple(parts))


def _encoding_key(key: str) -> str:
    return f"{key} encoded"


class _Survival(NamedTuple):
    """What one rounding did to the delta, over all weights."""

    delta_survived: float
    error_relative_to_delta: float

    @property
    def is_poor(self) -> bool:
        return self.delta_survived < _LEAST_SHARE or self.error_relative_to_delta > _MOST_NOISE

    def __str__(self) -> str:
        return (
            f"kept {self.delta_survived:.0%} of the adapter's delta, with a rounding error "
            f"{self.error_relative_to_delta:.2g} times the delta's size"
        )


def _survival(findings: Findings, key: str) -> _Survival | None:
    """None if nothing was measured, or the delta is zero."""
    delta, kept, error = findings.sums.get(key, (0.0, 0.0, 0.0))
    if not delta:
        return None
    return _Survival(kept / delta, math.sqrt(error / delta))


def conclude(key: str, dtypes: Collection[DType], findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    """The figures for the report, and warnings if too little is left. `dtypes` are those of the dense results.

    A quantized weight is rounded to a dense type and then encoded. The figures are those of the encoding.
    """
    rounding = _survival(findings, key)
    encoding = _survival(findings, _encoding_key(key))
    warnings = []
    if rounding is None and key in findings.sums:
        warnings.append(
            "The adapter's delta is zero, so its factors change no weight. Was it saved before training, "
            "or is its lora_alpha, scaling or strength zero?"
        )
    if rounding and rounding.is_poor:
        warnings.append(_rounding_warning(rounding, dtypes, _encoding_key(key) in findings.sums))
    if encoding and encoding.is_poor:
        warnings.append(
            f"Quantizing the merged weights again {encoding}. "
            "To keep all of it, call dequantize (--dequantize) before the merge."
        )
    reported = encoding or rounding
    return reported._asdict() if reported else {}, tuple(warnings)


def _rounding_warning(rounding: _Survival, dtypes: Collection[DType], is_quantized: bool) -> str:
    narrowest = next((dtype for dtype in _WIDER if dtype in dtypes), BFLOAT16)
    first = "call dequantize (--dequantize) before the merge, and " if is_quantized else ""
    target = f" to {narrowest}" if narrowest in dtypes else ""
    return (
        f"Rounding the merged weights{target} {rounding}. "
        f"To keep more, {first}pass dtype (--dtype) {_WIDER[narrowest]}, and load the model in that type."
    )
