"""The entries of a config that describe how its weights are stored."""

from typing import Any, TypeGuard

from lazyckpt.architectures.configs import DTYPE_KEYS, Config, setting
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DType

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MLX_KEY = "quantization"  # mlx-lm reads this one, and repeats it as quantization_config.


def quantization_config(config: Config | None, file_name: str) -> Config:
    """A config's description of its quantized weights. Empty if there is none."""
    if config and is_mlx_entry(own := config.get(_MLX_KEY)):
        return dict(own)
    entry = setting(config, *_QUANTIZATION_KEYS)
    if entry is not None and not isinstance(entry, dict):
        raise RefusedError(f"{file_name}: expected quantization_config to be an object, found {entry!r}.")
    return entry or {}


def is_mlx_entry(entry: object) -> TypeGuard[Config]:
    return isinstance(entry, dict) and "bits" in entry and "group_size" in entry and "quant_method" not in entry


def with_quantization_config(config: Config, entry: Config) -> Config:
    """Puts a `quantization_config` at the top of the config, in place of any other. An empty one is left out."""
    changed = _without_quantization(config)
    if is_mlx_entry(changed.get(_MLX_KEY)):
        del changed[_MLX_KEY]
    if is_mlx_entry(entry):
        changed[_MLX_KEY] = dict(entry)
    if entry:
        changed["quantization_config"] = dict(entry)
    return changed


def _without_quantization(section: Config) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if key not in _QUANTIZATION_KEYS}
    nested = {key: _without_quantization(value) for key, value in kept.items() if isinstance(value, dict)}
    return kept | nested


def with_dtype(config: Config, dtype: DType) -> Config:
    """Changes the dtype wherever the config, or that of one of the model's parts, declares one."""
    changed = dict(config)
    for key, value in config.items():
        if key in DTYPE_KEYS and isinstance(value, str):
            changed[key] = dtype.name
        elif key.endswith("_config") and key not in _QUANTIZATION_KEYS and isinstance(value, dict):
            changed[key] = with_dtype(value, dtype)
    return changed
