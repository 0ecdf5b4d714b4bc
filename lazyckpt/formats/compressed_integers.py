"""compressed-tensors' integers: `pack-quantized`, which is also written, and `int-quantized`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import compressed_tensors
from lazyckpt.formats.architectures import is_expert
from lazyckpt.formats.base import Quantized, Scheme, Weight
from lazyckpt.formats.hidden_metadata import read_metadata
from lazyckpt.formats.integer import Affine, Encode, UnpackRows, words
from lazyckpt.formats.parts import require, require_matrix
from lazyckpt.graph.dtypes import INT8, INT32, INT64, KERNEL_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import reshape
from lazyckpt.model import Component, Config

_PER_ROW = -1
_ACTIVATION_PARTS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


@dataclass(frozen=True)
class _Packed(Scheme):
    """llmcompressor's W4A16 and W8A16, without calibration."""

    bits: ClassVar[int]
    group_size: int = 128
    asymmetric: bool = False

    def __post_init__(self) -> None:
        size = self.group_size
        if type(size) is not int or (size != _PER_ROW and (size < 2 or size % 2)):
            raise RefusedError(f"group_size: expected a positive even number, or -1 for whole rows, found {size!r}.")
        if not isinstance(self.asymmetric, bool):
            raise RefusedError(f"asymmetric: expected True or False, found {self.asymmetric!r}.")

    def _refuse_ragged(self, weights: Sequence[Weight]) -> None:
        if not (ragged := [weight for weight in weights if weight.node.shape[1] % self.group_size]):
            return
        common = math.gcd(*(weight.node.shape[1] for weight in weights))
        size = next((size for size in (128, 64, 32, 16) if size < self.group_size and common % size == 0), _PER_ROW)
        raise RefusedError(
            f"Groups of {self.group_size} do not divide the {ragged[0].node.shape[1]} columns of {ragged[0].name}"
            f"{f', nor those of {some(weight.name for weight in ragged[1:])}' if ragged[1:] else ''}. "
            f"Use group_size={size} (--group-size={size}){' for one scale a row' if size == _PER_ROW else ''}, "
            "or exclude these weights."
        )

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        self._refuse_ragged(weights)
        for weight in weights:
            name, node = weight.name, weight.node
            group = node.shape[1] if self.group_size == _PER_ROW else self.group_size
            codes, scales, *zeros = Encode(weight, self.bits, group, self.asymmetric).parts()
            parts: dict[str, Node] = {f"{name}_packed": codes, f"{name}_scale": scales}
            parts[f"{name}_shape"] = constant(np.array(node.shape, np.int64), INT64)
            affine = Affine(name, node.shape, codes, self.bits, scales, None, (1, group), 1 << (self.bits - 1))
            if zeros:
                parts[f"{name}_zero_point"] = zeros[0]
                affine = _with_packed_zeros(affine, zeros[0])
            yield Quantized(name, node.shape, self.name, parts, affine.decode, self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        if self.asymmetric and (experts := list(filter(is_expert, quantized))):
            raise RefusedError(
                f"transformers cannot load experts with zero points, as {some(experts, 2)} would have. "
                "Leave out asymmetric."
            )
        weights = {"num_bits": self.bits, "type": "int", "symmetric": not self.asymmetric, "dynamic": False}
        if self.group_size == _PER_ROW:
            weights["strategy"] = "channel"
        else:
            weights |= {"strategy": "group", "group_size": self.group_size}
        group = {"format": "pack-quantized", "weights": weights}
        return compressed_tensors.configure(component, group, quantized, dense)


@dataclass(frozen=True)
class Int8(_Packed):
    name = "int8"
    bits = 8


@dataclass(frozen=True)
class Int4(_Packed):
    name = "int4"
    bits = 4


SCHEMES = (Int8, Int4)


def _with_packed_zeros(weight: Affine, zeros: Node) -> Affine:
    """Packing adds the same offset to codes and zero points, so it cancels."""
    return replace(weight, zeros=UnpackRows(zeros, weight.shape[0], weight.bits), offset=0)


def detect(component: Component) -> Iterator[Quantized]:
    tensors = component.tensors
    packed = [
        name.removesuffix("_packed")
        for name, node in tensors.items()
        if node.dtype is INT32 and name.endswith(".weight_packed")
    ]
    shapes = {name: require(component, f"{name}_shape", (INT64, INT32), (2,)) for name in packed}
    texts = read_metadata(component, [f"{name}_shape" for name in packed])
    for name, node in shapes.items():
        yield _recognise(component, name, tuple(np.frombuffer(texts[f"{name}_shape"], node.dtype.carrier).tolist()))
    for name, node in tensors.items():
        if node.dtype is INT8 and name.endswith(".weight") and f"{name}_scale" in tensors:
            yield _recognise(component, name, None)


def _recognise(component: Component, name: str, packed_shape: Shape | None) -> Quantized:
    tensors, module = component.tensors, name.removesuffix(".weight")
    settings = compressed_tensors.weight_settings(component, module)
    codes_name = f"{name}_packed" if packed_shape else name
    codes = require_matrix(component, codes_name, (INT32, INT8))
    shape = packed_shape or codes.shape
    bits = _bits(name, settings, codes, shape) if packed_shape else 8
    if not packed_shape and settings.get("type") != "int":
        raise RefusedError(
            f"{name} is int8 with a scale, but no compressed-tensors config describes it. Other tools use these names "
            "for other layouts, which lazyckpt does not read. Put the model's config.json beside its weights."
        )
    if packed_shape:
        require(component, codes_name, (INT32,), (shape[0], words(shape[1], bits)))
    scales = require(component, f"{name}_scale", KERNEL_FLOATS)
    block = _block(name, settings, shape, scales)
    grid = ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])
    spellings = [grid, *([(1,), ()] if grid == (1, 1) else [])]
    parts = {codes_name: codes, f"{name}_scale": require(component, f"{name}_scale", KERNEL_FLOATS, *spellings)}
    weight = Affine(name, shape, codes, bits, reshape(scales, grid), None, block, bool(packed_shape) << (bits - 1))
    if packed_shape:
        parts[f"{name}_shape"] = tensors[f"{name}_shape"]

    zeros_name, order_name = f"{name}_zero_point", f"{name}_g_idx"
    zeros = tensors.get(zeros_name)
    if zeros is not None and zeros.dtype is INT32 and packed_shape and block[0] == 1:
        parts[zeros_name] = require(component, zeros_name, (INT32,), (words(grid[0], bits), grid[1]))
        weight = _with_packed_zeros(weight, zeros)
    elif zeros is not None or settings.get("symmetric") is False:
        parts[zeros_name] = require(component, zeros_name, (INT8,), *spellings)
        weight = replace(weight, zeros=reshape(parts[zeros_name], grid))
    if order_name in tensors or settings.get("actorder") in ("group", "dynamic", True):
        if not packed_shape or bits not in (4, 8) or block[0] != 1:
            raise RefusedError(
                f"{name} has reordered groups (actorder), which are read only when packed in 4 or 8 bits."
            )
        parts[order_name] = require(component, order_name, (INT32,), shape[1:])
        weight = replace(weight, groups=parts[order_name])

    scheme = None
    is_written = packed_shape and block[0] == 1 and not weight.groups and (zeros is None or zeros.dtype is INT32)
    if is_written and bits in (4, 8) and (grid[1] == 1 or block[1] % 2 == shape[1] % block[1] == 0):
        scheme = (Int4 if bits == 4 else Int8)(_PER_ROW if grid[1] == 1 else block[1], zeros is not None)
    companions = tuple(extra for suffix in _ACTIVATION_PARTS if (extra := f"{module}.{suffix}") in tensors)
    label = f"int{settings.get('num_bits', bits)}"
    return Quantized(name, shape, label, parts, weight.decode, scheme, companions)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _bits(name: str, settings: Config, codes: Node, shape: Shape) -> int:
    if min(shape) < 1:
        raise RefusedError(f"{name}_shape: expected two positive sizes, found {list(shape)}. The tensor is damaged.")
    if settings.get("type", "int") != "int":
        raise RefusedError(f"{name} is packed with the type {settings['type']!r}, which lazyckpt does not read.")
    fitting = [bits for bits in range(1, 9) if words(shape[1], bits) == codes.shape[1]]
    bits = settings.get("num_bits", fitting[0] if len(fitting) == 1 else None)
    if not _is_size(bits) or bits > 8:
        raise RefusedError(f"{name}: expected the quantization_config to give num_bits from 1 to 8, found {bits!r}.")
    return int(bits)


def _block(name: str, settings: Config, shape: Shape, scales: Node) -> tuple[int, int]:
    """What one scale covers. Where the config is silent, the scales' shape tells."""
    (rows, columns), strategy, size = shape, settings.get("strategy"), settings.get("group_size")
    if strategy is None:
        groups = max(scales.shape[1], 1) if len(scales.shape) == 2 else 0
        strategy = "group" if _is_size(size) or groups > 1 else "channel" if groups else "tensor"
        size = size or (columns // groups if groups and columns % groups == 0 else None)
    blocks = {"tensor": shape, "channel": (1, columns), "group": (1, size), "block": settings.get("block_structure")}
    if not isinstance(strategy, str) or strategy not in blocks:
        raise RefusedError(f"{name} is quantized with the strategy {strategy!r}, which lazyckpt does not read.")
    block = blocks[strategy]
    if not isinstance(block, list | tuple) or len(block) != 2 or not all(map(_is_size, block)):
        raise RefusedError(f"{name}: the quantization_config gives no valid size for its strategy {strategy!r}.")
    return min(block[0], rows), min(block[1], columns)
