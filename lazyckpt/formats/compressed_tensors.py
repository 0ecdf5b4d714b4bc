"""The config of compressed-tensors, which several formats share."""

from collections.abc import Sequence

from lazyckpt.errors import RefusedError
from lazyckpt.formats.config import (
    is_target,
    names_in,
    quantization_config,
    skip_list,
    with_quantization_config,
)
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from lazyckpt.graph.model import Component, Config

METHOD = "compressed-tensors"
EPSILON = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10, FLOAT32: 2.0**-23}
"""What a scale of zero becomes."""


def configure(component: Component, group: Config, quantized: Sequence[str], dense: Sequence[str]) -> Component:
    """`group` holds `format`, `weights` and, if it has them, `input_activations`."""
    return with_quantization_config(
        component,
        {
            "quant_method": METHOD,
            "format": group["format"],
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], **group}},
            "ignore": skip_list(dense, quantized, "re:"),
        },
    )


def weight_settings(component: Component, module: str) -> Config:
    """The `weights` entry of the group that covers a module; empty if the config does not say."""
    config = quantization_config(component)
    if config.get("quant_method") == METHOD and (config.get("transform_config") or {}):
        raise RefusedError("The weights were rotated (transform_config), which lazyckpt cannot undo.")
    groups = config.get("config_groups")
    by_class: Config = {}
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(settings := group.get("weights"), dict):
            targets = names_in(group, "targets")
            if len(groups or ()) == 1 or any(is_target(module, target) for target in targets):
                return settings
            by_class = settings if "Linear" in targets else by_class
    return by_class
