"""The config of compressed-tensors, which several formats share."""

import re
from collections.abc import Sequence

from lazyckpt.errors import RefusedError
from lazyckpt.formats.architectures import is_expert, module_of
from lazyckpt.formats.config import (
    ending_of,
    is_target,
    names_in,
    quantization_config,
    skip_list,
    variant_of,
    with_quantization_config,
)
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from lazyckpt.model import Component, Config

METHOD = "compressed-tensors"
EPSILON = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10, FLOAT32: 2.0**-23}
"""What a scale of zero becomes."""
_NUMBER = re.compile(r"\b\d+\b")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?![^.])")


def configure(component: Component, group: Config, quantized: Sequence[str], dense: Sequence[str]) -> Component:
    """`group` holds `format`, `weights` and, if it has them, `input_activations`.

    Where the component already has a config of this kind, the modules that it covers keep their groups.
    """
    earlier = quantization_config(component)
    earlier = earlier if earlier.get("quant_method") == METHOD else {}
    members = _members(component, set(quantized)) if earlier else []
    if same := next((modules for settings, modules in members if settings == group), None):
        same += quantized
    else:
        members.append((group, list(quantized)))
    # transformers gives all experts the first group that mentions any.
    members.sort(key=lambda pair: not any(map(is_expert, pair[1])))
    targets = _targets([modules for _, modules in members]) if len(members) > 1 else [["Linear"]]
    groups: list[Config] = [
        {"targets": names, **settings} for names, (settings, _) in zip(targets, members, strict=True)
    ]
    groups += [other for other in _groups(earlier) if not other.get("weights")]
    formats = {settings["format"] for settings, _ in members}
    entry = {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": settings for number, settings in enumerate(groups)},
        "ignore": skip_list(dense, [module for _, modules in members for module in modules], "re:"),
    }
    return with_quantization_config(component, {**earlier, **entry})


def _members(component: Component, new: set[str]) -> list[tuple[Config, list[str]]]:
    """The settings of each group in the config, with the modules that were already quantized under them."""
    config = quantization_config(component)
    members: dict[int, tuple[Config, list[str]]] = {}
    for name in component.tensors:
        if name.endswith(".weight_scale") and (module := name.removesuffix(".weight_scale")) not in new:
            group = _group_of(config, module)
            if not group:
                raise RefusedError(f"{module} is quantized, but no group of the config covers it. Dequantize first.")
            if id(group) not in members:
                settings = {key: value for key, value in group.items() if key != "targets"}
                members[id(group)] = settings | {"format": str(group.get("format") or config.get("format"))}, []
            members[id(group)][1].append(module)
    return list(members.values())


def _targets(groups: Sequence[Sequence[str]]) -> list[list[str]]:
    """Few patterns that tell the groups apart: any layer if that will do, else any expert, else one module."""

    def spellings(module: str) -> list[str]:
        ending = ending_of(module)
        return [_NUMBER.sub("\0", ending), _EXPERT_NUMBER.sub("\0", ending), ending]

    owners: dict[str, set[int]] = {}
    for number, modules in enumerate(groups):
        for module in modules:
            parts = module.split(".")
            for start in range(len(parts)):
                for spelling in spellings(".".join(parts[start:])):
                    owners.setdefault(spelling, set()).add(number)

    def target(module: str) -> str:
        own = next((spelling for spelling in spellings(module) if len(owners[spelling]) == 1), None)
        return module if own is None else rf"re:(.*\.)?{re.escape(own)}$".replace("\0", r"\d+")

    return [list(dict.fromkeys(map(target, modules))) for modules in groups]


def four_bit_floats(format: str, strategy: str, group_size: int, scale_dtype: str) -> Config:
    numbers = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False}
    grouping = {"strategy": strategy, "group_size": group_size, "scale_dtype": scale_dtype}
    return {"format": format, "weights": numbers | grouping}


def require_symmetric_floats(component: Component, name: str) -> None:
    """Refuses a weight that looks like E2M1 codes where the config says otherwise."""
    settings = weight_settings(component, module_of(name))
    found = settings.get("num_bits", 4), settings.get("type", "float"), settings.get("symmetric", True)
    if found != (4, "float", True):
        kind = f"{'' if found[2] else 'asymmetric '}{found[0]}-bit {found[1]}"
        raise RefusedError(f"{name} is packed {kind}{variant_of(component)}, which lazyckpt does not read.")


def weight_settings(component: Component, module: str) -> Config:
    """The `weights` entry of the group that covers a module; empty if the config does not say."""
    config = quantization_config(component)
    if config.get("quant_method") == METHOD and (config.get("transform_config") or {}):
        raise RefusedError("The weights were rotated (transform_config), which lazyckpt cannot undo.")
    settings: Config = _group_of(config, module).get("weights", {})
    return settings


def _groups(config: Config) -> list[Config]:
    groups = config.get("config_groups")
    return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []


def _group_of(config: Config, module: str) -> Config:
    """As in compressed-tensors, a name wins over a pattern, the first pattern in sorted order, and then a class."""
    groups = [group for group in _groups(config) if isinstance(group.get("weights"), dict)]
    if len(groups) == 1:
        return groups[0]
    by_target = {target: group for group in groups for target in names_in(group, "targets")}
    if module in by_target:
        return by_target[module]
    patterns = [target for target in by_target if target.startswith("re:") and is_target(module, target)]
    return by_target.get(min(patterns, default="Linear"), {})
