"""FP8: E4M3 codes with a scale for each tensor, row or block, in every layout that is in use."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.formats import compressed_tensors
from lazyckpt.formats.architectures import module_of
from lazyckpt.formats.base import Quantized, Scheme, Weight, not_finite
from lazyckpt.formats.config import quantization_config, skip_list, with_quantization_config
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, E4M3, E8M0, FLOAT32, KERNEL_FLOATS, UINT8, DType
from lazyckpt.graph.node import Joint, Need, Node, Output, Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, coarsen, extents
from lazyckpt.graph.views import reinterpret, reshape
from lazyckpt.model import Component

Block2D = tuple[int, int]

_USUAL_BLOCK = (128, 128)


class _Encode(Joint):
    """Codes, and one scale for each row."""

    __slots__ = ("name", "source")

    def __init__(self, weight: Weight) -> None:
        self.name, self.source, self.shape = weight.name, weight.node, weight.node.shape

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    @property
    def outputs(self) -> Sequence[Output]:
        return Output(E4M3, (1, 1)), Output(FLOAT32, self.grain)


class _EncodeRows(_Encode):
    __slots__ = ()
    kernels = ("fp8.encode_rows",)

    @property
    def outputs(self) -> Sequence[Output]:
        return Output(E4M3, (1, 1)), Output(self.source.dtype, self.grain)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales = self.allocate(region, device)
        epsilon, invalid = compressed_tensors.EPSILON[self.source.dtype], device.flag(not_finite(self.name))
        device.run("fp8.encode_rows", arrays[0], epsilon, codes, scales.reshape(-1), invalid)
        return codes, scales


class _EncodeRowsMultiplied(_Encode):
    __slots__ = ()
    kernels = ("fp8.encode_rows_multiplied",)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales = self.allocate(region, device)
        invalid = device.flag(not_finite(self.name))
        device.run("fp8.encode_rows_multiplied", arrays[0], codes, scales.reshape(-1), invalid)
        return codes, scales


class _EncodeBlocks(_Encode):
    __slots__ = ("block", "power_of_two")
    kernels = ("fp8.encode_blocks",)

    def __init__(self, weight: Weight, block: Block2D, power_of_two: bool) -> None:
        super().__init__(weight)
        self.block, self.power_of_two = block, power_of_two

    @property
    def grain(self) -> Shape:
        return self.block

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales = self.allocate(region, device)
        invalid = device.flag(not_finite(self.name))
        device.run("fp8.encode_blocks", arrays[0], *self.block, self.power_of_two, codes, scales, invalid)
        return codes, scales


class _Decode(Node):
    """`scales` is a float32 grid over the last two axes of `codes`."""

    __slots__ = ("block", "codes", "divide", "scales")
    kernels = ("fp8.decode",)

    def __init__(self, codes: Node, scales: Node, block: Block2D, divide: bool, dtype: DType) -> None:
        self.codes, self.scales, self.block, self.divide = codes, scales, block, divide
        self.shape, self.dtype = codes.shape, dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.codes, self.scales

    @property
    def grain(self) -> Shape:
        *lead, rows, columns = self.codes.grain
        return *lead, rows, math.lcm(columns, self.block[1] if self.scales.shape[-1] > 1 else 1)

    @property
    def variant(self) -> Hashable:
        return self.block

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.codes, region), (self.scales, (*region[:-2], *coarsen(region[-2:], self.block)))

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        codes, scales, target = (array.reshape(-1, *array.shape[-2:]) for array in (*arrays, out))
        device.run("fp8.decode", codes, scales, *self.block, region[-2][0] % self.block[0], self.divide, target)
        return out


def _decode(
    name: str, codes: Node, grid: Node, block: Block2D, divide: bool, rounding: DType | None, dtype: DType
) -> Node:
    """`rounding` is the type that the format's own decoder multiplies in, where that is narrower than float32."""
    if grid.dtype is UINT8:
        grid = reinterpret(grid, E8M0)
    if codes.dtype is not E4M3:
        codes = cast(codes, FLOAT32, name)
    product = rounding or (dtype if dtype in KERNEL_FLOATS else FLOAT32)
    return cast(_Decode(codes, cast(grid, FLOAT32, name), block, divide, product), dtype, name)


@dataclass(frozen=True)
class PerRow(Scheme):
    """compressed-tensors' `float-quantized`, as llmcompressor's FP8_DYNAMIC writes it."""

    name = "fp8"

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        for weight in weights:
            name, shape = weight.name, weight.node.shape
            codes, scales = _EncodeRows(weight).parts()
            decode = partial(_decode, name, codes, scales, (1, shape[1]), False, scales.dtype)
            yield Quantized(name, shape, self.name, {name: codes, f"{name}_scale": scales}, decode, self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        numbers = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "format": "float-quantized",
            "weights": numbers | {"strategy": "channel", "dynamic": False},
            "input_activations": numbers | {"strategy": "token", "dynamic": True},
        }
        return compressed_tensors.configure(component, group, quantized, dense)


@dataclass(frozen=True)
class Block(Scheme):
    """DeepSeek's layout. Despite its name, `weight_scale_inv` multiplies."""

    name = "fp8-block"
    block_size: Any = 128
    _power_of_two: bool = False

    def __post_init__(self) -> None:
        size = self.block_size
        block = _as_block(size if isinstance(size, list | tuple) else (size, size))
        if block is None:
            raise RefusedError(f"block_size: expected a positive whole number or a pair of them, found {size!r}.")
        object.__setattr__(self, "block_size", block)

    def obstacle(self, weight: Weight) -> str | None:
        height, width = self.block_size
        if (reason := super().obstacle(weight)) or not any(map(int.__mod__, weight.node.shape, (height, width))):
            return reason
        return f"its shape is ragged in {height}x{width} blocks, which transformers decodes wrongly"

    def advice(self, refused: Sequence[Weight]) -> str:
        common = math.gcd(*self.block_size, *(extent for weight in refused for extent in weight.node.shape))
        if common == min(self.block_size):
            return super().advice(refused)
        smaller = f", or block_size={common} (--block-size {common})" if common >= 16 else ""
        return f"Use fp8, which holds a matrix of any shape{smaller}."

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        for weight in weights:
            name = weight.name
            codes, scales = _EncodeBlocks(weight, self.block_size, self._power_of_two).parts()
            decode = partial(_decode, name, codes, scales, self.block_size, False, None)
            yield Quantized(name, codes.shape, self.name, {name: codes, f"{name}_scale_inv": scales}, decode, self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        entry = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.block_size),
            "modules_to_not_convert": skip_list(dense, quantized, None),
        }
        return with_quantization_config(component, entry)


@dataclass(frozen=True)
class Grok(Scheme):
    """The layout of Grok-2's FP8 release: a float32 `.scale` for each row, which divides. It has no config."""

    name = "fp8-grok"

    def loader_obstacle(self, weight: Weight) -> str | None:
        return None

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        for weight in weights:
            name, shape = weight.name, weight.node.shape
            codes, scales = _EncodeRowsMultiplied(weight).parts()
            decode = partial(_decode, name, codes, scales, (1, shape[1]), True, None)
            parts = {name: codes, f"{name}.scale": reshape(scales, shape[:1])}
            yield Quantized(name, shape, self.name, parts, decode, self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        return component

    def warnings(self, component: Component, weights: Sequence[Weight]) -> tuple[str, ...]:
        return (
            "transformers ignores fp8-grok's scales and loads the raw codes as weights. Dequantize before loading.",
        )


SCHEMES = (PerRow, Block, Grok)


def detect(component: Component) -> Iterator[Quantized]:
    tensors = component.tensors
    for name, codes in tensors.items():
        if codes.dtype not in BYTE_FLOATS or len(codes.shape) < 2 or 0 in codes.shape:
            continue
        module = module_of(name)
        spellings = dict.fromkeys(
            (
                f"{name}_scale_inv",
                f"{name}_scale",
                f"{name}.scale",
                f"{module}.scale",
                f"{module}.scale_weight",
            )
        )
        found = [spelling for spelling in spellings if spelling in tensors]
        if len(found) > 1:
            raise RefusedError(f"{name} has two scales, {found[0]} and {found[1]}, so its layout is unknown.")
        if found:
            yield _recognise(component, name, found[0])


def _recognise(component: Component, name: str, scale_name: str) -> Quantized:
    tensors, module, config = component.tensors, module_of(name), quantization_config(component)
    codes, scales = tensors[name], tensors[scale_name]
    if scales.dtype not in (*DENSE_FLOATS, E8M0, UINT8):
        raise RefusedError(f"{scale_name}: expected a float or exponent scale, found {scales.dtype}.")
    settings = compressed_tensors.weight_settings(component, module)
    if settings.get("symmetric") is False:
        raise RefusedError(f"{name} is asymmetric FP8, which lazyckpt does not read.")
    per_row = scales.shape in (codes.shape[:-1], (*codes.shape[:-1], 1))
    divide = scale_name == f"{name}.scale" and (name != module or per_row)
    if divide and not per_row:
        raise RefusedError(
            f"{scale_name}: expected one scale for each of {codes.shape[-2]} rows, found shape {list(scales.shape)}."
        )
    declared = config.get("weight_block_size") or settings.get("block_structure")
    declared = declared or ((1, settings["group_size"]) if settings.get("group_size") else None)
    grid, block = _grid(name, codes.shape, scales, declared)

    is_compressed = (
        config.get("quant_method", compressed_tensors.METHOD) == compressed_tensors.METHOD
        and scale_name == f"{name}_scale"
    )
    rounding = scales.dtype if is_compressed and scales.dtype in KERNEL_FLOATS else None
    scheme: Scheme | None = None
    if codes.dtype is E4M3 and len(codes.shape) == 2:
        if divide and scales.dtype is FLOAT32 and len(scales.shape) == 1:
            scheme = Grok()
        elif is_compressed and scales.shape == (codes.shape[0], 1) and scales.dtype in KERNEL_FLOATS:
            scheme = PerRow()
        elif scale_name == f"{name}_scale_inv" and scales.dtype is FLOAT32 and len(scales.shape) == 2:
            scheme = Block(block, _power_of_two=config.get("scale_fmt") == "ue8m0")
    label = Grok.name if divide else PerRow.name if grid.shape[-1] == 1 and not declared else Block.name
    extras = (
        "input_scale",
        "activation_scale",
        "scale_input",
        "input_zero_point",
        "weight_zero_point",
        "output_scale",
    )
    companions = tuple(extra for suffix in extras for joint in "._" if (extra := f"{module}{joint}{suffix}") in tensors)
    decode = partial(_decode, name, codes, grid, block, divide, rounding)
    return Quantized(name, codes.shape, label, {name: codes, scale_name: scales}, decode, scheme, companions)


def _grid(name: str, shape: Shape, scales: Node, declared: Any) -> tuple[Node, Block2D]:
    """The scales as a grid over the last two axes, and the size of the block that each covers."""
    *lead, rows, columns = shape
    count, found = math.prod(lead), scales.shape
    if len(found) == 4 and not lead and found[1] == found[3] == 1:  # ModelOpt's blocks.
        found, declared = found[::2], declared if _as_block(declared) and declared[0] > 1 else None
    elif found == shape[:-1]:
        found = (*found, 1)
    elif math.prod(found) == count and len(found) < len(shape):
        found = (*lead, 1, 1)
    if declared is not None and _as_block(declared) is None:
        raise RefusedError(f"quantization_config: expected a block size of two positive numbers, found {declared!r}.")

    if len(found) == len(shape) and list(found[:-2]) == lead and 0 not in found:
        candidates = [
            _as_block(declared),
            (1, columns),
            (rows, columns),
            (1, 32) if scales.dtype.itemsize == 1 else None,
        ]
        if declared is None:
            exact = rows % found[-2] == columns % found[-1] == 0
            candidates += [_USUAL_BLOCK, (rows // found[-2], columns // found[-1]) if exact else None]
        for block in candidates:
            if block and (ceil_div(rows, block[0]), ceil_div(columns, block[1])) == found[-2:]:
                return reshape(scales, found), block
    expected = f"blocks of {list(declared)}" if declared else "a tensor, row or block scale"
    raise RefusedError(
        f"{name} has shape {list(shape)}, and its scale of shape {list(scales.shape)} does not fit {expected}. "
        "Check weight_block_size in the config."
    )


def _as_block(value: Any) -> Block2D | None:
    valid = (
        isinstance(value, list | tuple) and len(value) == 2 and all(type(n) is int and 0 < n < 1 << 31 for n in value)
    )
    return (value[0], value[1]) if valid else None
