"""Finds leftovers of a quantization that belong to no quantized weight, such as KV-cache scales and unscaled FP8."""

import re
from collections.abc import Iterator, Mapping

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.conventions import comfy
from lazyckpt.graph.dtypes import BYTE_FLOATS
from lazyckpt.model import Component, marks

_CACHE_SCALE = re.compile(r".*\.([qkv]_(scale|zero_point)|(q|k|v|kv)_fake_quantizer\.qscale_act)")
_SCALE_WORD = re.compile(r"scal|amax|absmax|quant", re.IGNORECASE)
_SEPARATOR = re.compile(r"[._]")


def quantization_leftovers(component: Component) -> list[str]:
    """Lists the tensors to drop after full dequantization: ComfyUI's markers, and KV-cache scales."""
    if not component.quantized:
        return []
    names = comfy.markers(component.tensors)
    if component.quantization_config or marks.params_entry(component.config, component.config_name):
        names += filter(_CACHE_SCALE.fullmatch, component.dense)
    return names


def unscaled_fp8(component: Component) -> list[str]:
    """Lists the FP8 tensors that have no scale. Refuses if a nearby tensor may be an unrecognised scale."""
    names = [name for name, weight in component.dense.items() if weight.dtype in BYTE_FLOATS]
    if not names:
        return []
    matrices = [name for name in names if len(component.dense[name].shape) >= 2]
    by_stem = {stem: name for name in matrices for stem in (name, module_of(name))}
    for other in component.dense:
        for name in _possible_owners(other, by_stem):
            if name != other:
                raise RefusedError(
                    f"{other} lies beside the FP8 tensor {name} and may be its scale, in a layout that lazyckpt does "
                    "not read. If the codes are to be multiplied by it, rename it to end in .weight_scale. If it is "
                    "no scale, rename or drop it."
                )
    markers = comfy.markers(component.tensors)
    return [name for name in names if name not in markers]


def _possible_owners(name: str, by_stem: Mapping[str, str]) -> Iterator[str]:
    """Yields the FP8 matrices whose scale the tensor `name` may be, judging by names alone."""
    is_named_like_a_scale = _SCALE_WORD.search(name) is not None
    for separator in _SEPARATOR.finditer(name):
        stem = name[: separator.start()]
        rest = name[separator.end() :]
        if owner := by_stem.get(stem):
            is_own_tensor = "." not in rest and (separator[0] == "." or stem.endswith(".weight"))
            is_within = separator[0] == "." or "." not in rest
            if (is_own_tensor and "bias" not in rest) or (is_within and _SCALE_WORD.search(rest)):
                yield owner
        # As in `scales.layers.0.wq`.
        if is_named_like_a_scale and rest in by_stem and _SCALE_WORD.search(stem):
            yield by_stem[rest]
