"""Quantized formats. A family is one module here, found by its `SCHEMES`, which write it, and its `detect`."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.base import Quantized, Scheme
from lazyckpt.formats.config import quantization_config, variant_of
from lazyckpt.graph.dtypes import BYTE_FLOATS, COMPLEX64, DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.model import Component

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
SCHEMES: dict[str, type[Scheme]] = {
    scheme.name: scheme for module in _MODULES for scheme in getattr(module, "SCHEMES", ())
}
_DETECTORS: list[Callable[[Component], Iterable[Quantized]]] = [
    module.detect for module in _MODULES if hasattr(module, "detect")
]

# Names that only quantized checkpoints use. One that no family claims is a variant we do not know.
_TELLTALE = re.compile(
    r"\.(qweight|qzeros|q_weight|SCB|W_q|trellis|pre_quant_scale|_weight_qdata|weight_(packed|zero_point|g_idx))$"
    r"|[._]weight_(global_)?scale\w*$|\.weight\.(absmax|_data|quant_state\..*)$"
    r"|_proj_(blocks|scales|scale_inv)$|_weight\.(blocks|scales)$|_proj\.(codebooks|bitmask)$"
)
_PLAIN_VALUES = (*DENSE_FLOATS, *BYTE_FLOATS, COMPLEX64)


def make_scheme(name: str, options: Mapping[str, Any]) -> Scheme:
    scheme = SCHEMES.get(name.lower().replace("_", "-")) if isinstance(name, str) else None
    if scheme is None:
        raise RefusedError(f"Unknown format {name!r}. Choose from: {', '.join(SCHEMES)}.")
    accepted = scheme.option_names()
    if unknown := [option for option in options if option not in accepted]:
        raise RefusedError(f"{scheme.name} has no option {some(unknown)}. It takes: {', '.join(accepted) or 'none'}.")
    return scheme(**options)


def find_quantized(component: Component) -> dict[str, Quantized]:
    """Each quantized weight, by its dense name. Refuses what looks quantized but cannot be decoded."""
    found = {weight.name: weight for detect in _DETECTORS for weight in detect(component)}
    claimed = stored_names(found.values())
    config = quantization_config(component)
    method = variant_of(component)
    unclaimed = {name: node for name, node in component.tensors.items() if name not in claimed}
    bare = [name for name, node in unclaimed.items() if node.dtype in BYTE_FLOATS and not _TELLTALE.search(name)]
    if bare and (found or config):
        raise RefusedError(
            f"No scale was found for the FP8 tensor {some(bare)}{method}. Is a shard missing? "
            "Without its scale, a weight cannot be decoded."
        )
    if strangers := [name for name, node in unclaimed.items() if _is_part(name, node)]:
        raise RefusedError(
            f"{some(strangers)}: part of a quantized weight that is incomplete, or in a format that lazyckpt "
            f"does not read{method}. Such a checkpoint can be resharded, but not decoded or edited."
        )
    if config and not found:
        raise RefusedError(
            f"The config has a quantization_config{method}, but no weight is in a format that lazyckpt reads. "
            "If the weights are dense, remove that entry from the config."
        )
    return found


def _is_part(name: str, node: Node) -> bool:
    if name.endswith(".weight"):  # A matrix that is not made of floats, as MLX and others store.
        return len(node.shape) >= 2 and node.dtype not in _PLAIN_VALUES
    return bool(_TELLTALE.search(name))


def stored_names(weights: Iterable[Quantized]) -> set[str]:
    return {name for weight in weights for name in (*weight.parts, *weight.companions)}
