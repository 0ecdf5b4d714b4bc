"""Updates a quantization config for layers that are reordered or repeated.

What it says of a layer by its number would then hold of another, so that goes, and is derived again from the weights.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.conventions import skip_lists
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups, targets_for
from lazyckpt.formats.conventions.vllm_layers import with_names_for_vllm
from lazyckpt.model import Change, Component, Config

# A part of a name, glob or regular expression that starts with a number, unless it only spells out "any number".
_NUMBER = r"(?!\(?\[0-9\][+*])[(\[?:!^]*\d"
_NUMBERED_ENTRY = re.compile(rf"(?:^|[.:*]|\[\.\]){_NUMBER}")
_NUMBERED_LAYER = re.compile(rf"(?<![a-z_])(?:layers?|h|blocks?)(?:\\*\.|\[\.\]){_NUMBER}")


def without_numbered(entries: Iterable[str]) -> list[str]:
    """The entries of a skip list that name no layer by its number."""
    return [entry for entry in entries if not _NUMBERED_ENTRY.search(entry)]


def renumbered(before: Component, after: Component, origins: Mapping[str, str]) -> Config:
    """Rewrites the quantization config after layers were renumbered. `origins` maps new weight names to old."""
    old = before.quantization_config
    if not old or not after.quantized:
        return {}
    convention = next(iter(after.quantized.values())).format.convention
    if convention.config_follows_from_weights:
        return convention.describe(Change(before, after, (), {}))
    key = skip_lists.list_key(old)
    rest = {name: value for name, value in old.items() if name not in (key, "config_groups")}
    for name, value in rest.items():
        if _NUMBERED_LAYER.search(json.dumps([name, value])):
            raise RefusedError(
                f"keep_layers: the {name} of the quantization config picks layers by number, and cannot follow them. "
                "Call dequantize (--dequantize) first."
            )
    entry = dict(old)
    listed = skip_lists.names_in(old, key)
    kept = without_numbered(listed)
    groups = _groups(old, after, origins)
    if groups is not None:
        entry["config_groups"] = groups
    if groups is None and kept == listed:
        return entry
    derived = skip_lists.skip_list(after, marks_patterns=old.get("quant_method") == METHOD)
    entry[key] = list(dict.fromkeys([*kept, *derived]))
    return with_names_for_vllm(entry, after)


def _groups(old: Config, after: Component, origins: Mapping[str, str]) -> Config | None:
    """Rebuilds `config_groups` so that renumbered weights keep their group. None if no target has a number."""
    groups = Groups(old)
    targets = [target for group in groups.by_name.values() for target in skip_lists.names_in(group, "targets")]
    if without_numbered(targets) == targets:
        return None
    members: dict[str, list[str]] = {name: [] for name, group in groups.by_name.items() if group.get("weights")}
    for name in after.quantized:
        group_name = groups.covering(module_of(origins[name]))
        if group_name is None:
            raise RefusedError(f"{origins[name]} is quantized, but no group of the config covers it. Dequantize first.")
        members[group_name].append(module_of(name))
    members = {name: modules for name, modules in members.items() if modules}
    result: dict[str, Any] = {}
    for name, chosen in zip(members, targets_for(list(members.values())), strict=True):
        result[name] = {"targets": chosen, **groups.settings(name)}
    return result | {name: group for name, group in groups.by_name.items() if not group.get("weights")}
