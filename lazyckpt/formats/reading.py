"""Recognises the quantized weights among stored tensors. That happens once, when the weights are first asked for."""

import re
from collections.abc import Mapping
from functools import cached_property

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions import DETECTORS, comfy
from lazyckpt.formats.conventions.fp8_scales import find_scales
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import BYTE_FLOATS, COMPLEX64, DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.model import Component, Config, Dense, Quantized, Weight
from lazyckpt.model.component import Holdings

# Names that only quantized checkpoints use. One that no convention claims is a variant we do not know.
_TELLTALE = re.compile(
    r"\.(qweight|qzeros|q_weight|SCB|W_q|trellis|pre_quant_scale|qscale_weight|comfy_quant|_weight_qdata"
    r"|weight_(packed|zero_point|g_idx))$"
    r"|[._]weight_(global_)?scale\w*$|\.weight\.(absmax|_data|quant_state\..*)$"
    r"|_proj_(blocks|scales|scale_inv)$|_weight\.(blocks|scales)$|_proj\.(codebooks|bitmask)$"
)
_PLAIN_VALUES = frozenset((*DENSE_FLOATS, *BYTE_FLOATS, COMPLEX64))


def as_stored(
    tensors: Mapping[str, Node],
    config: Config | None = None,
    config_name: str = "config.json",
    metadata: Mapping[str, str] | None = None,
) -> Component:
    """Wraps a folder's stored tensors and config in a `Component`, which detects quantized formats lazily."""
    metadata = metadata or {}
    return Component(_StoredTensors(tensors, config, config_name, metadata), config, config_name, metadata=metadata)


class _StoredTensors(Holdings):
    """A checkpoint's raw tensors, grouped into dense and quantized weights only when those are asked for."""

    is_from_folder = True

    def __init__(
        self, tensors: Mapping[str, Node], config: Config | None, config_name: str, metadata: Mapping[str, str]
    ) -> None:
        self._tensors = tensors
        self._config = config
        self._config_name = config_name
        self._metadata = metadata

    @property
    def tensors(self) -> Mapping[str, Node]:
        return self._tensors

    @cached_property
    def weights(self) -> Mapping[str, Weight]:
        return _recognise(Listing(self._tensors, self._config, self._config_name, self._metadata))


def _recognise(listing: Listing) -> dict[str, Weight]:
    quantized = {weight.name: weight for detect in DETECTORS for weight in detect(listing)}
    if not quantized:  # The most common case, which needs fewer passes.
        _refuse_undecodable(listing, listing.tensors, quantized)
        return {name: Dense(name, node) for name, node in listing.tensors.items()}
    comfy.refuse_other_formats(listing)
    owners = {name: weight for weight in quantized.values() for name in weight.tensors()}
    loose = {name: node for name, node in listing.tensors.items() if name not in owners}
    _refuse_undecodable(listing, loose, quantized)
    weights: dict[str, Weight] = {}
    for name, node in listing.tensors.items():
        weight = owners.get(name) or Dense(name, node)
        weights[weight.name] = weight
    return weights


def _refuse_undecodable(listing: Listing, loose: Mapping[str, Node], quantized: Mapping[str, Quantized]) -> None:
    """Refuses tensors that look quantized but belong to no known format, lest they pass for dense."""
    unscaled = [name for name, node in loose.items() if node.dtype in BYTE_FLOATS and not _TELLTALE.search(name)]
    if unscaled and quantized:
        plain = comfy.plain_values(listing, unscaled)
        unscaled = [name for name in unscaled if name not in plain]
    if unscaled and (quantized or listing.entry or listing.params_entry):
        raise RefusedError(
            f"No scale was found for the FP8 tensor {some(unscaled)}{listing.variant}. Is a shard missing? "
            "Without its scale, a weight cannot be decoded."
        )
    if strangers := [name for name, node in loose.items() if _is_quantized_part(name, node, listing)]:
        raise RefusedError(
            f"{some(strangers)}: part of a quantized weight that is incomplete, or in a format that lazyckpt "
            f"does not read{listing.variant}. Such a checkpoint can be resharded, but not decoded or edited."
        )
    if listing.entry and not quantized:
        raise RefusedError(
            f"The config has a quantization_config{listing.variant}, but no weight is in a format that lazyckpt "
            "reads. If the weights are dense, remove that entry from the config."
        )
    for name, weight in quantized.items():
        if name in loose:
            raise RefusedError(
                f"{name} is stored both dense and as {some(weight.stored_names())}. Remove the stale one."
            )


def _is_quantized_part(name: str, node: Node, listing: Listing) -> bool:
    if name.endswith(".weight"):  # Some formats keep a matrix's packed codes under its own name.
        return node.dtype not in _PLAIN_VALUES and len(node.shape) >= 2
    if name.endswith(".scale_weight"):
        return f"{name.removesuffix('scale_weight')}weight" in listing.tensors
    module, found, ending = name.rpartition(".weight_")
    if found and "bias" not in ending and _is_scaled_fp8(f"{module}.weight", listing):
        return True  # Such as an offset, which decoding would leave out.
    return _TELLTALE.search(name) is not None


def _is_scaled_fp8(name: str, listing: Listing) -> bool:
    codes = listing.tensors.get(name)
    return codes is not None and codes.dtype in BYTE_FLOATS and find_scales(listing, name) is not None
