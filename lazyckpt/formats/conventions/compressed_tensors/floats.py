"""Recognises four-bit floats: `mxfp4-pack-quantized` and `nvfp4-pack-quantized`."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import mxfp4, nvfp4
from lazyckpt.formats.conventions.compressed_tensors.convention import INPUT_GLOBAL_SCALE, MXFP4, NVFP4
from lazyckpt.formats.conventions.compressed_tensors.groups import Groups
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import E4M3, KERNEL_FLOATS, UINT8
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Format, Quantized
from lazyckpt.model.weights import spell

_ACTIVATION_SCALES = (INPUT_GLOBAL_SCALE, "{module}.input_scale")


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds compressed-tensors' MXFP4 and NVFP4 weights."""
    groups = Groups(listing.entry)
    for codes_name, codes in listing.tensors.items():
        if codes.dtype is not UINT8 or not codes_name.endswith(".weight_packed"):
            continue
        name = codes_name.removesuffix("_packed")
        if mxfp4.is_exponents(listing.tensors.get(f"{name}_scale")):
            _require_symmetric_floats(listing, groups, name)
            shape = listing.require_groups(codes_name, f"{name}_scale", mxfp4.GROUP)
            yield listing.weight(name, shape, _for_shape(MXFP4, shape))
        elif weight := nvfp4_weight(listing, groups, name, NVFP4):
            yield weight


def nvfp4_weight(listing: Listing, groups: Groups, name: str, format: Format) -> Quantized | None:
    """Builds the NVFP4 weight of this name, or returns None if its scales are not stored under the format's names."""
    codes_name, scales_name, global_name = spell(format.names, name)
    scales = listing.tensors.get(scales_name)
    global_scale = listing.tensors.get(global_name)
    if scales is None or global_scale is None or scales.dtype is not E4M3:
        return None
    _require_symmetric_floats(listing, groups, name)
    shape = listing.require_groups(codes_name, scales_name, nvfp4.GROUP)
    if math.prod(global_scale.shape) != 1 or global_scale.dtype not in KERNEL_FLOATS:
        raise RefusedError(
            f"{global_name}: expected one float, found {global_scale.dtype} {list(global_scale.shape)}. "
            f"lazyckpt does not read this kind of NVFP4{listing.variant}."
        )
    return listing.weight(name, shape, _for_shape(format, shape), companions=_ACTIVATION_SCALES)


def _for_shape(format: Format, shape: Shape) -> Format:
    return format if len(shape) == 2 else replace(format, writable=False)


def _require_symmetric_floats(listing: Listing, groups: Groups, name: str) -> None:
    """Refuses a weight that is stored like FP4 if its config group is not symmetric 4-bit float."""
    settings = groups.weight_settings(module_of(name))
    bits = settings.get("num_bits", 4)
    number_type = settings.get("type", "float")
    symmetric = settings.get("symmetric", True)
    if (bits, number_type, symmetric) != (4, "float", True):
        kind = f"{bits}-bit {number_type}" if symmetric else f"asymmetric {bits}-bit {number_type}"
        raise RefusedError(f"{name} is packed {kind}{listing.variant}, which lazyckpt does not read.")
