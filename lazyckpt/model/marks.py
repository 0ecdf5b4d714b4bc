"""Descriptions of quantized weights other than a `quantization_config`: Mistral's entry, and ComfyUI's header."""

import json
from collections.abc import Collection, Container, Mapping
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.errors import RefusedError
from lazyckpt.storage.jsonfile import parse_object

PARAMS = "params.json"
_PARAMS_KEY = "quantization"
_HEADER_KEY = "_quantization_metadata"


def params_entry(config: Config | None, file_name: str) -> Config:
    """The quantization entry of Mistral's `params.json`. Empty if it has none, or for any other file."""
    entry = (config or {}).get(_PARAMS_KEY)
    return entry if file_name == PARAMS and isinstance(entry, dict) else {}


def without_params_entry(config: Config, file_name: str) -> Config:
    if not params_entry(config, file_name):
        return config
    return {key: value for key, value in config.items() if key != _PARAMS_KEY}


def header_layers(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The per-layer quantization formats that ComfyUI lists in a safetensors header's metadata. Empty if none."""
    if _HEADER_KEY not in metadata:
        return {}
    layers = _header_entry(metadata).get("layers", {})
    if not isinstance(layers, dict):
        raise RefusedError(f"The header's {_HEADER_KEY}: expected its layers to be an object.")
    return layers


def _header_entry(metadata: Mapping[str, str]) -> dict[str, Any]:
    return parse_object(metadata[_HEADER_KEY].encode(errors="replace"), f"The header's {_HEADER_KEY}")


def listed_layer(weight_name: str, layers: Container[str]) -> str | None:
    """Finds a weight's module among the quantized `layers` that ComfyUI lists, whose names may lack a prefix."""
    if not weight_name.endswith(".weight"):
        return None
    parts = weight_name.split(".")[:-1]
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((ending for ending in endings if ending in layers), None)


def mended_header(
    metadata: Mapping[str, str], before: Collection[str], after: Collection[str], renamed: Mapping[str, str]
) -> Mapping[str, str]:
    """Updates ComfyUI's list of quantized layers in a header, from the weights named `before` to those `after`."""
    if _HEADER_KEY not in metadata:
        return metadata
    old_layers = header_layers(metadata)
    layers = {}
    for name in before:
        layer = listed_layer(name, old_layers)
        new_name = renamed.get(name, name)
        if layer and new_name in after:
            prefix = name.removesuffix(f"{layer}.weight")
            layers[new_name.removeprefix(prefix).removesuffix(".weight")] = old_layers[layer]
    if layers == old_layers:
        return metadata
    if not layers:
        return {key: value for key, value in metadata.items() if key != _HEADER_KEY}
    return {**metadata, _HEADER_KEY: json.dumps(_header_entry(metadata) | {"layers": layers})}
