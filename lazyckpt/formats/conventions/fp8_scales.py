"""Recognises FP8 weights. All ecosystems store the codes alike, so the scales' name and shape tell the convention."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.fp8 import Block, Fp8, as_block
from lazyckpt.formats.conventions import comfy, deepseek, grok, mistral
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.conventions.compressed_tensors.convention import COMPRESSED_TENSORS, FP8_ROWS
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.formats.conventions.modelopt import MODELOPT
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, E4M3, E8M0, FLOAT32, KERNEL_FLOATS, UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.views import reshape
from lazyckpt.model import Config, Convention, Format, Quantized
from lazyckpt.model.weights import spell

PART_ENDINGS = (".scale", "_scale", "_scale_inv")

_SCALE = "{weight}_scale"
_SCALE_NAMES = (deepseek.INVERSE_SCALE, _SCALE, grok.SCALE, "{module}.scale", comfy.SCALE, mistral.SCALE)
_ACTIVATION_SCALES = tuple(
    f"{{module}}{separator}{ending}"
    for ending in (
        "input_scale",
        "activation_scale",
        "scale_input",
        "qscale_act",
        "input_zero_point",
        "weight_zero_point",
        "output_scale",
    )
    for separator in "._"
)
_COMPANIONS = (*_ACTIVATION_SCALES, comfy.DESCRIPTOR)
_CONVENTIONS: dict[str | None, Convention] = {
    convention.method: convention for convention in (COMPRESSED_TENSORS, MODELOPT, deepseek.DEEPSEEK)
}
_USUAL_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds FP8 weights that have scales, in any convention."""
    groups = Groups(listing.entry)
    kinds: dict[Hashable, tuple[Format, Shape]] = {}
    for name, codes in listing.tensors.items():
        if codes.dtype not in BYTE_FLOATS or len(codes.shape) < 2 or 0 in codes.shape:
            continue
        if not (found := find_scales(listing, name)):
            continue
        template, scales_name = found
        scales = listing.tensors[scales_name]
        settings = groups.weight_settings(module_of(name))
        likeness = (
            template,
            name.endswith(".weight"),
            codes.shape,
            codes.dtype,
            scales.shape,
            scales.dtype,
            str(settings),
        )
        if likeness not in kinds:
            kinds[likeness] = _recognise(listing, name, template, settings)
        format, grid = kinds[likeness]
        yield listing.weight(name, codes.shape, format, (codes, reshape(scales, grid)), companions=_COMPANIONS)


def find_scales(listing: Listing, name: str) -> tuple[str, str] | None:
    """Finds a weight's scales, and returns their name template and their name. Refuses a weight with two."""
    found = listing.find(_SCALE_NAMES, name)
    if not found:
        return None
    _, first = found[0]
    for _, other in found[1:]:
        if other != first:
            raise RefusedError(f"{name} has two scales, {first} and {other}, so its layout is unknown.")
    return found[0]


def _recognise(listing: Listing, name: str, template: str, settings: Config) -> tuple[Format, Shape]:
    """Detects the format of an FP8 weight, and the shape of its grid of scales."""
    (scales_name,) = spell((template,), name)
    codes = listing.tensors[name]
    scales = listing.tensors[scales_name]
    if scales.dtype not in (*DENSE_FLOATS, E8M0, UINT8):
        raise RefusedError(f"{scales_name}: expected a float or exponent scale, found {scales.dtype}.")
    if settings.get("symmetric") is False:
        raise RefusedError(f"{name} is asymmetric FP8, which lazyckpt does not read.")
    is_by_row = scales.shape in (codes.shape[:-1], (*codes.shape[:-1], 1))
    if template == grok.SCALE and not is_by_row:
        if name.endswith(".weight"):
            raise RefusedError(
                f"{scales_name}: expected one scale for each of {codes.shape[-2]} rows, "
                f"found shape {list(scales.shape)}."
            )
        template = "{module}.scale"  # The two spell the same here, and only Grok's divides.

    declared = _declared_block(listing.entry, settings) or mistral.declared_block(listing.params_entry)
    grid, block = _grid(name, codes.shape, scales, declared)
    is_whole_rows = grid[-1] == 1 and not declared
    label = "fp8" if is_whole_rows else "fp8-block"
    format = _format(listing.entry, template, codes, scales, block, label)
    if template == mistral.SCALE and listing.params_entry:
        format = replace(format, convention=mistral.MISTRAL)
    return format, grid


def _format(entry: Config, template: str, codes: Node, scales: Node, block: Block, label: str) -> Format:
    is_e4m3_matrix = codes.dtype is E4M3 and len(codes.shape) == 2
    if template == grok.SCALE:
        return replace(grok.FP8, writable=is_e4m3_matrix and scales.dtype is FLOAT32 and len(scales.shape) == 1)
    method = str(entry.get("quant_method", METHOD))
    is_compressed = method == METHOD and template == _SCALE
    if is_compressed and is_e4m3_matrix and scales.shape == (codes.shape[0], 1) and scales.dtype in KERNEL_FLOATS:
        return replace(FP8_ROWS, name=label)
    names = ("{weight}", template)
    if template == deepseek.INVERSE_SCALE and is_e4m3_matrix and scales.dtype is FLOAT32 and len(scales.shape) == 2:
        codec = Fp8(block, power_of_two=entry.get("scale_fmt") == "ue8m0")
        return Format(label, codec, deepseek.DEEPSEEK, names)
    convention = _CONVENTIONS.get(method, BaseConvention())
    return Format(label, Fp8(block, narrow=is_compressed), convention, names, writable=False)


def _declared_block(entry: Config, settings: Config) -> Any:
    declared = entry.get("weight_block_size") or settings.get("block_structure")
    if not declared and settings.get("group_size"):
        return 1, settings["group_size"]
    return declared or None


def _grid(name: str, shape: Shape, scales: Node, declared: Any) -> tuple[Shape, Block]:
    """The shape of the scales as a grid over the last two axes, and the size of the block that each covers."""
    leading = shape[:-2]
    grid = scales.shape
    if len(grid) == 4 and not leading and grid[1] == grid[3] == 1:  # ModelOpt's blocks.
        grid = grid[::2]
        if not as_block(declared) or declared[0] == 1:
            declared = None
    elif grid == shape[:-1]:
        grid = (*grid, 1)
    elif math.prod(grid) == math.prod(leading) and len(grid) < len(shape):
        grid = (*leading, 1, 1)
    if declared is not None and as_block(declared) is None:
        raise RefusedError(f"quantization_config: expected a block size of two positive numbers, found {declared!r}.")

    if len(grid) == len(shape) and grid[:-2] == leading and 0 not in grid:
        for height, width in _possible_blocks(shape[-2:], grid[-2:], scales, as_block(declared)):
            if (ceil_div(shape[-2], height), ceil_div(shape[-1], width)) == grid[-2:]:
                return grid, (height, width)
    expected = f"blocks of {list(declared)}" if declared else "a tensor, row or block scale"
    raise RefusedError(
        f"{name} has shape {list(shape)}, and its scale of shape {list(scales.shape)} does not fit {expected}. "
        "Check weight_block_size in the config."
    )


def _possible_blocks(matrix: Shape, grid: Shape, scales: Node, declared: Block | None) -> Iterator[Block]:
    """The block sizes that a grid of scales may stand for, the likeliest first."""
    rows, columns = matrix
    if declared:
        yield declared
    yield 1, columns
    yield rows, columns
    if scales.dtype.itemsize == 1:
        yield _MX_BLOCK
    if declared is None:
        yield _USUAL_BLOCK
        if rows % grid[0] == 0 and columns % grid[1] == 0:
            yield rows // grid[0], columns // grid[1]
