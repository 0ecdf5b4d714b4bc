"""Recognises integers: `pack-quantized` and `int-quantized`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.architectures.names import module_of
from lazyckpt.architectures.sizes import is_size
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.fp8 import as_block
from lazyckpt.formats.codecs.integer import Integers, words
from lazyckpt.formats.conventions.compressed_tensors.convention import COMPRESSED_TENSORS
from lazyckpt.formats.conventions.compressed_tensors.groups import Groups
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import INT8, INT32, INT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.views import reshape
from lazyckpt.model import Config, Format, Quantized

_ACTIVATION_PARTS = (
    "{module}.input_scale",
    "{module}.input_zero_point",
    "{module}.output_scale",
    "{module}.output_zero_point",
)


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds compressed-tensors' integer weights, packed or as int8."""
    groups = Groups(listing.entry)
    for name, shape in _packed_shapes(listing).items():
        yield _packed(listing, name, shape, groups.weight_settings(module_of(name)))
    for name, node in listing.tensors.items():
        if node.dtype is INT8 and name.endswith(".weight") and f"{name}_scale" in listing.tensors:
            yield _unpacked(listing, name, groups.weight_settings(module_of(name)))


def _packed_shapes(listing: Listing) -> dict[str, Shape]:
    """Reads the dense shape of each packed weight from its `weight_shape` tensor."""
    names = [
        name.removesuffix("_packed")
        for name, node in listing.tensors.items()
        if node.dtype is INT32 and name.endswith(".weight_packed")
    ]
    nodes = {name: listing.require(f"{name}_shape", (INT64, INT32), (2,)) for name in names}
    data = listing.read(f"{name}_shape" for name in names)
    return {name: tuple(np.frombuffer(data[f"{name}_shape"], nodes[name].dtype.carrier).tolist()) for name in names}


def _packed(listing: Listing, name: str, shape: Shape, settings: Config) -> Quantized:
    codes = listing.require_matrix(f"{name}_packed", (INT32,))
    bits = _bits(name, settings, codes, shape)
    listing.require(f"{name}_packed", (INT32,), (shape[0], words(shape[1], bits)))
    names = ["{weight}_packed", "{weight}_scale", "{weight}_shape"]
    return _with_scales(listing, name, shape, settings, Integers.packed(bits, None, has_zeros=False), codes, names)


def _unpacked(listing: Listing, name: str, settings: Config) -> Quantized:
    codes = listing.require_matrix(name, (INT8,))
    if settings.get("type") != "int":
        raise RefusedError(
            f"{name} is int8 with a scale, but no compressed-tensors config describes it. Other tools use these names "
            "for other layouts, which lazyckpt does not read. Put the model's config.json beside its weights."
        )
    return _with_scales(listing, name, codes.shape, settings, Integers(8, None), codes, ["{weight}", "{weight}_scale"])


def _with_scales(
    listing: Listing, name: str, shape: Shape, settings: Config, codec: Integers, codes: Node, names: list[str]
) -> Quantized:
    """Builds an integer weight from its codes, with the scales, zero points and group index stored beside them."""
    rows, columns = _block(name, settings, shape, listing.require(f"{name}_scale", KERNEL_FLOATS))
    grid = ceil_div(shape[0], rows), ceil_div(shape[1], columns)
    codec = replace(codec, rows=rows, group=columns if grid[1] > 1 else None)
    parts = [codes, _grid(listing, f"{name}_scale", KERNEL_FLOATS, grid)]
    is_packed_by_row = codes.dtype is INT32 and rows == 1

    zeros = listing.tensors.get(f"{name}_zero_point")
    if zeros is not None and zeros.dtype is INT32 and is_packed_by_row:
        parts.append(listing.require(f"{name}_zero_point", (INT32,), (words(grid[0], codec.bits), grid[1])))
        codec = Integers.packed(codec.bits, codec.group, has_zeros=True)
    elif zeros is not None or settings.get("symmetric") is False:
        parts.append(_grid(listing, f"{name}_zero_point", (INT8,), grid))
        codec = replace(codec, has_zeros=True)
    if codec.has_zeros:
        names.append("{weight}_zero_point")

    if f"{name}_g_idx" in listing.tensors or settings.get("actorder") in ("group", "dynamic", True):
        if not is_packed_by_row or codec.bits not in (4, 8):
            raise RefusedError(
                f"{name} has reordered groups (actorder), which are read only when packed in 4 or 8 bits."
            )
        parts.append(listing.require(f"{name}_g_idx", (INT32,), shape[1:]))
        codec = replace(codec, indexed=True)
        names.append("{weight}_g_idx")

    label = f"int{settings.get('num_bits', codec.bits)}"
    writable = is_packed_by_row and _can_encode(codec, shape)
    format = Format(label, codec, COMPRESSED_TENSORS, tuple(names), writable, endings=(".weight",))
    return listing.weight(name, shape, format, tuple(parts), companions=_ACTIVATION_PARTS)


def _can_encode(codec: Integers, shape: Shape) -> bool:
    if codec.bits not in (4, 8) or codec != Integers.packed(codec.bits, codec.group, has_zeros=codec.has_zeros):
        return False
    return codec.group is None or (codec.group % 2 == 0 and shape[1] % codec.group == 0)


def _grid(listing: Listing, name: str, dtypes: tuple[DType, ...], grid: Shape) -> Node:
    """A weight's scales or zero points in the shape `grid`. A single value may be stored with fewer axes."""
    shapes = [grid, (1,), ()] if grid == (1, 1) else [grid]
    return reshape(listing.require(name, dtypes, *shapes), grid)


def _bits(name: str, settings: Config, codes: Node, shape: Shape) -> int:
    if min(shape) < 1:
        raise RefusedError(f"{name}_shape: expected two positive sizes, found {list(shape)}. The tensor is damaged.")
    if settings.get("type", "int") != "int":
        raise RefusedError(f"{name} is packed with the type {settings['type']!r}, which lazyckpt does not read.")
    fitting = [bits for bits in range(1, 9) if words(shape[1], bits) == codes.shape[1]]
    bits = settings.get("num_bits", fitting[0] if len(fitting) == 1 else None)
    if not is_size(bits) or bits > 8:
        raise RefusedError(f"{name}: expected the quantization_config to give num_bits from 1 to 8, found {bits!r}.")
    return int(bits)


def _block(name: str, settings: Config, shape: Shape, scales: Node) -> tuple[int, int]:
    """The height and width of the block of weights that shares one scale, from the config's strategy."""
    rows, columns = shape
    strategy = settings.get("strategy")
    size = settings.get("group_size")
    if strategy is None:
        strategy, size = _guess_strategy(size, columns, scales)
    blocks = {"tensor": shape, "channel": (1, columns), "group": (1, size), "block": settings.get("block_structure")}
    if not isinstance(strategy, str) or strategy not in blocks:
        raise RefusedError(f"{name} is quantized with the strategy {strategy!r}, which lazyckpt does not read.")
    block = as_block(blocks[strategy])
    if block is None:
        raise RefusedError(f"{name}: the quantization_config gives no valid size for its strategy {strategy!r}.")
    return min(block[0], rows), min(block[1], columns)


def _guess_strategy(size: Any, columns: int, scales: Node) -> tuple[str, Any]:
    """Guesses the quantization strategy and the group size from the scales' shape, where the config is silent."""
    if is_size(size):
        return "group", size
    if len(scales.shape) != 2:
        return "tensor", None
    groups = scales.shape[1]
    if groups <= 1:
        return "channel", None
    if size or columns % groups:
        return "group", size
    return "group", columns // groups
